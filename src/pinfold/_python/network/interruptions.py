"""Keeps signals from spoiling supervised socket calls.

A handled signal that comes before the supervisor has taken a call ends it with EINTR, and nothing has been done. The
kernel has no remedy. CPython takes EINTR from `connect` for "in progress" and then reports success, and the C library
takes it for a name server that is down.
"""

import _signal
import errno

from pinfold._python import wrapping
from pinfold._python.network import socket_type

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._python.wrapping import Function

RETRIED = ("__init__", "bind", "getpeername", "getsockname", "listen", "setsockopt")  # Each may be supervised.
LOOKUPS = ("getaddrinfo", "gethostbyname", "gethostbyname_ex")
_SIGNALS = range(1, _signal.NSIG)
_get_handler, _set_mask = _signal.getsignal, _signal.pthread_sigmask
_SOCK_DGRAM = 2  # This module is loaded while `_socket` is still being made, so it cannot import that.


def install_without_guards() -> None:
    """For `py-sandbox=false`. It checks nothing, and needs no audit hook."""
    import _socket

    socket_type.replace(_socket, {"connect": connect, "connect_ex": connect}, RETRIED)
    for name in LOOKUPS:
        wrapping.replace(_socket, name, wrapping.around, undisturbed)


def undisturbed(function: "Function", /, *args: object, **kwargs: object) -> object:
    """For a call during which Python would run no handler anyway."""
    handled = [number for number in _SIGNALS if callable(_get_handler(number))]
    before = _set_mask(_signal.SIG_BLOCK, ())  # Apart, since each of these calls may run a handler that raises.
    try:
        _set_mask(_signal.SIG_BLOCK, handled)
        return function(*args, **kwargs)
    finally:
        _set_mask(_signal.SIG_SETMASK, before)


def connect(original: "Function", sock: "Any", address: object) -> object:
    """`original` is `connect` or `connect_ex`."""
    if sock.type == _SOCK_DGRAM:
        return undisturbed(original, sock, address)
    while True:
        try:
            result = original(sock, address)
        except InterruptedError:
            if sock.gettimeout() != 0:
                raise  # From the program's own handler.
            continue
        if result != errno.EINTR and (result or not _was_never_tried(sock)):
            return result


def _was_never_tried(sock: "Any") -> bool:
    try:
        sock.getpeername()
    except OSError as error:
        from select import POLLIN, poll

        watcher = poll()
        watcher.register(sock, POLLIN)
        # One that was connected and reset at once has no peer either, but it is readable.
        return error.errno == errno.ENOTCONN and not any(events & POLLIN for _, events in watcher.poll(0))
    return False

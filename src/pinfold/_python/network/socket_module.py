"""Where the network is caught. The guard loads at the first use: many programs only import `socket`.

Audit events cover most of it. The rest needs a subclass of the C type: `listen` raises no event, and `connect` and its
kin look a name up before they raise theirs.
"""

import errno
import sys

from pinfold._python import hook, wrapping
from pinfold._python.network import interruptions, socket_type
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from pinfold._python.network.guard import NetworkGuard
    from pinfold._python.wrapping import Function

_EVENTS = "__new__ bind connect getaddrinfo gethostbyaddr gethostbyname sendmsg sendto".split()
_guards: "list[NetworkGuard]" = []


def _guard() -> "NetworkGuard":
    if not _guards:
        from pinfold._python.network.guard import NetworkGuard

        session = current()
        assert session is not None
        _guards.append(NetworkGuard(session))
        for name in _EVENTS:
            hook.replace(f"socket.{name}", _guards[0].handlers[name])
    return _guards[0]


def _connect(original: "Function", self: "Any", address: object, /) -> object:
    guard = _guard()
    address = guard.numeric(self, address)
    result: object = errno.EINPROGRESS  # Stands if the call raises because it is under way, or only slow today.
    try:
        result = interruptions.connect(original, self, address)
    except (BlockingIOError, TimeoutError):
        raise
    except BaseException as error:
        result = type(error)
        if type(error) is ConnectionRefusedError:
            guard.explain_refused_connection(self, address)
        raise
    finally:
        if guard.policy.learning and result in (None, 0, errno.EINPROGRESS):
            guard.learn_connection(self, address)
    return result


def _bind(original: "Function", self: "Any", address: object, /) -> None:
    address = _guard().numeric(self, address)
    original(self, address)
    _guard().bound(self, address)


def _listen(original: "Function", self: "Any", /, *backlog: object) -> None:
    _guard().check_listen(self)
    original(self, *backlog)
    _guard().listening(self)


def _sendto(original: "Function", self: "Any", /, *args: object) -> object:
    return original(self, *args[:-1], _guard().numeric(self, args[-1])) if len(args) > 1 else original(self, *args)


def _sendmsg(original: "Function", self: "Any", /, *args: "Any") -> object:
    if len(args) == 4 and args[3] is not None:
        return original(self, *args[:3], _guard().numeric(self, args[3]))
    if not args or not _guard().policy.allows_udp:
        return original(self, *args)
    buffers = list(args[0])
    try:
        return original(self, buffers, *args[1:])
    except OSError as error:
        # Where the supervisor must vet sendmsg and cannot, plain data can still go by send.
        if error.errno != errno.EOPNOTSUPP or (len(args) > 1 and args[1]):
            raise
    return self.send(b"".join(buffers), *args[2:3])


def _resolve(original: "Function", /, *args: object, **kwargs: object) -> object:
    host = args[0] if args else kwargs.get("host")
    if _guard().is_known_number(host):
        return original(*args, **kwargs)
    answer = interruptions.undisturbed(original, *args, **kwargs)
    _guard().lookups.remember(host, answer)
    return answer


def _check_name_info(address: "Any" = None, flags: "Any" = 0, /, *_: object) -> None:
    """Its audit event leaves out the flags, which say whether a name is looked up at all."""
    if isinstance(address, tuple) and address and not flags & sys.modules["_socket"].NI_NUMERICHOST:
        _guard().on_reverse_lookup(address)


def patch(module: "ModuleType") -> None:
    for name in interruptions.LOOKUPS:
        wrapping.replace(module, name, wrapping.around, _resolve)
    wrapping.replace(module, "getnameinfo", wrapping.checked, _check_name_info)
    bodies: dict[str, Function] = {
        "bind": _bind,
        "connect": _connect,
        "connect_ex": _connect,
        "listen": _listen,
        "sendmsg": _sendmsg,
        "sendto": _sendto,
    }
    socket_type.replace(module, bodies, interruptions.RETRIED)


for _name in _EVENTS:
    hook.on(f"socket.{_name}", lambda arguments, name=_name: _guard().handlers[name](arguments))  # type: ignore[misc]

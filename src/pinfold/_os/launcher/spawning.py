"""How an application starts Pinfold's own processes, whatever it has set for itself."""

import socket
import subprocess
from fcntl import F_DUPFD_CLOEXEC, fcntl
from typing import Any

from pinfold._errors import SandBoxError
from pinfold._os.control import CHANNEL
from pinfold._os.job import NO_MORE_PROCESSES


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Blocking, in spite of `socket.setdefaulttimeout`, and never in the place of a closed standard stream."""
    first, second = socket.socketpair(socket.AF_UNIX, kind)
    return _ready(first), _ready(second)


def _ready(end: socket.socket) -> socket.socket:
    if end.fileno() <= CHANNEL:
        with end:
            end = socket.socket(fileno=fcntl(end, F_DUPFD_CLOEXEC, CHANNEL + 1))
    end.setblocking(True)
    return end


def spawn(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    try:
        # In a session of its own, since Ctrl-C is the application's to handle.
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    except BlockingIOError:
        raise SandBoxError(NO_MORE_PROCESSES) from None

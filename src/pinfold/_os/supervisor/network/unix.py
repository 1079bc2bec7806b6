"""Unix sockets, which are decided by their path. Abstract names have none, and are refused."""

import _socket
import _thread
import errno
import os

from pinfold._errors import Denial
from pinfold._os.linux import landlock
from pinfold._os.linux.notify import Call, fail
from pinfold._os.linux.raw import AT_FDCWD, syscall
from pinfold._os.supervisor.files.paths import Place, hold, own_name, take_umask
from pinfold._os.supervisor.network.addresses import unix_address

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.context import Context
    from pinfold._os.supervisor.network.sockets import Sockets

# libc tries these before it reads its files or asks a name server. They would look names up past the policy.
_SYSTEM_DAEMONS = (
    "/run/nscd/",
    "/var/run/nscd/",
    "/run/systemd/resolve/",
    "/run/systemd/userdb/",
    "/run/avahi-daemon/",
)


class Unix:
    def __init__(self, context: "Context", sockets: "Sockets") -> None:
        self._context = context
        self._sockets = sockets
        self._own: dict[tuple[int, int], str] = {}  # The socket behind each file that the program bound.

    def destination(self, call: Call, name: bytes) -> tuple[int, bytes]:
        """A descriptor for the caller to close, and an address that leads through it to the file that was decided."""
        context = self._context
        held, path = hold(context, call, AT_FDCWD, self._path(call, "connect", name), True)
        try:
            facts = os.fstat(held)
            own = self._own.get((facts.st_dev, facts.st_ino))
            if not (own and self._sockets.still_held([own])):
                if path.startswith(_SYSTEM_DAEMONS) and path not in context.files.exposed:
                    raise fail(errno.ENOENT)
                if not path:
                    raise fail(errno.ECONNREFUSED)
                if denial := context.files.deny_socket(path):
                    raise context.denied(call, denial, errno.ECONNREFUSED)
                context.allowed(call, "socket", path)
        except BaseException:
            os.close(held)
            raise
        return held, unix_address(own_name(held).encode())

    def bind(self, call: Call, sock: _socket.socket, name: bytes) -> None:
        context = self._context
        place = Place(context, call, AT_FDCWD, self._path(call, "listen", name), follow_last=False)
        if denial := context.files.deny_change(place.path):
            raise context.denied(call, denial, errno.EACCES)
        if place.exists:
            raise fail(errno.EADDRINUSE)
        parent, last = place.open_parent()
        try:
            take_umask(call)
            directory = os.readlink(f"/proc/{call.thread}/cwd")
            os.chdir(directory if os.access(directory, os.X_OK) else "/")
            # The name as given serves only if it means the same here: /proc/self and /dev/shm do not.
            is_same = os.path.realpath(os.path.dirname(place.text)) == os.path.dirname(place.path)
            _bind_below(parent, sock, name if is_same else os.fsencode(place.path))
            facts = os.stat(last, dir_fd=parent, follow_symlinks=False)
        finally:
            os.chdir(context.files.directory if os.path.isdir(context.files.directory) else "/")
            os.close(parent)
        own = self._own[facts.st_dev, facts.st_ino] = self._sockets.follow(call, sock)
        held = self._sockets.announce(own, ("unix", place.path, 0))
        self._own = {file: each for file, each in self._own.items() if each in held}
        context.allowed(call, "write", place.path, "create")

    def _path(self, call: Call, action: str, name: bytes) -> str:
        if name[:1] in (b"", b"\0"):
            denial = Denial(action, "@" + os.fsdecode(name[1:]), "no rule can open an abstract Unix socket; use a path")
            raise self._context.denied(call, denial, errno.ECONNREFUSED if action == "connect" else errno.EACCES)
        return os.fsdecode(name)


def _bind_below(folder: int, sock: _socket.socket, name: bytes) -> None:
    """`getsockname` must return the name as given, links and all. So a thread binds it that Landlock keeps in place."""
    done = _thread.allocate_lock()
    errors: list[OSError] = []

    def bind() -> None:
        try:
            ruleset = landlock.Ruleset(1)
            ruleset.allow(folder, landlock.MAKE_SOCK)
            ruleset.enforce()
            address = unix_address(name)
            syscall("bind", sock.fileno(), address, len(address))
        except OSError as error:
            errors.append(error)
        finally:
            done.release()

    done.acquire()
    _thread.start_new_thread(bind, ())
    done.acquire()
    if errors:
        raise errors[0]

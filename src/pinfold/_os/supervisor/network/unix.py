"""Unix sockets, which are decided by their path. Abstract names have none, and are refused."""

import _socket
import _thread
import errno
import os

from pinfold._os.linux import landlock
from pinfold._os.linux.notify import TrappedCall, fail
from pinfold._os.linux.raw import AT_FDCWD, syscall
from pinfold._os.supervisor.files.paths import PathResolver, own_name, take_umask
from pinfold._os.supervisor.network.addresses import unix_address
from pinfold._policy.decisions.file_operations import FILE, BindUnix, ConnectUnix, IsOwnSocket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.limits.enforcement import Limits
    from pinfold._os.supervisor.network.sockets import Sockets
    from pinfold._policy.decisions import Fact


class Unix:
    def __init__(self, judge: "Judge", paths: PathResolver, sockets: "Sockets", limits: "Limits | None") -> None:
        self._judge = judge
        self._paths = paths
        self._sockets = sockets
        self._limits = limits
        self._own: dict[tuple[int, int], str] = {}  # The socket behind each file that the program bound.

    def destination(self, call: TrappedCall, name: bytes) -> tuple[int, bytes]:
        """A descriptor for the caller to close, and an address that leads through it to the file that was decided."""
        held, path = self._paths.hold(call, AT_FDCWD, self._path(call, ConnectUnix, name), follow_last=True)

        def fetch(fact: "Fact") -> object:
            if not isinstance(fact, IsOwnSocket):
                return FILE  # It exists, since we hold it.
            facts = os.fstat(held)
            own = self._own.get((facts.st_dev, facts.st_ino))
            return bool(own and self._sockets.still_held([own]))

        try:
            if not path:
                raise fail(errno.ECONNREFUSED)
            if not self._judge.admit(call, ConnectUnix(path), fetch).is_own:
                self._judge.record_success(call, "socket", path)
        except BaseException:
            os.close(held)
            raise
        return held, unix_address(own_name(held).encode())

    def bind(self, call: TrappedCall, sock: _socket.socket, name: bytes) -> None:
        new = self._paths.resolve(call, AT_FDCWD, self._path(call, BindUnix, name), follow_last=False)
        self._judge.admit(call, BindUnix(new.path))
        if new.exists:
            raise fail(errno.EADDRINUSE)
        parent, last = new.open_parent()
        home = self._judge.rules.files.directory
        try:
            take_umask(call)
            directory = os.readlink(f"/proc/{call.thread}/cwd")
            os.chdir(directory if os.access(directory, os.X_OK) else "/")
            # The name as given serves only if it means the same here: /proc/self and /dev/shm do not.
            is_same = os.path.realpath(os.path.dirname(new.text)) == os.path.dirname(new.path)
            spelling = name if is_same else os.fsencode(new.path)
            if self._limits:
                self._limits.change_names((new.path,), lambda: _bind_below(parent, sock, spelling), adds=True)
            else:
                _bind_below(parent, sock, spelling)
            facts = os.stat(last, dir_fd=parent, follow_symlinks=False)
        finally:
            os.chdir(home if os.path.isdir(home) else "/")
            os.close(parent)
        own = self._own[facts.st_dev, facts.st_ino] = self._sockets.follow(call, sock)
        held = self._sockets.announce(own, ("unix", new.path, 0))
        self._own = {file: each for file, each in self._own.items() if each in held}
        self._judge.record_success(call, "write", new.path, "create")

    def _path(self, call: TrappedCall, operation: type[BindUnix | ConnectUnix], name: bytes) -> str:
        if name[:1] in (b"", b"\0"):
            self._judge.admit(call, operation(os.fsdecode(name)))  # An abstract name, which is always refused.
        return os.fsdecode(name)


def _bind_below(directory: int, sock: _socket.socket, name: bytes) -> None:
    """`getsockname` must return the name as given, links and all. So a thread binds it that Landlock keeps in place."""
    done = _thread.allocate_lock()
    errors: list[OSError] = []

    def bind() -> None:
        try:
            ruleset = landlock.Ruleset(1)
            ruleset.allow(directory, landlock.MAKE_SOCK)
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

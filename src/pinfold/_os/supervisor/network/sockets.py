"""Gets hold of the socket that a trapped call names.

Where pidfd_getfd works the supervisor borrows it. Where it is refused, as in Docker, the supervisor creates every
socket and keeps a twin descriptor until the socket is connected or listening. A twin also keeps a port taken after the
program has closed its own descriptor, so twins that the program no longer holds are looked for and closed. No event
says when to look. We do so soon after each socket call, and then ever more rarely, so an idle sandbox costs nothing.
"""

import _socket
import errno
import os
import resource
import select
import time
from _struct import Struct

from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import syscall
from pinfold._os.supervisor.waiting import InterruptIfBlocked
from pinfold._session import save_listeners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.loop import Loop

_MAX_TWINS = 8192
_SECONDS_TO_FIRST_SWEEP = 0.05
_TIMEVAL = Struct("<qq")
_PIDFD_THREAD = os.O_EXCL


def name_of(sock: _socket.socket) -> str:
    """As /proc shows it in every process that holds it."""
    return f"socket:[{os.fstat(sock.fileno()).st_ino}]"


def is_connected(sock: _socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:
        return False
    return True


class Patience:
    """How long a call may wait, by the socket's mode and by `option`: SO_SNDTIMEO or SO_RCVTIMEO."""

    def __init__(self, sock: _socket.socket, option: int, flags: int = 0) -> None:
        self.blocks = os.get_blocking(sock.fileno()) and not flags & _socket.MSG_DONTWAIT
        seconds, microseconds = _TIMEVAL.unpack(sock.getsockopt(_socket.SOL_SOCKET, option, _TIMEVAL.size))
        self.deadline = time.monotonic() + seconds + microseconds / 1e6 if seconds or microseconds else None

    @property
    def has_run_out(self) -> bool:
        return not self.blocks or (self.deadline is not None and time.monotonic() >= self.deadline)


class Sockets:
    def __init__(self, plan: "Plan", loop: "Loop", tree: "ConfinedTree") -> None:
        self._plan = plan
        self._loop = loop
        self._tree = tree
        self._twins: dict[str, _socket.socket] = {}
        self._holders: dict[str, tuple[int, int]] = {}  # Where each socket that matters to us was seen last.
        self._announced: dict[str, tuple[str, str, int]] = {}
        self._next_sweep: tuple[float, object] = (0, None)  # The pause before it, and its timer.
        self._has_thread_pidfds = True
        self._last_caller = (0, -1)  # A thread and its pidfd, which is slow to open.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def create(self, call: TrappedCall) -> None:
        """The filter has checked the three arguments, which are in registers."""
        family, kind, protocol = map(signed, call.arguments[:3])
        if len(self._twins) >= _MAX_TWINS:
            self.sweep()
            if len(self._twins) >= _MAX_TWINS:
                raise fail(errno.EMFILE)
        sock = _socket.socket(family, kind & 0xF, protocol, syscall("socket", family, kind | os.O_CLOEXEC, protocol))
        try:
            self.keep_twin(call, sock, call.answer_with(sock.fileno(), bool(kind & os.O_CLOEXEC)))
        finally:
            sock.close()

    def keep_twin(self, call: TrappedCall, sock: _socket.socket, number: int) -> None:
        if not self._plan.can_borrow:
            name = name_of(sock)
            self._twins[name] = _socket.socket(fileno=os.dup(sock.fileno()))
            self._holders[name] = (call.thread, number)
            self._sweep_in(_SECONDS_TO_FIRST_SWEEP)

    def take(self, call: TrappedCall) -> _socket.socket | None:
        """A copy for the caller to close. None for a socket that is past needing a twin."""
        number = signed(call.arguments[0])
        if self._plan.can_borrow:
            descriptor = self.borrow(call, number)
        else:
            name = procfs.descriptor_name(call.thread, number)
            call.confirm()
            if not name.startswith("socket:"):
                raise fail(errno.ENOTSOCK if name else errno.EBADF)
            if name not in self._twins:
                return None
            descriptor = os.dup(self._twins[name].fileno())
            self._sweep_in(_SECONDS_TO_FIRST_SWEEP)
        try:
            return _socket.socket(fileno=descriptor)
        except OSError:
            os.close(descriptor)
            raise

    def borrow(self, call: TrappedCall, number: int) -> int:
        thread, process = self._last_caller
        if thread == call.thread:
            try:
                return syscall("pidfd_getfd", process, number, 0)
            except ProcessLookupError:
                pass  # The id has gone to another thread.
        process = self._open_process(call.thread)
        try:
            call.confirm()
            borrowed = syscall("pidfd_getfd", process, number, 0)
            if self._has_thread_pidfds:  # Only such a descriptor dies with the thread that has the id.
                process, self._last_caller = self._last_caller[1], (call.thread, process)
            return borrowed
        finally:
            if process >= 0:
                os.close(process)

    def _open_process(self, thread: int) -> int:
        if self._has_thread_pidfds:
            try:
                return syscall("pidfd_open", thread, _PIDFD_THREAD)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._has_thread_pidfds = False  # Before Linux 6.9.
        return syscall("pidfd_open", procfs.status(thread, "Tgid"), 0)

    def release(self, sock: _socket.socket) -> None:
        if self._twins:
            self._drop_twin(name_of(sock))

    def release_once_connected(self, sock: _socket.socket) -> None:
        """While a twin lives, the program's `close` does not reach the peer."""
        if not (twin := self._twins and self._twins.get(name_of(sock))):
            return

        def on_outcome(events: int) -> None:
            self._loop.forget(twin.fileno())
            if is_connected(twin):
                with InterruptIfBlocked():
                    self.release(twin)
            else:
                self._sweep_in(_SECONDS_TO_FIRST_SWEEP)

        if is_connected(twin):
            self.release(twin)
        else:
            self._loop.watch(twin.fileno(), on_outcome, select.POLLOUT)

    def _drop_twin(self, name: str) -> None:
        if twin := self._twins.pop(name, None):
            self._holders.pop(name, None)
            self._loop.forget(twin.fileno())
            twin.close()

    def follow(self, call: TrappedCall, sock: _socket.socket) -> str:
        """Returns a name for `still_held`."""
        self._holders[name_of(sock)] = (call.thread, signed(call.arguments[0]))
        return name_of(sock)

    def announce(self, name: str, listener: tuple[str, str, int]) -> set[str]:
        """Tells the Python layer of one more listener of the program's own. Returns the names of all that remain."""
        self._announced[name] = listener
        self._announced = {each: self._announced[each] for each in self.still_held(list(self._announced))}
        save_listeners(self._plan.host.run_directory, set(self._announced.values()))
        return set(self._announced)

    def still_held(self, names: list[str]) -> set[str]:
        lost = {name for name in names if procfs.descriptor_name(*self._holders.get(name, (0, 0))) != name}
        for pid in self._tree.members() if lost else []:
            for number in procfs.listdir(f"/proc/{pid}/fd"):
                if (name := procfs.descriptor_name(pid, number)) in lost:
                    lost.remove(name)
                    self._holders[name] = (pid, int(number))
        for name in lost:
            self._holders.pop(name, None)
        return set(names) - lost

    def sweep(self) -> None:
        for name in self._twins.keys() - self.still_held(list(self._twins)):
            self._drop_twin(name)

    def _sweep_in(self, seconds: float) -> None:
        def run() -> None:
            if self._next_sweep[1] is run:
                self._next_sweep = (0, None)
                with InterruptIfBlocked():
                    self.sweep()
                self._sweep_in(2 * seconds)

        if self._twins and not 0 < self._next_sweep[0] <= seconds:
            self._next_sweep = (seconds, run)
            self._loop.later(seconds, run)

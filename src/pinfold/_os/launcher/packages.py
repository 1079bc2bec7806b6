"""The keeper: starts the sandboxes of the packages that a policy isolates, at the program's request.

A confined process cannot start a sandbox, and could give it no right that it lacks itself. So the supervisor forks the
keeper before the program starts, while it still has the user's environment and privileges. The keeper listens on a
socket in the run directory, and each connection to it stands for one sandbox:

1. The program sends the modules of a rule and the path of its interpreter. `package_jobs` checks both.
2. The keeper forks a launcher, and sends the program the worker's channel and the pipes with its output.
3. The keeper stands as the application to that sandbox's supervisor. It passes on what that says, and two orders.
4. When the connection closes, the worker has a moment to end by itself, and then its sandbox is closed.

The keeper reads nothing from a package. It waits for nobody, so one sandbox cannot stall another.
"""

import _signal
import _socket
import marshal
import os
import select

from pinfold._os import control
from pinfold._os.job import PreparedJob, read_frame, why_not_started
from pinfold._os.launcher.package_jobs import OUTPUT, PackageJobs
from pinfold._os.supervisor.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn

    from pinfold._os.job import Job

    Launch = Callable[[Callable[[], Job], control.Application], NoReturn]

MAX_AT_ONCE = 128
_MAX_REQUEST = 8192
_SECONDS_OF_GRACE = 1
_SECONDS_TO_FINISH = 30  # Learners write their files meanwhile.
_QUIETLY = _socket.MSG_DONTWAIT | getattr(_socket, "MSG_NOSIGNAL", 0)


class Keeper:
    """The supervisor's handle on the keeper."""

    def __init__(self, job: PreparedJob, launch: "Launch") -> None:
        listener = _listen(job.run_directory)
        self._lifeline, far_end = _socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()  # The terminal and its signals are the program's.
                streams = (1, 2) if job.audit_log == "/dev/stdout" else (2,)
                _keep_only([*streams, listener.fileno(), far_end.fileno()])
                _Serving(PackageJobs(job), launch, listener, far_end).run()
            except BaseException as error:
                import traceback

                traceback.print_exception(error)
            finally:
                os._exit(0)
        listener.close()
        far_end.close()

    def finish(self) -> None:
        """After the program's end: waits until the packages' sandboxes have cleaned up."""
        self._lifeline.shutdown(_socket.SHUT_WR)
        poll = select.poll()
        poll.register(self._lifeline, select.POLLIN)
        poll.poll(_SECONDS_TO_FINISH * 1000)


def _listen(run_directory: str) -> _socket.socket:
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    directory = os.open(run_directory, os.O_RDONLY)
    try:
        listener.bind(f"/proc/self/fd/{directory}/{control.PACKAGES}")  # The whole path may be too long for an address.
        os.chmod(control.PACKAGES, 0o600, dir_fd=directory)
    finally:
        os.close(directory)
    listener.listen(MAX_AT_ONCE)
    return listener


def _keep_only(descriptors: "Iterable[int]") -> None:
    """The others' numbers stay taken, as objects that we have inherited may still close them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {*map(int, os.listdir("/proc/self/fd")), 0, 1, *range(3, OUTPUT[-1] + 1)} - {*descriptors, nothing}:
        os.dup2(nothing, number, inheritable=number < 3)


class _Serving:
    def __init__(self, jobs: PackageJobs, launch: "Launch", listener: _socket.socket, lifeline: _socket.socket) -> None:
        self.jobs = jobs
        self.launch = launch
        self.loop = Loop()
        self.sandboxes: set[_Sandbox] = set()
        self._listener = listener
        self._lifeline = lifeline
        self._is_finishing = False

    def run(self) -> None:
        self._listener.setblocking(False)
        self.loop.watch(self._listener.fileno(), lambda events: self._accept())
        self.loop.watch(self._lifeline.fileno(), lambda events: self._finish())
        while self.sandboxes or not self._is_finishing:
            self.loop.step()

    def _accept(self) -> None:
        try:
            connection = _socket.socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
        except OSError:
            return
        sandbox = _Sandbox(self, connection)
        if len(self.sandboxes) > MAX_AT_ONCE:
            sandbox.refuse(f"a run may have at most {MAX_AT_ONCE} sandboxes of isolated packages at once")

    def _finish(self) -> None:
        self._is_finishing = True
        self.loop.forget(self._listener.fileno())
        self.loop.forget(self._lifeline.fileno())
        for sandbox in list(self.sandboxes):
            sandbox.hang_up()


class _Sandbox:
    def __init__(self, serving: _Serving, connection: _socket.socket) -> None:
        self._serving = serving
        self._loop = serving.loop
        self._connection = connection
        self._control: _socket.socket | None = None
        self._launcher = 0
        serving.sandboxes.add(self)
        self._loop.watch(connection.fileno(), lambda events: self._read_request())

    def _read_request(self) -> None:
        try:
            request = self._connection.recv(_MAX_REQUEST)
        except OSError:
            request = b""
        if not request:
            self.hang_up()
        elif self._launcher:
            self._order(control.RESTART_CPU_COUNT if request == control.RESTART_CPU_COUNT else control.CLOSE)
        else:
            modules, _, python = os.fsdecode(request).partition("\0")
            try:
                self._start(lambda: self._serving.jobs.make(modules, python.partition("\0")[0]))
            except OSError as error:
                self.refuse(why_not_started(error))

    def _start(self, make_job: "Callable[[], Job]") -> None:
        ours: list[int] = []  # The control socket, the launcher's messages, and what goes to the program.
        theirs: list[int] = []
        try:
            for is_socket in (True, False, True, False, False):
                near, far = [end.detach() for end in _socket.socketpair()] if is_socket else os.pipe()
                ours.append(near)
                theirs.append(far)
            keeper, self._launcher = os.getpid(), os.fork()
            if self._launcher == 0:
                self._become_launcher(make_job, keeper, *theirs)
            self._tell((control.FORKED,), ours[2:])
            self._control, messages = _socket.socket(fileno=ours.pop(0)), ours.pop(0)
        finally:
            for descriptor in (*ours, *theirs):
                os.close(descriptor)
        self._loop.watch(self._control.fileno(), lambda events: self._read_control())
        self._loop.watch(messages, lambda events: self._show_messages(messages))

    def _become_launcher(self, make_job: "Callable[[], Job]", keeper: int, control_end: int, *ends: int) -> "NoReturn":
        """Its standard error is a pipe too, or the package would be granted the terminal."""
        try:
            from fcntl import F_DUPFD, fcntl

            numbers = (2, control.CHANNEL, *OUTPUT)
            control_end, *copies = [fcntl(end, F_DUPFD, OUTPUT[-1] + 1) for end in (control_end, *ends)]
            for copy, number in zip(copies, numbers, strict=True):
                os.dup2(copy, number)
            _keep_only([1, control_end, *numbers])
            _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
            self._serving.launch(make_job, control.Application(keeper, control_end))
        finally:
            os._exit(1)

    def _read_control(self) -> None:
        assert self._control
        if (message := read_frame(self._control.fileno())) is None:
            self._loop.forget(self._control.fileno())
            self._control.close()
            self._control = None
        elif message[0] != control.DENIED:
            self._tell(message)

    def _show_messages(self, pipe: int) -> None:
        """The pipe closes when the launcher and the supervisor have both ended."""
        if data := os.read(pipe, 65536):
            try:
                os.write(2, data)
            except OSError:
                pass
            return
        while self._control:
            self._read_control()
        self._loop.forget(pipe)
        os.close(pipe)
        os.waitpid(self._launcher, 0)
        self._launcher = 0
        self.hang_up()

    def _tell(self, message: "tuple[Any, ...]", descriptors: "Iterable[int]" = ()) -> None:
        numbers = b"".join(descriptor.to_bytes(4, "little") for descriptor in descriptors)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if numbers else []
        try:
            self._connection.sendmsg([marshal.dumps(message)], rights, _QUIETLY)
        except OSError:
            pass  # The program has gone, or does not read.

    def _order(self, order: bytes) -> None:
        try:
            if self._control:
                self._control.send(order, _QUIETLY)
        except OSError:
            pass  # It is ending already.

    def refuse(self, reason: str) -> None:
        self._tell((control.ENDED, 0, None, reason))
        self.hang_up()

    def hang_up(self) -> None:
        if self._connection.fileno() >= 0:
            self._loop.forget(self._connection.fileno())
            self._connection.close()
        if self._launcher:
            self._loop.later(_SECONDS_OF_GRACE, lambda: self._order(control.CLOSE))
        else:
            self._serving.sandboxes.discard(self)

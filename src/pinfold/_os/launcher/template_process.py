"""The resident process behind a `Template`. It stands where the launcher does under `pinfold run`.

    application ── template ─┬─ supervisor ── the program
                             └─ supervisor ── ...

It is a fresh interpreter that has imported Pinfold and the preloaded packages, and nothing else ever enters it. A
request is one byte with four descriptors. The template forks, and only the fork reads the policy from one of them. So
no sandbox can find anything of the application, or of another sandbox, in its memory.

That fork becomes the sandbox's supervisor, and the program is forked from it in turn and confines itself without an
exec. The program therefore inherits the supervisor's memory. The application filters the environment itself, and sends
nothing that the program may not know. A policy that needs more outside, as for learning, is started afresh.
"""

import _signal
import _socket
import gc
import os
import select
import sys

from pinfold._errors import SandBoxError
from pinfold._os import aside, control, process_tree
from pinfold._os.job import CANNOT_START, Outcome, PreparedJob, frame, read_frame, why_not_started
from pinfold._os.launcher import template_memory
from pinfold._os.linux.raw import syscall
from pinfold._os.supervisor.application import send_end
from pinfold._os.supervisor.main import supervise

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from pinfold._os.child.last_steps import ForkedProgram


def serve(descriptor: int, application: int, preload: list[str]) -> "NoReturn":
    gc.disable()
    requests = _socket.socket(fileno=descriptor)
    whole_path = list(sys.path)
    _reset_what_was_inherited()
    try:
        guest = template_memory.load_pinfold()
        _import_installed(preload)
    except BaseException as error:
        reason = str(error) if isinstance(error, SandBoxError) else f"{type(error).__name__}: {error}"
        requests.send(reason.encode(errors="replace")[: control.MAX_TEMPLATE_ANSWER])
        os._exit(1)
    guest.before_forks(whole_path)
    aside.is_worthwhile = not preload
    template_memory.settle()
    process_tree.adopt_orphans()
    requests.send(control.TEMPLATE_READY)
    _Forker(requests, application, whole_path, guest.run).serve()


def _reset_what_was_inherited() -> None:
    os.umask(0o077)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    for number in _signal.valid_signals() - {_signal.SIGPIPE, _signal.SIGXFSZ}:  # Python ignores these two itself.
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.default_int_handler if number == _signal.SIGINT else _signal.SIG_DFL)
    while (placeholder := os.open(os.devnull, os.O_RDWR)) <= control.CHANNEL:
        os.set_inheritable(placeholder, True)
    os.close(placeholder)


def _import_installed(modules: list[str]) -> None:
    """Editable installs are left off the path: they are the application's own code, and a sandbox may write there."""
    sys.path[:] = [entry for entry in sys.path if entry.startswith(sys.base_prefix) or entry.endswith("-packages")]
    if not modules:
        return
    import tempfile
    import threading

    before, variables = _shared_by_forks(), dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="pinfold-template-") as home:  # Not the user's, with its settings.
        os.environ["HOME"] = home
        for name in modules:
            try:
                __import__(name)
            except ModuleNotFoundError as error:
                raise SandBoxError(
                    f"{error}; a template imports only installed packages, and no editable one"
                ) from None
    _replace_environment(variables)  # Anyone could make that home directory again, and a supervisor may start a Python.
    left = [*sorted(_shared_by_forks() - before), *(f"the thread {each.name}" for each in threading.enumerate()[1:])]
    if left:
        raise SandBoxError(
            f"the imports left {', '.join(left)} open, which forks cannot have to themselves; import that package with "
            "Interpreter(preload=...) instead"
        )


def _replace_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def _shared_by_forks() -> set[str]:
    """Through a descriptor or a writable shared mapping, one sandbox could reach another."""
    names = {f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")}
    found = {f"descriptor {name.rpartition('/')[2]} ({os.readlink(name)})" for name in names if os.path.lexists(name)}
    with open("/proc/self/maps") as maps:
        return found | {f"a mapping of {line.split(None, 5)[-1].strip()}" for line in maps if " rw-s " in line}


class _Forker:
    def __init__(
        self, requests: _socket.socket, application: int, whole_path: list[str], program: "ForkedProgram"
    ) -> None:
        self._requests = requests
        self._whole_path = whole_path
        self._program = program
        self._supervisors: set[int] = set()
        try:  # The socket alone would not tell of the application's end: a forked copy of it keeps that open.
            self._application = syscall("pidfd_open", application, 0)
        except (OSError, KeyError):  # No kernel provider works on such a host, which each fork will explain.
            self._application = os.pipe()[0]
        self._woken, self._wake = os.pipe()

    def serve(self) -> "NoReturn":
        os.set_blocking(self._wake, False)
        _signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda number, frame: None)
        poll = select.poll()
        for descriptor in (self._application, self._woken, self._requests.fileno()):
            poll.register(descriptor, select.POLLIN)
        while True:
            for descriptor, _ in poll.poll():
                if descriptor == self._woken:
                    os.read(self._woken, 4096)
                    self._reap()
                elif descriptor == self._application or not self._fork():
                    os._exit(0)  # Each supervisor follows the application by itself.

    def _reap(self) -> None:
        has_lost_one = False
        while self._supervisors and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            self._supervisors.discard(ended[0])
            has_lost_one |= ended[1] != 0
        if has_lost_one:  # Its processes are our children now.
            process_tree.kill_children(spare=self._supervisors)

    def _fork(self) -> bool:
        """False once the application has closed the socket."""
        message, attached, _, _ = self._requests.recvmsg(1, _socket.CMSG_SPACE(16), _socket.MSG_CMSG_CLOEXEC)
        descriptors = list(memoryview(attached[0][2]).cast("i")) if attached else []
        if len(descriptors) == 4:
            try:
                pid = os.fork()
            except OSError as error:
                send_end(control.Application(0, descriptors[0]), Outcome(CANNOT_START), why_not_started(error))
            else:
                if pid == 0:
                    self._become_supervisor(*descriptors)
                self._supervisors.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        return bool(message)

    def _become_supervisor(self, control_socket: int, channel: int, stdout: int, stderr: int) -> "NoReturn":
        try:
            _signal.set_wakeup_fd(-1)
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            os.setsid()  # A signal to the program's group must not reach other sandboxes.
            self._requests.close()
            for number, descriptor in ((1, stdout), (2, stderr), (control.CHANNEL, channel)):
                os.dup2(descriptor, number)
            for descriptor in (channel, stdout, stderr, self._application, self._woken, self._wake):
                os.close(descriptor)
            os.write(control_socket, frame((control.FORKED, os.getpid())))
            if (request := read_frame(control_socket)) is not None:
                application, directory, umask, *wanted = request
                os.umask(umask)
                served = control.Application(application, control_socket)
                supervise(directory, lambda: self._prepare(directory, *wanted), None, served, [], self._program)
            os._exit(0)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(1)

    def _prepare(self, directory: str, cwd: str, variables: dict[str, str], job: tuple[object, ...]) -> PreparedJob:
        def as_a_launcher() -> "dict[str, Any]":
            from pinfold._os.launcher import for_application, preparation

            _replace_environment(variables)
            installed = list(sys.path)
            # A launcher keeps what is on its own path read-only.
            sys.path[:] = [*filter(None, variables["PYTHONPATH"].split(":")), *self._whole_path]
            try:
                return vars(preparation.prepare(for_application.job_of(job), directory))
            finally:
                sys.path[:] = installed

        os.chdir(cwd)
        prepared = PreparedJob(**aside.work_aside(as_a_launcher))
        if prepared.asks:  # A question looks programs up on PATH. Any other supervisor saves the memory.
            _replace_environment(variables)
        return prepared

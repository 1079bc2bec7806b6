"""An application's handle on a sandbox whose first process serves it over a socket."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from pinfold import _session
from pinfold._errors import Denial, SandBoxError
from pinfold._facts.python_installation import this_python
from pinfold._os import control, providers, run_directory
from pinfold._os.job import CANNOT_START, Outcome, frame, read_frame
from pinfold._os.launcher import spawning
from pinfold._os.launcher.template import Template, shared_template
from pinfold._os.linux import procfs
from pinfold._policy import Policy
from pinfold._policy.capabilities import capabilities_of

_SECONDS_TO_OBEY = 10
_MAX_DENIALS = 100
_READ_AT_THE_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LOCPATH", "GCONV_PATH")


class _ForkedSupervisor:
    """Stands where a launcher's `Popen` does. The process is the template's child, so its socket tells of its end."""

    def __init__(self, pid: int, control_socket: socket.socket, directory: str) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._control = control_socket
        self._directory = directory

    def kill(self) -> None:
        """Only while its end of the socket is open, so that the id is still its own."""
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        while read_frame(self._control.fileno()) is not None:
            pass
        run_directory.remove(self._directory)  # The supervisor has, unless it was killed.
        self.returncode = 0


class Sandbox:
    """Runs `python -m module` confined, with descriptor 3 joined to `channel`. It dies with this process."""

    def __init__(
        self,
        policy: Policy,
        module: str = control.WORKER_MODULE,
        *,
        template: Template | None = None,
        python_args: Sequence[str] = (),
        import_roots: Sequence[str] = (),
        modules: Sequence[str] = (),
        host_environment: Mapping[str, str] | None = None,
        learn_file: str | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        questions: socket.socket | None = None,
    ) -> None:
        """`host_environment` replaces `os.environ` as what the policy's `env` rules choose from.

        Unless `is_forked` is true afterwards, the sandbox was started afresh, without what the template has imported.
        With `questions`, the supervisor asks on that socket before it refuses.
        """
        session = _session.current()
        if session and session.kernel:
            raise SandBoxError("a sandbox cannot be started inside another: give the outer policy these rules instead")
        if not capabilities_of(policy).confines:
            print("pinfold: os-sandbox=none: nothing is confined", file=sys.stderr)
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._is_started = False
        self._failure = ""
        self._answer = 0
        self._denials: dict[Denial, None] = {}
        self._outcome: Outcome | None = None
        self._launcher: subprocess.Popen[bytes] | _ForkedSupervisor
        if template is not None and not isinstance(template, Template):
            raise TypeError(f"template must be a pinfold.Template, not {type(template).__name__}")
        host = os.environ if host_environment is None else host_environment
        variables = policy.environment(host) if capabilities_of(policy).confines else dict(host)
        is_plain = module == control.WORKER_MODULE and not python_args and not learn_file
        self.is_forked = is_plain and _fork_can_give(policy, variables)
        job = control.describe_job(
            policy,
            [*python_args, "-P", "-m", module],
            modules=modules,
            import_roots=[os.fspath(root) for root in import_roots],
            environment=variables if self.is_forked else None,
            learn_file=learn_file and os.path.abspath(learn_file),
            asks=questions is not None,
        )
        if self.is_forked:
            self._fork(template or shared_template(), job, _path_variables(policy, host), stdout, stderr)
        else:
            self._launch(job, host_environment, stdout, stderr)
        if questions:
            with contextlib.suppress(ConnectionError):  # It could not start, and has sent the reason.
                socket.send_fds(self._control, [b"?"], [questions.fileno()])

    def _launch(
        self, job: tuple[object, ...], host: Mapping[str, str] | None, stdout: int | None, stderr: int | None
    ) -> None:
        self.channel, far_channel = spawning.socket_pair()
        self._control, far_control = spawning.socket_pair()
        with far_channel, far_control:
            self._launcher = spawning.spawn(
                control.launcher_command(far_control.fileno(), far_channel.fileno()),
                pass_fds=(far_control.fileno(), far_channel.fileno()),
                env=None if host is None else {**_python_variables(), **host},
                stdout=stdout,
                stderr=stderr,
            )
        self._control.sendall(control.launcher_request(job))

    def _fork(
        self,
        template: Template,
        job: tuple[object, ...],
        path_variables: dict[str, str],
        stdout: int | None,
        stderr: int | None,
    ) -> None:
        inherited = procfs.status(os.getpid(), "Umask", 8), os.getcwd()  # As a launcher would.
        for _ in range(2):  # The template may be killed while our request waits. The next try replaces it.
            with open(os.devnull, "wb") as nowhere:
                streams = [_open_or(given, number, nowhere.fileno()) for number, given in ((1, stdout), (2, stderr))]
                self.channel, far_channel = spawning.socket_pair()
                self._control, far_control = spawning.socket_pair()
                with far_channel, far_control:
                    template._fork([far_control.fileno(), far_channel.fileno(), *streams])
            match read_frame(self._control.fileno()):
                case (control.FORKED, supervisor):
                    directory = run_directory.choose(path_variables["TMPDIR"])
                    self._launcher = _ForkedSupervisor(supervisor, self._control, directory)
                    self._control.sendall(frame((os.getpid(), directory, *inherited, path_variables, job)))
                    return
                case answer:
                    self.channel.close()
                    self._control.close()
                    if answer:
                        raise SandBoxError(answer[-1])
        raise SandBoxError("the template died twice while it was starting a sandbox")

    def wait_started(self) -> None:
        with self._lock:
            while not self._is_started and self._outcome is None:
                self._receive(None)
        if not self._is_started or self._failure:
            raise SandBoxError(self._failure or "the sandbox's supervisor died")

    def sweep(self) -> None:
        """Kills every process but the first, empties the temporary directory and restarts the count of CPU time."""
        self._order(control.SWEEP)

    def restart_cpu_count(self) -> None:
        self._order(control.RESTART_CPU_COUNT)

    def count_processes(self) -> int:
        """The living ones besides the first; a larger number if they keep changing."""
        return self._order(control.COUNT_PROCESSES)

    def take_denials(self) -> list[Denial]:
        """What the supervisor has refused since the last time, limits included. Confined code chose the targets."""
        with self._lock:
            for _ in range(10 * _MAX_DENIALS):
                if self._outcome is not None or not self._receive(0):
                    break
            denials, self._denials = self._denials, {}
        return list(denials)

    def outcome(self, timeout: float | None = None) -> Outcome | None:
        """How the sandbox ended, or None if it still runs after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._outcome is None:
            # In short turns, so that another thread can close the sandbox meanwhile.
            wait = 0.05 if deadline is None else min(max(deadline - time.monotonic(), 0), 0.05)
            with self._lock:
                if self._outcome is None and self._receive(wait) in ("", control.DENIED) and wait == 0:
                    break
        return self._outcome

    def close(self) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                if self._control.fileno() >= 0:
                    self._send(control.CLOSE)
                    while self._outcome is None and self._receive(_SECONDS_TO_OBEY):
                        pass
                    if self._outcome is None:
                        self._launcher.kill()
                        self._outcome = Outcome(-signal.SIGKILL)
                    self._launcher.wait()
                    self._control.close()
        else:
            self._control.close()
        self.channel.close()

    def _order(self, order: bytes) -> int:
        with self._lock:
            if self._outcome is None:
                self._send(order)
            while self._outcome is None:
                kind = self._receive(_SECONDS_TO_OBEY)
                if kind == control.DONE:
                    return self._answer
                if not kind:
                    break
        raise SandBoxError("the sandbox has ended")

    def _send(self, order: bytes) -> None:
        try:
            self._control.send(order, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            pass  # Its last words are still there to be read.

    def _receive(self, timeout: float | None) -> str:
        """The kind of the next message, or "" if none came in time."""
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        if not poll.poll(None if timeout is None else timeout * 1000):
            return ""
        message = read_frame(self._control.fileno())
        if message is None:
            self._outcome = Outcome(CANNOT_START)
            return control.ENDED
        kind, *details = message
        if kind == control.STARTED:
            self._is_started = True
        elif kind == control.DONE:
            self._answer = details[0]
        elif kind == control.DENIED and len(self._denials) < _MAX_DENIALS:
            self._denials[Denial(*details[0])] = None
        elif kind == control.ENDED:
            status, denial, self._failure = details
            self._outcome = Outcome(status, Denial(*denial) if denial else None)
        return str(kind)


def _fork_can_give(policy: Policy, variables: Mapping[str, str]) -> bool:
    """Not what an interpreter reads only at its start, and not what must stay outside the program's memory."""
    if sys.platform != "linux" or not all(provider.can_fork for provider in providers.candidates(policy.provider)):
        return False
    if policy.learning or any(map(policy.rules_for, ("secret", "http", "isolate"))):
        return False
    for name, value in variables.items():
        is_locale = name in ("LANG", "LC_ALL", "LC_CTYPE") and not value.upper().endswith(("UTF-8", "UTF8"))
        if is_locale or (name.startswith(_READ_AT_THE_START) and name != "PYTHONPATH"):
            return False
    return True


def _path_variables(policy: Policy, host: Mapping[str, str]) -> dict[str, str]:
    """What a forked supervisor needs of the host's environment: paths that the program's session shows anyway."""
    found = {"TMPDIR": host.get("TMPDIR") or os.environ.get("TMPDIR", ""), "HOME": host.get("HOME", "")}
    found["PYTHONPATH"] = ":".join(map(os.path.abspath, filter(None, host.get("PYTHONPATH", "").split(":"))))
    names = [rule.value for rule in policy.rules_for("exec") if "/" not in rule.value]
    directories = [each for each in host.get("PATH", os.defpath).split(":") if each.startswith("/")]
    found["PATH"] = ":".join(each for each in directories if any(os.path.isfile(f"{each}/{name}") for name in names))
    return found | this_python().variables


def _open_or(given: int | None, own: int, otherwise: int) -> int:
    """What a child would inherit. A descriptor that is not inheritable has only taken a closed stream's number."""
    try:
        return given if given is not None else own if os.get_inheritable(own) else otherwise
    except OSError:
        return otherwise


def _python_variables() -> dict[str, str]:
    """Those without which the launcher might not be the same Python."""
    return {name: os.environ[name] for name in ("PYTHONHOME", "LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}

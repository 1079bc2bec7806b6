"""An application's handle on a sandbox whose first process serves it over a socket."""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from pinfold import _session
from pinfold._errors import Denial, SandBoxError
from pinfold._os import control
from pinfold._os.job import CANNOT_START, RIGHTLESS_NAME, Outcome, read_frame
from pinfold._policy import Policy
from pinfold._policy.capabilities import capabilities_of

_SECONDS_TO_OBEY = 10
_MAX_DENIALS = 100


class Sandbox:
    """Runs `python -m module` confined, with descriptor 3 joined to `channel`. It dies with this process."""

    def __init__(
        self,
        policy: Policy,
        module: str = control.WORKER_MODULE,
        *,
        python_args: Sequence[str] = (),
        import_roots: Sequence[str] = (),
        modules: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        host_environment: Mapping[str, str] | None = None,
        learn_file: str | None = None,
        working_directory: str | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> None:
        """`host_environment` replaces `os.environ` as what the policy's `env` rules choose from."""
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
        request = control.request(
            policy,
            [*python_args, "-P", "-m", module],
            modules=modules,
            import_roots=[os.fspath(root) for root in import_roots],
            environment=environment,
            learn_file=learn_file and os.path.abspath(learn_file),
            working_directory=working_directory,
        )
        self.channel, far_channel = _blocking_pair()
        with far_channel:
            self._control, far_control = _blocking_pair()
            with far_control:
                self._launcher = subprocess.Popen(
                    control.launcher_command(far_control.fileno(), far_channel.fileno()),
                    pass_fds=(far_control.fileno(), far_channel.fileno()),
                    env=None if host_environment is None else {**_python_variables(), **host_environment},
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,  # Ctrl-C is the application's to handle.
                )
        self._control.sendall(request)

    def wait_started(self) -> None:
        with self._lock:
            while not self._is_started and self._outcome is None:
                self._receive(None)
        if not self._is_started or self._failure:
            raise SandBoxError(self._failure or "the sandbox's launcher died")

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
                        self._outcome = Outcome(-9)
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


def rightless_channel() -> socket.socket:
    """From inside a sandbox: the channel of a new one without rights. Closing the channel ends it."""
    session = _session.current()
    if not (session and session.kernel):
        raise SandBoxError("inside a sandbox, eval-isolation=process needs a kernel provider: use os-sandbox=auto")
    from pinfold._os.linux.raw import syscall

    address = socket.AF_UNIX.to_bytes(2, "little") + RIGHTLESS_NAME
    with socket.socket(socket.AF_UNIX) as channel:
        channel.setblocking(True)
        try:
            # Not `channel.connect`: the Python layer would take it for the program's own connection.
            syscall("connect", channel.fileno(), address, len(address))
        except OSError as error:
            raise SandBoxError(f"cannot start a worker for eval-isolation=process: {error.strerror}") from None
        return socket.socket(fileno=channel.detach())


def _blocking_pair() -> tuple[socket.socket, socket.socket]:
    """Whatever `socket.setdefaulttimeout` says in the application."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


def _python_variables() -> dict[str, str]:
    """Those without which the launcher might not be the same Python."""
    return {name: os.environ[name] for name in ("PYTHONHOME", "LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}

"""The supervisor's end of a `Sandbox`. Both ends of this socket are outside, so it may carry marshalled data."""

import _signal
import os
import sys
import time

from pinfold._os import run_directory
from pinfold._os.job import Job, Outcome, frame, read_frame
from pinfold._os.linux import procfs
from pinfold._os.providers import python_calling
from pinfold._policy import Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from pinfold._os.supervisor.context import Context

WORKER_MODULE = "pinfold._workers.guest.template"
SWEEP, RESTART_CPU_COUNT, CLOSE = b"s", b"r", b"c"
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_FOR_A_SWEEP = 2


def launcher_command(control_descriptor: int, channel_descriptor: int) -> list[str]:
    code = python_calling("pinfold._os.supervisor.control", f"serve({control_descriptor}, {channel_descriptor})")
    isolation = ["-I"] if sys.flags.isolated else ["-P"]
    return [sys.executable, *isolation, "-c", code]


def request(policy: Policy, arguments: list[str], options: "dict[str, Any]") -> bytes:
    return frame((os.getpid(), policy.to_data(), arguments, options))


def serve(control: int, channel: int) -> "NoReturn":
    """The start of a launcher that an application executed."""
    from pinfold._os.launcher import main

    control, channel = _above_three(control), _above_three(channel)
    os.dup2(channel, 3)
    os.close(channel)
    request = read_frame(control)
    if request is None:
        os._exit(0)
    application, policy, arguments, options = request

    def make_job() -> Job:
        return Job(Policy.from_data(policy), arguments, control=control, application=application, **options)

    main.run(make_job, control)


def _above_three(descriptor: int) -> int:
    if descriptor > 3:
        return descriptor
    from fcntl import F_DUPFD, fcntl

    return fcntl(descriptor, F_DUPFD, 4)


def send_end(control: int, outcome: Outcome, failure: str) -> None:
    _send(control, ("ended", outcome.status, outcome.denial and outcome.denial.to_data(), failure))


def _send(control: int, message: "Any") -> None:
    try:
        os.write(control, frame(message))
    except OSError:
        pass  # The application has gone, which ends the run anyway.


class Control:
    def __init__(self, context: "Context", control: int) -> None:
        self._context = context
        self._control = control
        context.loop.watch(control, lambda events: self._obey())
        self._follow_application(context.job.application)
        _send(control, ("started",))

    def _follow_application(self, pid: int) -> None:
        """The socket alone would not tell: a forked copy of the application keeps it open."""
        context = self._context
        if sys.platform == "linux":
            from pinfold._os.linux.raw import syscall

            try:
                context.loop.watch(syscall("pidfd_open", pid, 0), lambda events: context.end(Outcome(-_signal.SIGKILL)))
                return
            except (OSError, KeyError):
                pass

        def look() -> None:
            try:
                os.kill(pid, 0)
            except OSError:
                context.end(Outcome(-_signal.SIGKILL))
            context.loop.later(_SECONDS_BETWEEN_LOOKS, look)

        look()

    def _obey(self) -> None:
        context = self._context
        try:
            order = os.read(self._control, 1)
        except ConnectionError:
            order = b""
        if order not in (SWEEP, RESTART_CPU_COUNT):
            context.end(Outcome(0 if order == CLOSE else -_signal.SIGKILL))
            return
        if order == SWEEP:
            if not self._kill_strays():
                context.end(Outcome(-_signal.SIGKILL))
                return
            run_directory.empty(context.folder + "/tmp")
            run_directory.empty(context.folder + "/shm")
        if context.limits:
            context.limits.restart_cpu_count()
        _send(self._control, ("done",))

    def _kill_strays(self) -> bool:
        """False if some process keeps ahead of us. Then only the end of the whole sandbox is a clean slate."""
        deadline = time.monotonic() + _SECONDS_FOR_A_SWEEP
        before: list[int] = []
        while time.monotonic() < deadline:
            others = [pid for pid in self._context.members() if pid != self._context.program]
            living = [pid for pid in others if not _is_dead(pid)]
            # A process that died during the listing may have passed a child to a parent that was listed already.
            if not living and set(others) <= set(before) and (others or self._is_alone()):
                return True
            for pid in living:
                try:
                    os.kill(pid, _signal.SIGKILL)
                except ProcessLookupError:
                    continue
            before = others
            os.sched_yield()
        return False

    def _is_alone(self) -> bool:
        return set(procfs.children(self._context.first_process)) <= {self._context.program, *self._context.siblings}


def _is_dead(pid: int) -> bool:
    fields = procfs.stat(pid)
    return not fields or (fields[0] == b"Z" and int(fields[17]) <= 1)

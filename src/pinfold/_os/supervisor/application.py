"""The supervisor's end of the control socket: it obeys the application, and ends the run when that goes."""

import _signal
import os
import select
import sys
import time

from pinfold._os import run_directory
from pinfold._os.control import (
    CLOSE,
    COUNT_PROCESSES,
    DENIED,
    DONE,
    ENDED,
    RESTART_CPU_COUNT,
    STARTED,
    SWEEP,
    Application,
)
from pinfold._os.job import Outcome, frame
from pinfold._os.linux import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._errors import Denial
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.limits.enforcement import Limits
    from pinfold._os.supervisor.loop import Loop

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_FOR_A_SWEEP = 2


def send_end(application: Application, outcome: Outcome, failure: str) -> None:
    _send(application.control, (ENDED, outcome.status, outcome.denial and outcome.denial.to_data(), failure))


def _send(control: int, message: tuple[object, ...]) -> None:
    try:
        os.write(control, frame(message))
    except OSError:
        pass  # The application has gone, which ends the run anyway.


class Orders:
    def __init__(
        self, application: Application, directory: str, loop: "Loop", tree: "ConfinedTree", limits: "Limits | None"
    ) -> None:
        self._control = application.control
        self._run_directory = directory
        self._loop = loop
        self._tree = tree
        self._limits = limits
        loop.watch(self._control, lambda events: self.obey())
        self._follow_application(application.pid)
        _send(self._control, (STARTED,))

    def report(self, denial: "Denial") -> None:
        """An application that is not reading must not stall us, so it gets only as many as its socket holds."""
        poll = select.poll()
        poll.register(self._control, select.POLLOUT)
        if poll.poll(0):
            _send(self._control, (DENIED, denial.to_data()))

    def _follow_application(self, pid: int) -> None:
        """The socket alone would not tell: a forked copy of the application keeps it open."""
        if sys.platform == "linux":
            from pinfold._os.linux.raw import syscall

            try:
                self._loop.watch(
                    syscall("pidfd_open", pid, 0), lambda events: self._loop.end(Outcome(-_signal.SIGKILL))
                )
                return
            except (OSError, KeyError):
                pass

        def look() -> None:
            try:
                os.kill(pid, 0)
            except OSError:
                self._loop.end(Outcome(-_signal.SIGKILL))
            self._loop.later(_SECONDS_BETWEEN_LOOKS, look)

        look()

    def obey(self) -> None:
        try:
            order = os.read(self._control, 1)
        except ConnectionError:
            order = b""
        if order == COUNT_PROCESSES:
            _send(self._control, (DONE, self._count_others()))
            return
        if order not in (SWEEP, RESTART_CPU_COUNT):
            self._loop.end(Outcome(0 if order == CLOSE else -_signal.SIGKILL))
            return
        if order == SWEEP:
            if not self._kill_strays():
                self._loop.end(Outcome(-_signal.SIGKILL))
                return
            run_directory.empty(self._run_directory + "/tmp")
            run_directory.empty(self._run_directory + "/shm")
            if self._limits:
                self._limits.restart_disk_count()
        if self._limits:
            self._limits.restart_cpu_count()
        _send(self._control, (DONE, 0))

    def _kill_strays(self) -> bool:
        """False if some process keeps ahead of us. Then only the end of the whole sandbox is a clean slate."""
        deadline = time.monotonic() + _SECONDS_FOR_A_SWEEP
        before: list[int] = []
        while time.monotonic() < deadline:
            others = [pid for pid in self._tree.members() if pid != self._tree.program]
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

    def _count_others(self) -> int:
        """The living processes besides the first. Too many rather than too few, if some come or go meanwhile."""
        before = self._tree.members()
        living = sum(pid != self._tree.program and not _is_dead(pid) for pid in before)
        return living if set(self._tree.members()) <= set(before) else sys.maxsize

    def _is_alone(self) -> bool:
        return set(procfs.children(self._tree.parent)) <= {self._tree.program, *self._tree.other_children}


def _is_dead(pid: int) -> bool:
    fields = procfs.stat(pid)
    return not fields or (fields[0] == b"Z" and int(fields[17]) <= 1)

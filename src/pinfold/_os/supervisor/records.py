"""Passes what happens in a run to its observers, from the supervisor's own handlers and from the Python layer's pipe.

Most runs have nothing to report, and every run pays for what this module loads. So all else is loaded at need.
"""

import _signal
import os

from pinfold._errors import SandBoxError
from pinfold._os.job import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._errors import Denial
    from pinfold._events import Event, Observer
    from pinfold._learn.summary import Summary
    from pinfold._os.job import Outcome, PreparedJob
    from pinfold._os.supervisor.loop import Loop
    from pinfold._policy import Policy
    from pinfold._policy.decisions.files import FileRules

_MAX_REMEMBERED = 100_000
# A run that one of these ended was stopped from outside, and has not failed for want of a file.
_STOPPED = (-_signal.SIGHUP, -_signal.SIGINT, -_signal.SIGKILL, -_signal.SIGPIPE, -_signal.SIGTERM)


class Records:
    def __init__(
        self, job: "PreparedJob", policy: "Policy", files: "FileRules", loop: "Loop", *, is_served: bool = True
    ) -> None:
        """A sandbox that `is_served` tells its application of refusals, and so ends without a summary of them."""
        self.on_kernel_denial: Callable[[Denial], None] = lambda denial: None
        self.sees_every_path = bool(job.audit_log or job.learn_file)
        self._policy = policy
        self._is_served = is_served
        self._is_python = os.path.basename(job.executable).startswith("python")
        self._summary: Summary | None = None
        self._observers: list[Observer] = []
        if job.audit_log:
            from pinfold._learn.audit import AuditLog

            self._observers.append(AuditLog(job.audit_log, policy))
        if job.learn_file:
            from pinfold._learn.learner import Learner

            self._observers.append(Learner(job.learn_file, policy, files, job.import_roots))
        self._seen: set[tuple[str, str, str, bool]] = set()
        self._unread = b""
        # Also open for writing, so that it never reads as closed between two reports.
        self._pipe = os.open(job.run_directory + "/reports", os.O_RDWR | os.O_NONBLOCK)
        loop.watch(self._pipe, lambda events: self._read_reports())

    def add(self, thread: int, action: str, target: str, detail: str, denial: "Denial | None", given: str = "") -> None:
        from pinfold._events import Event

        if denial is None and action == "read" and target.endswith(".py") and _is_script_of(thread, given):
            detail = "script"
        if denial is None and action != "list":  # The learner counts listings.
            access = action, target, detail, given.startswith("/")
            if access in self._seen:
                return
            if len(self._seen) < _MAX_REMEMBERED:
                self._seen.add(access)
        self._read_reports()  # What the Python layer said of this same access comes first.
        self._publish(Event(action, target, program_of(thread), denial, detail, "kernel", given))

    def close(self, outcome: "Outcome", saw_every_open: bool) -> bool:
        """Whether all was written."""
        is_written = True
        while self._read_reports():
            pass
        if outcome.status and not self._is_served:
            self._summarise(outcome, saw_every_open)
        for observer in self._observers:
            try:
                observer.close(outcome.status == 0)
            except (SandBoxError, OSError) as error:
                say(str(error))
                is_written = False
        return is_written

    def _summarise(self, outcome: "Outcome", saw_every_open: bool) -> None:
        from pinfold._policy.capabilities import capabilities_of

        has_other_cause = outcome.denial is not None or outcome.status in _STOPPED
        may_have_missed = capabilities_of(self._policy).has_kernel and not (saw_every_open or has_other_cause)
        if lines := self._started_summary().lines(may_have_missed=may_have_missed):
            say("\n".join(lines).removeprefix("pinfold: "))

    def _started_summary(self) -> "Summary":
        if self._summary is None:
            from pinfold._learn.summary import Summary

            self._summary = Summary(self._policy, is_python=self._is_python)
        return self._summary

    def _read_reports(self) -> bool:
        try:
            data = self._unread + os.read(self._pipe, 65536)
        except BlockingIOError:
            return False
        from pinfold._events import MAX_REPORT, decode

        *lines, rest = data.split(b"\n")
        self._unread = rest[:MAX_REPORT]
        for line in lines:
            if event := decode(line):
                self._publish(event)
        return True

    def _publish(self, event: "Event") -> None:
        if event.denial:
            from pinfold._learn.probes import is_harmless

            if is_harmless(event):
                return
            if event.layer == "kernel":
                self.on_kernel_denial(event.denial)
        if not self._is_served:
            self._started_summary().observe(event)
        for observer in self._observers:
            observer.observe(event)


def _is_script_of(thread: int, given: str) -> bool:
    """Whether a Python opens the file that it was started with, which it does without searching a directory."""
    from pinfold._os import python_command
    from pinfold._os.linux import procfs

    words = [os.fsdecode(word) for word in procfs.read(f"/proc/{thread}/cmdline").split(b"\0")[1:-1]]
    _, kind, script, _ = python_command.split(words)
    return kind == "script" and (given == script or given.endswith("/" + script))


def program_of(thread: int) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{thread}/exe"))
    except OSError:
        from pinfold._os.linux import procfs

        return os.fsdecode(procfs.read(f"/proc/{thread}/comm").strip())

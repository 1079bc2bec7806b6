"""Feeds the audit log and the learner, from the supervisor's own handlers and from the Python layer's pipe."""

import os

from pinfold import _events
from pinfold._errors import SandBoxError
from pinfold._os.job import say
from pinfold._os.linux import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._errors import Denial
    from pinfold._os.job import Outcome, PreparedJob
    from pinfold._os.supervisor.loop import Loop
    from pinfold._policy import Policy
    from pinfold._policy.decisions.files import FileRules

_MAX_REMEMBERED = 100_000


class Records:
    def __init__(self, job: "PreparedJob", policy: "Policy", files: "FileRules", loop: "Loop") -> None:
        self._observers: list[_events.Observer] = []
        self.sees_every_path = bool(job.audit_log or job.learn_file)
        if job.audit_log:
            from pinfold._learn import AuditLog

            self._observers.append(AuditLog(job.audit_log, policy))
        if job.learn_file:
            from pinfold._learn import Learner

            self._observers.append(Learner(job.learn_file, policy, files))
        self._seen: set[tuple[str, str, str]] = set()
        self._unread = b""
        # Also open for writing, so that it never reads as closed between two reports.
        self._pipe = os.open(job.run_directory + "/reports", os.O_RDWR | os.O_NONBLOCK)
        loop.watch(self._pipe, lambda events: self._read_reports())

    def add(self, thread: int, action: str, target: str, detail: str, denial: "Denial | None", given: str = "") -> None:
        if not self._observers:
            return
        if denial is None:
            if (action, target, detail) in self._seen:
                return
            if len(self._seen) < _MAX_REMEMBERED:
                self._seen.add((action, target, detail))
        self._read_reports()  # What the Python layer said of this same access comes first.
        try:
            who = os.path.basename(os.readlink(f"/proc/{thread}/exe"))
        except OSError:
            who = os.fsdecode(procfs.read(f"/proc/{thread}/comm").strip())
        self._publish(_events.Event(action, target, who, denial, detail, "kernel", given))

    def close(self, outcome: "Outcome", saw_every_open: bool) -> bool:
        """Whether all was written."""
        is_written = True
        while self._read_reports():
            pass
        for observer in self._observers:
            try:
                observer.close(outcome.status == 0)
            except (SandBoxError, OSError) as error:
                say(str(error))
                is_written = False
        return is_written

    def _read_reports(self) -> bool:
        try:
            data = self._unread + os.read(self._pipe, 65536)
        except BlockingIOError:
            return False
        *lines, rest = data.split(b"\n")
        self._unread = rest[: _events.MAX_REPORT]
        for line in lines:
            if event := _events.decode(line):
                self._publish(event)
        return True

    def _publish(self, event: _events.Event) -> None:
        for observer in self._observers:
            observer.observe(event)

"""The state that the parts of one supervisor share."""

import os

from pinfold._os.job import CANNOT_START, Job, Outcome
from pinfold._os.linux import procfs
from pinfold._os.supervisor.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from pinfold._errors import Denial
    from pinfold._os.linux.notify import Call
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.limits.enforcement import Limits
    from pinfold._os.supervisor.records import Records
    from pinfold._policy.decisions.files import FileRules


class Context:
    plan: "Plan"  # Under a kernel provider.

    def __init__(self, job: Job, files: "FileRules", folder: str, import_roots: "Sequence[str]") -> None:
        self.job = job
        self.policy = job.policy
        self.files = files
        self.folder = folder
        self.import_roots = import_roots
        self.loop = Loop()
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self.program = 0
        self.first_process = os.getpid()  # The parent of the program and of its orphans: we, or process 1.
        self.siblings: set[int] = set()  # Launchers of rightless sandboxes that we started for this one.
        self.limits: Limits | None = None
        self.limits_hit: dict[str, Denial] = {}
        self.records: Records | None = None
        self.outcome: Outcome | None = None
        self.at_close: list[Callable[[], None]] = []

    def members(self) -> list[int]:
        """The confined processes."""
        roots = [pid for pid in procfs.children(self.first_process) if pid not in self.siblings]
        return [*roots, *(pid for root in roots for pid in procfs.descendants(root))]

    def members_and_guests(self) -> list[int]:
        """With the confined processes of the siblings, which lie below each one's launcher and supervisor."""
        helpers = [pid for sibling in self.siblings for pid in procfs.children(sibling)]
        return [*self.members(), *(pid for helper in helpers for pid in procfs.descendants(helper))]

    def end(self, outcome: Outcome) -> None:
        self.outcome = self.outcome or outcome

    def allowed(self, call: "Call", action: str, target: str, detail: str = "") -> None:
        if self.records and self.policy.learning:
            self.records.add(call.thread, action, target, detail, None)

    def denied(self, call: "Call", denial: "Denial", number: int) -> OSError:
        """Records the denial, and returns the error for the handler to raise."""
        if self.records:
            self.records.add(call.thread, denial.action, denial.target, "", denial)
        return OSError(number, denial.reason)

    def close(self, outcome: Outcome) -> None:
        """After the last confined process has gone."""
        self.end(outcome)
        os.umask(self._umask)  # We took the program's for the calls that we performed.
        for action in self.at_close:
            action()
        if (
            self.program
            and self.records
            and not self.records.close(complete=outcome.status == 0)
            and outcome.status == 0
        ):
            self.outcome = Outcome(CANNOT_START)

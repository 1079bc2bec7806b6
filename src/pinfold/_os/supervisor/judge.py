"""The middle step of every handler: asks the rules about an operation, and records what came of it."""

import os

from pinfold._facts.answers import about_files
from pinfold._os.supervisor.records import program_of
from pinfold._policy.decisions import Allow, Deny

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._errors import Denial
    from pinfold._os.linux.notify import TrappedCall
    from pinfold._os.supervisor.asking.asker import Asker
    from pinfold._os.supervisor.records import Records
    from pinfold._policy.decisions import Fact, Operation, Rules

    Fetch = Callable[[Fact], object]


class Judge:
    def __init__(self, rules: "Rules", records: "Records", asker: "Asker | None" = None) -> None:
        self.rules = rules
        self.is_recording = records.sees_every_path
        self._records = records
        self.asker = asker

    def settle(
        self, call: "TrappedCall", operation: "Operation", fetch: "Fetch", *, who: str | None = None, spelling: str = ""
    ) -> Allow | Deny:
        """In a run that asks, this waits for the answer. `who` is given only for a request of the Python layer."""
        answer = self.rules.settle(operation, fetch)
        if self.asker and isinstance(answer, Deny) and not answer.fails_anyway:
            if not self._is_probe(call, answer.denial, who):
                answer = self.asker.reconsider(operation, fetch, answer, program_of(call.thread), spelling)
                # Before Linux 5.19, freezing the caller makes it start its call again. It must not be performed twice.
                call.confirm()
        return answer

    def admit(
        self, call: "TrappedCall", operation: "Operation", fetch: "Fetch" = about_files, spelling: str = ""
    ) -> Allow:
        """Raises the error that the call is to fail with, unless the operation is allowed."""
        answer = self.settle(call, operation, fetch, spelling=spelling)
        if isinstance(answer, Deny):
            self.record_denial(call, answer)
            raise OSError(answer.errno, answer.denial.reason)
        return answer

    def record_denial(self, call: "TrappedCall", answer: Deny) -> None:
        if not answer.fails_anyway and not _is_bytecode_write(answer.denial.action, answer.denial.target):
            denial = answer.denial
            detail = "flush" if self._may_be_flush(call, denial) else ""
            self._records.add(call.thread, denial.action, denial.target, detail, denial)

    def refusal(self, call: "TrappedCall", denial: "Denial", number: int) -> OSError:
        """For what no rule could allow. Records the denial, and returns the error for the handler to raise."""
        self._records.add(call.thread, denial.action, denial.target, "", denial)
        return OSError(number, denial.reason)

    def record_success(self, call: "TrappedCall", action: str, target: str, detail: str = "", given: str = "") -> None:
        """`given` is the path as the program wrote it, unless that was relative to a descriptor."""
        if self.rules.policy.learning or action == "exec":
            self._records.add(call.thread, action, target, detail, None, given)

    def _is_probe(self, call: "TrappedCall", denial: "Denial", who: str | None) -> bool:
        from pinfold._learn.probes import is_not_worth_asking

        is_open = who is None and call.name in ("open", "openat")
        if _is_bytecode_write(denial.action, denial.target) or (is_open and self._may_be_flush(call, denial)):
            return True
        may_be_libc = is_open and bool(call.arguments[1 if call.name == "open" else 2] & os.O_CLOEXEC)
        return is_not_worth_asking(denial, program_of(call.thread) if who is None else who, may_be_libc=may_be_libc)

    def _may_be_flush(self, call: "TrappedCall", denial: "Denial") -> bool:
        """Whether the directory of a writable file is opened as if it were a file. A listing asks for a directory."""
        if denial.action != "read" or call.name not in ("open", "openat"):
            return False
        if call.arguments[1 if call.name == "open" else 2] & os.O_DIRECTORY:
            return False
        return any(os.path.dirname(rule.value) == denial.target for rule in self.rules.policy.rules_for("expose-rw"))


def _is_bytecode_write(action: str, target: str) -> bool:
    """Python tries to cache bytecode beside every module, and does without."""
    if action != "write" or "/__pycache__" not in target:
        return False
    from pinfold._facts.local_modules import is_bytecode_cache

    return is_bytecode_cache(target)

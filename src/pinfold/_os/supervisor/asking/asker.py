"""Decides which refusals become questions, derives the rule for each, and adds it after a yes.

Confined code chooses only the operation. The rule comes from the policy's own refusal, passes through the parser, and
is tried out before anyone is asked: if the operation would be refused in spite of it, there is no question. Nor is
there one if the rule would grant more than it says. A yes adds the very grants that were tried out, so nothing that
changes on the disk during the question can widen them.
"""

import _signal
import os
import time

from pinfold._denial import with_remark, with_suggestion
from pinfold._errors import Denial, SandBoxError
from pinfold._facts import file_grants, programs
from pinfold._facts.answers import about_files
from pinfold._facts.links import resolve
from pinfold._facts.local_modules import is_bytecode_cache
from pinfold._facts.name_files import hosts_file_names
from pinfold._os.linux import landlock
from pinfold._os.supervisor.asking.freezing import frozen
from pinfold._policy import Policy, Rule
from pinfold._policy.decisions import Allow, Deny, Rules
from pinfold._policy.decisions.files import FileRules, Grant, is_within, lineage
from pinfold._policy.decisions.network_operations import Connect
from pinfold._policy.decisions.questions import NOT_ASKED, SECONDS_TO_ANSWER, not_during_a_run, outside_the_mounts
from pinfold._policy.language import call_table, keys
from pinfold._policy.language.syntax import Mistake
from pinfold._session import save_seconds_asking

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Protocol

    from pinfold._os.job import PreparedJob
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.loop import Loop
    from pinfold._policy.decisions import Fact, Operation
    from pinfold._session import Session

    class Voice(Protocol):
        def ask(self, question: "Question") -> bool | None:
            """None if nobody answered."""

        def is_new_run(self) -> bool:
            """Whether the application has begun another run since this was last called."""

        def tell_of_flood(self, reason: str) -> None: ...


MAX_QUESTIONS, MAX_REFUSALS_IN_A_ROW = 200, 10
MAX_LENGTH = 400  # Of a target or a rule. A longer one could push the start of the question off the screen.
_KEYS = ("expose-ro", "expose-rw", "exec", "net", "http", "python-import", "python-api")


class Question:
    def __init__(self, denial: Denial, rule: Rule, policy: Policy, program: str) -> None:
        self.denial = denial
        self.rule = rule
        self.policy = policy  # With the rule.
        self.program = program  # The name of the executable that was refused.
        self.deadline = time.monotonic() + SECONDS_TO_ANSWER


class _NotAsked(Exception):
    """Its text, if any, is added to the reason of the refusal."""


class Asker:
    def __init__(
        self, job: "PreparedJob", session: "Session", plan: "Plan", loop: "Loop", tree: "ConfinedTree", voice: "Voice"
    ) -> None:
        self._job = job
        self._session = session
        self._rules = session.rules  # Every handler has this same object.
        self._plan = plan
        self._loop = loop
        self._tree = tree
        self._voice = voice
        self._refused: set[object] = set()
        self._seconds_asking = 0.0
        self.granted: list[Rule] = []
        self._begin_run()

    def _begin_run(self) -> None:
        """Each has its own allowance of questions."""
        self._unanswered: set[object] = set()
        self._questions = self._refusals_in_a_row = 0

    def reconsider(
        self, operation: "Operation", fetch: "Callable[[Fact], object]", refusal: Deny, program: str, spelling: str = ""
    ) -> Allow | Deny:
        """`spelling` is what the code called a program or a host. A rule uses it only if it means the same here."""
        if self._voice.is_new_run():
            self._begin_run()
        answer: Allow | Deny = refusal
        while isinstance(answer, Deny) and not answer.fails_anyway:  # A rename may need a rule for each of its paths.
            denial = answer.denial
            try:
                denial = self._with_rule(denial, operation, spelling)
                rule, widened = self._try_out(denial, operation, fetch)
                self._ask(Question(denial, rule, widened.policy, program))
            except _NotAsked as why:
                if str(why):
                    answer.denial = with_remark(denial, f"{NOT_ASKED}{why}")
                break
            self._adopt(rule, widened)
            answer = self._rules.settle(operation, fetch)
        return answer

    def refusal_after_asking(self, operation: "Operation", program: str) -> Deny | None:
        """For what needs no facts, and has come on a socket: a query for a name, or an HTTP request."""
        answer = self._rules.settle(operation, about_files)
        if isinstance(answer, Deny):
            answer = self.reconsider(operation, about_files, answer, program)
        return answer if isinstance(answer, Deny) else None

    def _with_rule(self, denial: Denial, operation: "Operation", spelling: str) -> Denial:
        """The refusal, with the rule as `learn` would write it for its suggestion."""
        if not _is_open_to_question(denial) or (denial.action == "exec" and _denies_programs(self._rules.policy)):
            raise _NotAsked
        suggestion = denial.suggestion
        if denial.action == "exec" and (name := programs.bare_name(denial.target, [spelling])):
            suggestion = f"exec={name}"
        elif isinstance(operation, Connect) and spelling in hosts_file_names(operation.address):
            suggestion = suggestion.replace(f"|{operation.address}|", f"|{spelling}|")
        if {suggestion, (denial.action, denial.target)} & (self._refused | self._unanswered):
            raise _NotAsked
        return with_suggestion(denial, suggestion)

    def _try_out(self, denial: Denial, operation: "Operation", fetch: "Callable[[Fact], object]") -> tuple[Rule, Rules]:
        policy, files = self._rules.policy, self._rules.files
        if denial.target.startswith("/") and _is_ignored(denial.target, files):
            raise _NotAsked
        if self._questions >= MAX_QUESTIONS or self._refusals_in_a_row >= MAX_REFUSALS_IN_A_ROW:
            raise _NotAsked("there have been too many questions")
        if max(len(denial.target), len(denial.suggestion)) > MAX_LENGTH:
            raise _NotAsked("it is too long to show")
        key, _, field = denial.suggestion.partition("=")
        try:
            (rule,) = keys.Line(key, field, "granted in this run", policy.directory, "", {"HOME": files.home}).rules()
        except (Mistake, ValueError):
            raise _NotAsked("no rule can name it") from None
        if obstacle := self._obstacle(rule, denial.target):
            raise _NotAsked(not_during_a_run(obstacle))
        wider = Policy(rules=(*policy.rules, rule), directory=policy.directory, sources=policy.sources)
        widened = Rules(wider, file_grants.widen(files, rule, self._job.import_roots), self._rules.shown)
        if excess := self._excess(rule, denial.target, widened.files.grants[len(files.grants) :]):
            raise _NotAsked(not_during_a_run(excess))
        after = widened.settle(operation, fetch)
        if isinstance(after, Deny) and (not _is_open_to_question(after.denial) or after.denial.target == denial.target):
            raise _NotAsked
        return rule, widened

    def _obstacle(self, rule: Rule, target: str) -> str:
        """What was fixed at the start of the run, and stands in the way of this rule."""
        plan, policy = self._plan, self._rules.policy
        if rule.key not in _KEYS:
            return f"{rule.key} rules are read at the start"
        if rule.key == "net" and rule.parsed[1] == "udp" and not plan.allows_udp:
            return "UDP sockets exist only if the policy had a udp rule at the start"
        if not target.startswith("/"):
            return ""
        if obstacle := self.obstacle_at(rule.value if rule.value.startswith("/") else target):
            return obstacle
        if rule.key == "exec":
            if policy.allows_system_programs:
                return "the first exec rule would take the system's programs away"
            for path in (target, *map(resolve, programs.interpreters(target))):
                if self.obstacle_at(path) or not plan.landlock_allows(path, landlock.READ_FILE):
                    return "the kernel starts only the system's programs, and files that were readable at the start"
        return ""

    def _excess(self, rule: Rule, target: str, added: "tuple[Grant, ...]") -> str:
        """What the rule would grant without saying so."""
        files = self._rules.files
        if rule.key.startswith("expose-"):
            if any(map(files.as_run_directory, lineage(target))):
                return "it lies in the run directory of a sandbox"
            return "a rule for a link would grant what it leads to" if added[0].path != rule.value else ""
        unread = [grant.path for grant in added if grant.access != "list" and files.deny_read(grant.path)]
        if rule.key == "python-import":  # `ignore` does not hide the sources of an allowed module.
            is_ignored = any(_is_ignored(path, files) and not is_bytecode_cache(path) for path in unread)
            return "an ignore rule hides one of the module's files" if is_ignored else ""
        if rule.key == "exec" and not files.deny_write(target):  # The code may have written what it refers to.
            if not all(self._plan.landlock_allows(path, landlock.READ_FILE) for path in unread):
                return "the program would bring files with it that were not readable at the start"
        return ""

    def obstacle_at(self, path: str) -> str:
        """It looks at nothing but the path's text, so it tells confined code nothing about the host."""
        if is_within(path, "/proc"):
            return "the supervisor opens nothing in /proc for a program"
        if not any(is_within(path, tree) for tree in self._rules.shown):
            return outside_the_mounts(self._rules.policy.provider)
        return ""

    def _ask(self, question: Question) -> None:
        """Returns only after a yes."""
        self._questions += 1
        alarm = _signal.setitimer(_signal.ITIMER_REAL, 0)
        answer, obstacle = None, ""
        try:
            with frozen(self._tree):
                started = time.monotonic()  # The time that it took to stop the code was the code's own.
                try:
                    answer = self._voice.ask(question)
                finally:
                    self._leave_uncounted(time.monotonic() - started)
        except (OSError, SandBoxError) as error:
            obstacle = str(error)
        finally:
            _signal.setitimer(_signal.ITIMER_REAL, *alarm)
        self._refusals_in_a_row = 0 if answer else self._refusals_in_a_row + 1
        if self._refusals_in_a_row == MAX_REFUSALS_IN_A_ROW:
            self._voice.tell_of_flood(f"{MAX_REFUSALS_IN_A_ROW} questions in a row got no yes")
        elif self._questions == MAX_QUESTIONS:
            self._voice.tell_of_flood(f"there have been {MAX_QUESTIONS} questions")
        if not answer:
            denial = question.denial
            remembered = self._unanswered if answer is None else self._refused
            remembered |= {denial.suggestion, (denial.action, denial.target)}
            raise _NotAsked(obstacle)

    def _leave_uncounted(self, seconds: float) -> None:
        self._seconds_asking += seconds
        self._loop.put_off(seconds)
        save_seconds_asking(self._job.run_directory, self._seconds_asking)

    def _adopt(self, rule: Rule, widened: Rules) -> None:
        files = widened.files
        if rule.key.startswith("expose-"):
            file_grants.find_foldable(files)
        self.granted.append(rule)
        self._rules.policy = self._session.policy = widened.policy
        self._rules.files = self._session.files = files
        self._session.save()  # For the Python layer of every confined process.


def _is_open_to_question(denial: Denial) -> bool:
    """Of the rules that refuse, only `expose-ro` may be outweighed: it grants reading, and forbids nothing."""
    if denial.action == "exec" and not (os.access(denial.target, os.X_OK) and os.path.isfile(denial.target)):
        return False
    return bool(denial.suggestion) and (not denial.rule or denial.action == "write")


def _denies_programs(policy: Policy) -> bool:
    """Whether DENY rules cover every call that starts one. A native `execve` then gets no question either."""
    return all((denial := policy.deny_call(name)) and denial.rule for name in call_table.PROGRAM_STARTERS)


def _is_ignored(path: str, files: FileRules) -> bool:
    """`ignore=` hides only below exposed paths. A rule for a file in an ignored directory would slip beneath it."""
    if not files.has_ignores:
        return False
    directory = files.directory
    for root in (directory if is_within(path, directory) else "/", path):
        exposed = Grant(root, "read", "directory", rule=files.ignores[0])
        if FileRules([exposed], files.ignores, {}, {}, directory).is_hidden(path):
            return True
    return False

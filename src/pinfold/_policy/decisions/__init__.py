"""What a policy allows. Each operation is decided here, once, for every layer.

The supervisor, the Python layer, `explain` and the learner each describe a whole operation, such as
`Rename(old, new)`, and call `Rules.decide(operation, facts)`. The answer is one of three:

    Allow   go ahead
    Deny    refuse, with this explanation and this error number
    Need    the answer depends on a fact: fetch it, add it to `facts`, and ask again

Nothing here does I/O. So a caller differs from the others only in how it fetches a fact and what it does with the
answer, and the same facts always give the same answer. A caller never combines rules itself.

`file_operations` and `network_operations` hold the operations and their facts. They rest on `files` and `network`,
which say what the rules make of a single path or address.
"""

from pinfold._policy.decisions.files import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, Protocol

    from pinfold._errors import Denial
    from pinfold._policy import Policy, Rule
    from pinfold._policy.decisions.files import FileRules

    class Operation(Protocol):
        def judge(self, rules: "Rules", facts: "Facts") -> "Allow | Deny": ...


class Allow:
    __slots__ = ("is_own", "names", "rule")

    def __init__(self, rule: "Rule | None" = None, names: "Sequence[str]" = (), is_own: bool = False) -> None:
        self.rule = rule  # The `net` rule that allows it.
        self.names = names  # The host names that stand for the address, the latest first.
        self.is_own = is_own  # It reaches the sandbox's own listener, which needs no rule.


class Deny:
    __slots__ = ("denial", "errno", "fails_anyway", "is_hidden")

    def __init__(self, denial: "Denial", errno: int, *, is_hidden: bool = False, fails_anyway: bool = False) -> None:
        self.denial = denial
        self.errno = errno  # It tells the program no more about the path than the program can see.
        self.is_hidden = is_hidden  # By `ignore=`.
        self.fails_anyway = fails_anyway  # It would fail without the sandbox too, so there is nothing to report.


class Fact:
    """A question about the host. Two with the same type and fields are the same question."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class Need(Exception):
    """An exception only so that it can leave a decision from any depth. `decide` returns it."""

    def __init__(self, fact: Fact) -> None:
        self.fact = fact


class Facts(dict[Fact, "Any"]):
    """The answers that the caller has fetched for one operation."""

    def __missing__(self, fact: Fact) -> "Any":
        raise Need(fact)


ALLOW = Allow()


class Rules:
    """A policy, placed on one host."""

    def __init__(self, policy: "Policy", files: "FileRules", shown: "Sequence[str]" = ("/",)) -> None:
        """`shown` are the trees of the host that exist for the program: all of it, but for a mount namespace."""
        self.policy = policy
        self.files = files
        self.shown = shown

    def decide(self, operation: "Operation", facts: Facts) -> Allow | Deny | Need:
        try:
            return operation.judge(self, facts)
        except Need as need:
            return need.with_traceback(None)

    def settle(self, operation: "Operation", fetch: "Callable[[Fact], object]") -> Allow | Deny:
        """Decide, fetching each fact as it is needed."""
        facts = Facts()
        while isinstance(answer := self.decide(operation, facts), Need):
            facts[answer.fact] = fetch(answer.fact)
        return answer

    def shows(self, path: str) -> bool:
        """Whether the program can see if the path exists. The directories that lead to a shown tree exist too."""
        return any(is_within(path, tree) or is_within(tree, path) for tree in self.shown) or is_within(
            self.files.directory, path
        )

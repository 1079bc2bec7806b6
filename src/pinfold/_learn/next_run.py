"""Asks the decisions what the next run would be refused, with the facts that the learning run has left."""

from collections.abc import Callable, Sequence

from pinfold._facts import between_runs
from pinfold._learn.observations import Access
from pinfold._policy.decisions import Deny, Rules
from pinfold._policy.decisions import file_operations as files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy.decisions import Operation

# What a write was, by the detail of its event. Any other is an open for writing, or a change of the mode or times.
_WRITES: "dict[str, Callable[[str], Operation]]" = {
    "mkdir": files.MakeDirectory,
    "remove": files.Change,
    "link": files.Change,
}


def refusal(rules: Rules, operation: "Operation", names: Sequence[str] = ()) -> Deny | None:
    """`names` are those by which the run found the operation's address. Nothing is looked up again."""
    answer = rules.settle(operation, lambda fact: between_runs.fetch(fact, names))
    return answer if isinstance(answer, Deny) else None


def refuses_write(rules: Rules, path: str, access: Access) -> bool:
    return any(
        refusal(rules, _WRITES[detail](path) if detail in _WRITES else files.Open(path, writes=True))
        for detail in set(access.details)
    )

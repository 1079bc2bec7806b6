"""The last words of a run that failed: the refusals that it has not shown.

A library may catch a refusal and fail later with an error of its own, and native code and other programs say no more
than "Permission denied". Every field here may be text that confined code chose, so each is cut and escaped, and only a
bounded number are kept.
"""

from pinfold._errors import Denial, printable
from pinfold._events import Event, remedy_of, stream_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy import Policy

MAX_LISTED = 5
_MAX_KEPT = 200
_MAX_FIELD = 300
_HOW_TO_SEE = "run it again with --audit-log /dev/stderr"


class Summary:
    def __init__(self, policy: "Policy", *, is_python: bool = True) -> None:
        self._policy = policy
        self._suspect = "native code or a child" if is_python else "the command"
        self._refusals: dict[str, Event] = {}  # By remedy, in the order of their last occurrence.
        self._has_dropped = False
        self._shown: set[str] = set()
        self._has_foreign_code = not (is_python and policy.python_layer)  # That layer is what reports native code.

    def observe(self, event: Event) -> None:
        if event.denial is None:
            self._has_foreign_code |= event.action in ("native", "exec")
            if event.action == "shown" and len(self._shown) < _MAX_KEPT and self._reaches_the_user(event.detail):
                self._shown.add(event.target)
        elif event.denial.action != "limit":  # The supervisor names those by itself.
            remedy = remedy_of(event.denial)
            self._refusals[remedy] = self._refusals.pop(remedy, event)
            if len(self._refusals) > _MAX_KEPT:
                del self._refusals[next(iter(self._refusals))]
                self._has_dropped = True

    def lines(self, *, may_have_missed: bool) -> list[str]:
        """`may_have_missed` says that the kernel decided some opens alone, so that nobody saw it refuse them."""
        unshown = [event for remedy, event in self._refusals.items() if remedy not in self._shown]
        lines = self._list(unshown) if unshown else []
        is_explained = len(unshown) < len(self._refusals)
        if may_have_missed and self._has_foreign_code and not is_explained:
            lines.append(f"pinfold: {self._suspect} may have been refused a file; to find out, {_HOW_TO_SEE}")
        return lines

    def _reaches_the_user(self, stream: str) -> bool:
        """Not so a child's traceback that its parent captured. Under limit-output we carry the stream ourselves."""
        return stream == stream_of(2) or self._policy.rule_for("limit-output") is not None

    def _list(self, events: list[Event]) -> list[str]:
        from pinfold._learn.redaction import Redactor

        without_secrets = Redactor(self._policy)
        lines = ["pinfold: before it failed, the run was refused this:"]
        for event in events[-MAX_LISTED:]:  # The last ones are the likeliest cause.
            assert event.denial
            who, *fields = (_cut(without_secrets(field)) for field in (event.who, *event.denial.to_data()))
            first, *advice = str(Denial(*fields)).split("\n")
            lines += [f"  {line}" for line in (first + f" ({printable(who)})" * bool(who), *advice)]
        if len(events) > MAX_LISTED:
            count = f"{'over ' * self._has_dropped}{len(events) - MAX_LISTED}"
            lines.append(f"  and {count} more before that; to see them all, {_HOW_TO_SEE}")
        return lines


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_FIELD else f"{text[: _MAX_FIELD // 2]}...{text[-_MAX_FIELD // 2 :]}"

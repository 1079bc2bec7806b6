"""The last words of a run that failed: the refusals that it has not shown.

A library may catch a refusal and fail later with an error of its own, and native code and other programs say no more
than "Permission denied". Every field here may be text that confined code chose, so each is cut and escaped, and only a
bounded number are kept.
"""

from pinfold._errors import Denial, printable
from pinfold._events import Event, remedy_of

MAX_LISTED = 5
_MAX_KEPT = 200
_MAX_FIELD = 300
_HOW_TO_SEE = "run it again with --audit-log /dev/stderr"


class Summary:
    def __init__(self) -> None:
        self._refusals: dict[str, Event] = {}  # By remedy, in the order of their last occurrence.
        self._has_dropped = False
        self._shown: dict[tuple[str, str], None] = {}  # Each remedy with the stream that it went to.
        self._has_foreign_code = False

    def observe(self, event: Event) -> None:
        if event.denial is None:
            self._has_foreign_code |= event.action in ("native", "exec")
            if event.action == "shown" and len(self._shown) < _MAX_KEPT:
                self._shown[event.target, event.detail] = None
        elif event.denial.action != "limit":  # The supervisor names those by itself.
            remedy = remedy_of(event.denial)
            self._refusals[remedy] = self._refusals.pop(remedy, event)
            if len(self._refusals) > _MAX_KEPT:
                del self._refusals[next(iter(self._refusals))]
                self._has_dropped = True

    def lines(self, stream: str, *, saw_every_open: bool, saw_python_layer: bool) -> list[str]:
        """`stream` is the program's standard error, as `stream_of` gives it."""
        unshown = [event for remedy, event in self._refusals.items() if (remedy, stream) not in self._shown]
        lines = ["the run failed, and the policy had refused this:"] if unshown else []
        # The last ones are the likeliest cause.
        for event in unshown[-MAX_LISTED:]:
            assert event.denial
            first, *advice = str(Denial(*map(_cut, event.denial.to_data()))).split("\n")
            lines += [f"  {first}" + f" ({printable(_cut(event.who))})" * bool(event.who), *(f"  {a}" for a in advice)]
        if len(unshown) > MAX_LISTED:
            count = f"{'over ' * self._has_dropped}{len(unshown) - MAX_LISTED}"
            lines.append(f"  and {count} more before that; to see them all, {_HOW_TO_SEE}")
        is_explained = len(unshown) < len(self._refusals)
        if not saw_every_open and (self._has_foreign_code or not saw_python_layer) and not is_explained:
            lines.append(f"the kernel may have refused files to native code or a child; to see which, {_HOW_TO_SEE}")
        return [line if line.startswith(" ") else f"pinfold: {line}" for line in lines]


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_FIELD else f"{text[: _MAX_FIELD // 2]}...{text[-_MAX_FIELD // 2 :]}"

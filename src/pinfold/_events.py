"""What happened in a sandbox, and its form on the pipe from the Python layer to the supervisor.

Confined code can write anything to that pipe, so a report is only ever text for a log or a learner, never a decision.
"""

from pinfold._errors import Denial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    class Observer(Protocol):
        def observe(self, event: "Event") -> None: ...

        def close(self, complete: bool) -> None: ...


# A pipe keeps writes of this size whole, however many processes report at once.
MAX_REPORT = 4096
_SEPARATOR = b"\t"


class Event:
    __slots__ = ("action", "denial", "detail", "layer", "target", "who")

    def __init__(
        self,
        action: str,
        target: str,
        who: str = "",
        denial: Denial | None = None,
        detail: str = "",
        layer: str = "python",
    ) -> None:
        self.action = action
        self.target = target
        self.who = who
        self.denial = denial
        self.detail = detail
        self.layer = layer

    def __repr__(self) -> str:
        return f"Event({', '.join(f'{name}={getattr(self, name)!r}' for name in self.__slots__)})"


def encode(event: Event) -> bytes:
    """One line. A denial that is too long is cut; an access is dropped, because half a path must not be learned."""
    fields = [event.action, event.target, event.who, event.detail, *(event.denial.to_data() if event.denial else ())]
    while True:
        line = _SEPARATOR.join(_escape(field) for field in fields) + b"\n"
        if len(line) <= MAX_REPORT:
            return line
        if not event.denial:
            return b""
        longest = max(range(len(fields)), key=lambda index: len(fields[index]))
        fields[longest] = fields[longest][: min(len(fields[longest]) // 2, MAX_REPORT)] + "..."


def decode(line: bytes) -> Event | None:
    """None for anything that `encode` could not have written."""
    parts = line.split(_SEPARATOR)
    if len(line) >= MAX_REPORT or len(parts) not in (4, 10):
        return None
    try:
        action, target, who, detail, *denial = [_unescape(part) for part in parts]
    except UnicodeDecodeError:
        return None
    return Event(action, target, who, Denial(*denial) if denial else None, detail)


def _escape(field: str) -> bytes:
    return field.encode("utf-8", "surrogatepass").replace(b"%", b"%p").replace(b"\t", b"%t").replace(b"\n", b"%n")


def _unescape(part: bytes) -> str:
    return part.replace(b"%n", b"\n").replace(b"%t", b"\t").replace(b"%p", b"%").decode("utf-8", "surrogatepass")

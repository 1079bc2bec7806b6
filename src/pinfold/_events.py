"""What happened in a sandbox, and its form on the pipe from the Python layer to the supervisor.

An event with a `denial` is a refusal. Any other event is one of these:

    read, list, write, exec, socket     while learning: an access to the resolved path in `target`; `detail` says how
    look                                while learning: a `stat` or the like; `detail` is "chdir" for that call
    connect, listen, lookup             while learning: "PROTOCOL|ADDRESS|PORT", or a host name
    env, import, call, eval             while learning: a name, or a rule of the eval layer
    http                                while learning: a URL that the gateway passed on; `detail` is the method
    ask                                 the gateway wants a question asked; on the Python layer's pipe it means nothing
    shown                               a refusal was printed in a traceback, so a summary need not repeat it
    native                              native code that may open files by itself was loaded

Confined code can write anything to the pipe, so a report is only ever text for a log or a learner, never a decision.
"""

import os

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
    __slots__ = ("action", "denial", "detail", "given", "layer", "target", "who")

    def __init__(
        self,
        action: str,
        target: str,
        who: str = "",
        denial: Denial | None = None,
        detail: str = "",
        layer: str = "python",
        given: str = "",
    ) -> None:
        """`given` is the path as the program wrote it, unless it was relative to a descriptor."""
        self.action = action
        self.target = target
        self.who = who
        self.denial = denial
        self.detail = detail
        self.layer = layer
        self.given = given

    def __repr__(self) -> str:
        return f"Event({', '.join(f'{name}={getattr(self, name)!r}' for name in self.__slots__)})"


def shown(denial: Denial) -> Event:
    """The event for a refusal that this process prints on its standard error."""
    return Event("shown", remedy_of(denial), detail=stream_of(2))


def remedy_of(denial: Denial) -> str:
    """The same for two refusals that a reader would mend in the same way, however each spells its target."""
    return (denial.suggestion or denial.reason)[: MAX_REPORT // 8]


def stream_of(descriptor: int) -> str:
    """The same in two processes whose descriptors lead to the same pipe, file or terminal."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"


def encode(event: Event) -> bytes:
    """One line. A denial that is too long is cut; an access is dropped, because half a path must not be learned."""
    fields = [event.action, event.target, event.who, event.detail, event.given]
    fields += event.denial.to_data() if event.denial else ()
    while True:
        line = _SEPARATOR.join(_escape(field) for field in fields) + b"\n"
        if len(line) <= MAX_REPORT:
            return line
        if fields[4]:
            fields[4] = ""  # An event can do without `given`.
            continue
        if not event.denial:
            return b""
        longest = max(range(len(fields)), key=lambda index: len(fields[index]))
        fields[longest] = fields[longest][: min(len(fields[longest]) // 2, MAX_REPORT)] + "..."


def decode(line: bytes) -> Event | None:
    """None for anything that `encode` could not have written."""
    parts = line.split(_SEPARATOR)
    if len(line) >= MAX_REPORT or len(parts) not in (5, 11):
        return None
    try:
        action, target, who, detail, given, *denial = [_unescape(part) for part in parts]
    except UnicodeDecodeError:
        return None
    return Event(action, target, who, Denial(*denial) if denial else None, detail, given=given)


def _escape(field: str) -> bytes:
    return field.encode("utf-8", "surrogatepass").replace(b"%", b"%p").replace(b"\t", b"%t").replace(b"\n", b"%n")


def _unescape(part: bytes) -> str:
    return part.replace(b"%n", b"\n").replace(b"%t", b"\t").replace(b"%p", b"%").decode("utf-8", "surrogatepass")

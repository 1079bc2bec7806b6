"""Telling others what the guards saw: the supervisor's observers, and listeners in this process."""

import sys

from pinfold._events import Event, shown
from pinfold._python import callers
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._errors import Denial

_MAX_REMEMBERED = 100_000
_MAX_WARNINGS = 5

_listeners: "list[Callable[[Denial], object]]" = []
_learned: set[tuple[str, str, str, str]] = set()
_warned: set[str] = set()


def listen(callback: "Callable[[Denial], object]") -> "Callable[[], None]":
    """Call `callback(denial)` for each denial in this process, caught or not. Returns a function that stops it."""
    _listeners.append(callback)
    return lambda: _listeners.remove(callback)


def record(denial: "Denial", target: str = "") -> "Denial":
    """Report a denial, and return it for raising. `target` is the event's, where it differs from the denial's."""
    for callback in tuple(_listeners):
        callback(denial)
    report(Event(denial.action, target or denial.target, callers.who(), denial))
    return denial


def add_other(error: BaseException, denial: "Denial") -> None:
    """Name a rule of another key that the refused call needs too. A suggestion is always one line of a policy."""
    error.add_note(str(record(denial)))
    vars(error)["other_denial"] = denial


def warn(consequence: str, denial: "Denial") -> None:
    """Print a refusal that would otherwise pass for an empty result."""
    if denial.suggestion not in _warned and len(_warned) < _MAX_WARNINGS and sys.stderr:
        _warned.add(denial.suggestion)
        first, newline, advice = str(denial).partition("\n")
        print(f"pinfold: warning: {first}, and {consequence}{newline}{advice}", file=sys.stderr)
        mark_shown(denial)


def mark_shown(denial: "Denial") -> None:
    """Keep a refusal that is being printed out of the summary at the end of a failed run."""
    if sys.stderr is sys.__stderr__:
        report(shown(denial))


def learn(action: str, target: str, detail: str = "", given: str = "", *, every_time: bool = False) -> None:
    """Report an allowed access of a learning run, once."""
    if every_time or (action, target, detail, given) not in _learned:
        if len(_learned) >= _MAX_REMEMBERED:
            _learned.clear()
        _learned.add((action, target, detail, given))
        report(Event(action, target, callers.who(), None, detail, given=given))


def report(event: Event) -> None:
    if session := current():
        session.report(event)

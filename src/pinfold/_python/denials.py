"""Telling others what the guards saw: the supervisor's observers, and listeners in this process."""

from pinfold._events import Event
from pinfold._python import callers
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._errors import Denial

_MAX_REMEMBERED = 100_000

_listeners: "list[Callable[[Denial], object]]" = []
_learned: set[tuple[str, str, str, str]] = set()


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


def learn(action: str, target: str, detail: str = "", given: str = "") -> None:
    """Report an allowed access of a learning run, once."""
    if (action, target, detail, given) not in _learned:
        if len(_learned) >= _MAX_REMEMBERED:
            _learned.clear()
        _learned.add((action, target, detail, given))
        report(Event(action, target, callers.who(), None, detail, given=given))


def report(event: Event) -> None:
    if session := current():
        session.report(event)

"""Telling others what the guards saw: the supervisor's observers, and listeners in this process."""

from pinfold._python import callers
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._errors import Denial

_MAX_REMEMBERED = 100_000

_listeners: "list[Callable[[Denial], object]]" = []
_learned: set[tuple[str, str, str]] = set()


def listen(callback: "Callable[[Denial], object]") -> "Callable[[], None]":
    """Call `callback(denial)` for each denial in this process, caught or not. Returns a function that stops it."""
    _listeners.append(callback)
    return lambda: _listeners.remove(callback)


def record(denial: "Denial", target: str = "") -> "Denial":
    """Report a denial, and return it for raising. `target` is the event's, where it differs from the denial's."""
    for callback in tuple(_listeners):
        callback(denial)
    _report(denial.action, target or denial.target, denial, "")
    return denial


def learn(action: str, target: str, detail: str = "") -> None:
    """Report an allowed access of a learning run, once."""
    if (action, target, detail) not in _learned:
        if len(_learned) >= _MAX_REMEMBERED:
            _learned.clear()
        _learned.add((action, target, detail))
        _report(action, target, None, detail)


def _report(action: str, target: str, denial: "Denial | None", detail: str) -> None:
    session = current()
    if session and session.watched:
        from pinfold._events import Event

        session.report(Event(action, target, callers.who(), denial, detail))

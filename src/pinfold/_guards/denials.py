"""Telling others what the guards saw: the supervisor's observers, and listeners in this process."""

from pinfold._guards import callers
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from pinfold._errors import Denial

    Error = TypeVar("Error", bound=OSError)

_MAX_REMEMBERED = 100_000

_listeners: "list[Callable[[Denial], object]]" = []
_learned: set[tuple[str, str, str]] = set()
_combined: dict[tuple[type, type], type] = {}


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


def either(first: "type[Error]", second: type[OSError], denial: "Denial") -> "Error":
    """An exception that looks like `first` and is also caught as `second`, where plain Python might raise either."""
    if (first, second) not in _combined:

        def reduce(error: BaseException) -> object:
            return first, (vars(error)["denial"],), vars(error)

        members = {"__module__": first.__module__, "__reduce__": reduce}
        _combined[first, second] = type(first.__name__, (first, second), members)
    error: Error = _combined[first, second](denial)
    return error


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

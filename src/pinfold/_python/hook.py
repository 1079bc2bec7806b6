"""The one audit hook. CPython calls it for every event, `id()` included, so its first line is all that most cost."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Handler = Callable[[tuple[Any, ...]], object]

_handlers: "dict[str, tuple[Handler, ...]]" = {}


def on(event: str, handler: "Handler") -> None:
    """Call `handler(arguments)` for each such audit event. It refuses by raising."""
    _handlers[event] = (*_handlers.get(event, ()), handler)


def replace(event: str, handler: "Handler") -> None:
    """Make this the event's only handler, in one step, so that no thread's event goes unjudged."""
    _handlers[event] = (handler,)


def off(event: str, handler: "Handler") -> None:
    others = tuple(other for other in _handlers.pop(event, ()) if other != handler)
    if others:
        _handlers[event] = others


def hide_frames(error: BaseException) -> None:
    """Drop Pinfold's leading frames from a traceback. Follow it with a bare `raise`, which adds none."""
    entry = error.__traceback__
    while entry and str(entry.tb_frame.f_globals.get("__name__")).startswith("pinfold."):
        entry = entry.tb_next
    error.__traceback__ = entry


def install() -> None:
    handlers, hide = _handlers, hide_frames  # Module globals are cleared at exit, while events still arrive.

    def hook(event: str, arguments: "tuple[Any, ...]") -> None:
        if event in handlers:
            try:
                for handler in handlers.get(event, ()):
                    handler(arguments)
            except BaseException as error:
                hide(error)
                raise

    sys.addaudithook(hook)

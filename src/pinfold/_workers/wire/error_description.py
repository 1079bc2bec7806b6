"""Turns an exception into data, from which `error_rebuilding` makes a new one in another process."""

import contextlib
import os
from collections.abc import Callable

from pinfold._errors import Denial, SandBoxError, sandbox_denials
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_rebuilding import MAX_LINEAGE, Description, instantiate, slots_of

_PINFOLD = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + "/"
_MAX_TEXT = 100_000  # Characters of a message or a traceback.


def outline(error: BaseException, redact: Callable[[str], str] = lambda text: text) -> Description:
    """Only the class and the message. That is redacted before it is cut, which could leave half of a secret."""
    try:
        message = str(error)
    except Exception:
        message = "<the exception cannot be printed>"
    lineage = [(str(cls.__module__), cls.__qualname__) for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    return {"lineage": lineage[-MAX_LINEAGE:], "message": _cut(redact(message))}


def describe(error: BaseException, *, with_traceback: bool = True) -> Description:
    description = outline(error)
    attributes = {name: getattr(error, name, None) for name in slots_of(type(error))} | vars(error)
    description |= {
        "args": error.args if _is_data(error.args) else None,
        "attributes": {name: value for name, value in attributes.items() if _is_data(value)},
        "denied": sandbox_denials(error),
        "traceback": _cut(_format(error)) if with_traceback else "",
    }
    if isinstance(error, SandBoxError):
        denials = getattr(error, "denials", None) or [error.denial]
        description["denials"] = [denial.to_data() for denial in denials if isinstance(denial, Denial)]
    if isinstance(error, SystemExit):
        description["code"] = error.code if isinstance(error.code, int | None) else repr(error.code)
    if isinstance(error, ExceptionGroup):
        description["members"] = [describe(member, with_traceback=False) for member in error.exceptions[:100]]
        description["args"] = (error.message,)
        return description
    # A class with its own __str__ may need attributes that could not come. That is tried here, not by the caller.
    description["is_whole"] = False
    with contextlib.suppress(Exception):
        description["is_whole"] = str(instantiate(type(error), description, [])) == str(error)
    return description


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT // 2]}\n[cut]\n{text[-_MAX_TEXT // 2 :]}"


def _is_data(value: object) -> bool:
    try:
        return sum(map(len, encode(0, [[[value]]]))) < 10 * _MAX_TEXT
    except Exception:
        return False


def _format(error: BaseException) -> str:
    import traceback

    try:
        summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
    except Exception:  # For a hint, Python 3.15 lists the directories on `sys.path`, which may be refused.
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PINFOLD)
        ]
        last_line = f"{type(error).__name__}: {outline(error)['message']}\n"
        return "".join(["Traceback (most recent call last):\n", *traceback.format_list(frames), last_line])
    pending = [summary]
    while pending:
        current = pending.pop()
        current.stack[:] = [frame for frame in current.stack if not frame.filename.startswith(_PINFOLD)]
        pending += filter(None, (current.__cause__, current.__context__, *(current.exceptions or ())))
    return "".join(summary.format())

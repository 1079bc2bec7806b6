"""Turns a refused file operation into the exception that a program would expect, and reports it."""

import errno
import os

from pinfold._errors import RuleFileNotFoundError, RulePermissionError, either
from pinfold._python import callers, denials
from pinfold._python.files.locating import exists, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from pinfold._errors import Denial
    from pinfold._policy.decisions import Deny
    from pinfold._session import Session


def refuse(session: "Session", answer: "Deny", given: object) -> None:
    """Returns only to leave the decision to the kernel."""
    frame, path = callers.caller(), answer.denial.target
    if session.kernel and not answer.is_hidden and frame and _may_be_elsewhere(frame, given):
        return
    if not (answer.fails_anyway or is_housekeeping(frame, path)):
        denials.record(_as_spelled(answer.denial, given), path)
    raise exception_for(answer, given)


def exception_for(answer: "Deny", given: object) -> OSError:
    """Where another provider would raise another class, the exception is caught as both."""
    denial = _as_spelled(answer.denial, given)
    if answer.errno == errno.EEXIST:
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), given)
    if answer.is_hidden or answer.fails_anyway:
        return RuleFileNotFoundError(denial)
    if answer.errno == errno.ENOENT:
        return either(RuleFileNotFoundError, RulePermissionError)(denial)
    if denial.action == "read":
        return either(RulePermissionError, RuleFileNotFoundError, is_visible=True)(denial)
    if exists(os.path.dirname(answer.denial.target)):
        return RulePermissionError(denial)
    return either(RulePermissionError, RuleFileNotFoundError)(denial)


def is_housekeeping(frame: "FrameType | None", path: str) -> bool:
    """Python's own search for modules, bytecode caches and the source of "<stdin>": none of it is the program's."""
    if "/__pycache__" in path or (path.endswith(">") and os.path.basename(path).startswith("<")):
        return True
    # A module's source is worth a report: without it, an allowed import fails.
    return callers.is_import_system(frame) and not os.path.isfile(path)


def _as_spelled(denial: "Denial", given: object) -> "Denial":
    if isinstance(given, int) or os.path.abspath(text_of(given)) != denial.target:
        return denial  # The resolved path says more.
    return denial.with_target(text_of(given))


def _may_be_elsewhere(frame: "FrameType", given: object) -> bool:
    """`open(name, opener=...)` raises its event before the opener says which directory a relative name is in."""
    if isinstance(given, int) or os.path.isabs(text_of(given)):
        return False
    return any(type(names) is tuple and "opener" in names for names in frame.f_code.co_consts)

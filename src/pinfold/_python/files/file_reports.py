"""What the file guard does off its fast path: choosing the exception for a denial, and reporting for the learner."""

import os
import stat

from pinfold._errors import RuleFileNotFoundError, RulePermissionError, either
from pinfold._python import callers, denials
from pinfold._python.files import exists, is_import_system, sees_all_files, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from pinfold._errors import Denial
    from pinfold._session import Session


def refuse(session: "Session", denial: "Denial", given: object, path: str, detail: str) -> None:
    """Raise the exception that a program would expect here. Returns only to leave the decision to the kernel."""
    frame = callers.caller()
    hidden, present = session.files.is_hidden(path), exists(path)
    if session.kernel and not hidden and frame and _may_be_elsewhere(frame, given):
        return
    denial = _as_spelled(denial, given, path)
    needs_file = detail not in ("create", "mkdir")
    fails_anyway = needs_file and not present and (hidden or sees_all_files(session))
    if not _is_housekeeping(frame, path) and (not fails_anyway or (callers.is_program(frame) and detail != "probe")):
        denials.record(denial, path)
    if hidden or fails_anyway:
        raise RuleFileNotFoundError(denial)
    if present and denial.action == "read":
        raise either(RulePermissionError, RuleFileNotFoundError, is_visible=True)(denial)
    if present or (not needs_file and exists(os.path.dirname(path))):
        raise RulePermissionError(denial)
    if not needs_file:
        raise either(RulePermissionError, RuleFileNotFoundError)(denial)
    raise either(RuleFileNotFoundError, RulePermissionError)(denial)


def explain_missing(session: "Session", given: object, path: str) -> OSError | None:
    """For a `stat` that found nothing. It is not reported: most are probes, and other providers let them pass."""
    denial = session.files.deny_list(path) if path and not isinstance(given, int) else None
    if denial is None:
        return None
    error = either(RuleFileNotFoundError, RulePermissionError)(_as_spelled(denial, given, path))
    error.filename = os.fspath(given)  # type: ignore[call-overload]
    return error


def _as_spelled(denial: "Denial", given: object, path: str) -> "Denial":
    if isinstance(given, int) or os.path.abspath(text_of(given)) != path:
        return denial  # The resolved path says more.
    return denial.with_target(text_of(given))


def learn(session: "Session", action: str, path: str, detail: str) -> bool:
    """Report an access unless it is about to fail. True if it need not be looked at again."""
    frame = callers.caller()
    if detail == "probe":
        return False
    if is_import_system(frame):
        # Marked, so that the learner does not take it for the program's. The kernel reports the reads itself.
        if action == "write" or (action == "read" and session.kernel):
            return False
        detail = "import"
    elif _is_housekeeping(frame, path):
        return False
    try:
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError:
        if detail not in ("create", "mkdir") or not exists(os.path.dirname(path)):
            return False
    else:
        detail = "" if detail == "create" else detail
        action = "list" if is_folder and action == "read" else action
    denials.learn(action, path, detail)
    return detail != "import"


def database_file(database: str) -> tuple[str, bool]:
    """The file that SQLite opens for this name ("" if none), and whether it asks to write."""
    if not database.startswith("file:"):
        return "" if database == ":memory:" else database, True
    from urllib.parse import parse_qsl, unquote, urlsplit

    address = urlsplit(database)
    mode = dict(parse_qsl(address.query)).get("mode")
    return "" if mode == "memory" or address.path == ":memory:" else unquote(address.path), mode != "ro"


def _is_housekeeping(frame: "FrameType | None", path: str) -> bool:
    """Python's own search for modules, bytecode caches and the source of "<stdin>": none of it is the program's."""
    if "/__pycache__" in path or (path.endswith(">") and os.path.basename(path).startswith("<")):
        return True
    # A module's source is worth a report: without it, an allowed import fails.
    return is_import_system(frame) and not os.path.isfile(path)


def _may_be_elsewhere(frame: "FrameType", given: object) -> bool:
    """`open(name, opener=...)` raises its event before the opener says which folder a relative name is in."""
    if isinstance(given, int) or os.path.isabs(text_of(given)):
        return False
    return any(type(names) is tuple and "opener" in names for names in frame.f_code.co_consts)

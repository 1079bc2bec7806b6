"""What the file guard tells the learner. Python's own housekeeping, and attempts that will fail, are left out."""

import os

from pinfold._facts.answers import kind_of
from pinfold._policy.decisions.file_operations import DIRECTORY, MISSING, UNKNOWN
from pinfold._python import callers, denials
from pinfold._python.files.locating import exists
from pinfold._python.files.refusals import is_housekeeping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._session import Session

_PROBING_FOR_CALLER = ("genericpath", "glob", "os", "pathlib", "posixpath", "shutil")


def report_access(session: "Session", action: str, path: str, detail: str, given: str) -> bool:
    """True if the same access need not be looked at again."""
    frame = callers.caller()
    if callers.is_import_system(frame):
        # Marked, so that the learner does not take it for the program's. The kernel reports the reads itself.
        if action == "write" or (action == "read" and session.kernel):
            return False
        detail = "import"
    elif is_housekeeping(frame, path):
        return False
    kind = kind_of(path)
    if kind not in (MISSING, UNKNOWN):
        detail = "" if detail == "create" else detail
        action = "list" if kind == DIRECTORY and action == "read" else action
    elif detail not in ("create", "mkdir") or not exists(os.path.dirname(path)):
        return False
    # The learner matches the import system's listings one for one with the kernel's, to tell them from native code's.
    denials.learn(action, path, detail, given, every_time=(action, detail) == ("list", "import"))
    return detail != "import"


def report_stat(path: str, detail: str, given: str) -> None:
    """A mount namespace would hide a path that is only probed. Libraries try many paths, and do without them."""
    frame = callers.caller()
    while frame and callers.package_of(frame) in _PROBING_FOR_CALLER:
        frame = frame.f_back
    if (detail == "chdir" or callers.is_program(frame)) and exists(path):
        denials.learn("look", path, detail, given)

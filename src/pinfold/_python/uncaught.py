"""Notes for an uncaught error that the kernel raised and no guard saw coming."""

import errno
import os

from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Open
from pinfold._python.files.locating import decide, locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._session import Session

_REFUSALS = (errno.EACCES, errno.ENOENT, errno.EROFS)
_SQLITE_REFUSALS = ("attempt to write a readonly database", "unable to open database file")
_SQLITE_FILES = ("", "-journal", "-wal", "-shm")


def note_for(error: Exception, session: "Session", last_database: str) -> str:
    if isinstance(error, OSError) and isinstance(error.filename, str | bytes):
        path = locate(error.filename) if error.errno in _REFUSALS else ""
        return path and _first_denial(session, [Open(path, creates=error.errno == errno.EROFS)])
    # Native libraries put the path into their own words, or leave it out.
    words = " ".join(part for part in error.args if type(part) is str)
    if last_database and any(refusal in words for refusal in _SQLITE_REFUSALS):
        return _first_denial(session, [Open(last_database + end, creates=True) for end in _SQLITE_FILES])
    refusals = (errno.EACCES,) if "/" in session.rules.shown else _REFUSALS
    if not session.watched and any(os.strerror(refusal) in words for refusal in refusals):
        return "pinfold: if the policy refused this, `--audit-log /dev/stderr` says why"
    return ""


def _first_denial(session: "Session", operations: list[Open]) -> str:
    for operation in operations:
        if isinstance(answer := decide(session.rules, operation), Deny) and not answer.fails_anyway:
            return str(answer.denial)
    return ""

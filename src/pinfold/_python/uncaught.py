"""Notes for an uncaught error that the kernel raised and no guard saw coming."""

import errno
import os

from pinfold._python.files import databases, locate, sees_all_files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._session import Session

_SQLITE_REFUSALS = ("attempt to write a readonly database", "unable to open database file")
_SQLITE_FILES = ("", "-journal", "-wal", "-shm")


def note_for(error: Exception, session: "Session") -> str:
    refusals = (errno.EACCES,) if sees_all_files(session) else (errno.EACCES, errno.ENOENT, errno.EROFS)
    if isinstance(error, OSError) and isinstance(error.filename, str | bytes):
        path = locate(error.filename) if error.errno in refusals else ""
        deny = session.files.deny_write if error.errno == errno.EROFS else session.files.deny_list
        return str(path and (deny(path) or ""))
    # Native libraries put the path into their own words, or leave it out.
    words = " ".join(part for part in error.args if type(part) is str)
    if any(refusal in words for refusal in _SQLITE_REFUSALS):
        denials = (session.files.deny_write(path + end) for path in databases for end in _SQLITE_FILES)
        return str(next(filter(None, denials), ""))
    if not session.watched and any(os.strerror(refusal) in words for refusal in refusals):
        return "pinfold: if the policy refused this, `--audit-log /dev/stderr` says why"
    return ""

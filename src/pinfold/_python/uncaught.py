"""An exception that nobody caught: which refusals its traceback shows, and notes for those that the kernel made."""

import errno

from pinfold._errors import Denial, EvalSyntaxRejected
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Open
from pinfold._python import denials
from pinfold._python.files.locating import decide, locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._session import Session

_REFUSALS = (errno.EACCES, errno.ENOENT, errno.EROFS)
_SQLITE_REFUSALS = ("attempt to write a readonly database", "unable to open database file", "disk I/O error")
_WRITE_VERSION_AT, _WRITE_AHEAD_LOG = 18, b"\2"  # In the header of a database.


def explain(error: BaseException, session: "Session", last_database: str) -> bool:
    """Called before the traceback is printed. True if it will show a refusal."""
    found = _denials_in(error)
    if not found and session.kernel:
        for denial in _behind(error, session, last_database):
            error.add_note(str(denial if session.watched else denials.record(denial)))  # Else the supervisor has.
            found.append(denial)
    elif found and not hasattr(error, "denial"):
        # A library has wrapped the refusal, perhaps pages further up, and may have put its own words around the rule.
        error.add_note(f"pinfold: before this error: {found[0]}")
    for denial in found:
        denials.mark_shown(denial)
    return bool(found)


def _denials_in(top: BaseException) -> list[Denial]:
    found: list[object] = []
    errors = [top]
    for error in errors:
        found += [getattr(error, "denial", None), getattr(error, "other_denial", None)]
        found += error.denials if isinstance(error, EvalSyntaxRejected) else ()
        linked = [error.__cause__ or (None if error.__suppress_context__ else error.__context__)]
        linked += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        errors += [other for other in linked if other is not None and not any(other is seen for seen in errors)]
    return [denial for denial in found if isinstance(denial, Denial)]


def _behind(error: BaseException, session: "Session", last_database: str) -> list[Denial]:
    """What the kernel refused where no guard saw it coming."""

    def refusals(*paths: str, creates: bool = True) -> list[Denial]:
        answers = [decide(session.rules, Open(path, creates=creates)) for path in paths if path]
        found = [answer.denial for answer in answers if isinstance(answer, Deny) and not answer.fails_anyway]
        return list({denial.suggestion: denial for denial in found}.values())

    if isinstance(error, OSError) and isinstance(error.filename, str | bytes) and error.errno in _REFUSALS:
        return refusals(locate(error.filename), creates=error.errno == errno.EROFS)
    if last_database and any(refusal in _words_of(error) for refusal in _SQLITE_REFUSALS):
        ends = ("-wal", "-shm") if _uses_log(last_database) else ("-journal",)
        return refusals(last_database, *(last_database + end for end in ends))
    return []


def _uses_log(database: str) -> bool:
    try:
        with open(database, "rb") as file:
            return file.read(_WRITE_VERSION_AT + 1)[_WRITE_VERSION_AT:] == _WRITE_AHEAD_LOG
    except OSError:
        return False


def _words_of(error: BaseException) -> str:
    """Native libraries put the path into their own words, or leave it out."""
    return " ".join(part for part in error.args if type(part) is str)

"""In a run that asks: has the supervisor look at an operation, and maybe ask someone, before a guard refuses it."""

import os

from pinfold._denial import with_remark
from pinfold._policy.decisions import questions
from pinfold._python import callers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._errors import Denial
    from pinfold._policy.decisions import Operation
    from pinfold._session import Session


def request(session: "Session", operation: "Operation", spelling: str = "") -> str | None:
    """None if it is allowed now. Otherwise a remark for the refusal, which may be empty."""
    path = session.directory + questions.PATH + questions.encode(operation, callers.who()[-100:], spelling)
    try:
        reply = os.open(path, os.O_RDONLY)
        try:
            text = os.fsdecode(os.read(reply, questions.MAX_REPLY))
        finally:
            os.close(reply)
    except OSError:
        return ""
    session.catch_up()
    return None if text == questions.ALLOWED else text


def reconsider(session: "Session", operation: "Operation", denial: "Denial", spelling: str = "") -> "Denial | None":
    """The refusal, if it stands."""
    remark = request(session, operation, spelling) if denial.suggestion else ""
    return None if remark is None else with_remark(denial, remark)

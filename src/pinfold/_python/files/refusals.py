"""Turns a refused file operation into the exception that a program would expect, and reports it.

The decision knows one path. The stack may say more: that `tempfile` made the name up, that `makedirs` is on its way to
a deeper directory, or that `glob` is about to take the refusal for an empty directory.
"""

import errno
import os
import sys

from pinfold._denial import with_remark
from pinfold._errors import Denial, RuleFileNotFoundError, RulePermissionError, either
from pinfold._facts.local_modules import is_bytecode_cache
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import MakeDirectory
from pinfold._policy.decisions.files import is_within, lineage
from pinfold._policy.decisions.suggestions import with_lasting_rule
from pinfold._python import callers, denials
from pinfold._python.files.locating import decide, exists, locate, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from pinfold._policy.decisions import Operation
    from pinfold._session import Session

# Each function that makes the directories on the way to another, and the argument that names that one.
_MAKING_PARENTS = {"os.makedirs": "name", "pathlib.Path.mkdir": "self", "pathlib._local.Path.mkdir": "self"}
_MAKING_UP_NAMES = ("tempfile._mkstemp_inner", "tempfile.mkdtemp")
# These go on without a word if they cannot list a directory or read a file.
_SKIPPING_ERRORS = ("glob", "iglob", "rglob", "walk", "_walk", "fwalk", "select_from", "RawConfigParser.read")
_PASSING_ON = ("configparser", "glob", "os", "pathlib")


def refuse(session: "Session", operation: "Operation", answer: Deny, given: object) -> None:
    """Returns only to leave the decision to the kernel."""
    frame, path = callers.caller(), answer.denial.target
    if session.kernel and not answer.is_hidden and frame and _may_be_elsewhere(frame, given):
        return
    is_reported = not (answer.fails_anyway or is_housekeeping(frame, path))
    remark = _after_asking(session, operation, answer, frame, is_reported) if session.asks else ""
    if remark is None:
        return
    if is_reported:
        if answer.denial.suggestion or not answer.denial.rule:
            answer.denial = with_remark(_for_whole_call(session, answer.denial, frame), remark)
        denial = denials.record(_as_spelled(answer.denial, given), path)
        if answer.errno == errno.EACCES and denial.action == "read":
            # Libraries also search the system and the home directory for what they can do without.
            is_users = is_within(path, session.files.directory) or given in sys.argv[1:]
            if skipping := _skipping_module(frame, for_anyone=is_users):
                denials.warn(f"{skipping} goes on without it", denial)
    raise exception_for(answer, given)


def _after_asking(
    session: "Session", operation: "Operation", answer: Deny, frame: "FrameType | None", is_reported: bool
) -> str | None:
    """None if it is allowed by now. Otherwise a remark for the refusal, which may be empty."""
    from pinfold._python import asking

    if answer.is_hidden or answer.fails_anyway:
        return ""
    if is_reported and answer.denial.suggestion and not _is_for_traceback(frame):
        return asking.request(session, operation)
    return None if session.catch_up() and not isinstance(decide(session.rules, operation), Deny) else ""


def _is_for_traceback(frame: "FrameType | None") -> bool:
    while frame and callers.module_of(frame) == "tokenize":
        frame = frame.f_back
    return frame is not None and callers.module_of(frame) == "linecache"


def _for_whole_call(session: "Session", denial: Denial, frame: "FrameType | None") -> Denial:
    if frame and callers.function_of(frame) in _MAKING_UP_NAMES:
        return with_lasting_rule(denial, session.files, is_nameless=True)
    goal = None
    while frame and (argument := _MAKING_PARENTS.get(callers.function_of(frame))):
        goal, frame = frame.f_locals.get(argument), frame.f_back
    # A rule for a directory lets those above it be made too, so the first that is not too wide will do.
    for path in reversed(lineage(locate(goal, follows=False))) if goal and not denial.suggestion else ():
        answer = decide(session.rules, MakeDirectory(path)) if is_within(path, denial.target) else None
        if isinstance(answer, Deny) and answer.denial.suggestion:
            return Denial(denial.action, denial.target, *answer.denial.to_data()[2:])
    return denial


def _skipping_module(frame: "FrameType | None", for_anyone: bool) -> str:
    """What is about to hide the refusal from its caller, if anything is."""
    found = ""
    while frame and callers.package_of(frame) in _PASSING_ON and not callers.is_program(frame):
        module, name = callers.package_of(frame), frame.f_code.co_qualname
        is_skipping = module == "glob" or name in _SKIPPING_ERRORS or name.rpartition(".")[2] in _SKIPPING_ERRORS
        if is_skipping and not (frame.f_locals.get("onerror") or frame.f_locals.get("on_error")):
            found = module if module != "os" else "os.walk"
        frame = frame.f_back
    return found if for_anyone or callers.is_program(frame) else ""


def exception_for(answer: Deny, given: object) -> OSError:
    """Where another provider would raise another class, the exception is caught as both."""
    denial = _as_spelled(answer.denial, given)
    if answer.errno == errno.EEXIST:
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), given)
    if answer.fails_anyway and not answer.is_hidden:  # No rule would help.
        denial = Denial(denial.action, denial.target, os.strerror(errno.ENOENT))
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
    if path.endswith(">") and os.path.basename(path).startswith("<"):
        return True
    outer = frame
    while outer and callers.package_of(outer) in ("importlib", "pathlib"):
        outer = outer.f_back
    if outer and callers.function_of(outer) == "traceback._find_incompatible_extension_module":
        return True
    if is_bytecode_cache(path):
        while frame and callers.package_of(frame) == "os":
            frame = frame.f_back
        # numba makes the directory and tries it with a temporary file, before it keeps its own cache there.
        return not (frame and (callers.package_of(frame) in ("numba", "tempfile") or callers.is_program(frame)))
    # A module's source is worth a report: without it, an allowed import fails.
    return callers.is_import_system(frame) and not os.path.isfile(path)


def _as_spelled(denial: Denial, given: object) -> Denial:
    if isinstance(given, int) or os.path.abspath(text_of(given)) != denial.target:
        return denial  # The resolved path says more.
    return denial.with_target(text_of(given))


def _may_be_elsewhere(frame: "FrameType", given: object) -> bool:
    """`open(name, opener=...)` raises its event before the opener says which directory a relative name is in."""
    if isinstance(given, int) or os.path.isabs(text_of(given)):
        return False
    return any(type(names) is tuple and "opener" in names for names in frame.f_code.co_consts)

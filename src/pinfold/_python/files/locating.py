"""From the arguments of a call to the resolved path that the policy is asked about."""

import os
import sys

from pinfold._facts import answers
from pinfold._facts.links import follow, own_link
from pinfold._policy.decisions.file_operations import MISSING, UNKNOWN, KindOf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._policy.decisions import Allow, Deny, Fact, Operation, Rules

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
ONLY_A_NAME = getattr(os, "O_PATH", 0)
_access, _getcwd = os.access, os.getcwd


def decide(rules: "Rules", operation: "Operation") -> "Allow | Deny":
    return rules.settle(operation, lambda fact: fetch(rules, fact))


def fetch(rules: "Rules", fact: "Fact") -> object:
    answer = answers.about_files(fact)
    # Outside the trees that a mount namespace shows, a path looks missing whether or not the host has it.
    return UNKNOWN if isinstance(fact, KindOf) and answer == MISSING and not rules.shows(fact.path) else answer


def exists(path: str) -> bool:
    return _access(path, os.F_OK, follow_symlinks=False)


def text_of(path: "Any") -> str:
    """A plain str: a subclass could answer differently each time that it is asked."""
    return path if type(path) is str else str.__str__(os.fsdecode(path))


def locate(path: "Any", dir_fd: "Any" = None, follows: bool = True) -> str:
    """The absolute path, links resolved, of a path or a descriptor. "" if the call is about to fail by itself."""
    try:
        if isinstance(path, int):
            return _path_of_descriptor(path)
        text = text_of(path)
        if not text or "\0" in text:
            return ""
        if text[0] == "/":
            return follow(text, own_link, follows)
        descriptor = -1 if dir_fd is None else dir_fd.__index__()
        return follow(text, own_link, follows, _getcwd() if descriptor < 0 else _path_of_descriptor(descriptor))
    except (OSError, TypeError, AttributeError, OverflowError):
        return ""


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    os.fstat(descriptor)
    return follow(f"/proc/self/fd/{descriptor:d}", own_link)


def is_open_for(descriptor: int, flags: int) -> bool:
    """A standard stream may be opened again by name, wherever it leads, for the access that it already has."""
    import fcntl

    try:
        held = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:
        return False
    wanted = flags & os.O_ACCMODE or (os.O_RDWR if flags & WRITING else os.O_RDONLY)
    return not held & ONLY_A_NAME and held & os.O_ACCMODE in (wanted, os.O_RDWR)

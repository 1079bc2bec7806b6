"""For the learner: paths that the program finds without opening them, and that a provider's view would hide."""

import sys

from pinfold._python import callers, denials, wrapping
from pinfold._python.files import exists, locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from pinfold._python.wrapping import Function

_LOOKING_FOR_CALLER = ("genericpath", "glob", "os", "pathlib", "posixpath", "shutil")


def watch(stat: "Function") -> "Function":
    def check(
        path: object = "", *_: object, dir_fd: int | None = None, follow_symlinks: bool = True, **__: object
    ) -> None:
        report(sys._getframe(1), path, dir_fd, follow_symlinks and stat.__name__ == "stat")

    return wrapping.checked(stat, check)


def report(frame: "FrameType | None", given: object, dir_fd: int | None = None, last: bool = True) -> None:
    """Only the program's own looks count. Libraries try many paths, and do without them."""
    while frame and (frame.f_globals is vars(wrapping) or callers.package_of(frame) in _LOOKING_FOR_CALLER):
        frame = frame.f_back
    if not isinstance(given, int) and callers.is_program(frame) and exists(path := locate(given, dir_fd, last)):
        denials.learn("look", path)

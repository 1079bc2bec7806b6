"""Modes, owners, times, lengths and extended attributes. Landlock does not see these calls at all."""

import errno
import os

from pinfold._os.linux.notify import Call, fail, signed
from pinfold._os.linux.raw import AT_FDCWD, syscall
from pinfold._os.plan import REFUSED_MODES
from pinfold._os.supervisor.files.paths import AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, hold, is_visible, own_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.context import Context

_MAX_ATTRIBUTE = 65536
_ON_DESCRIPTOR = ("fchmod", "fchown", "fsetxattr", "fremovexattr")
_ON_LINK = ("lchown", "lsetxattr", "lremovexattr")
# These take a folder and a path, and their flags at this position, if they have any.
_AT_FOLDER = {"fchmodat": None, "futimesat": None, "fchownat": 4, "utimensat": 3}


class Metadata:
    def __init__(self, context: "Context") -> None:
        self._context = context

    def handle(self, call: Call) -> None:
        (held, path), values = self._target(call)
        try:
            if path and (denial := self._context.files.deny_change(path)):
                raise self._context.denied(
                    call, denial, errno.EACCES if is_visible(self._context, path) else errno.ENOENT
                )
            self._change(call, os.fsencode(own_name(held)), values)
        finally:
            os.close(held)
        if path:
            self._context.allowed(call, "write", path)
        call.answer()

    def _target(self, call: Call) -> tuple[tuple[int, str], tuple[int, ...]]:
        context, arguments = self._context, call.arguments
        if call.name in _ON_DESCRIPTOR:
            if signed(arguments[0]) < 0:
                raise fail(errno.EBADF)
            return hold(context, call, arguments[0], None, True), arguments[1:]
        if call.name not in _AT_FOLDER:
            return hold(context, call, AT_FDCWD, call.read_text(arguments[0]), call.name not in _ON_LINK), arguments[1:]
        position = _AT_FOLDER[call.name]
        flags = signed(arguments[position]) if position else 0
        if flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
            raise fail(errno.EINVAL)
        # The calls for times take NULL to mean the descriptor itself.
        text = None if not arguments[1] and "time" in call.name else call.read_text(arguments[1])
        if not text and flags & AT_EMPTY_PATH:
            text = None
        return hold(context, call, arguments[0], text, not flags & AT_SYMLINK_NOFOLLOW), arguments[2:]

    def _change(self, call: Call, target: bytes, values: tuple[int, ...]) -> None:
        name = call.name
        if "chmod" in name:
            if values[0] & REFUSED_MODES and not os.path.isdir(target):
                raise fail(errno.EPERM)
            syscall("fchmodat", AT_FDCWD, target, values[0] & 0o7777)
        elif "chown" in name:
            syscall("fchownat", AT_FDCWD, target, values[0], values[1], 0)
        elif name == "truncate":
            if self._context.limits and values[0] < 2**63:
                self._context.limits.admit_size(values[0])
            syscall("truncate", target, values[0])
        elif name.endswith("removexattr"):
            syscall("removexattr", target, os.fsencode(call.read_text(values[0])))
        elif name.endswith("setxattr"):
            if values[2] > _MAX_ATTRIBUTE:
                raise fail(errno.E2BIG)
            attribute, value = os.fsencode(call.read_text(values[0])), call.read(values[1], values[2])
            syscall("setxattr", target, attribute, value, len(value), values[3])
        else:
            times = call.read(values[0], 16 if name == "utime" else 32) if values[0] else 0
            if name == "utimensat":
                syscall(name, AT_FDCWD, target, times, 0)
            else:
                syscall("utime" if name == "utime" else "utimes", target, times)

"""Modes, owners, times, lengths and extended attributes. Landlock does not see these: the supervisor is the barrier."""

import errno
import os

from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import AT_FDCWD, syscall
from pinfold._os.plan import REFUSED_MODES
from pinfold._os.supervisor.files.paths import AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, own_name
from pinfold._policy.decisions.file_operations import FILE, Change

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.files.paths import PathResolver
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.limits.enforcement import Limits

_MAX_ATTRIBUTE = 65536
_ON_DESCRIPTOR = ("fchmod", "fchown", "fsetxattr", "fremovexattr")
_ON_LINK = ("lchown", "lsetxattr", "lremovexattr")
# These take a directory and a path, and their flags at this position, if they have any.
_AT_DIRECTORY = {"fchmodat": None, "futimesat": None, "fchownat": 4, "utimensat": 3}


class Metadata:
    def __init__(self, judge: "Judge", paths: "PathResolver", limits: "Limits | None") -> None:
        self._judge = judge
        self._paths = paths
        self._limits = limits

    def handle(self, call: TrappedCall) -> None:
        (held, path), values = self._target(call)
        try:
            if path:
                self._judge.admit(call, Change(path), lambda fact: FILE)  # It exists, since we hold it.
            self._change(call, held, values)
        finally:
            os.close(held)
        if path:
            self._judge.record_success(call, "write", path)
        call.answer()

    def _target(self, call: TrappedCall) -> tuple[tuple[int, str], tuple[int, ...]]:
        hold, arguments = self._paths.hold, call.arguments
        if call.name in _ON_DESCRIPTOR:
            if signed(arguments[0]) < 0:
                raise fail(errno.EBADF)
            return hold(call, arguments[0], None, True), arguments[1:]
        if call.name not in _AT_DIRECTORY:
            return hold(call, AT_FDCWD, call.read_text(arguments[0]), call.name not in _ON_LINK), arguments[1:]
        position = _AT_DIRECTORY[call.name]
        flags = signed(arguments[position]) if position else 0
        if flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
            raise fail(errno.EINVAL)
        # The calls for times take NULL to mean the descriptor itself.
        text = None if not arguments[1] and "time" in call.name else call.read_text(arguments[1])
        if not text and flags & AT_EMPTY_PATH:
            text = None
        return hold(call, arguments[0], text, not flags & AT_SYMLINK_NOFOLLOW), arguments[2:]

    def _change(self, call: TrappedCall, held: int, values: tuple[int, ...]) -> None:
        name, target = call.name, os.fsencode(own_name(held))
        if "chmod" in name:
            if values[0] & REFUSED_MODES and not os.path.isdir(target):
                raise fail(errno.EPERM)
            syscall("fchmodat", AT_FDCWD, target, values[0] & 0o7777)
        elif "chown" in name:
            syscall("fchownat", AT_FDCWD, target, values[0], values[1], 0)
        elif name == "truncate":
            if self._limits and values[0] < 2**63:
                self._limits.admit_size(values[0], os.fstat(held).st_size)
                self._limits.note_resizing(held)
            syscall("truncate", target, values[0])
        elif name.endswith("removexattr"):
            syscall("removexattr", target, os.fsencode(call.read_text(values[0])))
        elif name.endswith("setxattr"):
            if values[2] > _MAX_ATTRIBUTE:
                raise fail(errno.E2BIG)
            attribute, value = os.fsencode(call.read_text(values[0])), call.read(values[1], values[2])
            if self._limits:
                self._limits.admit_attribute(held, len(attribute) + len(value))
            syscall("setxattr", target, attribute, value, len(value), values[3])
        else:
            times = call.read(values[0], 16 if name == "utime" else 32) if values[0] else 0
            if name == "utimensat":
                syscall(name, AT_FDCWD, target, times, 0)
            else:
                syscall("utime" if name == "utime" else "utimes", target, times)

"""Making, removing, renaming and linking names.

The supervisor performs each of these itself, with its own rights, so its decision is the only barrier. It handles one
call at a time, so the program cannot move anything between a decision and the act.
"""

import errno
import os
import stat

from pinfold._facts.answers import about_files
from pinfold._os.linux.notify import TrappedCall, fail
from pinfold._os.linux.raw import AT_FDCWD, syscall
from pinfold._os.plan import REFUSED_MODES
from pinfold._os.supervisor.files.paths import AT_EMPTY_PATH, PathResolver, ResolvedPath, own_name, take_umask
from pinfold._policy.decisions import Fact
from pinfold._policy.decisions import file_operations as operations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.limits.enforcement import Limits
    from pinfold._os.supervisor.loop import Loop

_AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x200, 0x400
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2


class DirectoryOps:
    def __init__(self, judge: "Judge", paths: PathResolver, loop: "Loop", limits: "Limits | None") -> None:
        self._limits = limits
        self._judge = judge
        self._paths = paths
        # Landlock's rule and the bind mount are attached to an exposed directory itself, not to its name. So when the
        # program removes that directory it stays, empty, for a later mkdir to bring back, until the run ends.
        self._removed_roots: set[str] = set()
        loop.at_close.append(self._remove_roots)

    def handle(self, call: TrappedCall) -> None:
        here = AT_FDCWD
        first, second, third, fourth, fifth, _ = call.arguments
        match call.name:
            case "mkdir":
                self._make_directory(call, self._resolve(call, here, first), second)
            case "mkdirat":
                self._make_directory(call, self._resolve(call, first, second), third)
            case "mknod":
                self._make_node(call, self._resolve(call, here, first), second)
            case "mknodat":
                self._make_node(call, self._resolve(call, first, second), third)
            case "symlink":
                self._make_symlink(call, call.read_text(first), self._resolve(call, here, second))
            case "symlinkat":
                self._make_symlink(call, call.read_text(first), self._resolve(call, second, third))
            case "unlink" | "rmdir":
                self._remove(call, self._resolve(call, here, first), _AT_REMOVEDIR if call.name == "rmdir" else 0)
            case "unlinkat":
                self._remove(call, self._resolve(call, first, second), third & 0xFFFFFFFF)
            case "link":
                self._link(call, here, call.read_text(first), self._resolve(call, here, second), 0)
            case "linkat":
                self._link(call, first, call.read_text(second), self._resolve(call, third, fourth), fifth & 0xFFFFFFFF)
            case "rename":
                self._rename(call, self._resolve(call, here, first), self._resolve(call, here, second), 0)
            case _:
                flags = fifth & 0xFFFFFFFF if call.name == "renameat2" else 0
                self._rename(call, self._resolve(call, first, second), self._resolve(call, third, fourth), flags)
        call.answer()

    def _resolve(self, call: TrappedCall, directory: int, address: int) -> ResolvedPath:
        return self._paths.resolve(call, directory, call.read_text(address), follow_last=False)

    def _make_directory(self, call: TrappedCall, new: ResolvedPath, mode: int) -> None:
        if new.path in self._removed_roots:
            self._removed_roots.remove(new.path)
            return
        self._judge.admit(call, operations.MakeDirectory(new.path))
        take_umask(call)
        self._make(new, lambda parent, name: os.mkdir(name, mode & 0o7777, dir_fd=parent))
        self._record(call, new, "mkdir")

    def _make_node(self, call: TrappedCall, new: ResolvedPath, mode: int) -> None:
        self._judge.admit(call, operations.MakeNode(new.path))
        if stat.S_IFMT(mode & 0xFFFF) in (stat.S_IFCHR, stat.S_IFBLK) or mode & REFUSED_MODES:
            raise fail(errno.EPERM)
        take_umask(call)
        self._make(new, lambda parent, name: os.mknod(name, mode & 0xFFFF, dir_fd=parent))
        self._record(call, new, "create")

    def _make_symlink(self, call: TrappedCall, target: str, new: ResolvedPath) -> None:
        self._judge.admit(call, operations.MakeSymlink(new.path))
        self._make(new, lambda parent, name: os.symlink(target, name, dir_fd=parent))
        self._record(call, new, "link")

    def _remove(self, call: TrappedCall, old: ResolvedPath, flags: int) -> None:
        if old.dots and old.exists:
            raise fail(errno.EISDIR if not flags else errno.EINVAL if old.dots == "." else errno.ENOTEMPTY)
        self._judge.admit(call, operations.Change(old.path))
        self._record_if_symlink(call, old)
        if flags == _AT_REMOVEDIR and self._is_root(old.path):
            if os.listdir(old.path):
                raise fail(errno.ENOTEMPTY)
            self._removed_roots.add(old.path)
            return
        self._change((old,), lambda parent, name: syscall("unlinkat", parent, os.fsencode(name), flags))
        self._record(call, old, "remove")

    def _link(self, call: TrappedCall, directory: int, text: str, new: ResolvedPath, flags: int) -> None:
        if flags & ~(_AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            raise fail(errno.EINVAL)
        name = None if not text and flags & AT_EMPTY_PATH else text
        held, old = self._paths.hold(call, directory, name, bool(flags & _AT_SYMLINK_FOLLOW))

        def fetch(fact: Fact) -> object:
            if fact == operations.KindOf(old):  # What will be linked is what we hold, whatever has the name by now.
                return operations.LINK if stat.S_ISLNK(os.fstat(held).st_mode) else operations.FILE
            return about_files(fact)

        try:
            self._judge.admit(call, operations.Link(old, new.path), fetch)
            source = own_name(held)
            if self._limits:
                self._limits.note_resizing(held)  # So that the new name does not pass for a new file.
            self._make(new, lambda parent, name: os.link(source, name, dst_dir_fd=parent, follow_symlinks=True))
        finally:
            os.close(held)
        if old:
            self._judge.record_success(call, "write", old)
        self._record(call, new, "create")

    def _rename(self, call: TrappedCall, old: ResolvedPath, new: ResolvedPath, flags: int) -> None:
        if flags & ~(_RENAME_NOREPLACE | _RENAME_EXCHANGE):
            raise fail(errno.EINVAL)
        if (old.dots or new.dots) and old.exists:
            raise fail(errno.EBUSY)
        self._judge.admit(call, operations.Rename(old.path, new.path, exchanges=bool(flags & _RENAME_EXCHANGE)))
        self._record_if_symlink(call, old)
        if self._is_root(old.path) or self._is_root(new.path):
            raise fail(errno.EBUSY)

        def rename_from(old_parent: int, old_name: str) -> None:
            source = os.fsencode(old_name)
            _in_parent(
                new, lambda parent, name: syscall("renameat2", old_parent, source, parent, os.fsencode(name), flags)
            )

        self._change((old, new), rename_from)
        self._record(call, old, "remove")
        self._record(call, new, "mkdir" if os.path.isdir(new.path) else "create")

    def _make(self, new: ResolvedPath, action: "Callable[[int, str], object]") -> None:
        self._change((new,), action, adds=bool(self._limits) and not new.exists)

    def _change(
        self, names: tuple[ResolvedPath, ...], action: "Callable[[int, str], object]", adds: bool = False
    ) -> None:
        """Calls `action` with the first name's parent and last part."""
        if self._limits:
            paths = tuple(name.path for name in names)
            self._limits.change_names(paths, lambda: _in_parent(names[0], action), adds=adds)
        else:
            _in_parent(names[0], action)

    def _is_root(self, path: str) -> bool:
        files = self._judge.rules.files
        grant = files.exposed.get(path)
        return bool(grant and grant.kind == "directory" and files.deny_write(os.path.dirname(path)))

    def _remove_roots(self) -> None:
        for path in self._removed_roots:
            try:
                os.rmdir(path)
            except OSError:
                continue

    def _record_if_symlink(self, call: TrappedCall, found: ResolvedPath) -> None:
        if self._judge.is_recording and os.path.islink(found.path):
            self._record(call, found, "link")

    def _record(self, call: TrappedCall, found: ResolvedPath, detail: str) -> None:
        self._judge.record_success(call, "write", found.path, detail, found.given)


def _in_parent(path: ResolvedPath, action: "Callable[[int, str], object]") -> None:
    parent, name = path.open_parent()
    try:
        action(parent, name)
    finally:
        os.close(parent)

"""Making, removing, renaming and linking names. Landlock refuses all of these, and the supervisor performs them."""

import errno
import os
import stat

from pinfold._errors import Denial
from pinfold._os.linux.notify import Call, fail
from pinfold._os.linux.raw import AT_FDCWD, syscall
from pinfold._os.plan import REFUSED_MODES
from pinfold._os.supervisor.files.paths import AT_EMPTY_PATH, Place, hold, is_visible, own_name, take_umask
from pinfold._policy.decisions.files import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.context import Context

_AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x200, 0x400
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
# The search for hidden names keeps every other call waiting.
_MAX_SEARCHED = 200_000


class Entries:
    def __init__(self, context: "Context") -> None:
        self._context = context
        self._files = context.files
        # Landlock's rule and the view's mount hold on to an exposed folder's inode. So when the program removes
        # that folder it stays, empty, for a later mkdir to bring back, and is really removed when the run ends.
        self._removed_roots: set[str] = set()
        context.at_close.append(self._remove_roots)

    def handle(self, call: Call) -> None:
        here = AT_FDCWD
        first, second, third, fourth, fifth, _ = call.arguments
        match call.name:
            case "mkdir":
                self._make_folder(call, self._place(call, here, first), second)
            case "mkdirat":
                self._make_folder(call, self._place(call, first, second), third)
            case "mknod":
                self._make_node(call, self._place(call, here, first), second)
            case "mknodat":
                self._make_node(call, self._place(call, first, second), third)
            case "symlink":
                self._make_link(call, call.read_text(first), self._place(call, here, second))
            case "symlinkat":
                self._make_link(call, call.read_text(first), self._place(call, second, third))
            case "unlink" | "rmdir":
                self._remove(call, self._place(call, here, first), _AT_REMOVEDIR if call.name == "rmdir" else 0)
            case "unlinkat":
                self._remove(call, self._place(call, first, second), third & 0xFFFFFFFF)
            case "link":
                self._link(call, here, call.read_text(first), self._place(call, here, second), 0)
            case "linkat":
                self._link(call, first, call.read_text(second), self._place(call, third, fourth), fifth & 0xFFFFFFFF)
            case "rename":
                self._rename(call, self._place(call, here, first), self._place(call, here, second), 0)
            case _:
                flags = fifth & 0xFFFFFFFF if call.name == "renameat2" else 0
                self._rename(call, self._place(call, first, second), self._place(call, third, fourth), flags)
        call.answer()

    def _place(self, call: Call, folder: int, address: int) -> Place:
        return Place(self._context, call, folder, call.read_text(address), follow_last=False)

    def _make_folder(self, call: Call, place: Place, mode: int) -> None:
        if place.path in self._removed_roots:
            self._removed_roots.remove(place.path)
            return
        self._check_new(call, place, self._files.deny_mkdir(place.path))
        take_umask(call)
        _in_parent(place, lambda parent, name: os.mkdir(name, mode & 0o7777, dir_fd=parent))
        self._record(call, place.path, "mkdir")

    def _make_node(self, call: Call, place: Place, mode: int) -> None:
        self._check_new(call, place, self._files.deny_change(place.path))
        if stat.S_IFMT(mode & 0xFFFF) in (stat.S_IFCHR, stat.S_IFBLK) or mode & REFUSED_MODES:
            raise fail(errno.EPERM)
        take_umask(call)
        _in_parent(place, lambda parent, name: os.mknod(name, mode & 0xFFFF, dir_fd=parent))
        self._record(call, place.path, "create")

    def _make_link(self, call: Call, target: str, place: Place) -> None:
        self._check_new(call, place, self._files.deny_link(place.path))
        _in_parent(place, lambda parent, name: os.symlink(target, name, dir_fd=parent))
        self._record(call, place.path, "link")

    def _remove(self, call: Call, place: Place, flags: int) -> None:
        if place.dots and place.exists:
            raise fail(errno.EISDIR if not flags else errno.EINVAL if place.dots == "." else errno.ENOTEMPTY)
        self._check_existing(call, place, self._files.deny_change(place.path))
        if flags == _AT_REMOVEDIR and self._is_root(place.path):
            if os.listdir(place.path):
                raise fail(errno.ENOTEMPTY)
            self._removed_roots.add(place.path)
            return
        _in_parent(place, lambda parent, name: syscall("unlinkat", parent, os.fsencode(name), flags))
        self._record(call, place.path, "remove")

    def _link(self, call: Call, folder: int, text: str, new: Place, flags: int) -> None:
        if flags & ~(_AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            raise fail(errno.EINVAL)
        name = None if not text and flags & AT_EMPTY_PATH else text
        held, path = hold(self._context, call, folder, name, bool(flags & _AT_SYMLINK_FOLLOW))
        try:
            # The new name could be written through, so the old one must be writable too.
            if path and (denial := self._files.deny_change(path)):
                raise self._refusal(call, path, denial)
            is_link = stat.S_ISLNK(os.fstat(held).st_mode)
            self._check_new(call, new, (self._files.deny_link if is_link else self._files.deny_change)(new.path))
            source = own_name(held)
            _in_parent(new, lambda parent, name: os.link(source, name, dst_dir_fd=parent, follow_symlinks=True))
        finally:
            os.close(held)
        if path:
            self._record(call, path, "")
        self._record(call, new.path, "create")

    def _rename(self, call: Call, old: Place, new: Place, flags: int) -> None:
        if flags & ~(_RENAME_NOREPLACE | _RENAME_EXCHANGE):
            raise fail(errno.EINVAL)
        if (old.dots or new.dots) and old.exists:
            raise fail(errno.EBUSY)
        self._check_existing(call, old, self._files.deny_move(old.path))
        if denial := self._files.deny_move(new.path):
            raise self._refusal(call, new.path, denial)
        for source, target in [(old, new), (new, old)] if flags & _RENAME_EXCHANGE else [(old, new)]:
            if denial := self._deny_carrying(source.path, target.path):
                raise self._context.denied(call, denial, errno.EACCES)
        if self._is_root(old.path) or self._is_root(new.path):
            raise fail(errno.EBUSY)

        def rename_from(old_parent: int, old_name: str) -> None:
            source = os.fsencode(old_name)
            _in_parent(
                new, lambda parent, name: syscall("renameat2", old_parent, source, parent, os.fsencode(name), flags)
            )

        _in_parent(old, rename_from)
        self._record(call, old.path, "remove")
        self._record(call, new.path, "mkdir" if os.path.isdir(new.path) else "create")

    def _deny_carrying(self, source: str, target: str) -> Denial | None:
        """What a rename would carry along: a link onto a granted path, or a hidden name to where it is not hidden."""
        files, mode = self._files, os.lstat(source).st_mode
        if stat.S_ISLNK(mode):
            return files.deny_redirect(target)
        if not stat.S_ISDIR(mode):
            return None
        for grant in files.grants:
            if is_within(grant.path, target):
                if _may_cross_link(source, grant.path[len(target) :]):
                    return files.deny_redirect(target)
        pending = [""] if files.has_ignores and not all(map(files.is_always_granted, (source, target))) else []
        searched = 0
        while pending:
            folder = pending.pop()
            with os.scandir(source + folder) as entries:
                for entry in entries:
                    below = f"{folder}/{entry.name}"
                    for path in (source + below, target + below):
                        if files.is_hidden(path) and (hidden := files.deny_write(path)):
                            reason = f"it holds a name that is {hidden.reason}"
                            return Denial("write", source, reason, "", hidden.rule, hidden.origin)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(below)
                    searched += 1
                    if searched > _MAX_SEARCHED:
                        return Denial("write", source, f"it holds over {_MAX_SEARCHED} names to check against ignore=")
        return None

    def _is_root(self, path: str) -> bool:
        grant = self._files.exposed.get(path)
        return bool(grant and grant.kind == "directory" and self._files.deny_write(os.path.dirname(path)))

    def _remove_roots(self) -> None:
        for path in self._removed_roots:
            try:
                os.rmdir(path)
            except OSError:
                continue

    def _check_new(self, call: Call, place: Place, denial: Denial | None) -> None:
        if denial is None:
            return
        # `makedirs` counts on this error from the folders that lead to its own.
        if place.exists and is_visible(self._context, place.path):
            raise fail(errno.EEXIST)
        raise self._refusal(call, place.path, denial)

    def _check_existing(self, call: Call, place: Place, denial: Denial | None) -> None:
        if denial:
            if not place.exists and is_visible(self._context, place.path):
                raise fail(errno.ENOENT)
            raise self._refusal(call, place.path, denial)
        if self._context.policy.learning and os.path.islink(place.path):
            self._record(call, place.path, "link")

    def _refusal(self, call: Call, path: str, denial: Denial) -> OSError:
        number = errno.ENOENT if self._files.is_hidden(path) else errno.EACCES
        return fail(number) if _is_bytecode(path) else self._context.denied(call, denial, number)

    def _record(self, call: Call, path: str, detail: str) -> None:
        if not _is_bytecode(path):
            self._context.allowed(call, "write", path, detail)


def _may_cross_link(folder: str, below: str) -> bool:
    for name in below.split("/")[1:]:
        folder += "/" + name
        try:
            if stat.S_ISLNK(os.lstat(folder).st_mode):
                return True
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR)  # A closed folder may hide one.
    return False


def _is_bytecode(path: str) -> bool:
    return "/__pycache__/" in path + "/"


def _in_parent(place: Place, action: "Callable[[int, str], object]") -> None:
    parent, name = place.open_parent()
    try:
        action(parent, name)
    finally:
        os.close(parent)

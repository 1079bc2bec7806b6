"""Copies of a whole workspace, for snapshots and branches.

A copy is a tree in the application's memory. The files' contents are in one temporary file without a name, which the
code cannot reach and which a crash does not leave behind. Links are copied as text. Pipes and sockets are left out.
"""

import contextlib
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from typing import NamedTuple

from pinfold._errors import SandBoxError
from pinfold._workers.host.interpreter.workspace import directory
from pinfold._workers.host.interpreter.workspace.directory import Budget, TooLarge, Workspace
from pinfold._workers.wire.interpreter import PACKAGES

MAX_COPY = 2**30  # Bytes. The holes of a sparse file count.
_PIECE = 2**20

IsOffLimits = Callable[[str, bool], object]  # Takes a path in the workspace, and whether a link is to be put there.


def nothing_is_off_limits(path: str, is_link: bool) -> bool:
    return False


class _Store:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_PIECE)
        self._lock = threading.Lock()
        self.size = 0

    def append(self, data: bytes) -> None:
        self.size += self._file.write(data)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def __del__(self) -> None:
        self._file.close()


class File(NamedTuple):
    mode: int
    modified: int
    size: int
    store: _Store
    offset: int


class Directory(NamedTuple):
    mode: int
    entries: "dict[str, File | Directory | str]"  # A str is the target of a link.


def copy(workspace: Workspace, is_off_limits: IsOffLimits, earlier: Directory | None = None) -> Directory:
    """Installed packages that have not changed since an `earlier` copy are shared with it."""
    try:
        with workspace.opened() as root:
            return _Copier(is_off_limits).directory(root, "", earlier)
    except OSError as error:
        raise SandBoxError(f"cannot copy the workspace: {error}") from None


def put_back(tree: Directory, workspace: Workspace, is_off_limits: IsOffLimits) -> None:
    """Make the workspace equal to the copy."""
    try:
        with workspace.opened(unlock=True) as root:
            write(tree, root, "", is_off_limits, directory.removal_budget())
    except OSError as error:
        raise SandBoxError(f"cannot put the workspace's files back: {error}") from None


class _Copier:
    def __init__(self, is_off_limits: IsOffLimits) -> None:
        self._is_off_limits = is_off_limits
        self._budget = Budget()
        self._store = _Store()
        self._shared: set[_Store] = set()
        self._size = 0

    def directory(self, descriptor: int, prefix: str, earlier: object) -> Directory:
        tree = Directory(os.fstat(descriptor).st_mode & 0o777, {})
        for name, status in directory.entries(descriptor, prefix, self._budget):
            path, known = prefix + name, earlier.entries.get(name) if isinstance(earlier, Directory) else None
            if self._is_off_limits(path, False):
                continue
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR(status.st_mode):
                    with directory.open_directory(descriptor, name) as inner:
                        tree.entries[name] = self.directory(inner, path + "/", known)
                elif stat.S_ISLNK(status.st_mode):
                    tree.entries[name] = target = os.readlink(name, dir_fd=descriptor)
                    self._budget.charge("." * len(target))
                elif isinstance(known, File) and _is_unchanged_package(path, known, status) and self._share(known):
                    self._count(known.size)
                    tree.entries[name] = known
                elif stat.S_ISREG(status.st_mode):
                    tree.entries[name] = self._file(descriptor, name)
        return tree

    def _share(self, file: File) -> bool:
        """One shared file keeps its whole store alive, so those of earlier copies must not pile up."""
        if file.store not in self._shared and sum(store.size for store in (*self._shared, file.store)) > MAX_COPY:
            return False
        self._shared.add(file.store)
        return True

    def _file(self, parent: int, name: str) -> File:
        with directory.open_file(parent, name) as (descriptor, status):
            self._count(left := status.st_size)
            offset = self._store.size
            while left and (piece := os.read(descriptor, min(left, _PIECE))):
                self._store.append(piece)
                left -= len(piece)
        return File(status.st_mode & 0o777, status.st_mtime_ns, self._store.size - offset, self._store, offset)

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > MAX_COPY:
            raise TooLarge(f"cannot copy the workspace: its files have more than {MAX_COPY:,} bytes")


def _is_unchanged_package(path: str, file: File, status: os.stat_result) -> bool:
    """Other files are always copied: one that is mapped into memory can change without a new time."""
    is_same = (file.size, file.modified) == (status.st_size, status.st_mtime_ns) and stat.S_ISREG(status.st_mode)
    return is_same and path.startswith(PACKAGES + "/")


def write(tree: Directory, target: int, prefix: str, is_off_limits: IsOffLimits, budget: Budget | None) -> None:
    """What the tree lacks is removed from the target, within the `budget`. Without one it stays."""
    for name, _ in directory.entries(target, "", budget) if budget else ():
        if name not in tree.entries and not is_off_limits(prefix + name, False):
            _remove(target, name, prefix + name, is_off_limits, budget)
    for name, wanted in tree.entries.items():
        if is_off_limits(path := prefix + name, isinstance(wanted, str)):
            continue
        try:
            present = os.lstat(name, dir_fd=target)
        except FileNotFoundError:
            present = None
        if isinstance(wanted, Directory):
            if not (present and stat.S_ISDIR(present.st_mode)):
                if present:
                    os.unlink(name, dir_fd=target)
                os.mkdir(name, 0o700, dir_fd=target)
            with directory.open_directory(target, name, unlock=True) as inner:
                write(wanted, inner, path + "/", is_off_limits, budget)
                os.fchmod(inner, wanted.mode)
        elif isinstance(wanted, str):
            if not present or _remove(target, name, path, is_off_limits, budget):
                os.symlink(wanted, name, dir_fd=target)
        elif not (present and (_is_unchanged_package(path, wanted, present) or _rewrite(wanted, target, name, path))):
            if not present or _remove(target, name, path, is_off_limits, budget):
                with directory.open_file(target, name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as (descriptor, _):
                    _fill(descriptor, wanted)


def _remove(parent: int, name: str, path: str, is_off_limits: IsOffLimits, budget: Budget | None) -> bool:
    """Whether it is gone. A directory stays if something in it is off limits."""
    if is_off_limits is nothing_is_off_limits or not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
        directory.remove(parent, name, budget)
        return True
    budget = budget or directory.removal_budget()
    with directory.open_directory(parent, name, unlock=True) as inner:
        names = [each for each, _ in directory.entries(inner, path + "/", budget)]
        removed = [
            not is_off_limits(f"{path}/{each}", False) and _remove(inner, each, f"{path}/{each}", is_off_limits, budget)
            for each in names
        ]
    if all(removed):
        os.rmdir(name, dir_fd=parent)
    return all(removed)


def _rewrite(file: File, parent: int, name: str, path: str) -> bool:
    """In place, since SQLite refuses a database whose inode has changed. Never a library that may be loaded."""
    if not path.startswith(PACKAGES + "/"):
        with contextlib.suppress(OSError), directory.open_file(parent, name, os.O_WRONLY) as (descriptor, status):
            if status.st_nlink == 1:  # Another name of it might be outside.
                _fill(descriptor, file)
                return True
    return False


def _fill(descriptor: int, file: File) -> None:
    done = 0
    while done < file.size:
        done += os.write(descriptor, file.store.read(file.offset + done, min(_PIECE, file.size - done)))
    os.ftruncate(descriptor, file.size)
    os.fchmod(descriptor, file.mode)
    os.utime(descriptor, ns=(file.modified, file.modified))

"""Opens, lists and removes what is in a hostile directory."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from pinfold._errors import SandBoxError, printable

MAX_ENTRIES = 100_000  # An entry counts once more for each 128 characters of its path.
MAX_DEPTH = 50
_MAX_REMOVED = 10 * MAX_ENTRIES
_CAUTIOUS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class TooLarge(SandBoxError):
    """The workspace is past a limit."""


class Budget:
    def __init__(self, entries: int = MAX_ENTRIES) -> None:
        self._entries = self._left = entries

    def charge(self, path: str) -> None:
        self._left -= 1 + len(path) // 128
        if self._left < 0:
            raise TooLarge(f"the workspace has more than {self._entries:,} files and directories")
        if path.count("/") > MAX_DEPTH:
            raise TooLarge(f"the workspace has directories more than {MAX_DEPTH} deep: {printable(path[:60])}...")


class Workspace:
    """A directory, known by its path and its inode: the code may be able to put another in its place."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self._status = os.fstat(descriptor)

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Workspace":
        """For a path that the application chose. The directory is made if it is missing."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError("workspace must be the path of a directory")
        try:
            os.makedirs(path, exist_ok=True)
            with closing(os.open(real := os.path.realpath(path), os.O_RDONLY | os.O_DIRECTORY)) as descriptor:
                return cls(real, descriptor)
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise SandBoxError(f"cannot use {os.fspath(path)!r} as a workspace: {cause}") from None

    @contextlib.contextmanager
    def opened(self, *, unlock: bool = False) -> Iterator[int]:
        with open_directory(None, self.path, unlock=unlock) as root:
            if not os.path.samestat(os.fstat(root), self._status):
                raise SandBoxError(f"the workspace {self.path!r} has been replaced by another directory")
            yield root

    @contextlib.contextmanager
    def parent_of(self, path: str | os.PathLike[str], *, create: bool = False) -> Iterator[tuple[int, str]]:
        """The directory that holds a path, and the last name. An OSError in the block then names the whole path."""
        *directories, last = self.names_in(path) or ["."]
        try:
            with contextlib.ExitStack() as stack:
                parent = stack.enter_context(self.opened())
                for name in directories:
                    if create:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(name, dir_fd=parent)
                    parent = stack.enter_context(open_directory(parent, name))
                yield parent, last
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None

    def names_in(self, path: str | os.PathLike[str]) -> list[str]:
        text = os.fspath(path)
        if not isinstance(text, str):
            raise TypeError(f"a path must be a str, not {type(text).__name__}")
        inside = text.removeprefix(self.path) if (text + "/").startswith(self.path + "/") else text
        names = [name for name in inside.split("/") if name not in ("", ".")]
        if ".." in names or (text.startswith("/") and inside is text):
            raise ValueError(f"{text!r} is not a path in the workspace: give one below it, without '..'")
        if len(names) > MAX_DEPTH + 1:
            raise ValueError(f"a path in the workspace can be at most {MAX_DEPTH} directories deep")
        return names


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open(parent: int | None, name: str, flags: int) -> int:
    try:
        return os.open(name, flags | _CAUTIOUS, 0o666, dir_fd=parent)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR) and stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            raise PermissionError(errno.EACCES, "links in a workspace are not followed", name) from None
        raise


def open_directory(parent: int | None, name: str, *, unlock: bool = False) -> contextlib.AbstractContextManager[int]:
    """With `unlock`, its owner first gets all rights to it back."""
    if unlock and stat.S_ISDIR(mode := os.lstat(name, dir_fd=parent).st_mode) and mode & 0o700 != 0o700:
        with contextlib.suppress(OSError, NotImplementedError, ValueError):  # It has just become a link.
            os.chmod(name, mode & 0o777 | 0o700, dir_fd=parent, follow_symlinks=False)
    return closing(_open(parent, name, os.O_RDONLY | os.O_DIRECTORY))


@contextlib.contextmanager
def open_file(parent: int, name: str, flags: int = os.O_RDONLY) -> Iterator[tuple[int, os.stat_result]]:
    """Only a regular file."""
    with closing(_open(parent, name, flags)) as descriptor:
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        if not stat.S_ISREG(status.st_mode):
            raise PermissionError(errno.EACCES, "it is not a regular file", name)
        yield descriptor, status


@contextlib.contextmanager
def replacing(parent: int, name: str, mode: int | None = None) -> Iterator[int]:
    """A new file that takes the name when the block ends well. Whatever had the name is never written to."""
    temporary = f".pinfold-{os.urandom(8).hex()}"
    try:
        with open_file(parent, temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as (descriptor, _):
            if mode is not None:
                os.fchmod(descriptor, mode)
            yield descriptor
        os.replace(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=parent)
        raise


def entries(directory: int, prefix: str, budget: Budget) -> Iterator[tuple[str, os.stat_result]]:
    """Each name with its `lstat`. `prefix` is the directory's path in the workspace, with a slash."""
    with os.scandir(directory) as listing:
        for entry in listing:
            budget.charge(prefix + entry.name)
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            yield entry.name, status


def remove(parent: int, name: str, budget: Budget | None = None) -> None:
    """A file, a link or a tree. The code chose its depth, so subdirectories are lifted to the top and not entered."""
    budget = budget or removal_budget()
    if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
        os.unlink(name, dir_fd=parent)
        return
    with open_directory(parent, name, unlock=True) as top:
        while directories := _unlink_files(top, budget):
            for directory in directories:
                with open_directory(top, directory, unlock=True) as inner:
                    for deeper in _unlink_files(inner, budget):
                        with open_directory(inner, deeper, unlock=True):
                            os.rename(deeper, os.urandom(8).hex(), src_dir_fd=inner, dst_dir_fd=top)
                os.rmdir(directory, dir_fd=top)
    os.rmdir(name, dir_fd=parent)


def removal_budget() -> Budget:
    return Budget(_MAX_REMOVED)


def _unlink_files(directory: int, budget: Budget) -> list[str]:
    """Returns the names of the subdirectories."""
    directories = []
    for name, status in entries(directory, "", budget):
        if stat.S_ISDIR(status.st_mode):
            directories.append(name)
        else:
            os.unlink(name, dir_fd=directory)
    return directories

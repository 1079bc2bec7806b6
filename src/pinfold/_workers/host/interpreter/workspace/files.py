"""`py.files`, and which files a run has made or changed."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator

from pinfold._errors import SandBoxError
from pinfold._workers.host.deadlines import in_thread
from pinfold._workers.host.interpreter.workspace import directory
from pinfold._workers.host.interpreter.workspace.directory import Budget, Workspace
from pinfold._workers.wire.interpreter import PACKAGES

MAX_READ = 256 * 2**20
_CLOCK_OF_FILES = 5 if sys.platform == "linux" else time.CLOCK_REALTIME  # CLOCK_REALTIME_COARSE
_LONGEST_TICK = 0.02

Path = str | os.PathLike[str]
Paths = list[str]  # In the classes below, `list` is a method.


class Files:
    """Moves data in and out of a workspace. Paths are relative to it. No link is followed."""

    def __init__(self, find_workspace: Callable[[], Workspace]) -> None:
        self._find_workspace = find_workspace  # It raises if there is none, which must wait for the first use.

    @property
    def _workspace(self) -> Workspace:
        return self._find_workspace()

    def write(self, path: Path, data: bytes | bytearray | memoryview | str) -> None:
        """Make or replace a file, and make its directories. Text is written as UTF-8."""
        content = memoryview(data.encode() if isinstance(data, str) else data)
        with self._workspace.parent_of(path, create=True) as (parent, name):
            mode = None
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR(present := os.lstat(name, dir_fd=parent).st_mode):
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
                mode = present & 0o777 if stat.S_ISREG(present) else None
            with directory.replacing(parent, name, mode) as descriptor, open(descriptor, "wb", closefd=False) as file:
                file.write(content)

    def read(self, path: Path, *, max_bytes: int = MAX_READ) -> bytes:
        """A regular file's content. One of more than `max_bytes` is an OSError."""
        with (
            self._workspace.parent_of(path) as (parent, name),
            directory.open_file(parent, name) as (descriptor, status),
        ):
            if status.st_size > max_bytes:
                raise OSError(errno.EFBIG, f"the file has {status.st_size:,} bytes, and max_bytes is {max_bytes:,}")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)

    def list(self, path: Path = "") -> Paths:
        """The sorted paths of the regular files, at any depth, in the workspace or in one of its directories."""
        prefix = "".join(f"{name}/" for name in self._workspace.names_in(path))
        with self._workspace.parent_of(path) as (parent, name), directory.open_directory(parent, name) as top:
            return sorted(path for path, _ in _regular_files(top, prefix, Budget()))

    def remove(self, path: Path) -> None:
        """A file, a link, or a directory with all that is in it."""
        if not self._workspace.names_in(path):
            raise ValueError("the workspace itself cannot be removed: name something in it")
        with self._workspace.parent_of(path) as (parent, name):
            directory.remove(parent, name)


class AsyncFiles:
    """`Files`, awaitable."""

    def __init__(self, files: Files) -> None:
        self._files = files

    async def write(self, path: Path, data: bytes | bytearray | memoryview | str) -> None:
        await in_thread(self._files.write, path, data)

    async def read(self, path: Path, *, max_bytes: int = MAX_READ) -> bytes:
        return await in_thread(lambda: self._files.read(path, max_bytes=max_bytes))

    async def list(self, path: Path = "") -> Paths:
        return await in_thread(self._files.list, path)

    async def remove(self, path: Path) -> None:
        await in_thread(self._files.remove, path)


class Watch:
    """Made before a run, to tell afterwards which files it has made or changed."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.is_complete = True
        self._before = self._look()
        # The clock that stamps files moves in ticks. A change within the tick of the last one might not show.
        newest = max((version[0] for version in self._before.values()), default=0)
        while 0 <= newest - time.clock_gettime_ns(_CLOCK_OF_FILES) < _LONGEST_TICK * 1e9:
            time.sleep(0.0005)

    def changed(self) -> list[str]:
        return sorted(path for path, version in self._look().items() if self._before.get(path) != version)

    def _look(self) -> dict[str, tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = {}
        try:
            with self._workspace.opened() as root:
                for path, status in _regular_files(root, "", Budget()):
                    found[path] = status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
        except (SandBoxError, OSError):
            self.is_complete = False
        return found


def _regular_files(top: int, prefix: str, budget: Budget) -> Iterator[tuple[str, os.stat_result]]:
    """Without installed packages and Python's bytecode."""
    for name, status in directory.entries(top, prefix, budget):
        if stat.S_ISREG(status.st_mode):
            yield prefix + name, status
        elif stat.S_ISDIR(status.st_mode) and name != "__pycache__" and prefix + name != PACKAGES:
            # It may have been locked, removed or replaced by now. Nothing in it could be read then.
            with (
                contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError),
                directory.open_directory(top, name) as inner,
            ):
                yield from _regular_files(inner, f"{prefix}{name}/", budget)

"""File operations, which run in the sandbox. Content crosses in pieces, through the tool `send` or `receive`."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from pinfold._policy.decisions.files import is_within

PIECE = 4 * 2**20


def search_path() -> str:
    return os.pathsep.join(os.get_exec_path())


def read(send: Callable[[bytes], object], path: str, max_bytes: int, is_prefix_enough: bool) -> None:
    if stat.S_ISDIR((status := os.stat(path)).st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    with open(path, "rb", opener=_open_regular) as file:
        if status.st_size > max_bytes and not is_prefix_enough:
            raise OSError(errno.EFBIG, f"the file has {status.st_size:,} bytes, and the limit is {max_bytes:,}", path)
        left = max_bytes if is_prefix_enough else max_bytes + 1  # The application notices a file that has grown.
        while piece := file.read(min(PIECE, left)):
            send(piece)
            left -= len(piece)


def write(receive: Callable[[], bytes], path: str) -> None:
    piece = receive()  # A source that cannot be read must not cost the old content.
    if not os.path.lexists(parent := os.path.dirname(path) or "."):
        os.makedirs(parent, exist_ok=True)
    with open(path, "wb", opener=_open_regular) as file:
        while piece:
            file.write(piece)
            piece = receive()


def _open_regular(path: str, flags: int) -> int:
    """A named pipe would hold up every other file operation."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise PermissionError(errno.EACCES, "it is not a regular file", path)
    return descriptor


def describe(path: str) -> tuple[bool, int | None]:
    """Whether it is a directory, and the size of a regular file."""
    status = os.stat(path)
    return stat.S_ISDIR(status.st_mode), status.st_size if stat.S_ISREG(status.st_mode) else None


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, it does not take a refusal for a missing file."""
    try:
        os.stat(path)
    except OSError as error:
        if isinstance(error, PermissionError):
            raise
        return False
    return True


def list_directory(path: str) -> list[tuple[str, bool, int | None]]:
    entries: list[tuple[str, bool, int | None]] = []
    for name in sorted(os.listdir(path)):
        try:
            entries.append((name, *describe(os.path.join(path, name))))
        except OSError:  # A link that leads nowhere, or out of the sandbox.
            entries.append((name, False, None))
    return entries


def make_directory(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def real_path(path: str) -> str:
    return os.path.realpath(path)


def remove(path: str, workspace: str) -> None:
    import shutil

    parent, name = os.path.split(path.rstrip("/") or "/")
    target = os.path.normpath(os.path.join(os.path.realpath(parent), name))
    if is_within(workspace, target):
        raise ValueError(f"cannot remove {path!r}: it is the workspace, or holds it")
    if stat.S_ISDIR(os.lstat(target).st_mode):
        shutil.rmtree(target)
    else:
        os.unlink(target)


def pack(send: Callable[[bytes], object], workspace: str, left_out: list[str]) -> None:
    """As a tar archive that can be unpacked under another path. Pipes and sockets are left out.

    A background job may be at work. As in GNU tar, a file that vanishes is skipped, and one that shrinks is padded.
    """
    import tarfile

    def add(name: str) -> None:
        path = os.path.join(workspace, name) if name != "." else workspace
        archive.inodes.clear()  # type: ignore[attr-defined]  # Other backends refuse an archive with a hard link.
        member = None if os.path.normpath(name) in left_out else archive.gettarinfo(path, name)
        if member is None or member.isdev():
            return
        if member.issym():
            if is_within(member.linkname, workspace):
                member.linkname = os.path.relpath(member.linkname, os.path.dirname(path))
            archive.addfile(member)
        elif member.isdir():
            archive.addfile(member)
            with _unlocked(path, member.mode, stat.S_IRUSR | stat.S_IXUSR):
                for entry in sorted(os.listdir(path)):
                    with contextlib.suppress(FileNotFoundError):
                        add(f"{name}/{entry}")
        else:
            with _unlocked(path, member.mode, stat.S_IRUSR), open(path, "rb", opener=_open_regular) as file:
                archive.addfile(member, SimpleNamespace(read=lambda size: file.read(size).ljust(size, b"\0")))

    stream: Any = SimpleNamespace(write=send)
    with tarfile.open(fileobj=stream, mode="w|", bufsize=PIECE // 16) as archive:
        add(".")


@contextlib.contextmanager
def _unlocked(path: str, mode: int, needed: int) -> Iterator[None]:
    """One `chmod 000` must not cost the whole snapshot."""
    if is_locked := mode & needed != needed:
        os.chmod(path, stat.S_IMODE(mode) | needed)
    try:
        yield
    finally:
        if is_locked:
            os.chmod(path, stat.S_IMODE(mode))


def unpack(receive: Callable[[], bytes], workspace: str) -> None:
    """The sandbox confines this. The checks keep it from the other directories that the policy makes writable."""
    import tarfile

    def checked(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        for member in archive:
            names = [member.name, member.linkname] if member.islnk() else [member.name]
            paths = [os.path.realpath(os.path.join(workspace, name)) for name in names]
            if member.isdev() or not all(is_within(path, workspace) for path in paths):
                raise PermissionError(errno.EACCES, "the archive holds a device, or leaves the workspace", member.name)
            member.mode &= 0o777
            member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
            if paths[0] != workspace:
                yield member

    unread = io.BytesIO()

    def read(size: int) -> bytes:
        nonlocal unread
        return unread.read(size) or (unread := io.BytesIO(receive())).read(size)

    stream: Any = SimpleNamespace(read=read)
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        archive.extraction_filter = lambda member, _: member  # Python's own would refuse a virtual environment's links.
        archive.extractall(workspace, checked(archive))

"""Facts about processes, from /proc. A process that has gone has none."""

import os


def read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            chunks = []
            while chunk := os.read(descriptor, 16384):
                chunks.append(chunk)
            return b"".join(chunks)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def listdir(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def status(pid: int, name: str, base: int = 10) -> int:
    """The last number on one line of the status file: for a process id, the one in its own namespace."""
    return field(read(f"/proc/{pid}/status"), name, base)


def field(text: bytes, name: str, base: int = 10) -> int:
    # A process chooses its name, which comes first, but the kernel escapes a newline in it.
    words = text.partition(b"\n%s:" % name.encode())[2].partition(b"\n")[0].removesuffix(b"kB").split()
    if not words:
        raise ProcessLookupError(3, "the process has gone")
    return int(words[-1], base)


def stat(pid: int) -> list[bytes]:
    """The fields of the stat file that follow the name: 0 is the state, 1 the parent, 2 the group."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


_HAS_CHILDREN_FILES = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def children(pid: int) -> list[int]:
    if not _HAS_CHILDREN_FILES:
        return [int(name) for name in listdir("/proc") if name.isdigit() and stat(int(name))[1:2] == [b"%d" % pid]]
    tasks = f"/proc/{pid}/task"
    return [int(child) for thread in listdir(tasks) for child in read(f"{tasks}/{thread}/children").split()]


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for parent in found:
        found += children(parent)
    return found


def descriptor_name(pid: int, number: int | str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{number}")
    except OSError:
        return ""

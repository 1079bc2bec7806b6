"""Facts about processes, from /proc. A process that has gone has none."""

import os

_TCP_LISTEN = b"0A"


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


def has_signal_waiting(thread: int) -> bool:
    text = read(f"/proc/{thread}/status")
    pending = field(text, "SigPnd", 16)
    # The kernel offers a signal for the whole process to its first thread.
    if field(text, "Tgid") == thread:
        pending |= field(text, "ShdPnd", 16)
    return bool(pending & ~field(text, "SigBlk", 16))


def sockets_serving(protocol: str, port: int) -> set[str]:
    """The listening TCP sockets, or the bound UDP sockets, on a port; named as a descriptor's link names them."""
    ending = b":%04X" % port
    rows = [
        line.split()
        for version in ("", "6")
        for line in read(f"/proc/net/{protocol}{version}").splitlines()
        if ending in line
    ]
    serving = [row for row in rows if row[1].endswith(ending) and (protocol == "udp" or row[3] == _TCP_LISTEN)]
    return {f"socket:[{int(row[9])}]" for row in serving}

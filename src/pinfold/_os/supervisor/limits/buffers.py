"""Measures what the kernel holds for a tree's pipes and sockets, which no process's resident size shows."""

import _socket
import os
import select

from pinfold._os.linux import procfs
from pinfold._os.linux.raw import syscall
from pinfold._os.supervisor.waiting import InterruptIfBlocked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

PIPE_BYTES = 65536  # Each counts as full. The filter lets none be made larger.
_DESCRIPTORS_AT_ONCE = 256
_SO_MEMINFO = 55
_RECEIVED, _SENT, _QUEUED = 0, 2, 5  # Among its numbers.


class BufferMeter:
    """Looks at a bounded number of descriptors at each count, and goes on from there at the next."""

    def __init__(self, can_borrow: bool) -> None:
        self._can_borrow = can_borrow
        self._sizes: dict[str, int] = {}  # By pipe or socket.
        self._scan: Iterator[None] | None = None
        self._resized = 0

    @property
    def is_midway(self) -> bool:
        return self._scan is not None

    def note_resized(self) -> None:
        self._resized += 1

    def bytes_used(self, threads: list[int]) -> int:
        self._scan = self._scan or self._measure_all(threads)
        with InterruptIfBlocked():  # Ours may be the last descriptor of a socket that lingers.
            if sum(1 for _ in zip(range(_DESCRIPTORS_AT_ONCE), self._scan, strict=False)) < _DESCRIPTORS_AT_ONCE:
                self._scan = None
        return sum(self._sizes.values())

    def _measure_all(self, threads: list[int]) -> "Iterator[None]":
        seen: set[str] = set()
        unknown: list[str] = []
        for thread in threads:
            for number in procfs.listdir(f"/proc/{thread}/fd"):
                name = procfs.descriptor_name(thread, number)
                if name.startswith(("pipe:", "socket:")) and name not in seen:
                    seen.add(name)
                    size = PIPE_BYTES if name[0] == "p" else self._of_socket(thread, int(number))
                    if size is None:
                        unknown.append(name)
                    else:
                        self._sizes[name] = size
                yield
        self._sizes = {name: size for name, size in self._sizes.items() if name in seen} | self._estimate(unknown)

    def _of_socket(self, thread: int, number: int) -> int | None:
        """None if the socket cannot be asked, or its answer would leave something out."""
        if not self._can_borrow:
            return None
        try:
            process = syscall("pidfd_open", thread, 0)
            try:
                descriptor = syscall("pidfd_getfd", process, number, 0)
            finally:
                os.close(process)
        except OSError:
            return None
        try:
            sock = _socket.socket(fileno=descriptor)
        except OSError:  # The number has gone to a file meanwhile.
            os.close(descriptor)
            return None
        try:
            poll = select.poll()
            poll.register(sock, select.POLLIN | select.POLLRDHUP)
            events = sum(event for _, event in poll.poll(0))
            # What waits in a Unix socket is charged to its sender, which may have gone.
            is_orphaned = events & select.POLLRDHUP or (events & select.POLLIN and sock.type == _socket.SOCK_DGRAM)
            if sock.family == _socket.AF_UNIX and is_orphaned:
                return None
            numbers = memoryview(sock.getsockopt(_socket.SOL_SOCKET, _SO_MEMINFO, 36)).cast("I")
            return numbers[_RECEIVED] + max(numbers[_SENT], numbers[_QUEUED])
        except OSError:
            return None
        finally:
            sock.close()

    def _estimate(self, names: list[str]) -> dict[str, int]:
        """TCP's queues are listed in /proc. Any other socket counts as full."""
        if not names:
            return {}
        queued = {} if self._can_borrow else _tcp_queues()
        usual, largest = (
            int(procfs.read(f"/proc/sys/net/core/wmem_{which}") or 1 << 22) for which in ("default", "max")
        )
        others = [name for name in names if name not in queued]
        full = {name: 2 * largest if index < self._resized else usual for index, name in enumerate(others)}
        return full | {name: queued[name] for name in names if name in queued}


def _tcp_queues() -> dict[str, int]:
    rows = [line.split() for table in ("tcp", "tcp6") for line in procfs.read(f"/proc/net/{table}").splitlines()[1:]]
    return {f"socket:[{int(row[9])}]": sum(int(part, 16) for part in row[4].split(b":")) for row in rows}

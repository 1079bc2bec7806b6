"""Measures the CPU time and the memory of a process tree that may be trying to hide them."""

import os
import time

from pinfold._os.linux import procfs
from pinfold._os.supervisor.limits.activity import cpu_clock
from pinfold._os.supervisor.limits.buffers import BufferMeter

SECONDS_BETWEEN_CPU_COUNTS = 0.01
_MAX_SIZES = 1024


class CpuMeter:
    """The kernel adds a child's time to its parent's only if the parent waits for it. So we also keep our own sum."""

    def __init__(self) -> None:
        self._last_seen: dict[tuple[int, bytes], float] = {}  # By process id and start time.
        self._exited: set[tuple[int, bytes]] = set()
        self._of_the_dead = 0.0
        self._unexplained_forks = 0
        self._start = 0.0

    def note_fork(self) -> None:
        self._unexplained_forks += 1

    def note_exit(self, pid: int) -> None:
        if (process := self._sample(pid, procfs.stat(pid))) and process not in self._exited:
            self._exited.add(process)
            self._unexplained_forks -= 1

    def restart(self, pids: list[int]) -> None:
        self._start += self.seconds(pids)

    def seconds(self, pids: list[int]) -> float:
        ticks = 0
        living = set()
        for pid in pids:
            fields = procfs.stat(pid)
            if process := self._sample(pid, fields):
                living.add(process)
                ticks += sum(map(int, fields[11:15]))
        for process in self._last_seen.keys() - living:
            if procfs.stat(process[0])[19:20] != [process[1]]:
                self._of_the_dead += self._last_seen.pop(process)
                self._exited.discard(process)
        # A process that a signal ended may have run unseen since the count before.
        killed = max(self._unexplained_forks - len(living - self._exited), 0)
        our_sum = sum(self._last_seen.values()) + self._of_the_dead + killed * SECONDS_BETWEEN_CPU_COUNTS
        return max(ticks / os.sysconf("SC_CLK_TCK") + sum(os.times()[2:4]), our_sum) - self._start

    def _sample(self, pid: int, fields: list[bytes]) -> tuple[int, bytes] | None:
        if not fields:
            return None
        try:
            self._last_seen[pid, fields[19]] = time.clock_gettime(cpu_clock(pid))
        except OSError:
            return None
        return pid, fields[19]


class MemoryMeter:
    """Counts pages that only the end of the program would free. The file ledger adds those of files on a tmpfs."""

    def __init__(self, can_borrow: bool) -> None:
        self.buffers = BufferMeter(can_borrow)
        self._shared_sizes: list[int] = []  # The largest first.

    def note_shared_mapping(self, size: int) -> None:
        self._shared_sizes = sorted([*self._shared_sizes, size], reverse=True)[:_MAX_SIZES]

    def bytes_used(self, pids: list[int], limit: float) -> int:
        threads = [living_thread(pid) for pid in pids]
        shared = self._shared_mappings(threads) + self.buffers.bytes_used(threads)
        resident = sum(_bytes(f"/proc/{thread}/status", "RssAnon", "VmSwap", "VmPTE") for thread in threads)
        if len(pids) > 1 and shared + resident > limit:
            # Forked processes share pages. Dividing them is slow, so it waits until it matters.
            resident = sum(map(_own_share, threads))
        return shared + resident

    def _shared_mappings(self, threads: list[int]) -> int:
        """One mapped page keeps a whole object alive, and /proc does not say how large that is.

        So each object counts as one of the largest that were ever asked for.
        """
        if not self._shared_sizes:
            return 0
        lines = [line for thread in threads for line in procfs.read(f"/proc/{thread}/maps").splitlines()]
        objects = {line.split()[4] for line in lines if line.endswith(b" /dev/zero (deleted)")}
        sizes = self._shared_sizes
        return sum(sizes[: len(objects)]) + max(len(objects) - len(sizes), 0) * sizes[-1]


def living_thread(pid: int) -> int:
    """Once a process's first thread has exited, /proc shows its memory and descriptors only under the others."""
    if procfs.stat(pid)[:1] != [b"Z"]:
        return pid
    return next((int(name) for name in procfs.listdir(f"/proc/{pid}/task") if int(name) != pid), pid)


def _own_share(thread: int) -> int:
    status = f"/proc/{thread}/status"
    share = _bytes(f"/proc/{thread}/smaps_rollup", "Pss_Anon", "SwapPss") or _bytes(status, "RssAnon", "VmSwap")
    return share + _bytes(status, "VmPTE")


def _bytes(path: str, *names: str) -> int:
    text = procfs.read(path)
    try:
        return 1024 * sum(procfs.field(text, name) for name in names)
    except ProcessLookupError:
        return 0

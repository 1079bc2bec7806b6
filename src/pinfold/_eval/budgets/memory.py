"""How much memory an evaluation holds, by two lower bounds.

Large results of guarded operations are counted exactly, for as long as they live. Everything else shows as growth of
the resident set, which is shared out between threads by their page faults.
"""

import os
import sys
from typing import Any

_LINUX = sys.platform == "linux"
if sys.platform != "win32":
    import resource

_SWEEP_AFTER = 1 << 18


def _faults() -> tuple[int, int]:
    """The page faults of this thread and of the process."""
    if not _LINUX:
        return 0, 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt, resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _resident() -> int:
    """The resident set in bytes or, where that cannot be read, its peak."""
    if sys.platform == "win32":
        return 0
    if _LINUX and os.access("/proc/self/statm", os.R_OK):
        try:
            with open("/proc/self/statm", "rb", buffering=0) as file:
                return int(file.read(200).split()[1]) * resource.getpagesize()
        except OSError:
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _references(entry: tuple[Any, int]) -> int:
    return sys.getrefcount(entry[0])


_UNUSED = _references((object(), 0))


class Memory:
    def __init__(self) -> None:
        self._entries: list[tuple[Any, int]] = []
        self._held = self._grown = 0
        self._next_sweep = _SWEEP_AFTER
        self._faults = _faults()
        self._resident = _resident()

    @property
    def used(self) -> int:
        return max(self._held, self._grown)

    def hold(self, value: object, size: int) -> None:
        self._entries.append((value, size))
        self._held += size
        if self._held > self._next_sweep:
            self.sweep()

    def sweep(self) -> None:
        """Let go of what only the meter still holds."""
        self._entries = [entry for entry in self._entries if _references(entry) > _UNUSED]
        self._held = sum(size for _, size in self._entries)
        self._next_sweep = self._held + self._held // 4 + _SWEEP_AFTER

    def measure(self, *, thorough: bool = False, counted: bool = True) -> None:
        """Take in the growth since the last call, or pass over it if it is not `counted`."""
        faults = _faults()
        mine, all_threads = faults[0] - self._faults[0], faults[1] - self._faults[1]
        if _LINUX and not all_threads and not thorough:
            return
        resident = _resident()
        growth = resident - self._resident
        self._faults, self._resident = faults, resident
        if growth > 0 and all_threads > mine:
            growth = growth * mine // all_threads
        if counted or growth < 0:
            self._grown = max(0, self._grown + growth)

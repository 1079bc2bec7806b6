"""Counts processes and threads at the moment when one more is asked for."""

import time

from pinfold._os.linux import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.confined_tree import ConfinedTree

_SECONDS_FOR_A_FORK, _SECONDS_FOR_A_THREAD = 1.0, 0.05


class TaskCounter:
    """A `clone` that was let through counts from that moment, not from when its child appears."""

    def __init__(self, tree: "ConfinedTree") -> None:
        self._tree = tree
        self._forking: dict[int, tuple[float, set[bytes]]] = {}  # By caller: since when, and its children before.
        self._cloning: dict[int, float] = {}
        self._threads_at_most = 0  # Zero until they are first counted.

    def processes(self) -> int:
        return len(self._tree.members_with_rightless())

    def threads(self) -> int:
        """Every process has at least one."""
        return sum(int(fields[17]) for pid in self._tree.members_with_rightless() if (fields := procfs.stat(pid)))

    def admit_process(self, caller: int, limit: float) -> bool:
        def is_under_way(other: int, since: float, before: set[bytes]) -> bool:
            return _is_running(other) and _children(other) <= before and time.monotonic() - since < _SECONDS_FOR_A_FORK

        self._forking = {
            other: state for other, state in self._forking.items() if other != caller and is_under_way(other, *state)
        }
        if self.processes() + len(self._forking) >= limit:
            return False
        self._forking[caller] = (time.monotonic(), _children(caller))
        return True

    def admit_thread(self, caller: int, limit: float) -> bool:
        now = time.monotonic()
        if not 0 < self._threads_at_most < limit:  # Counting is slow, so it waits until it could matter.
            self._cloning = {
                other: since
                for other, since in self._cloning.items()
                if other != caller and now - since < _SECONDS_FOR_A_THREAD and _is_running(other)
            }
            self._threads_at_most = self.threads() + len(self._cloning)
        if self._threads_at_most >= limit:
            return False
        self._threads_at_most += 1
        self._cloning[caller] = now
        return True


def _is_running(thread: int) -> bool:
    return procfs.stat(thread)[:1] in ([b"R"], [b"D"])


def _children(parent: int) -> set[bytes]:
    return set(procfs.read(f"/proc/{parent}/task/{parent}/children").split())

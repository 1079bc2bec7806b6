"""Tells when a sleeping tree runs again, so that nothing needs counting meanwhile.

A tree that uses no CPU time cannot use more of anything else. A POSIX timer on each process's CPU clock stays silent
while that process sleeps.
"""

import _signal
import os
import time

from pinfold._os.linux.raw import address_of, syscall, words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.loop import Loop

_SIGNAL = _signal.SIGVTALRM  # Blocked, like every signal that the supervisor does not handle.
_CPUCLOCK_SCHED, _TIMER_ABSTIME = 2, 1
_SIGEVENT = words(0, _SIGNAL).ljust(64, b"\0")  # SIGEV_SIGNAL is zero.


def cpu_clock(pid: int) -> int:
    return ~pid << 3 | _CPUCLOCK_SCHED


def cpu_times(pids: list[int]) -> dict[int, int]:
    """In nanoseconds. A process that has gone is left out."""
    found = {}
    for pid in pids:
        try:
            found[pid] = time.clock_gettime_ns(cpu_clock(pid))
        except OSError:
            continue
    return found


class ActivityAlarm:
    def __init__(self, loop: "Loop", on_activity: "Callable[[], None]") -> None:
        self._timers: list[int] = []
        signals = syscall("signalfd4", -1, words(1 << _SIGNAL - 1), 8, os.O_CLOEXEC | os.O_NONBLOCK)

        def ring(events: int) -> None:
            try:
                os.read(signals, 4096)
            except BlockingIOError:
                return  # Its timer was deleted meanwhile.
            on_activity()

        loop.watch(signals, ring)

    def arm(self, times: dict[int, int]) -> bool:
        """Rings once any of these clocks has passed its time. False if the kernel would not promise that."""
        identity = bytearray(4)
        try:
            for pid, now in times.items():
                syscall("timer_create", cpu_clock(pid) & 0xFFFFFFFF, _SIGEVENT, address_of(identity))
                self._timers.append(int.from_bytes(identity, "little"))
                syscall("timer_settime", self._timers[-1], _TIMER_ABSTIME, words(0, 0, *divmod(now + 1, 10**9)), 0)
        except (OSError, KeyError):
            self.disarm()
            return False
        return True

    def disarm(self) -> None:
        while self._timers:
            syscall("timer_delete", self._timers.pop())

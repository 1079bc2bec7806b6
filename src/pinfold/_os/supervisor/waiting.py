"""Calls that must wait, such as a slow `connect`, without making any other call wait."""

import _signal
import errno
import select

from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, attempt, fail

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.loop import Loop

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05
_PATIENCE = 0.002


class InterruptIfBlocked:
    """Interrupts a system call that blocks. The program shares its sockets' flags, so O_NONBLOCK is no guarantee."""

    def __enter__(self) -> None:
        self._outer_interval = _signal.setitimer(_signal.ITIMER_REAL, _PATIENCE, _PATIENCE)[1]

    def __exit__(self, *error: object) -> None:
        if not self._outer_interval:
            _signal.setitimer(_signal.ITIMER_REAL, 0)


def keep_trying(
    loop: "Loop",
    call: TrappedCall,
    try_once: "Callable[[], bool]",
    clean_up: "Callable[[], None]",
    ready: tuple[int, int] | None = None,
) -> None:
    """Until `try_once` has answered the call or raises. `ready` is a descriptor, and the poll events to wake for."""
    is_waiting = True
    pause = _FIRST_PAUSE

    def step(call: TrappedCall) -> None:
        nonlocal is_waiting
        is_waiting = False
        try:
            call.confirm()
            if not try_once():
                # The kernel holds the caller's signals back while we have its call.
                if procfs.has_signal_waiting(call.thread):
                    raise fail(errno.EINTR)
                is_waiting = True
        finally:
            if not is_waiting:
                if ready:
                    loop.forget(ready[0])
                with InterruptIfBlocked():  # Ours may be the last descriptor of a socket that lingers.
                    clean_up()

    def on_ready(events: int) -> None:
        attempt(call, step)
        if is_waiting and ready and is_ready(*ready):
            loop.forget(ready[0])  # It is ready and the try has not ended, so the timer takes the next turn.

    def on_timer() -> None:
        nonlocal pause
        if is_waiting:
            attempt(call, step)
            if is_waiting and ready:
                loop.watch(ready[0], on_ready, ready[1])
            pause = _FIRST_PAUSE if is_waiting and ready and is_ready(*ready) else min(2 * pause, _LONGEST_PAUSE)
            loop.later(pause, on_timer)

    attempt(call, step)
    if is_waiting:
        if ready:
            loop.watch(ready[0], on_ready, ready[1])
        loop.later(pause, on_timer)


def is_ready(descriptor: int, events: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, events)
    return bool(poll.poll(0))

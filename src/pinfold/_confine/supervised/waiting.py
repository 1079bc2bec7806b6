"""Calls that must wait, such as a slow `connect`, without making any other call wait."""

import errno
import select

from pinfold._confine.supervised import attempt
from pinfold._kernel import procfs
from pinfold._kernel.notify import Call, fail

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._confine.loop import Loop

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05


def keep_trying(
    loop: "Loop",
    call: Call,
    try_once: "Callable[[], bool]",
    clean_up: "Callable[[], None]",
    ready: tuple[int, int] | None = None,
) -> None:
    """Until `try_once` has answered the call or raises. `ready` is a descriptor, and the poll events to wake for."""
    is_waiting = True
    pause = _FIRST_PAUSE

    def step(call: Call) -> None:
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
                clean_up()

    def on_ready(events: int) -> None:
        if ready:
            loop.forget(ready[0])  # If it is ready and the try still fails, the timer takes over.
        attempt(call, step)

    def on_timer() -> None:
        nonlocal pause
        if is_waiting:
            attempt(call, step)
            pause = min(2 * pause, _LONGEST_PAUSE)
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

"""Calls that must wait, such as a slow `connect`, without making any other call wait.

A waiting call is tried again when its descriptor is ready. But the kernel has no event for two things: room in a Unix
server's backlog or a reader at a FIFO, and a signal for the caller, which it holds back while we have the call. So
the waiting calls also take turns to be looked at, on one timer that slows down while nothing changes. However many
calls wait, that costs a few looks each second, and nothing once none does.
"""

import _signal
import errno
import select
import time

from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, attempt, fail

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.loop import Loop

_FIRST_PAUSE, _SLOWING = 0.002, 1.25
_LONGEST_PAUSE, _LONGEST_QUIET_PAUSE = 0.2, 2  # The second, if only a signal aimed at one thread could be missed.
_PATIENCE = 0.002
_LONGEST_TIMER = 60  # A timer outlives its call. The turns notice a later deadline.
# The kernel turns this into EINTR, or makes the call again if the signal's handler has SA_RESTART.
_ERESTARTSYS = 512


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
    deadline: float | None = None,
    answer_in_part: "Callable[[], bool]" = lambda: False,
) -> None:
    """Until `try_once` has answered the call or raises.

    `ready` is a descriptor, and the poll events to wake for. There is also a try at `deadline`, on the monotonic clock.
    A call that has done some of its work must not start again after a signal. `answer_in_part` ends such a call.
    """
    wait = _Wait(loop, call, try_once, clean_up, ready, deadline, answer_in_part)
    wait.look()
    if not wait.has_ended:
        _turns.add(loop, wait)
        if deadline is not None and (left := deadline - time.monotonic()) < _LONGEST_TIMER:
            loop.later(left, wait.look)


def is_ready(descriptor: int, events: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, events)
    return bool(poll.poll(0))


def _is_signalled(thread: int) -> bool:
    """Whether a signal has woken a thread whose call we have. It then sleeps on in state D, for fatal signals only."""
    text = procfs.read(f"/proc/{thread}/status")
    pending = procfs.field(text, "SigPnd", 16) | procfs.field(text, "ShdPnd", 16)
    return b"\nState:\tD" in text and bool(pending & ~procfs.field(text, "SigBlk", 16))


class _Wait:
    def __init__(
        self,
        loop: "Loop",
        call: TrappedCall,
        try_once: "Callable[[], bool]",
        clean_up: "Callable[[], None]",
        ready: tuple[int, int] | None,
        deadline: float | None,
        answer_in_part: "Callable[[], bool]",
    ) -> None:
        self.call = call
        self._loop = loop
        self._try_once = try_once
        self._clean_up = clean_up
        self.ready = ready
        self._deadline = deadline
        self._answer_in_part = answer_in_part
        self.has_ended = False
        self._has_timer = False

    def look(self) -> None:
        if not self.has_ended:
            attempt(self.call, self._step)

    def _step(self, call: TrappedCall) -> None:
        self.has_ended = True
        if self.ready:
            self._loop.forget(self.ready[0])
        try:
            call.confirm()
            if self._try_once():
                return
            if not _is_signalled(call.thread):
                self._await_next_try()
                self.has_ended = False
            elif not self._answer_in_part():
                raise fail(_ERESTARTSYS if self._deadline is None else errno.EINTR)
        finally:
            if self.has_ended:
                _turns.remove(self)
                with InterruptIfBlocked():  # Ours may be the last descriptor of a socket that lingers.
                    self._clean_up()

    def _await_next_try(self) -> None:
        def on_timer() -> None:
            self._has_timer = False
            self.look()

        if self.ready and not is_ready(*self.ready):
            self._loop.watch(self.ready[0], lambda events: self.look(), self.ready[1])
        elif self.ready and not self._has_timer:  # It is ready and the call goes on, so a watch would spin.
            self._has_timer = True
            self._loop.later(_FIRST_PAUSE, on_timer)


class _Turns:
    def __init__(self) -> None:
        # Two kinds do not queue behind the rest: a process's first thread, which gets the process's signals, and a call
        # that has no descriptor to wake for.
        self._queues: dict[tuple[bool, bool], dict[_Wait, None]] = {}
        self._newest: _Wait | None = None
        self._pause = _FIRST_PAUSE
        self._timer: object = None

    def add(self, loop: "Loop", wait: _Wait) -> None:
        thread = wait.call.thread
        is_first = b"\nTgid:\t%d\n" % thread in procfs.read(f"/proc/{thread}/status")
        self._queues.setdefault((is_first, wait.ready is None), {})[wait] = None
        self._newest = wait
        if self._timer is None or self._pause > _FIRST_PAUSE:
            self._take_in(loop, _FIRST_PAUSE)

    def remove(self, wait: _Wait) -> None:
        for queue in self._queues.values():
            queue.pop(wait, None)

    def _take_in(self, loop: "Loop", pause: float) -> None:
        def take() -> None:
            if self._timer is take:
                self._timer = None
                has_changed = self._take()
                if kinds := [kind for kind, queue in self._queues.items() if queue]:
                    longest = _LONGEST_PAUSE if any(map(any, kinds)) else _LONGEST_QUIET_PAUSE
                    self._take_in(loop, _FIRST_PAUSE if has_changed else min(pause * _SLOWING, longest))

        self._pause, self._timer = pause, take
        loop.later(pause, take)

    def _take(self) -> bool:
        """Returns whether a call has ended. What ended it may well end the next one too."""
        due = [self._newest] if self._newest and not self._newest.has_ended else []
        for queue in self._queues.values():
            if wait := next(iter(queue), None):
                queue[wait] = queue.pop(wait)
                due.append(wait)
        for wait in dict.fromkeys(due):
            wait.look()
        return any(wait.has_ended for wait in due)


_turns = _Turns()  # A supervisor is a process with one loop.

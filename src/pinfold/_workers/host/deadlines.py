"""How long the application waits: until a deadline, or until the task that it works for is cancelled.

The async forms run the plain ones in a thread, so that there is one implementation and the event loop never blocks.
"""

import contextlib
import contextvars
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Expired(Exception):
    """The deadline has passed. Receiving can be taken up again."""


class Cancellation:
    """Can be set once, from any thread. Its descriptor is readable from then on, so that a wait need not poll."""

    _descriptors: tuple[int, ...] = ()

    def __init__(self) -> None:
        self.is_set = False
        self._descriptors = os.pipe()

    def fileno(self) -> int:
        return self._descriptors[0]

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            os.write(self._descriptors[1], b"!")

    def __del__(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)


# Of a thread that works for a task. Once it is set, every wait ends as if its time were up.
cancellation: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar("cancellation", default=None)


class _Clock(threading.local):
    seconds_stopped = 0.0


_clock = _Clock()


def now() -> float:
    """The time by which this thread's deadlines go. It stands still while the thread attends to a question."""
    return time.monotonic() - _clock.seconds_stopped


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    """Inside, the clock runs on. It is set back at the end."""
    before = now()
    try:
        yield
    finally:
        _clock.seconds_stopped = time.monotonic() - before


def deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else now() + seconds


def is_cancelled() -> bool:
    current = cancellation.get()
    return current is not None and current.is_set


def is_late(until: float) -> bool:
    return now() >= until or is_cancelled()


def check_deadline(until: float) -> None:
    if is_late(until):
        raise Expired


@contextlib.contextmanager
def uncancelled() -> Iterator[None]:
    """For an exchange that must not stop halfway, or that serves other calls too."""
    token = cancellation.set(None)
    try:
        yield
    finally:
        cancellation.reset(token)


async def in_thread(work: Callable[..., T], *arguments: object, then: Callable[[], object] = lambda: None) -> T:
    """Like `asyncio.to_thread`, but cancelling it stops the work, and the default executor's size is no limit.

    `then` is called once the work has ended, or could not start.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    outcome: dict[str, Any] = {}

    def run() -> None:
        cancellation.set(cancelled)
        try:
            outcome["value"] = work(*arguments)
        except BaseException as error:
            outcome["error"] = error
        then()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    try:
        cancelled = Cancellation()
        threading.Thread(target=contextvars.copy_context().run, args=(run,), name="pinfold", daemon=True).start()
    except (OSError, RuntimeError):
        then()
        raise
    try:
        await done.wait()
    except BaseException:
        cancelled.set()
        raise
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["value"]  # type: ignore[no-any-return]

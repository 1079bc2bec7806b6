"""Where the application's async functions run, such as a tool or `on_denial`, while a thread waits for a sandbox."""

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from pinfold._workers.host.deadlines import Expired, check_deadline, now

_SECONDS_TO_CLEAN_UP = 0.1

# The event loop of the `AsyncInterpreter` that this thread is working for.
callers_loop: contextvars.ContextVar[Any] = contextvars.ContextVar("callers_loop", default=None)


class OwnLoop:
    """An event loop in a thread, because the caller's thread may be running one already. It starts on first use."""

    def __init__(self) -> None:
        self._loop: Any = None
        self._owner = 0  # A forked copy of the application lacks the thread.
        self._lock = threading.Lock()
        self.close: Callable[[], object] = lambda: None

    def __call__(self) -> Any:
        import asyncio

        if self._owner != os.getpid():
            with self._lock:
                if self._owner != os.getpid():
                    loop = self._loop = asyncio.new_event_loop()
                    threading.Thread(target=_run, args=[loop], name="pinfold", daemon=True).start()
                    self._owner, self.close = os.getpid(), weakref.finalize(self, _stop, loop, os.getpid())
        return self._loop


def _run(loop: Any) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


def _stop(loop: Any, owner: int) -> None:
    if os.getpid() == owner:
        loop.call_soon_threadsafe(loop.call_later, _SECONDS_TO_CLEAN_UP, loop.stop)


def wait_on(
    loop: Any, awaitable: Awaitable[object], until: float, is_moot: Callable[[], bool] = lambda: False
) -> object:
    import asyncio
    import concurrent.futures

    async def wait() -> object:
        return await awaitable

    future = asyncio.run_coroutine_threadsafe(wait(), loop)
    try:
        while not concurrent.futures.wait([future], max(0, min(0.05, until - now()))).done:
            check_deadline(until)
            if is_moot():
                raise Expired
        return future.result()
    finally:
        future.cancel()

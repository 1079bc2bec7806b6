"""The async forms run the plain ones in a thread, so that there is one implementation and the loop never blocks."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from pinfold._workers.host.channel import cancellation

T = TypeVar("T")


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but cancelling it stops the work, and the default executor's size is no limit."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    cancelled = threading.Event()
    outcome: dict[str, Any] = {}

    def run() -> None:
        cancellation.set(cancelled)
        try:
            outcome["value"] = work(*arguments)
        except BaseException as error:
            outcome["error"] = error
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="pinfold", daemon=True).start()
    try:
        await done.wait()
    finally:
        cancelled.set()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["value"]  # type: ignore[no-any-return]

"""Lets a limited number of calls run at once. Threads and tasks wait in one queue, and a task holds no thread."""

import collections
import threading
from collections.abc import Callable
from typing import Any


class Turns:
    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._changed = threading.Condition()  # Reentrant: the garbage collector may close a generator at any moment.
        self._waiting: collections.OrderedDict[Callable[[], object], None] = collections.OrderedDict()

    def take(self) -> None:
        granted = threading.Lock()
        granted.acquire()
        wake = granted.release
        if self._take_or_queue(wake):
            return
        try:
            granted.acquire()
        except BaseException:
            self._leave(wake)
            raise

    async def take_async(self) -> None:
        import asyncio

        loop, granted = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> Any:
            return loop.call_soon_threadsafe(granted.set)

        if self._take_or_queue(wake):
            return
        try:
            await granted.wait()
        except GeneratorExit:  # Its loop has closed, so `give_back` skips it.
            raise
        except BaseException:
            self._leave(wake)
            raise

    def give_back(self) -> None:
        with self._changed:
            while self._waiting:
                try:
                    self._waiting.popitem(last=False)[0]()
                    return
                except RuntimeError:
                    pass  # Its event loop has closed.
            self._free += 1
            if self._free == self._count:
                self._changed.notify_all()

    def wait_until_unused(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._free == self._count, seconds)

    def _take_or_queue(self, wake: Callable[[], object]) -> bool:
        with self._changed:
            if self._free:
                self._free -= 1
                return True
            self._waiting[wake] = None
            return False

    def _leave(self, wake: Callable[[], object]) -> None:
        with self._changed:
            if wake in self._waiting:
                del self._waiting[wake]
            else:  # Its turn came at the same moment.
                self.give_back()

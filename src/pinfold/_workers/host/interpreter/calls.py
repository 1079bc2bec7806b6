"""Serves the code's calls of tools during one request.

A plain tool runs in the thread that waits for the worker. Async tools run on an event loop: the caller's, or one in a
thread of ours. Each wakes the waiting thread when it has finished, and only that thread writes to the channel.
"""

import collections
import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

from pinfold._errors import SandBoxError, SandBoxProtocolError
from pinfold._workers.host.deadlines import Expired, check_deadline
from pinfold._workers.host.event_loops import wait_on
from pinfold._workers.host.interpreter.tools import Toolbox, Tools
from pinfold._workers.wire import protocol
from pinfold._workers.wire.framing import Parts, frame_request
from pinfold._workers.wire.interpreter import WITHDRAW

SIDE_BY_SIDE = 16
_MAX_OPEN = 10_000  # Calls of async tools that run or wait, and the bytes of their arguments.
_MAX_OPEN_SIZE = 256 * 2**20


class Calls:
    _wake: tuple[int, ...] = ()  # A pipe, made for the first call of an async tool.

    def __init__(self, toolbox: Toolbox, tools: Tools, async_tools: Tools, loop: Callable[[], Any]) -> None:
        self._toolbox = toolbox
        self._tools = tools
        self._async_tools = async_tools
        self._loop = loop
        self.open: dict[int, tuple[str, int, Any]] = {}  # By number: the tool, the size of the call and its future.
        self._open_size = 0
        self._finished: collections.deque[int] = collections.deque()
        self._turns: Any = None
        self.is_late = False

    @property
    def wake(self) -> int:
        """A descriptor that is readable when `finished` has something."""
        return self._wake[0]

    def take(self, call: protocol.Callback, size: int, until: float) -> Parts | None:
        """The reply, if it is known at once."""
        if call.name == WITHDRAW:
            if call.number not in self.open:
                return None  # Its reply is on the way.
            self._close(call.number)[1].cancel()
            return frame_request(protocol.CallbackInterrupted(call.number))
        if call.number in self.open:
            raise SandBoxProtocolError("the sandbox sent an invalid call of a tool")
        try:
            if self.is_late:
                raise Expired
            if call.name in self._async_tools:
                self._start(call, size)
                return None
            if call.name not in self._tools:
                raise NameError(f"there is no tool named {call.name!r}")
            value = self._tools[call.name](*call.args, **call.kwargs)
            if inspect.isawaitable(value):
                value = wait_on(self._loop(), value, until)
            check_deadline(until)
            return frame_request(protocol.CallbackReturned(call.number), self._toolbox.pack_result(call.name, value))
        except Expired:
            return frame_request(protocol.CallbackInterrupted(call.number))
        except Exception as error:
            return frame_request(protocol.CallbackRaised(call.number, self._toolbox.pack_error(error)))

    def _start(self, call: protocol.Callback, size: int) -> None:
        import asyncio

        if len(self.open) >= _MAX_OPEN or self._open_size + size > _MAX_OPEN_SIZE:
            limits = f"{_MAX_OPEN:,} calls of async tools, with {_MAX_OPEN_SIZE >> 20} MB of arguments"
            raise SandBoxError(f"at most {limits}, can be open at once: await them in batches")
        if not self._wake:
            self._wake, self._turns = os.pipe(), asyncio.Semaphore(SIDE_BY_SIDE)
            for descriptor in self._wake:
                os.set_blocking(descriptor, False)
        tool = self._async_tools[call.name]

        async def run() -> object:
            async with self._turns:
                if inspect.iscoroutinefunction(tool):
                    return await tool(*call.args, **call.kwargs)
                value = await asyncio.to_thread(tool, *call.args, **call.kwargs)
                return await value if inspect.isawaitable(value) else value

        def announce(future: object) -> None:
            self._finished.append(call.number)
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake[1], b"!")

        future = asyncio.run_coroutine_threadsafe(run(), self._loop())
        self.open[call.number] = call.name, size, future
        self._open_size += size
        future.add_done_callback(announce)

    def finished(self) -> Iterator[Parts]:
        """The replies of the async tools that have finished."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake[0], 65536)
        while self._finished:
            number = self._finished.popleft()
            if number in self.open and self.open[number][2].done():
                name, future = self._close(number)
                try:
                    packed = self._toolbox.pack_data(name, future.result())
                except Exception as error:
                    yield frame_request(protocol.CallbackRaised(number, self._toolbox.pack_error(error)))
                else:
                    yield frame_request(protocol.CallbackReturned(number), packed)

    def _close(self, number: int) -> tuple[str, Any]:
        name, size, future = self.open.pop(number)
        self._open_size -= size
        return name, future

    def cancel(self) -> None:
        for number in list(self.open):
            self._close(number)[1].cancel()

    def __del__(self) -> None:
        for descriptor in self._wake:
            os.close(descriptor)

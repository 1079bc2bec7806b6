"""The code's stand-ins for the application's tools.

Several calls can be open at once, and their replies come in any order. No thread waits for them: whoever needs a reply
reads the channel, and hands on those of others. That is a plain tool's caller, or an event loop that awaits a tool.
"""

import contextlib
import itertools
import os
import select
import sys
import types
from _thread import RLock
from collections.abc import Callable
from typing import Any

from pinfold._errors import SandBoxError
from pinfold._workers.guest.interpreter import interrupts
from pinfold._workers.guest.link import Pickled, encode_result, unpickle
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire import protocol
from pinfold._workers.wire.decode import decode
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.format import HEADER
from pinfold._workers.wire.framing import join_if_small, read_header
from pinfold._workers.wire.interpreter import WITHDRAW, Tool
from pinfold._workers.wire.protocol import CHANNEL, Answer

Reply = tuple[Any, Pickled]

_PIECE = 4 * select.PIPE_BUF  # A socket that is writable has room for this much.
_NOT_ASYNC = "call it without `await`. To await or gather it, the application must pass it in async_tools"


class Tools:
    def __init__(self, worker: Worker, namespace: dict[str, Any]) -> None:
        self._worker = worker
        self._namespace = namespace
        self.offered: dict[Tool, Callable[..., object]] = {}
        self._numbers = itertools.count()
        self._open: dict[int, Callable[[Reply], object]] = {}  # What to do with the reply to each call.
        self._awaited: dict[object, int] = {}  # For each event loop, the number of its open calls.
        self.talking = RLock()
        self._is_running = False
        self._last_plain = ""

    def begin(self) -> None:
        self._is_running, self._last_plain = True, ""

    def end(self) -> None:
        """Afterwards no reply is due, so the next message is a request."""
        if not self._worker.owns_channel:
            return
        with self.talking:
            self._is_running = False
            for number in list(self._open):
                self._withdraw(number)
            while self._open:
                self._receive()

    def offer(self, tools: list[Tool]) -> None:
        for tool in self.offered.keys() - tools:
            if self._namespace.get(tool.name) is self.offered.pop(tool):
                del self._namespace[tool.name]
        for tool in tools:
            if tool not in self.offered:
                self.offered[tool] = self._make(tool)
            self._namespace[tool.name] = self.offered[tool]

    def explain(self, error: TypeError) -> None:
        """For the likes of `asyncio.gather(tool(1), tool(2))`, where the tool has run before the mistake shows."""
        if self._last_plain and any(word in str(error) for word in ("awaitable", "coroutine", "'await'", "awaited")):
            error.add_note(f"{self._last_plain}() returns its result at once: {_NOT_ASYNC}")

    def _make(self, tool: Tool) -> Callable[..., object]:
        def plain(*args: object, **kwargs: object) -> object:
            if _awaits_the_result(sys._getframe().f_back):
                raise TypeError(f"the tool {tool.name}() is not async: {_NOT_ASYNC}")
            self._last_plain = tool.name
            return self.call(tool.name, *args, **kwargs)

        async def awaitable(*args: object, **kwargs: object) -> object:
            return await self._call_async(tool.name, args, kwargs)

        function: Any = awaitable if tool.is_async else plain
        function.__name__ = function.__qualname__ = tool.name
        function.__doc__, function.__module__, function.__annotations__ = tool.doc, "__main__", {}
        if tool.parameters is not None:
            from pinfold._workers.wire.interpreter_signatures import signature_of

            function.__signature__ = signature_of(tool)
        return function  # type: ignore[no-any-return]

    def call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        replies: list[Reply] = []
        with self.talking, interrupts.held_off():
            self._start(name, args, kwargs, replies.append)
            while not replies:
                self._receive()
        reply, pickled = replies[0]
        if isinstance(reply, protocol.CallbackInterrupted):
            raise KeyboardInterrupt
        if isinstance(reply, protocol.CallbackRaised):
            raise rebuild(reply.description)
        return unpickle(pickled)

    async def _call_async(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        import asyncio

        loop = asyncio.get_running_loop()
        future: asyncio.Future[Reply] = loop.create_future()

        def deliver(reply: Reply) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(reply))

        with self.talking, interrupts.held_off():
            number = self._start(name, args, kwargs, deliver)
            self._awaited[loop] = self._awaited.get(loop, 0) + 1
            loop.add_reader(CHANNEL, self._receive_if_due)
        try:
            reply, parts = await future
        finally:
            with self.talking, interrupts.held_off():
                self._withdraw(number)
                self._awaited[loop] -= 1
                if not self._awaited[loop]:
                    del self._awaited[loop]
                    loop.remove_reader(CHANNEL)
        if isinstance(reply, protocol.CallbackInterrupted):
            raise SandBoxError(f"the run ended before {name}() returned: await a tool in the run that calls it")
        if isinstance(reply, protocol.CallbackRaised):
            raise rebuild(reply.description)
        return decode(parts[0][HEADER.size :], read_header(parts[0][: HEADER.size])[1])[0]

    def _start(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object], deliver: Callable[[Reply], object]
    ) -> int:
        if not self._worker.owns_channel:
            raise SandBoxError("a tool cannot be called from a process that the code started")
        if not self._is_running:
            raise SandBoxError("a tool can be called only during a run")
        number = next(self._numbers)
        self._send(protocol.Callback(number, name, args, kwargs))
        self._open[number] = deliver
        return number

    def _withdraw(self, number: int) -> None:
        if number in self._open:
            self._send(protocol.Callback(number, WITHDRAW, (), {}))

    def _send(self, call: protocol.Callback) -> None:
        parts = encode_result(Answer.CALLBACK, tuple(call))
        if not self._open:
            self._worker.link.write(parts)
            return
        for part in join_if_small(parts):  # The application may be stuck in sending a reply, so read meanwhile.
            rest = memoryview(part)
            while rest:
                readable, writable, _ = select.select([CHANNEL], [CHANNEL], [])
                if writable:
                    rest = rest[os.write(CHANNEL, rest[:_PIECE]) :]
                elif readable:
                    self._receive()

    def _receive(self) -> None:
        reply = self._worker.link.receive()
        self._open.pop(reply[0].number)(reply)

    def _receive_if_due(self) -> None:
        with self.talking, interrupts.held_off():
            if self._open and select.select([CHANNEL], [], [], 0)[0]:
                self._receive()


def _awaits_the_result(caller: types.FrameType | None) -> bool:
    """Found out before the tool runs, since it may have effects."""
    if caller is None or not caller.f_code.co_flags & 0x280:  # A coroutine or an async generator.
        return False
    from opcode import opmap

    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2].lstrip(bytes([opmap["CACHE"]]))
    return following[:1] == bytes([opmap["GET_AWAITABLE"]])

"""A worker: answers the application's requests, one at a time, until its channel closes."""

import io
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pinfold._workers.guest import unpacking
from pinfold._workers.guest.link import Link, Pickled
from pinfold._workers.wire import protocol
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_description import describe
from pinfold._workers.wire.framing import Parts
from pinfold._workers.wire.protocol import Answer

Handler = Callable[[Any, Pickled], Parts]  # Takes a request and its pickle, and gives the final answer.


class _Stream(io.FileIO):
    """The fork server's stdout or stderr, which becomes a pipe in each worker."""

    def seekable(self) -> bool:
        return False


class Worker:
    """Made before the fork. Each page of memory that a new process writes to costs a copy, so it does little there."""

    def __init__(self, link: Link) -> None:
        for number, name in ((1, "stdout"), (2, "stderr")):
            file = io.BufferedWriter(_Stream(number, "w", closefd=False))
            stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", line_buffering=True)  # A crash loses no line.
            vars(sys).update({name: stream, f"__{name}__": stream})
        self.link = link
        self.is_finished = False
        self._pid = 0
        self._loop: Any = None

    def adopt_process(self) -> None:
        """Called in each new worker. A process that the program forks is not one, and must not use the channel."""
        self._pid = os.getpid()
        if "numpy.random" in sys.modules:  # Unlike `random`, it would repeat the same numbers in every worker.
            sys.modules["numpy.random"].seed()

    @property
    def owns_channel(self) -> bool:
        return os.getpid() == self._pid

    def serve(self, handlers: Mapping[type, Handler]) -> None:
        """Returns when the application has closed the channel, or a handler has set `is_finished`."""
        try:
            while not self.is_finished:
                self.answer(handlers, *self.link.receive())
        except (EOFError, ConnectionError):
            pass

    def answer(self, handlers: Mapping[type, Handler], request: object, pickled: Pickled) -> None:
        if type(request) is protocol.Cancel:  # It crossed the answer.
            return
        try:
            answer = handlers[type(request)](request, pickled)
        except BaseException as error:
            unpacking.explain(error)
            answer = encode(Answer.ERROR, describe(error))
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except Exception:
                pass  # The program closed or replaced it.
        if not self.owns_channel:  # The program forked, and both copies returned.
            os._exit(0)
        self.link.write(answer)

    def wait_for(self, awaitable: Awaitable[object], *, may_be_cancelled: bool = False) -> object:
        """All on one event loop, so that what one call opens the next can use."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = asyncio.ensure_future(awaitable, loop=self._loop)
        if may_be_cancelled:  # Whatever the application sends now is a `Cancel`, which `serve` then skips.
            self._loop.add_reader(protocol.CHANNEL, lambda: (self._loop.remove_reader(protocol.CHANNEL), task.cancel()))
        try:
            return self._loop.run_until_complete(task)
        finally:
            if may_be_cancelled:
                self._loop.remove_reader(protocol.CHANNEL)
            task.cancel()  # If it was interrupted, it must not go on during the next request.

    def close_loop(self) -> None:
        """As at the end of `asyncio.run`."""
        if self._loop is None or self._loop.is_closed():
            return
        import asyncio

        with asyncio.Runner(loop_factory=lambda: self._loop):
            pass

"""A worker: answers the application's requests, one at a time, until its channel closes."""

import functools
import io
import os
import pickle
import sys
import types
from _thread import RLock
from collections.abc import Awaitable, Callable
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._python.callers import call_as_program
from pinfold._workers.guest import unpacking
from pinfold._workers.guest.forwarder import Forwarder, Levels
from pinfold._workers.wire import failures, protocol
from pinfold._workers.wire.encode import Parts, encode
from pinfold._workers.wire.format import Unsendable

_JOINED_WRITE = 65536  # Smaller messages go in one write.

Pickled = list[bytearray]


class _Unpickler(pickle.Unpickler):
    """The guards would allow `pickle.loads` here, but only after a look at the stack that costs as much as a call."""

    def find_class(self, module: str, name: str) -> object:
        __import__(module)
        return functools.reduce(getattr, name.split("."), sys.modules[module])


class Link:
    """The sandbox's end of a channel."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._reader = io.BufferedReader(io.FileIO(descriptor, closefd=False))
        self._sending = RLock()

    def receive(self) -> tuple[str, Any, Pickled]:
        (size,) = protocol.HEAD_SIZE.unpack(self._read(protocol.HEAD_SIZE.size))
        verb, options, sizes = _Unpickler(io.BytesIO(self._read(size))).load()
        return verb, options, [self._read(size) for size in sizes]

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        if self._reader.readinto(data) < size:
            raise EOFError
        return data

    def send(self, kind: int, value: object) -> None:
        self.write(encode(kind, value))

    def write(self, parts: Parts) -> None:
        if sum(map(len, parts)) < _JOINED_WRITE:
            parts = [b"".join(parts)]
        with self._sending:
            for part in parts:
                rest = memoryview(part)
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]


def unpickle(pickled: Pickled) -> Any:
    return _Unpickler(io.BytesIO(pickled[0]), buffers=pickled[1:]).load()


def encode_result(kind: int, value: object, *, records: bool = False) -> Parts:
    try:
        return encode(kind, value, records=records)
    except Unsendable as error:
        raise SandBoxProtocolError(str(error)) from None


class _Stream(io.FileIO):
    """The template's stdout or stderr, which becomes a pipe in each worker."""

    def seekable(self) -> bool:
        return False


class Worker:
    """Made in the template. Each page of memory that a new process writes to costs a copy, so it does little there."""

    def __init__(self, link: Link) -> None:
        for number, name in ((1, "stdout"), (2, "stderr")):
            file = io.BufferedWriter(_Stream(number, "w", closefd=False))
            stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", line_buffering=True)  # A crash loses no line.
            vars(sys).update({name: stream, f"__{name}__": stream})
        self.link = link
        self._pid = 0
        self._functions: dict[int, Callable[..., object]] = {}
        self._generator: Any = None
        self._loop: Any = None
        self._notebook: Any = None
        self._log = Forwarder(self._send_log)

    def serve(self) -> None:
        self._pid = os.getpid()
        if "numpy.random" in sys.modules:  # Unlike `random`, it would repeat the template's numbers in every worker.
            sys.modules["numpy.random"].seed()
        try:
            self._answer_for_ever()
        except (EOFError, ConnectionError):
            pass

    def _answer_for_ever(self) -> None:
        while True:
            verb, options, pickled = self.link.receive()
            try:
                answer = getattr(self, "_" + verb)(options, pickled)
            except BaseException as error:
                unpacking.explain(error)
                answer = encode(protocol.ERROR, failures.describe(error))
            for stream in (sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except Exception:
                    pass  # The program closed or replaced it.
            if os.getpid() != self._pid:  # The program forked, and both copies returned.
                os._exit(0)
            self.link.write(answer)
            if verb == "task":
                os._exit(0)  # Sooner than the sweep would end it.
            del answer, pickled

    def _load(self, options: tuple[int | None, Levels], pickled: Pickled) -> Parts:
        key, levels = options
        self._log.adopt(levels)
        function = unpickle(pickled)
        if key is not None:
            self._functions[key] = function
        return encode(protocol.RESULT, None)

    def _call(self, options: tuple[int | None, Levels, str], pickled: Pickled) -> Parts:
        key, levels, wanted = options
        self._log.adopt(levels)
        function, args, kwargs = unpickle(pickled)
        result = call_as_program(function if key is None else self._functions[key], *args, **kwargs)
        if wanted == "items":
            self._generator = result
            return self._advance("send", None)
        if isinstance(result, types.CoroutineType):
            result = self.wait_for(result)
        return encode_result(protocol.RESULT, result if wanted == "value" else None, records=True)

    _task = _call

    def _step(self, method: str, pickled: Pickled) -> Parts:
        return self._advance(method, *unpickle(pickled))

    def _advance(self, method: str, *arguments: object) -> Parts:
        try:
            if isinstance(self._generator, types.AsyncGeneratorType):
                item = self.wait_for(getattr(self._generator, "a" + method)(*arguments))
            else:
                item = getattr(self._generator, method)(*arguments)
        except (StopIteration, StopAsyncIteration) as stop:
            return encode_result(protocol.RESULT, getattr(stop, "value", None), records=True)
        if method == "close":
            return encode(protocol.RESULT, None)
        try:
            return encode_result(protocol.YIELD, item, records=True)
        except SandBoxProtocolError:
            self._advance("close")
            raise

    def _open_notebook(self, *_: object) -> Parts:
        from pinfold._workers.guest.notebook import Notebook

        self._notebook = Notebook(self)
        return encode(protocol.RESULT, None)

    def _run(self, options: Any, pickled: Pickled) -> Parts:
        answer: Parts = self._notebook.run(*options, pickled)
        return answer

    def _send_log(self, record: object) -> None:
        if os.getpid() == self._pid:  # Messages of two processes could interleave.
            self.link.send(protocol.LOG, record)

    def wait_for(self, awaitable: Awaitable[object]) -> object:
        """All on one event loop, so that what one call opens the next can use."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()  # If it was interrupted, it must not go on during the next request.

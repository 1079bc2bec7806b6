"""A worker: answers the application's requests, one at a time, until its channel closes."""

import contextlib
import io
import marshal
import os
import pickle
import sys
import types
from _thread import RLock
from collections.abc import Awaitable, Callable
from typing import Any

from pinfold._calls import failures, logs, protocol, unpacking
from pinfold._calls.wire.encode import Parts, encode
from pinfold._calls.wire.format import Unsendable
from pinfold._errors import SandBoxProtocolError
from pinfold._guards.callers import call_as_program

_JOINED_WRITE = 65536  # Smaller messages go in one write.

Pickled = list[bytearray]


class Link:
    """The sandbox's end of a channel."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._reader = io.BufferedReader(io.FileIO(descriptor, closefd=False))
        self._sending = RLock()

    def receive(self) -> tuple[str, Any, Pickled]:
        (size,) = protocol.HEAD_SIZE.unpack(self._read(protocol.HEAD_SIZE.size))
        verb, options, sizes = marshal.loads(self._read(size))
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
    return pickle.loads(pickled[0], buffers=pickled[1:])


def encode_result(kind: int, value: object, *, records: bool = False) -> Parts:
    try:
        return encode(kind, value, records=records)
    except Unsendable as error:
        raise SandBoxProtocolError(str(error)) from None


def serve(channel: int, stdout: int, stderr: int) -> None:
    os.set_inheritable(channel, False)
    for descriptor, number, name in ((stdout, 1, "stdout"), (stderr, 2, "stderr")):
        os.dup2(descriptor, number)
        os.close(descriptor)
        file = io.BufferedWriter(io.FileIO(number, "w", closefd=False))
        stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", line_buffering=True)  # A crash loses no line.
        vars(sys).update({name: stream, f"__{name}__": stream})
    if "numpy.random" in sys.modules:  # Unlike `random`, it would repeat the template's numbers in every worker.
        sys.modules["numpy.random"].seed()
    with contextlib.suppress(EOFError, ConnectionError):
        Worker(Link(channel)).serve()


class Worker:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._pid = os.getpid()
        self._functions: dict[int, Callable[..., object]] = {}
        self._generator: Any = None
        self._loop: Any = None
        self._notebook: Any = None
        self._log: logs.Forwarder | None = None

    def serve(self) -> None:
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
            del answer, pickled

    def _load(self, options: tuple[int | None, logs.Levels], pickled: Pickled) -> Parts:
        key, levels = options
        self._forward_logs(levels)
        function = unpickle(pickled)
        if key is not None:
            self._functions[key] = function
        return encode(protocol.RESULT, None)

    def _call(self, options: tuple[int | None, logs.Levels, str], pickled: Pickled) -> Parts:
        key, levels, wanted = options
        self._forward_logs(levels)
        function, args, kwargs = unpickle(pickled)
        result = call_as_program(function if key is None else self._functions[key], *args, **kwargs)
        if wanted == "items":
            self._generator = result
            return self._advance("send", None)
        if isinstance(result, types.CoroutineType):
            result = self.wait_for(result)
        return encode_result(protocol.RESULT, result if wanted == "value" else None, records=True)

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

    def _run(self, options: Any, pickled: Pickled) -> Parts:
        if self._notebook is None:
            from pinfold._calls.notebook import Notebook

            self._notebook = Notebook(self)
        answer: Parts = self._notebook.run(*options, pickled)
        return answer

    def _forward_logs(self, levels: logs.Levels) -> None:
        if self._log is None:
            self._log = logs.Forwarder(self._send_log)
        self._log.adopt(levels)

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

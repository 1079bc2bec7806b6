"""The service behind `@sandbox`, and behind `tasks`: calls the application's functions."""

import types
from collections.abc import Callable
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._python.callers import call_as_program
from pinfold._workers.guest import unpacking
from pinfold._workers.guest.link import Pickled, encode_result, unpickle
from pinfold._workers.guest.logs import Forwarder
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire import protocol
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.framing import Parts
from pinfold._workers.wire.protocol import Answer


def serve(worker: Worker) -> None:
    calls = _Calls(worker)
    worker.serve(
        {
            protocol.Define: calls.define,
            protocol.Load: calls.load,
            protocol.Call: calls.call,
            protocol.Initialize: calls.initialize,
            protocol.RunTask: calls.run_task,
            protocol.Iterate: calls.iterate,
            protocol.SendToGenerator: lambda _, pickled: calls.advance("send", unpickle(pickled)),
            protocol.ThrowIntoGenerator: lambda _, pickled: calls.advance("throw", unpickle(pickled)),
            protocol.CloseGenerator: lambda *_: calls.advance("close"),
        }
    )


class _Calls:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._functions: dict[int, Callable[..., object]] = {}
        self._generator: Any = None
        self._log = Forwarder(lambda record: worker.link.send(Answer.LOG, tuple(record)), lambda: worker.owns_channel)

    def define(self, request: protocol.Define, _: Pickled) -> Parts:
        self._log.adopt(request.levels)
        namespace = unpacking.define(request.header, request.statements, request.refused, request.left_out)
        found = [_fingerprints(namespace, name, name in request.in_depth) for name in request.report]
        return encode(Answer.RESULT, found)

    def load(self, request: protocol.Load, pickled: Pickled) -> Parts:
        self._log.adopt(request.levels)
        function = unpickle(pickled)
        if request.key is not None:
            self._functions[request.key] = function
        return encode(Answer.RESULT, None)

    def call(self, request: protocol.Call, pickled: Pickled) -> Parts:
        return encode_result(Answer.RESULT, self._complete(request.key, request.levels, pickled), records=True)

    def initialize(self, request: protocol.Initialize, pickled: Pickled) -> Parts:
        self._complete(None, request.levels, pickled)
        return encode(Answer.RESULT, None)

    def run_task(self, request: protocol.RunTask, pickled: Pickled) -> Parts:
        self._worker.is_finished = True
        return encode_result(Answer.RESULT, self._complete(None, request.levels, pickled), records=True)

    def iterate(self, request: protocol.Iterate, pickled: Pickled) -> Parts:
        self._generator = self._start(request.key, request.levels, pickled)
        return self.advance("send", None)

    def advance(self, method: str, *arguments: object) -> Parts:
        try:
            if isinstance(self._generator, types.AsyncGeneratorType):
                item = self._worker.wait_for(getattr(self._generator, "a" + method)(*arguments), may_be_cancelled=True)
            else:
                item = getattr(self._generator, method)(*arguments)
        except (StopIteration, StopAsyncIteration) as stop:
            return encode_result(Answer.RESULT, getattr(stop, "value", None), records=True)
        if method == "close":
            return encode(Answer.RESULT, None)
        try:
            return encode_result(Answer.YIELD, item, records=True)
        except SandBoxProtocolError:
            self.advance("close")
            raise

    def _start(self, key: int | None, levels: protocol.Levels, pickled: Pickled) -> object:
        self._log.adopt(levels)
        function, args, kwargs = unpickle(pickled)
        return call_as_program(function if key is None else self._functions[key], *args, **kwargs)

    def _complete(self, key: int | None, levels: protocol.Levels, pickled: Pickled) -> object:
        result = self._start(key, levels, pickled)
        if isinstance(result, types.CoroutineType):
            return self._worker.wait_for(result, may_be_cancelled=True)
        return result


def _fingerprints(namespace: dict[str, Any], name: str, in_depth: bool) -> tuple[bytes | None, bytes | None]:
    from pinfold._workers.wire.fingerprint import fingerprint

    value, module = namespace.get(name), namespace["__name__"]
    plain = fingerprint(value, module, deep=False)
    return plain, fingerprint(value, module, deep=True) if in_depth else plain

"""The service behind `Interpreter`: runs source in `__main__`, as a notebook runs a cell."""

import ast
import contextlib
import itertools
import linecache
import signal
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from pinfold._errors import Denial, SandBoxError, SandBoxProtocolError
from pinfold._python import callers, denials
from pinfold._workers.guest.link import Pickled, encode_result, unpickle
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire import protocol
from pinfold._workers.wire.decode import decode
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_description import describe
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.format import HEADER, Unsendable
from pinfold._workers.wire.framing import Parts, read_header
from pinfold._workers.wire.interpreter import Run
from pinfold._workers.wire.protocol import Answer

_MAX_DENIALS = 100
_MAX_REPR = 100_000  # Characters.
_CHECKED_SIZE = 2**20

images: list[bytes] = []  # Of the current run.


def serve(worker: Worker) -> None:
    worker.serve({Run: Notebook(worker).run})


class Notebook:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._namespace = vars(sys.modules["__main__"])
        self._numbers = itertools.count(1)
        self._callback_numbers = itertools.count()
        self._tools: dict[str, Callable[..., object]] = {}
        self._denials: dict[Denial, None] = {}
        self._talking = threading.RLock()  # One exchange at a time, whichever thread calls a tool.
        self._is_running = self._is_interruptible = False
        denials.listen(self._note)
        signal.signal(signal.SIGINT, self._interrupt)

    def run(self, request: Run, inputs: Pickled) -> Parts:
        self._denials.clear()
        images.clear()
        self._offer(request.tools)
        signal.signal(signal.SIGINT, self._interrupt)  # The last run may have changed it.
        value = failure = None
        try:
            try:
                self._is_running = self._is_interruptible = True
                self._namespace.update(unpickle(inputs))
                try:
                    value = self._execute(request.source)
                finally:
                    _collect_figures(value)
                value = _as_data(value)
            finally:
                self._is_interruptible = False
        except BaseException as error:
            self._is_interruptible = False
            value, failure = None, describe(error)
        with self._talking:
            self._is_running = False
        denied = [denial.to_data() for denial in list(self._denials)]
        try:
            return encode_result(Answer.RESULT, (value, failure, denied, images))
        except SandBoxProtocolError as error:  # Each part was within the limits, but not all together.
            return encode(Answer.RESULT, (None, describe(error), denied, []))

    def _execute(self, source: str) -> object:
        name = f"<run {next(self._numbers)}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body else None
        pieces: list[tuple[Any, str]] = [(tree, "exec")]
        if isinstance(last, ast.Expr):
            tree.body.pop()
            pieces.append((ast.Expression(last.value), "eval"))
        value = None
        for code in [compile(piece, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True) for piece, mode in pieces]:
            value = eval(code, self._namespace)
            if isinstance(value, types.CoroutineType) and value.cr_code is code:
                value = self._worker.wait_for(value)
        return value

    def _interrupt(self, *_: object) -> None:
        """A signal that comes at a bad moment is dropped: the caller sends several."""
        if self._is_interruptible:
            raise KeyboardInterrupt

    def _note(self, denial: Denial) -> None:
        if len(self._denials) < _MAX_DENIALS and not _is_library_loading():
            self._denials[denial] = None

    def _offer(self, names: list[str]) -> None:
        for name in self._tools.keys() - names:
            if self._namespace.get(name) is self._tools.pop(name):
                del self._namespace[name]
        for name in names:
            self._namespace[name] = self._tools.setdefault(name, self._make_tool(name))

    def _make_tool(self, name: str) -> Callable[..., object]:
        def tool(*args: object, **kwargs: object) -> object:
            call = protocol.Callback(next(self._callback_numbers), name, args, kwargs)
            reply, pickled = self._exchange(encode_result(Answer.CALLBACK, tuple(call)))
            if isinstance(reply, protocol.CallbackInterrupted):
                raise KeyboardInterrupt
            if isinstance(reply, protocol.CallbackRaised):
                raise rebuild(reply.description)
            return unpickle(pickled)

        tool.__name__ = tool.__qualname__ = name
        return tool

    def _exchange(self, call: Parts) -> tuple[Any, Pickled]:
        with self._talking:
            if not self._is_running:
                raise SandBoxError("a tool can be called only during a run")
            if threading.current_thread() is not threading.main_thread():
                self._worker.link.write(call)
                return self._worker.link.receive()
            was_interruptible, self._is_interruptible = self._is_interruptible, False
            try:
                self._worker.link.write(call)
                return self._worker.link.receive()
            finally:
                self._is_interruptible = was_interruptible


def _is_library_loading() -> bool:
    """A library that probes the system as it loads copes with a denial. Listing those would only mislead."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (kind := callers.kind(frame)) != callers.PROGRAM:
        if kind == callers.LIBRARY and frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def _collect_figures(value: object) -> None:
    if "matplotlib.figure" in sys.modules:
        from pinfold._workers.guest.interpreter import figures

        figures.collect(value)


def _as_data(value: object) -> object:
    """The value if the caller will accept it, else its repr. A message that the caller refuses would cost the state."""
    with contextlib.suppress(Unsendable, SandBoxProtocolError):
        parts = encode(Answer.RESULT, (value,))
        if sum(map(len, parts)) < _CHECKED_SIZE:
            message = bytearray().join(parts)
            decode(memoryview(message)[HEADER.size :], read_header(message[: HEADER.size])[1])
        return value
    text = repr(value)
    return text if len(text) <= _MAX_REPR else f"{text[:_MAX_REPR]}... [cut: {len(text) - _MAX_REPR:,} more characters]"

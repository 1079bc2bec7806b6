"""The half of `Interpreter` that is in the sandbox: runs source in `__main__`, as a notebook runs a cell."""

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
from pinfold._workers.guest.worker import Pickled, Worker, encode_result, unpickle
from pinfold._workers.wire import failures, protocol
from pinfold._workers.wire.decode import decode, decode_header
from pinfold._workers.wire.encode import Parts, encode
from pinfold._workers.wire.format import HEADER, Unsendable

_MAX_DENIALS = 100
_MAX_REPR = 100_000  # Characters.
_CHECKED_SIZE = 2**20

images: list[bytes] = []  # Of the current run.


class Notebook:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._namespace = vars(sys.modules["__main__"])
        self._numbers = itertools.count(1)
        self._tools: dict[str, Callable[..., object]] = {}
        self._denials: dict[Denial, None] = {}
        self._talking = threading.RLock()  # One exchange at a time, whichever thread calls a tool.
        self._is_running = self._is_interruptible = False
        denials.listen(self._note)
        signal.signal(signal.SIGINT, self._interrupt)

    def run(self, source: str, tools: list[str], inputs: Pickled) -> Parts:
        self._denials.clear()
        images.clear()
        self._offer(tools)
        signal.signal(signal.SIGINT, self._interrupt)  # The last run may have changed it.
        value = failure = None
        try:
            try:
                self._is_running = self._is_interruptible = True
                self._namespace.update(unpickle(inputs))
                try:
                    value = self._execute(source)
                finally:
                    _collect_figures(value)
                value = _as_data(value)
            finally:
                self._is_interruptible = False
        except BaseException as error:
            self._is_interruptible = False
            value, failure = None, failures.describe(error)
        with self._talking:
            self._is_running = False
        denied = [denial.to_data() for denial in list(self._denials)]
        try:
            return encode_result(protocol.RESULT, (value, failure, denied, images))
        except SandBoxProtocolError as error:  # Each part was within the limits, but not all together.
            return encode(protocol.RESULT, (None, failures.describe(error), denied, []))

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
            verb, failure, pickled = self._exchange(encode_result(protocol.TOOL, (name, args, kwargs)))
            if verb == "interrupt":
                raise KeyboardInterrupt
            if verb == "error":
                raise failures.rebuild(failure)
            return unpickle(pickled)

        tool.__name__ = tool.__qualname__ = name
        return tool

    def _exchange(self, call: Parts) -> tuple[str, Any, Pickled]:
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
        from pinfold._workers.guest import figures

        figures.collect(value)


def _as_data(value: object) -> object:
    """The value if the caller will accept it, else its repr. A message that the caller refuses would cost the state."""
    with contextlib.suppress(Unsendable, SandBoxProtocolError):
        parts = encode(protocol.RESULT, (value,))
        if sum(map(len, parts)) < _CHECKED_SIZE:
            message = bytearray().join(parts)
            decode(memoryview(message)[HEADER.size :], decode_header(message[: HEADER.size])[1])
        return value
    text = repr(value)
    return text if len(text) <= _MAX_REPR else f"{text[:_MAX_REPR]}... [cut: {len(text) - _MAX_REPR:,} more characters]"

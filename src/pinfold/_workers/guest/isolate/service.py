"""The service behind `isolate`: imports a package, and applies the application's operations to its objects."""

import _thread
import copy
import functools
import itertools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from pinfold._errors import SandBoxError, SandBoxProtocolError
from pinfold._python.callers import call_as_program
from pinfold._workers.guest.isolate import files
from pinfold._workers.guest.isolate.copies import Copy, Watcher, copies_among
from pinfold._workers.guest.isolate.objects import ByReference, Objects
from pinfold._workers.guest.link import Pickled, unpickle
from pinfold._workers.guest.logs import Forwarder
from pinfold._workers.guest.worker import Handler, Worker
from pinfold._workers.wire import isolate, protocol
from pinfold._workers.wire.error_description import describe
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.framing import Parts
from pinfold._workers.wire.protocol import Answer


def serve(worker: Worker, unknown_outside: Sequence[str] = ()) -> None:
    """No object of the modules in `unknown_outside` crosses by value, as the application cannot import them."""
    worker.serve(_Service(worker, unknown_outside).handlers)


class _Service:
    def __init__(self, worker: Worker, unknown_outside: Sequence[str]) -> None:
        self.handlers: dict[type, Handler] = {isolate.Import: self._import, isolate.Operate: self._operate}
        self._worker = worker
        self._objects = Objects(unknown_outside)
        self._watcher = Watcher()
        self._log = Forwarder(lambda record: worker.link.send(Answer.LOG, tuple(record)), lambda: worker.owns_channel)
        self._numbers = itertools.count()
        self._thread = _thread.get_ident()
        self._packages: set[str] = set()
        self._raised: tuple[BaseException | None, int] = None, -1  # The last error of a callback, with its number.
        self._constructors: dict[str, Callable[..., object]] = {
            isolate.ObjectOf.__name__: self._objects.get,
            isolate.PathOf.__name__: self._follow,
            isolate.FunctionOf.__name__: self._function,
            isolate.FileOf.__name__: self._file,
        }

    def _import(self, request: isolate.Import, _: Pickled) -> Parts:
        self._log.adopt(request.levels)
        self._packages = {name.partition(".")[0] for name in request.package.split(",")}
        for module in request.modules:
            __import__(module)
        return self._objects.encode(Answer.RESULT, (None, None, [], []))

    def _operate(self, request: isolate.Operate, pickled: Pickled) -> Parts:
        self._log.adopt(request.levels)
        buffers: list[tuple[Any, bytes | str]] = []
        copies: list[Copy] = []
        theirs: set[int] = set()
        value = failure = None

        def own_object(number: int) -> object:
            theirs.add(number)
            return self._objects.get(number)

        try:
            constructors = self._constructors | {
                isolate.BufferOf.__name__: functools.partial(_buffer, buffers),
                isolate.ObjectOf.__name__: own_object,
            }
            try:
                target = (self._objects.get if len(request.target) == 1 else self._follow)(*request.target)
                args, kwargs = unpickle(pickled, constructors)
            finally:
                self._objects.release(request.released)
            if request.method == "__call__":
                copies = copies_among((*args, *kwargs.values()), theirs)
            value = self._apply(request.method, target, args, kwargs)
        except Exception as error:
            callback = self._raised[1] if error is self._raised[0] else -1
            is_routine = isinstance(error, StopIteration)
            failure = describe(error, with_traceback=not is_routine), type(error), ByReference(error), callback
        states = []
        for buffer, before in buffers:
            buffer.is_connected, content = False, buffer.getvalue()
            states.append((None if content == before else content, buffer.tell()))
        return self._objects.encode_first(Answer.RESULT, value, failure, states, self._watcher.changed(copies))

    def _apply(self, method: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if method == "__call__":
            return call_as_program(target, *args, **kwargs)
        if method == "__getattr__":
            return self._attribute(target, *args)
        if method == "__exit__":
            error = rebuild(args[0]) if args[0] else None
            return call_as_program(type(target).__exit__, target, None if error is None else type(error), error, None)
        if method in _FUNCTIONS:
            return call_as_program(_FUNCTIONS[method], target, *args)
        function = next(vars(base)[method] for base in type(target).__mro__ if method in vars(base))
        return call_as_program(function.__get__(target, type(target)), *args, **kwargs)

    def _attribute(self, target: object, name: str) -> object:
        """A submodule of the package is imported on first use, as there is no `import` statement to do it."""
        try:
            return call_as_program(getattr, target, name)
        except AttributeError:
            is_package = isinstance(target, types.ModuleType) and "__path__" in vars(target)
            if (
                not is_package
                or (submodule := f"{vars(target)['__name__']}.{name}").split(".")[0] not in self._packages
            ):
                raise
            import importlib.util

            if not name.isidentifier() or importlib.util.find_spec(submodule) is None:
                raise
        __import__(submodule)
        return sys.modules[submodule]

    def _follow(self, module: str, attributes: tuple[str, ...]) -> object:
        __import__(module)
        found: object = sys.modules[module]
        for name in attributes:
            found = self._attribute(found, name)
        return found

    def _function(self, name: str) -> Callable[..., object]:
        def callback(*args: object, **kwargs: object) -> object:
            return self._call_back(name, args, kwargs)

        return callback

    def _file(self, name: str, is_text: bool, abilities: tuple[bool, bool, bool], attributes: dict[str, str]) -> object:
        def call(method: str, *args: object) -> object:
            return self._call_back(f"{name}.{method}", args, {})

        return (files.TextFile if is_text else files.BinaryFile)(call, abilities, attributes)

    def _call_back(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if _thread.get_ident() != self._thread or not self._worker.owns_channel:
            raise SandBoxError("a file or callback of the application can be used only by the thread that was called")
        link, number = self._worker.link, next(self._numbers)
        try:
            link.write(self._objects.encode(Answer.CALLBACK, (number, name, args, kwargs)))
        except Unsendable as error:
            raise SandBoxProtocolError(str(error)) from None
        while type((message := link.receive())[0]) in self.handlers:  # The callback is using a handle.
            self._worker.answer(self.handlers, *message)
        reply, pickled = message
        if isinstance(reply, protocol.CallbackRaised):
            raised = rebuild(reply.description)
            self._raised = raised, number
            raise raised
        return unpickle(pickled, self._constructors | {isolate.BufferOf.__name__: functools.partial(_buffer, None)})


def _buffer(
    connected: list[tuple[Any, bytes | str]] | None, content: bytes | str, position: int, newline: str | None
) -> object:
    buffer: Any = files.TextBuffer() if isinstance(content, str) else files.BytesBuffer(content)
    if isinstance(content, str):  # The constructor would translate its newlines a second time.
        buffer.__setstate__((content, newline, 0, None))
    buffer.seek(position)
    if connected is None:
        buffer.is_connected = False
    else:
        connected.append((buffer, content))
    return buffer


def _as_array(value: object) -> object:
    import numpy

    return numpy.asarray(value)


_FUNCTIONS: dict[str, Callable[..., object]] = {
    isolate.IMPORT: lambda module: module,
    "__array__": _as_array,
    "__copy__": copy.copy,
    "__deepcopy__": copy.deepcopy,
    "__delattr__": delattr,
    "__dir__": dir,
    "__repr__": repr,
    "__setattr__": setattr,
}

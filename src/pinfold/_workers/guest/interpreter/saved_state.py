"""Pickles the variables for `Interpreter.save`, and unpickles them for `load`. The application only stores them."""

import contextlib
import functools
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from pinfold._workers.guest import unpacking
from pinfold._workers.guest.interpreter.notebook import Notebook

_PIECE = 2**20
_CACHED_FUNCTION = type(functools.cache(len))

_loaded_code: dict[str, list[types.CodeType]] = {}  # By file name, during a load.


# A saved file names these four functions, so they belong to its format.


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def import_module(name: str, submodules: list[str]) -> types.ModuleType:
    """Judged by `python-import`, as the statement was that first imported it."""
    module = unpacking.import_for_program(name)
    for submodule in submodules:
        with contextlib.suppress(Exception):
            __import__(submodule)
    return module


def load_code(data: bytes) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    _loaded_code.setdefault(code.co_filename, []).append(code)
    return code


def cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


class _MainNamespace:
    def __reduce__(self) -> tuple[object, ...]:
        return main_namespace, ()


class _Stream(io.RawIOBase):
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        piece = bytes(memoryview(data).cast("B")[:_PIECE])
        self._call("write", piece)
        return len(piece)

    def readinto(self, space: Any) -> int:
        piece = self._call("read", min(len(space), _PIECE))
        space[: len(piece)] = piece
        return len(piece)


class _Writer:
    """Takes the buffers of large arrays as they are, which a file would not if they are in Fortran's order."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: Any) -> None:
        if self._file:
            self._file.write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def save(notebook: Notebook) -> list[str]:
    namespace, cells = notebook.namespace, notebook.cells
    tools = list(notebook.tools.offered.values())
    variables = {
        name: value
        for name, value in list(namespace.items())
        if isinstance(name, str) and not name.startswith("__") and not any(value is tool for tool in tools)
    }
    sources = {name: "".join(linecache.getlines(name)) for name in cells.file_names}
    # Whatever would be pickled as a mere name in `__main__` could not be loaded. Without that module, it fails now.
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        lost = [name for name, value in variables.items() if not _can_pickle(value, namespace)]
        kept = {name: value for name, value in variables.items() if name not in lost}
        with io.BufferedWriter(_Stream(notebook.tools.call), _PIECE) as file:
            _dump((kept, sources, cells.count, cells.futures), _Writer(file), namespace)
    finally:
        sys.modules["__main__"] = main
    return sorted(lost)


def load(notebook: Notebook) -> None:
    """No variable changes until all have been read."""
    try:
        file = io.BufferedReader(_Stream(notebook.tools.call), _PIECE)
        variables, sources, count, futures = pickle.Unpickler(file).load()
        notebook.namespace.update(variables)
        cells = notebook.cells
        cells.count, cells.futures = max(cells.count, count), cells.futures | futures
        for name in _loaded_code.keys() & sources.keys():
            cells.keep_source(name, sources[name], _loaded_code[name])
    finally:
        _loaded_code.clear()


def _can_pickle(value: object, namespace: dict[str, Any]) -> bool:
    try:
        _dump(value, _Writer(None), namespace)
    except Exception:
        return False
    return True


def _dump(value: object, file: _Writer, namespace: dict[str, Any]) -> None:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, io.IOBase) and not isinstance(obj, io.BytesIO | io.StringIO):
                raise pickle.PicklingError("an open file")  # cloudpickle would make it a StringIO.
            if isinstance(obj, types.ModuleType) and sys.modules.get(obj.__name__) is obj:
                return import_module, _names_of(obj)
            if isinstance(obj, types.CodeType):  # cloudpickle would drop its file name, and tracebacks their source.
                return load_code, (marshal.dumps(obj),)
            if isinstance(obj, _CACHED_FUNCTION) and obj.__module__ == "__main__":
                return cache, (obj.__wrapped__, obj.cache_parameters())
            reduced = super().reducer_override(obj)
            if isinstance(obj, types.FunctionType) and obj.__globals__ is namespace and reduced is not NotImplemented:
                # cloudpickle would give it globals of its own, with copies of the values that it names.
                make, (code, _, *arguments), (attributes, slots), *rest = reduced
                return make, (code, _MainNamespace(), *arguments), (attributes, slots | {"__globals__": {}}), *rest
            return reduced

    Pickler(file, protocol=5).dump(value)


def _names_of(module: types.ModuleType) -> tuple[str, list[str]]:
    """After `import xml.dom`, the variable is `xml`."""
    name = "os.path" if module is sys.modules.get("os.path") else module.__name__
    return name, [other for other in list(sys.modules) if other.startswith(name + ".") and "._" not in other]

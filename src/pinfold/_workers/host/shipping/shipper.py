"""Pickles what goes into a sandbox. The application's code is sent along, so its files need not be readable there.

A library's functions and classes go by name. The application's go in one of two ways:
- `Shipper(policy)`, for `@sandbox`: with the top-level statements that they need, and no value of a global.
- `Shipper(policy, by_value=True)`, and for code that has no source file: with the values of the globals that they name.
"""

import functools
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle

from pinfold._errors import SandBoxProtocolError
from pinfold._policy import Policy
from pinfold._workers.host.shipping.effects import codes_in, globals_of
from pinfold._workers.host.shipping.outline import Outline, header_of, is_installed, look_up, outline_of, sandboxed
from pinfold._workers.wire.protocol import SourceLines, Unpacking

_OUT_OF_BAND = 65536  # Larger buffers, such as arrays, are sent without a copy.
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_CACHED_FUNCTION = type(functools.cache(len))
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType, _CACHED_FUNCTION)
_ENVIRON = type(os.environ)

Pickled = Sequence[bytes | memoryview]
Reduction = tuple[Any, ...]
Substitute = Callable[[object], tuple[Any, ...] | None]  # Gives a value of the protocol to send instead, or None.


class Needs(dict[Outline, frozenset[str]]):
    """The globals of the application's modules that a worker must have before it can load a pickle."""


class Shipper:
    def __init__(
        self, policy: Policy, *, by_value: bool = False, preloaded: Iterable[str] = (), code_only: bool = False
    ) -> None:
        """With `code_only`, a function takes along only those of its globals that are modules, classes or functions."""
        self.code_only = code_only
        self.policy = policy
        self.by_value = by_value
        self._imported = {*preloaded, *(rule.value for rule in policy.rules_for("python-import"))} - {"__main__"}

    def pack(self, value: object, needs: Needs | None = None, *, substitute: Substitute | None = None) -> Pickled:
        """Adds to `needs`, which stays empty for a shipper by value."""
        file = io.BytesIO()
        buffers: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _OUT_OF_BAND:
                return True
            buffers.append(buffer.raw())
            return False

        try:
            _Pickler(self, file, is_in_band, Needs() if needs is None else needs, substitute).dump(value)
        except (TypeError, ValueError, pickle.PicklingError, RecursionError) as error:
            raise SandBoxProtocolError(f"a value cannot be sent into the sandbox: {error}") from error
        return [file.getvalue(), *buffers]

    def pack_call(self, function: object, args: tuple[object, ...], kwargs: dict[str, object], needs: Needs) -> Pickled:
        """`function` is None if the worker has it already."""
        if function is None and _SCALARS.issuperset(map(type, (*args, *kwargs.values()))):
            return [pickle.dumps((None, args, kwargs))]  # Making our pickler would be a tenth of such a call.
        return self.pack((function, args, kwargs), needs)

    def is_fixed(self, function: Any) -> bool:
        """Whether it is sent as a name, so that a worker may keep it. A closure's values can change."""
        return not self.by_value and self.name_of(function) is not None

    def is_imported(self, name: str) -> bool:
        """Whether the worker imports this module in the ordinary way."""
        module = sys.modules.get(name)
        if module is None:
            return False
        if name in self._imported or name.partition(".")[0] in sys.stdlib_module_names:
            return True
        if name == "__main__" or (sandboxed.get(name) and not self.by_value and _has_decorated_definition(module)):
            return False
        file = vars(module).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or is_installed(file):
            return hasattr(module, "__spec__") and module.__spec__ is not None
        return not self.by_value and not self.policy.learning and self.policy.deny_import(name) is None

    def name_of(self, obj: Any) -> tuple[types.ModuleType, str, bool] | None:
        """The module and qualified name that lead to it in a worker, and whether it is under `@sandbox` there."""
        name, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
        module = sys.modules.get(name) if isinstance(name, str) else None
        if module is None or not isinstance(qualname, str) or "<" in qualname:
            return None
        entry = sandboxed.get(module.__name__, {}).get(qualname)
        is_plain = look_up(module, qualname) is obj
        if not is_plain and not (entry and entry.function is obj):
            return None
        if is_plain and self.is_imported(module.__name__):
            return module, qualname, False
        outline, code = outline_of(module), getattr(inspect.unwrap(obj), "__code__", None)
        if outline is None or (code and code.co_filename.startswith("<")):  # Typed at a prompt.
            return None
        is_defined = outline.defines(qualname.partition(".")[0]) if is_plain else qualname in outline.sandboxed
        return (module, qualname, not is_plain) if is_defined else None


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


class _GuestFunction(_Call):
    """Unpickles as a function of `guest/unpacking.py`."""

    def __init__(self, name: str) -> None:
        super().__init__(getattr, Unpacking, name)

    def __call__(self, *arguments: object) -> None:
        raise NotImplementedError  # Pickle only insists that it is callable.


_guest = functools.cache(_GuestFunction)  # One of each, so that a pickle names it once.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        shipper: Shipper,
        file: io.BytesIO,
        is_in_band: Callable[[pickle.PickleBuffer], bool],
        needs: Needs,
        substitute: Substitute | None,
    ) -> None:
        super().__init__(file, 5, is_in_band)
        self._shipper = shipper
        self._needs = needs
        self._substitute = substitute
        self._shared: dict[int, object] = {}  # What stands for each namespace and cell, so that they stay shared.

    def reducer_override(self, obj: Any) -> Any:
        if self._substitute and (instead := self._substitute(obj)) is not None:
            return type(instead), tuple(instead)
        if not isinstance(obj, (type, types.FunctionType, _CACHED_FUNCTION)):
            return (_guest("own_environment"), (obj is not os.environ,)) if type(obj) is _ENVIRON else NotImplemented
        entry = vars(obj).get("__sandbox__")
        if entry is not None and entry.wrapper is obj:
            return _guest("nested"), (entry.function, not entry.may_run_under(self._shipper.policy))
        is_imported = isinstance(obj.__module__, str) and self._shipper.is_imported(obj.__module__)
        if is_imported and obj.__module__ not in sandboxed:
            return super().reducer_override(obj)
        if (is_imported or not self._shipper.by_value) and (name := self._shipper.name_of(obj)):
            module, qualname, is_decorated = name
            namespace = self._namespace(module, {qualname.partition(".")[0]})
            return _guest("find_undecorated") if is_decorated else _guest("find"), (namespace, qualname)
        if isinstance(obj, types.FunctionType):
            return self._reduce_function(obj)
        if not isinstance(obj, type):
            return _guest("cache"), (obj.__wrapped__, obj.cache_parameters())
        if is_imported or obj.__module__ not in sys.modules:
            return super().reducer_override(obj)
        # The public way, `register_pickle_by_value`, would change how the whole application pickles.
        return cloudpickle.cloudpickle._dynamic_class_reduce(obj)

    def _namespace(self, module: types.ModuleType, names: Iterable[str]) -> _Call:
        outline = None if self._shipper.is_imported(module.__name__) else outline_of(module)
        if outline is None:
            return _Call(_guest("namespace_of_library"), module.__name__)
        self._needs[outline] = self._needs.get(outline, frozenset()).union(names)
        return _Call(_guest("namespace_of_copy"), module.__name__)

    def _reduce_function(self, function: types.FunctionType) -> Reduction:
        code, lines, names, attribute_names = _pack_code(function.__code__, function.__code__.co_filename)
        home = function.__globals__
        module = sys.modules.get(home.get("__name__", ""))
        variables = {}
        namespace: object
        if module and vars(module) is home and self._shipper.is_imported(module.__name__):
            namespace, lines = self._namespace(module, ()), {}
        elif module and vars(module) is home and self._has_statements(module, function):
            namespace = self._namespace(module, names)
        else:
            namespace = self._shared.setdefault(id(home), header_of(home))
            variables = {
                name: _as_import(home[name], attribute_names)
                for name in names
                if name in home and (not self._shipper.code_only or isinstance(home[name], _CODE))
            }
        closure = function.__closure__ or ()
        cells = tuple(self._shared.setdefault(id(cell), _Call(_guest("make_cell"))) for cell in closure)
        contents = {
            index: _as_import(cell.cell_contents, attribute_names)
            for index, cell in enumerate(closure)
            if cell != types.CellType()
        }
        copied = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
        attributes = {name: getattr(function, name) for name in copied} | vars(function)
        attributes.pop("__sandbox__", None)
        state = attributes, contents, variables
        return _guest("make_function"), (code, lines, namespace, cells), state, None, None, _guest("fill_function")

    def _has_statements(self, module: types.ModuleType, function: types.FunctionType) -> bool:
        is_from_file = function.__code__.co_filename == vars(module).get("__file__")
        return not self._shipper.by_value and is_from_file and outline_of(module) is not None


@functools.lru_cache(256)
def _pack_code(code: types.CodeType, filename: str) -> tuple[bytes, SourceLines, frozenset[str], frozenset[str]]:
    """The code, its source lines, the globals that it reads and all the names in it."""
    codes = codes_in(code)
    numbers = {number for current in codes for *_, number in current.co_lines() if number}
    lines = {number: linecache.getline(filename, number) or "\n" for number in numbers}
    names = frozenset(name for current in codes for name in current.co_names)
    return marshal.dumps(code), lines, frozenset(globals_of(code)), names


def _as_import(value: object, attribute_names: frozenset[str]) -> object:
    """A module that a function names is the program's own import, with the submodules that it goes on to name."""
    if not isinstance(value, types.ModuleType) or sys.modules.get(value.__name__) is not value:
        return value
    modules = ["os.path" if value is os.path else value.__name__]
    for module in modules:
        modules += [name for attribute in attribute_names if (name := f"{module}.{attribute}") in sys.modules]
    return _Call(_guest("import_for_program"), *modules)


def _has_decorated_definition(module: types.ModuleType) -> bool:
    outline = outline_of(module)
    return outline is not None and bool(outline.sandboxed)

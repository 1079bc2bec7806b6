"""What stands for an object of an isolated package. Each use of it is a request to the package's worker."""

import collections
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from pinfold._errors import SandBoxError
from pinfold._policy import Rule
from pinfold._workers.host.isolate.values import value_class
from pinfold._workers.wire.fingerprint import ATOMS
from pinfold._workers.wire.isolate import SPECIAL_METHODS, PathOf, overridable

# Other such names mean something to Python or to native code. numpy takes `__array_interface__` for an address.
_HARMLESS = frozenset(f"__{name}__" for name in "all author doc file members name qualname version".split())
_OF_THE_IMPORT_SYSTEM = frozenset(f"__{name}__" for name in "cached file loader name package path spec".split())
_DOC = property(lambda self: _operate(self, "__getattr__", "__doc__"))
_MAX_KEPT_BYTES = 1024


class Package(Protocol):
    name: str
    rule: Rule | None
    remedy: str

    def operate(self, method: str, target: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any: ...

    def outline(self, error: BaseException) -> object: ...


class Reference:
    """Shared by all the handles on one object. The worker frees the object when this is dropped."""

    def __init__(self, package: Package, number: int, released: collections.deque[tuple[int, int]] | None) -> None:
        self.package = package
        self.number = number
        self.released = released  # Each worker has its own, so it also tells whose object this is.
        self.count = 0
        self.hash: int | None = None
        self.is_lasting = False  # A module, a class or a function.
        self.is_module = False
        self.path: PathOf | None = None  # How a new worker finds a lasting object.
        self.value: Callable[[], object] = _nothing  # Gives what `make_value` made, so that `is` works as for an enum.
        self.members: dict[str, object] = {}  # A module's lasting attributes.

    def __del__(self) -> None:
        if self.released is not None:
            self.released.append((self.number, self.count))


def _nothing() -> None:
    return None


def reference_of(value: object) -> Reference | None:
    return vars(value)["_pinfold_reference"] if isinstance(value, _Attributes) else None


def _operate(handle: Any, method: str, *args: object) -> Any:
    return handle._pinfold_reference.package.operate(method, handle, args, {})


class _Attributes:
    """Its own names must not hide the object's."""

    _pinfold_reference: Reference

    def __getattr__(self, name: str) -> Any:
        reference = self._pinfold_reference
        if name in reference.members:
            return reference.members[name]
        if name.startswith("__") and name.endswith("__") and name not in _HARMLESS:
            raise AttributeError(f"{name} of an object of the isolated package '{reference.package.name}' is not shown")
        value = _operate(self, "__getattr__", name)
        if reference.path and (found := reference_of(value)) and found.is_lasting:
            found.path = found.path or PathOf(reference.path.module, (*reference.path.attributes, name))
            if reference.is_module:
                reference.members[name] = value
        return value

    def __setattr__(self, name: str, value: object) -> None:
        self._pinfold_reference.members.pop(name, None)
        _operate(self, "__setattr__", name, value)

    def __delattr__(self, name: str) -> None:
        self._pinfold_reference.members.pop(name, None)
        _operate(self, "__delattr__", name)


class Handle(_Attributes):
    def __dir__(self) -> list[str]:
        return [name for name in _operate(self, "__dir__") if type(name) is str]

    def __repr__(self) -> str:
        try:
            return str.__str__(_operate(self, "__repr__"))
        except SandBoxError:
            return f"<{type(self).__name__} of the isolated package '{self._pinfold_reference.package.name}', gone>"

    def __hash__(self) -> int:
        if self._pinfold_reference.hash is None:
            raise TypeError(f"unhashable type: '{type(self).__name__}'")
        return self._pinfold_reference.hash

    def __copy__(self) -> Any:
        return _operate(self, "__copy__")

    def __deepcopy__(self, memo: object) -> Any:
        return _operate(self, "__deepcopy__")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        name = self._pinfold_reference.package.name
        raise TypeError(
            f"a {type(self).__name__} of the isolated package '{name}' cannot be pickled: take data from it"
        )

    def __mro_entries__(self, bases: object) -> NoReturn:
        package, remedy = self._pinfold_reference.package, "put the subclass in a module of your own, and isolate that"
        if package.rule and (module := sys._getframe(1).f_globals.get("__name__", "__main__")) != "__main__":
            rule = package.rule.text.replace("=", f"={module}, ", 1)
            remedy = f"let {module} share that sandbox, with {rule} ({package.rule.origin})"
        raise TypeError(
            f"cannot subclass a class of the isolated package '{package.name}', as the class exists only in its "
            f"sandbox: {remedy}"
        )


class Module(Handle, types.ModuleType):
    """What the import system notes on a module stays on this side."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "__all__" or "IMPORT_STAR" not in _next_operation(sys._getframe(1)):
                raise
        return [each for each in dir(self) if not each.startswith("_")]  # `import *` would look in our own `__dict__`.

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OF_THE_IMPORT_SYSTEM:
            vars(self)[name] = value
        elif isinstance(value, Module) and vars(value).get("__name__") == f"{vars(self).get('__name__')}.{name}":
            self._pinfold_reference.members[name] = value
        else:
            super().__setattr__(name, value)


def _next_operation(frame: types.FrameType) -> str:
    import dis

    found = next(each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti)
    return f"{found.opname} {found.argrepr}"  # From Python 3.12 on, the argument names the operation.


def make_value(reference: Reference, type_name: str, overridden: list[str], plain: Any) -> object:
    """For an instance of a subclass of `str`, say. The result is that text, and has the object's attributes too."""
    if (value := reference.value()) is not None:
        return value
    base: Any = type(plain)
    value = value_class(type_name, base, overridable(base).intersection(overridden), _Attributes)(plain)
    vars(value)["_pinfold_reference"] = reference
    if base in (str, float):
        reference.value = weakref.ref(value)
    elif _is_small_and_fixed(plain):  # It can have no weak reference, so only the collector will free this cycle.
        reference.value = lambda: value
    return value


def _is_small_and_fixed(plain: Any) -> bool:
    members = plain if type(plain) is tuple else (plain,)
    return ATOMS.issuperset(map(type, members)) and sum(map(sys.getsizeof, members)) <= _MAX_KEPT_BYTES


def make_handle(reference: Reference, type_name: str, methods: int) -> object:
    handle: Any
    if type_name == "module":
        handle = types.ModuleType.__new__(_module_class())
    else:
        handle = _handle_class(type_name, methods)()
    vars(handle)["_pinfold_reference"] = reference
    return handle


@functools.lru_cache(1024)
def _handle_class(name: str, methods: int) -> type:
    names = [method for bit, method in enumerate(SPECIAL_METHODS) if methods >> bit & 1]
    namespace: dict[str, object] = {method: _SPECIAL.get(method) or _forward(method) for method in names}
    namespace["__doc__"] = _DOC
    return type(name, (Handle,), namespace | {"__hash__": Handle.__hash__, "__module__": "pinfold"})


@functools.cache
def _module_class() -> type[Module]:
    return type("module", (Module,), {"__doc__": _DOC, "__module__": "pinfold"})


def _forward(method: str) -> Callable[..., object]:
    def forward(self: Handle, /, *args: object, **kwargs: object) -> object:
        return self._pinfold_reference.package.operate(method, self, args, kwargs)

    return forward


def _check(method: str) -> Callable[[Handle, object], bool]:
    def check(self: Handle, other: object) -> bool:
        """`isinstance` is asked of all kinds of object, which the package must not get to see."""
        theirs = reference_of(other)
        return bool(theirs and theirs.package is self._pinfold_reference.package and _operate(self, method, other))

    return check


def _exit(self: Handle, kind: object, error: BaseException | None, traceback: object) -> object:
    """The package learns the class and the message. It cannot hide Ctrl-C."""
    is_handled = _operate(self, "__exit__", None if error is None else self._pinfold_reference.package.outline(error))
    return isinstance(error, Exception) and is_handled


def _array(self: Handle, dtype: object = None, copy: object = None) -> object:
    return _operate(self, "__array__")


_SPECIAL: dict[str, Callable[..., object]] = {
    "__array__": _array,
    "__exit__": _exit,
    "__instancecheck__": _check("__instancecheck__"),
    "__subclasscheck__": _check("__subclasscheck__"),
}

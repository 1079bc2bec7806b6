"""Keeps the objects that the application has handles on, and sends references in their place."""

import contextlib
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.wire import format
from pinfold._workers.wire.encode import Encoder, type_name
from pinfold._workers.wire.framing import Parts
from pinfold._workers.wire.isolate import EXCEPTION_CLASS, OBJECT, SPECIAL_METHODS, overridable
from pinfold._workers.wire.values.kinds import find_kind

# An instance of a subclass of these crosses both ways at once: as the plain value, with a handle for the rest.
_PLAIN: dict[type, Any] = {str: str.__str__, int: int.__index__, float: float.__float__, bytes: bytes, tuple: tuple}
_WITH_KINDS = ("numpy", "pandas", "pathlib")  # Their classes cross by value even if only a base is listed.

_unknown_outside: set[str] = set()


class ByReference:
    """Marks a value that must not be copied."""

    def __init__(self, value: object) -> None:
        self.value = value


class Objects:
    def __init__(self, unknown_outside: Sequence[str]) -> None:
        _unknown_outside.update(unknown_outside)
        self._held: dict[int, list[Any]] = {}  # By id: the object, and how many references to it are outside.

    def get(self, number: int) -> object:
        return self._held[number][0]

    def release(self, released: list[tuple[int, int]]) -> None:
        for number, count in released:
            self._held[number][1] -= count
            if not self._held[number][1]:
                del self._held[number]

    def encode(self, kind: int, value: object) -> Parts:
        parts, encoder = _Encoder.encode(kind, value, records=True)
        for found in encoder.referred:
            self._held.setdefault(id(found), [found, 0])[1] += 1
        return parts

    def encode_first(self, kind: int, value: object, *rest: object) -> Parts:
        """A tuple. If its first member cannot be copied, as a list that contains itself cannot, that gets a handle."""
        try:
            return self.encode(kind, (value, *rest))
        except format.Unsendable as error:
            if not isinstance(value, str | bytes):
                with contextlib.suppress(format.Unsendable):
                    return self.encode(kind, (ByReference(value), *rest))
            raise SandBoxProtocolError(str(error)) from None


class _Encoder(Encoder):
    def __init__(self, records: bool, atom_types: frozenset[type]) -> None:
        super().__init__(records, atom_types)
        self.referred: list[object] = []

    def add_array(self, value: Any, depth: int) -> bool:
        return "numpy" not in _unknown_outside and super().add_array(value, depth)

    def add_record(self, value: Any, depth: int) -> bool:
        kind: Any = type(value)
        if not self.records or _is_data(kind):
            return False
        value = value.value if type(value) is ByReference else value
        if isinstance(value, type) and issubclass(value, Exception):
            self.sequence(format.RECORD, (EXCEPTION_CLASS, False, _ancestry(value)), depth)
            return True
        cls: Any = type(value)
        base = next((base for base in _PLAIN if issubclass(cls, base)), None)
        plain, methods = (_PLAIN[base](value), _overridden(cls, base)) if base else (None, _methods(cls))
        is_lasting = isinstance(value, type | types.ModuleType) or inspect.isroutine(value)
        name = "module" if isinstance(value, types.ModuleType) else cls.__name__
        content = id(value), name, methods, _hash(value), plain, is_lasting
        self.referred.append(value)
        self.sequence(format.RECORD, (OBJECT, False, content), depth)
        return True


@functools.lru_cache(1024)
def _is_data(cls: type) -> bool:
    if str(cls.__module__).partition(".")[0] in _unknown_outside:
        return False
    if cls is memoryview or find_kind(type_name(cls)):
        return True
    is_family = str(cls.__module__).partition(".")[0] in _WITH_KINDS
    return is_family and any(find_kind(type_name(base)) for base in cls.__mro__)


def _attributes(cls: type) -> dict[str, object]:
    return {name: method for base in reversed(cls.__mro__[:-1]) for name, method in vars(base).items()}


@functools.lru_cache(1024)
def _methods(cls: type) -> int:
    own = _attributes(cls)
    own.setdefault("__array__", own.get("__array_interface__"))
    return sum(1 << bit for bit, name in enumerate(SPECIAL_METHODS) if own.get(name) is not None)


@functools.lru_cache(1024)
def _overridden(cls: type, base: type) -> list[str]:
    """A method that the base type has under another name, as `IntEnum.__str__` is, changes nothing."""
    own = _attributes(cls)
    return [name for name in overridable(base) & own.keys() if not _is_inherited(own[name], base)]


def _is_inherited(method: object, base: type) -> bool:
    return any(method is each for ancestor in base.__mro__ for each in vars(ancestor).values())


def _hash(value: object) -> int | None:
    try:
        return hash(value)
    except Exception:
        return None


def _ancestry(cls: type) -> tuple[str, str, list[Any]]:
    return (
        str(cls.__module__),
        cls.__qualname__,
        [_ancestry(base) for base in cls.__bases__ if issubclass(base, Exception)],
    )

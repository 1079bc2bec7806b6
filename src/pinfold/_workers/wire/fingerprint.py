"""A digest of a value that is the same in two processes if the values are.

A worker sends the fingerprints of its globals out, and the application compares them with its own. Nothing about the
application's values goes in.

Plain data is compared in full: the built-in containers, simple values, arrays, and the classes of one module with their
instances. Any other object may hold a cache, a clock or an address, so a difference there is weaker evidence. It counts
only in a *deep* fingerprint, which follows what `pickle` would save.
"""

import collections
import contextlib
import enum
import functools
import types
from _blake2 import blake2b  # `hashlib` would load OpenSSL.
from collections.abc import Iterable
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
# The modules of immutable types whose `repr` says all about them.
_VALUE_MODULES = frozenset({"datetime", "decimal", "fractions", "ipaddress", "pathlib", "re", "uuid"})
_MAX_OBJECTS = 200_000  # Beside the atoms.


def is_simple(value: object) -> bool:
    """Whether nothing can change it."""
    cls = type(value)
    return cls in ATOMS or issubclass(cls, enum.Enum) or str(cls.__module__).partition(".")[0] in _VALUE_MODULES


def fingerprint(value: object, module: str, *, deep: bool) -> bytes | None:
    """None if the value is too large to tell, or shows nothing of its state, as a generator or a connection does."""
    return Walk(module, deep).fingerprint(value)


_UNKNOWN = b"?"


class Walk:
    def __init__(self, module: str, deep: bool) -> None:
        self._module = module
        self._deep = deep
        self._digests: dict[int, tuple[bytes, object]] = {}  # The object is kept so that its id stays its own.

    def fingerprint(self, value: object) -> bytes | None:
        try:
            digest = self.digest(value)
        except Exception:  # Such as a dict that another thread is changing.
            return None
        return None if digest == _UNKNOWN else digest

    def digest(self, value: Any) -> bytes:
        if self._deep and type(value) is dict and not value:
            value = None  # Looking at an object's `__dict__` creates it.
        if is_simple(value):
            return ascii(value).encode()
        if id(value) not in self._digests:
            if len(self._digests) > _MAX_OBJECTS:
                raise OverflowError
            self._digests[id(value)] = b"itself", value
            content = self.content(value)
            self._digests[id(value)] = _UNKNOWN if content is None else blake2b(content).digest()[:16], value
        return self._digests[id(value)][0]

    def content(self, value: Any) -> bytes | memoryview | None:
        cls = type(value)
        if issubclass(cls, (list, tuple, collections.deque)):
            return self._join(value)
        if issubclass(cls, (set, frozenset)):  # Their order depends on the hash seed, and so may that of a dict.
            return b",".join(sorted(map(self.digest, value)))
        if issubclass(cls, dict):
            return b",".join(sorted(self.digest(key) + b":" + self.digest(item) for key, item in dict.items(value)))
        if cls is bytearray:
            return bytes(value)
        if (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
            data = self._join(value.flat) if value.dtype.hasobject else value.tobytes()
            return blake2b(data).digest() + self._join((value.shape, value.dtype.str))
        if issubclass(cls, type):
            return self.digest(_class_data(value)) if value.__module__ == self._module else None
        if cls is types.SimpleNamespace or cls.__module__ == self._module or hasattr(cls, "__dataclass_fields__"):
            return self.digest(instance_data(value))
        return self._state(value) if self._deep else None

    def _state(self, value: Any) -> bytes | None:
        if isinstance(value, types.FunctionType):
            cells = () if "__wrapped__" in vars(value) else value.__closure__ or ()
            return self._join([cell.cell_contents for cell in cells if cell != types.CellType()])
        if isinstance(value, types.ModuleType) or type(value).__module__ == "logging":
            return b""  # These are shared with the rest of the process.
        with contextlib.suppress(TypeError, DeprecationWarning):
            _, arguments, state, items, pairs = [*value.__reduce_ex__(4), None, None, None][:5]
            return self._join((arguments, state, list(items or ()), list(pairs or ())))
        return None

    def _join(self, items: Iterable[object]) -> bytes:
        items = list(items)
        return ascii(items).encode() if ATOMS.issuperset(map(type, items)) else b",".join(map(self.digest, items))


def _class_data(cls: type) -> dict[str, object]:
    """Its attributes that are data. Names that end in `_` are Python's own."""
    return {
        name: value
        for name, value in vars(cls).items()
        if not name.endswith("_") and (type(value) in ATOMS or isinstance(value, (list, tuple, set, frozenset, dict)))
    }


def instance_data(instance: object) -> dict[str, object]:
    cls = type(instance)
    slots = [name for base in cls.__mro__ for name, it in vars(base).items() if type(it) is types.MemberDescriptorType]
    data = {name: getattr(instance, name, None) for name in slots if not name.startswith("__")}
    return {
        name: value
        for name, value in (data | getattr(instance, "__dict__", {})).items()
        if not isinstance(getattr(cls, name, None), functools.cached_property)
    }

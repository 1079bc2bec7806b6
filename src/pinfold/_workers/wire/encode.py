"""Turns a value into a message. Its checks protect nobody: they give honest code a clear error."""

import enum
import functools
import struct
import sys
from collections.abc import Callable, Collection
from typing import Any, Self

from pinfold._workers.wire import format
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.framing import Parts

_ATOMS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[type, int] = {list: format.LIST, tuple: format.TUPLE, set: format.SET, frozenset: format.FROZENSET}
# A subclass of these, such as a defaultdict, crosses as the plain type.
_PLAIN: dict[type, Callable[[Any], object]] = {
    **{cls: cls for cls in (*_COLLECTIONS, dict, bytes)},
    int: int.__index__,
    float: float.__float__,
    str: str.__str__,
    memoryview: bytes,
}
_SMALL = 64  # Steps and atoms.
_CONSTANTS: dict[object, bytes] = {None: b"\xc0", False: b"\xc2", True: b"\xc3"}


def encode(kind: int, value: object, *, records: bool = False) -> Parts:
    """The pieces to write, in order. `records` admits the classes that only an annotation can rebuild."""
    return Encoder.encode(kind, value, records=records)[0]


class Encoder:
    @classmethod
    def encode(cls, kind: int, value: object, *, records: bool) -> tuple[Parts, Self]:
        try:
            return (encoder := cls(records, _ATOMS)).message(kind, value), encoder
        except (OverflowError, UnicodeEncodeError):  # Rare: MessagePack lacks big integers and lone surrogates.
            return (encoder := cls(records, _ATOMS - {int, str})).message(kind, value), encoder

    def __init__(self, records: bool, atom_types: frozenset[type]) -> None:
        self.records = records
        self.atom_types = atom_types
        self.steps: list[int] = []
        self.atoms: list[object] = []
        self.blobs: Parts = []
        self.count = 0

    def message(self, kind: int, value: object) -> Parts:
        self.add(value, 0)
        body = _pack(self.steps, self.atoms)
        parts: Parts = [body]
        size = len(body)
        for blob in self.blobs:
            padding = -size % format.ALIGNMENT
            parts += (bytes(padding), blob)
            size += padding + len(blob)
        if size > format.MAX_SIZE:
            raise Unsendable(
                f"a value of {size:,} bytes cannot leave the sandbox, as the limit is {format.MAX_SIZE:,}: "
                "return it in pieces, or write it to a file"
            )
        return [format.HEADER.pack(kind, len(body), size), *parts]

    def add(self, value: Any, depth: int) -> None:
        cls = type(value)
        if cls in self.atom_types or (cls in _ATOMS and _fits_an_atom(value)):
            self.steps.append(format.ATOM)
            self.atoms.append(value)
        elif cls is dict:
            self.sequence(format.DICT, value, depth)
            self.sequence(None, value.values(), depth)
        elif cls in _COLLECTIONS:
            self.sequence(_COLLECTIONS[cls], value, depth)
        elif cls is bytes:
            self.steps += (format.BYTES, len(value))
            self.blobs.append(value)
        elif not (self.add_array(value, depth) or self.add_record(value, depth)):
            self.add_by_ancestry(value, depth)

    def sequence(self, step: int | None, items: Collection[object], depth: int) -> None:
        self.count += len(items)
        if depth >= format.MAX_DEPTH:
            raise Unsendable(
                f"a value that contains itself, or is nested more than {format.MAX_DEPTH} deep, "
                "cannot leave the sandbox: return a flatter one"
            )
        if self.count > format.MAX_VALUES:
            raise Unsendable(
                f"more than {format.MAX_VALUES:,} values cannot leave the sandbox at once: "
                "return a numpy array or bytes instead"
            )
        if step is not None:
            self.steps.append(step)
        if self.atom_types.issuperset(map(type, items)):
            self.steps.append(len(items))
            self.atoms += items
        else:
            self.steps.append(-len(items))
            for item in items:
                self.add(item, depth + 1)

    def add_array(self, value: Any, depth: int) -> bool:
        if type_name(type(value)) not in ("numpy.ndarray", "numpy.memmap", "numpy.matrix"):
            return False
        from pinfold._workers.wire.values import arrays

        if not arrays.is_plain(value):
            return False
        self.sequence(format.ARRAY, (value.dtype.str, *value.shape), depth)
        self.blobs.append(arrays.contents(value))
        self.steps.append(len(self.blobs[-1]))
        return True

    def add_record(self, value: Any, depth: int) -> bool:
        if not self.records:
            return False
        cls = type(value)
        content: object
        if isinstance(value, enum.Enum):
            content, is_plain = value.value, isinstance(value, (int, str))
        elif isinstance(value, tuple) and hasattr(cls, "_fields"):
            content, is_plain = tuple(value), True
        elif hasattr(cls, "__dataclass_fields__"):
            from dataclasses import fields

            content, is_plain = {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}, False
        elif hasattr(cls, "__pydantic_fields__"):
            content, is_plain = (dict(iter(value)), sorted(value.model_fields_set)), False
        else:
            return False
        self.sequence(format.RECORD, (cls.__name__, is_plain, content), depth)
        return True

    def add_by_ancestry(self, value: Any, depth: int) -> None:
        from pinfold._workers.wire.values.kinds import find_kind

        for cls in type(value).__mro__:
            if cls in _PLAIN and (cls is memoryview or cls is not type(value)):
                return self.add(_PLAIN[cls](value), depth)
            if kind := find_kind(type_name(cls)):
                records = self.records
                # No annotation looks into an array or a frame.
                self.records &= type_name(cls).startswith("collections.")
                self.sequence(format.VALUE, (type_name(cls), *kind.split(value)), depth)
                self.records = records
                return None
        raise Unsendable(
            f"a value of type {type(value).__qualname__} cannot leave the sandbox: return data instead (built-in "
            "values, dates, decimals, paths, UUIDs, numpy arrays, pandas frames), or a dataclass or pydantic model "
            "that the return annotation names"
        )


def _pack(steps: list[int], atoms: list[Any]) -> bytes:
    """Importing msgspec takes longer than all the rest of a worker's start, so small bodies are packed without it."""
    if (len(steps) + len(atoms) > _SMALL or "msgspec" in sys.modules) and (pack := _fast_packer()):
        return pack((steps, atoms))
    pieces = [b"\x92"]
    for items in (steps, atoms):
        pieces.append(struct.pack(">BI", 0xDD, len(items)))
        for item in items:
            if type(item) is int:
                pieces += (b"\xd3", item.to_bytes(8, signed=True))
            elif type(item) is str:
                text = item.encode()
                pieces += (struct.pack(">BI", 0xDB, len(text)), text)
            else:
                pieces.append(struct.pack(">Bd", 0xCB, item) if type(item) is float else _CONSTANTS[item])
    return b"".join(pieces)


@functools.cache
def _fast_packer() -> Callable[[object], bytes] | None:
    try:
        import msgspec
    except ImportError:  # The package of an `isolate=` rule may run under an interpreter that is not Pinfold's own.
        return None
    return msgspec.msgpack.encode


def type_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _fits_an_atom(value: int | str) -> bool:
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True

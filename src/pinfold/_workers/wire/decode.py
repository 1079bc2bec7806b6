"""Turns a hostile worker's bytes into a value, or raises SandBoxProtocolError. This is the trust boundary."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.wire import format
from pinfold._workers.wire.format import Malformed, Record
from pinfold._workers.wire.tables import KEYS_BETWEEN_CHECKS, Tables
from pinfold._workers.wire.values.kinds import find_kind

# What is charged against MAX_DECODED.
_COST_OF_BODY_BYTE = 3  # Beyond the byte itself: one wide character makes a whole string four bytes a character.
_COST_OF_ITEM = 64
_COST_OF_CONTAINER = 128
_COST_BETWEEN_CHECKS = 2**20  # Of the call's deadline.

_MAX_BYTES_BESIDE_A_DECIMAL = 4096  # Comparing an integer with a Decimal takes quadratic time, and cannot be stopped.
_MAX_NESTED_SETS = 2  # Comparing colliding sets of colliding sets of ... could not be stopped.

_unpack: Callable[[memoryview], tuple[list[int], list[Any]]]
try:
    import msgspec
except ImportError:  # `isolate=` works under any interpreter, and Pinfold's own build of msgspec fits only one.
    from pinfold._workers.wire import plain_msgpack

    _unpack = plain_msgpack.unpack
else:
    _Steps = Annotated[list[int], msgspec.Meta(max_length=2 * format.MAX_VALUES + 2)]
    _Atoms = Annotated[list[bool | int | float | str | None], msgspec.Meta(max_length=format.MAX_VALUES + 1)]
    _unpack = msgspec.msgpack.Decoder(tuple[_Steps, _Atoms]).decode


class Late(Exception):
    """The call's time ran out during decoding."""


def decode(payload: memoryview, body_size: int, is_late: Callable[[], bool] = lambda: False) -> tuple[Any, bool]:
    """The value, and whether it holds a `Record`. A large array keeps `payload` as its memory."""
    try:
        decoder = _Decoder(payload, body_size, is_late)
        value = decoder.value(0, 0)
        has_steps_left = next(decoder.steps, None) is not None
        if has_steps_left or decoder.next_atom != len(decoder.atoms) or decoder.end != len(payload):
            raise Malformed("data after the end of the value")
    except Late:
        raise
    except Exception as error:  # Constructors reject bad parts with all kinds of exception.
        reason = str(error)[:200] or "it ends too early"
        raise SandBoxProtocolError(f"the sandbox sent an invalid message: {reason}") from None
    return value, decoder.has_records


class _Decoder:
    def __init__(self, payload: memoryview, body_size: int, is_late: Callable[[], bool]) -> None:
        steps, self.atoms = _unpack(payload[:body_size])
        self.steps = iter(steps)
        self.next_atom = 0
        self.payload = payload
        self.end = body_size  # Of the last blob.
        self.values = 0
        self.cost = len(payload) + _COST_OF_BODY_BYTE * body_size
        self.tables = Tables()
        self.has_records = self.has_decimal = self.has_huge_integer = False
        self.is_late, self.next_check = is_late, self.cost + _COST_BETWEEN_CHECKS

    def value(self, depth: int, sets: int) -> Any:
        """`sets` counts the sets and dictionary keys that this value is part of."""
        step = next(self.steps)
        if step == format.ATOM:
            self.next_atom += 1
            return self.atoms[self.next_atom - 1]
        if step == format.LIST:
            return self.sequence(depth, sets)
        if step == format.TUPLE:
            return tuple(self.sequence(depth, sets))
        if step == format.DICT:
            keys = self.sequence(depth, sets + 1)
            pairs = zip(keys, self.sequence(depth, sets), strict=True)
            return dict(pairs) if len(keys) <= KEYS_BETWEEN_CHECKS else self.fill({}, list(pairs))
        if step in (format.SET, format.FROZENSET):
            members = self.fill(set(), self.sequence(depth, sets + 1))
            return members if step == format.SET else frozenset(members)
        if step == format.BYTES:
            return bytes(self.blob())
        if step == format.ARRAY:
            return self.array(*self.sequence(depth, sets))
        if step == format.VALUE:
            return self.of_kind(*self.sequence(depth, sets))
        if step == format.RECORD:
            self.has_records = True
            return Record(*self.sequence(depth, sets))
        raise Malformed("an unknown step")

    def sequence(self, depth: int, sets: int) -> list[Any]:
        length = next(self.steps)
        self.values += abs(length)
        if depth >= format.MAX_DEPTH:
            raise Malformed(f"values nested more than {format.MAX_DEPTH} deep")
        if sets > _MAX_NESTED_SETS:
            raise Malformed(f"sets nested more than {_MAX_NESTED_SETS} deep")
        if self.values > format.MAX_VALUES:
            raise Malformed(f"more than {format.MAX_VALUES:,} values")
        self.charge(_COST_OF_CONTAINER + _COST_OF_ITEM * abs(length))
        if length < 0:
            return [self.value(depth + 1, sets) for _ in range(-length)]
        self.next_atom += length
        if self.next_atom > len(self.atoms):
            raise Malformed("it ends too early")
        return self.atoms[self.next_atom - length : self.next_atom]

    def charge(self, cost: int) -> None:
        self.cost += cost
        if self.cost > format.MAX_DECODED:
            raise Malformed(
                f"a value that would take more than {format.MAX_DECODED:,} bytes of memory, or as much work"
            )
        if self.cost > self.next_check:
            self.next_check = self.cost + _COST_BETWEEN_CHECKS
            if self.is_late():
                raise Late

    def fill(self, table: Any, entries: Sequence[object]) -> Any:
        self.charge(_COST_OF_CONTAINER + _COST_OF_ITEM * len(entries))
        return self.tables.fill(table, entries)

    def blob(self) -> memoryview:
        start, size = self.end + -self.end % format.ALIGNMENT, next(self.steps)
        self.end = start + size
        if size < 0 or self.end > len(self.payload):
            raise Malformed("it ends too early")
        self.charge(size + _COST_OF_CONTAINER)
        return self.payload[start : self.end]

    def array(self, dtype: object, *shape: int) -> object:
        from pinfold._workers.wire.values import arrays

        extent, blob = arrays.extent(shape), self.blob()
        if not blob:
            self.charge(_COST_OF_ITEM * extent)
        # A small array gets a copy, so that it does not keep a large message alive.
        return arrays.build(dtype, shape, blob if 2 * len(blob) > len(self.payload) else bytearray(blob))

    def of_kind(self, name: object, *parts: Any) -> object:
        kind = find_kind(name) if isinstance(name, str) else None
        if kind is None or not all(type(part) in types for part, types in zip(parts, kind.parts, strict=True)):
            raise Malformed("a value of an unknown type")
        self.has_decimal |= name == "decimal.Decimal"
        self.has_huge_integer |= name == "builtins.int" and len(parts[0]) > _MAX_BYTES_BESIDE_A_DECIMAL
        if self.has_decimal and self.has_huge_integer:
            raise Malformed(f"a Decimal together with an integer of more than {8 * _MAX_BYTES_BESIDE_A_DECIMAL:,} bits")
        self.charge(kind.cost(*parts))
        return kind.build(*parts)

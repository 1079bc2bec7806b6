"""Lazy iterables that charge for each item.

Too many operations drain an iterator to guard them all, but few make one. So every lazy iterable that the source can
make is metered, and it no longer matters who drains it.
"""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn

from pinfold._eval.budgets.budget import current, reserve, timed_turns, turns
from pinfold._eval.budgets.operators import count_of

if TYPE_CHECKING:
    _Compress = compress[Any]
else:
    _Compress = compress


class Metered(_Compress):
    __slots__ = ()

    def __reduce__(self) -> NoReturn:  # The inherited one would give `copy` the iterator without its meter.
        raise TypeError(f"cannot copy a {type(self).__name__!r} iterator; use itertools.tee")


class Range:
    """Stands in for `range`, which cannot be subclassed."""

    __slots__ = ("_range",)
    _range: range

    def __new__(cls, *args: Any) -> "Range":
        self = object.__new__(cls)
        self._range = range(*args)
        return self

    # With this, `isinstance(value, range)` holds for the caller.
    __class__ = property(lambda self: range)
    start = property(lambda self: self._range.start)
    stop = property(lambda self: self._range.stop)
    step = property(lambda self: self._range.step)

    def __iter__(self) -> Iterator[int]:
        return Metered(self._range, turns())

    def __reversed__(self) -> Iterator[int]:
        return Metered(reversed(self._range), turns())

    def __len__(self) -> int:
        return len(self._range)

    def __bool__(self) -> bool:
        return bool(self._range)

    def __getitem__(self, index: Any) -> Any:
        return meter(self._range[index])

    # `range` searches item by item for anything but an exact int.
    def __contains__(self, value: Any) -> bool:
        if type(value) is float:
            return value.is_integer() and int(value) in self._range
        return value in (self._range if type(value) is int else iter(self))

    def count(self, value: object) -> int:
        return int(value in self)

    def index(self, value: Any) -> int:
        return self._range.index(value) if type(value) is int else operator.indexOf(iter(self), value)

    def __eq__(self, other: object) -> bool:
        other = unwrap(other)  # Any other class's `__eq__` would be handed the real range.
        return self._range == other if type(other) is range else NotImplemented

    def __hash__(self) -> int:
        return hash(self._range)

    def __repr__(self) -> str:
        return repr(self._range)

    def __reduce__(self) -> tuple[Any, ...]:
        return range, (self.start, self.stop, self.step)

    def __copy__(self, memo: object = None) -> "Range":
        return self

    __deepcopy__ = __copy__

    def __init_subclass__(cls) -> None:
        raise TypeError("type 'range' is not an acceptable base type")


Range.__name__ = Range.__qualname__ = "range"
Range.__module__ = "builtins"
Sequence.register(Range)

_ITERTOOLS = [kind for name, kind in vars(itertools).items() if isinstance(kind, type) and name[0] != "_"]
LAZY_TYPES = frozenset([range, map, filter, zip, enumerate, GeneratorType, type(iter(range(0))), *_ITERTOOLS])


def unwrap(value: Any) -> Any:
    return value._range if type(value) is Range else value


def meter(value: Any) -> Any:
    """Meter a lazy iterable that comes from outside. Other values pass."""
    if type(value) is range:
        return Range(value.start, value.stop, value.step)
    return Metered(value, timed_turns()) if type(value) in LAZY_TYPES else value


def loop(iterable: Any) -> Iterable[Any]:
    """What a loop that neither calls nor stores runs over."""
    return compress(iterable._range if type(iterable) is Range else iterable, turns())


def timed_loop(iterable: Any) -> Iterable[Any]:
    kind = type(iterable)
    if kind in _TIMED:
        return iterable  # type: ignore[no-any-return]
    return compress(iterable._range if kind is Range else iterable, timed_turns())


def counted(iterable: Any, stride: int, to_the_end: bool) -> tuple[bool, Iterable[Any]]:
    """For a loop over `range(...)`: whether its items are small integers, and what it runs over."""
    if type(iterable) is not Range:
        return False, timed_loop(iterable)
    numbers = iterable._range
    if not (-_COUNTABLE < numbers.start < _COUNTABLE and -_COUNTABLE < numbers.stop < _COUNTABLE):
        return False, timed_loop(iterable)
    if stride and to_the_end and len(numbers) > 4 * stride:  # A loop that leaves early would pay for unused turns.
        return True, itertools.chain.from_iterable(current().stretches(numbers, stride))
    return True, compress(numbers, turns() if stride else timed_turns())


_COUNTABLE = sys.maxsize // 2  # Between such bounds, a range has a `len`.
_TIMED: set[type] = set()


def metered_class(real: Any, check: Callable[..., object] | None = None) -> type:
    """Return a stand-in for an iterator class such as `map`."""

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if check:
            check(*args, **kwargs)
        return compress.__new__(cls, real(*args, **kwargs), timed_turns())

    def __init_subclass__(cls: type) -> None:
        raise TypeError(f"type '{real.__name__}' is not an acceptable base type")

    members = {"__new__": __new__, "__init_subclass__": __init_subclass__, "__module__": real.__module__}
    if real is itertools.chain:
        members["from_iterable"] = staticmethod(lambda iterables: meter(real.from_iterable(iterables)))
    stand_in = type(real.__name__, (Metered,), {**members, "__slots__": ()})
    _TIMED.add(stand_in)
    return stand_in


_SELF_FEEDING: tuple[type, ...] = (type(iter([])), type(iter(bytearray())))


def guarded_iter(*args: Any) -> Any:
    iterator = iter(*args)
    # `a.extend(iter(a))` feeds itself for ever, and `iter(int, 1)` never ends.
    return Metered(iterator, timed_turns()) if len(args) == 2 or type(iterator) in _SELF_FEEDING else iterator


def _reserve_slots(*args: Any, **kwargs: Any) -> None:
    """These iterators allocate a table as long as their integer argument."""
    reserve(64 * max(map(count_of, (*args, *kwargs.values())), default=0) * len(args))


def _tee(iterable: Iterable[Any], n: int = 2, /) -> tuple[Any, ...]:
    _reserve_slots(n)
    return itertools.tee(timed_loop(iterable), n)


def itertools_stand_ins() -> dict[str, Any]:
    tables = ("batched", "combinations", "combinations_with_replacement", "permutations", "product")
    classes = {
        kind.__name__: metered_class(kind, _reserve_slots if kind.__name__ in tables else None) for kind in _ITERTOOLS
    }
    return {**classes, "tee": _tee}

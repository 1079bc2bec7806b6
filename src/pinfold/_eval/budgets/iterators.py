"""Lazy iterables that charge for each item.

Too many operations drain an iterator to guard them all, but few make one. So every lazy iterable that the source can
make is metered, and it no longer matters who drains it.
"""

import copy
import functools
import itertools
import operator
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from types import GeneratorType, GenericAlias
from typing import Any, NoReturn

from pinfold._eval.budgets.budget import current, reserve, timed_turns, turns
from pinfold._eval.budgets.operators import count_of
from pinfold._eval.budgets.text_sizes import priced_for_text
from pinfold._eval.disguises import STAND_INS, StandInType, callable_like, class_like, stands_for


class _Metered(compress, metaclass=StandInType):  # type: ignore[type-arg]
    """Yields what `_inner` does, and takes a turn for each item, all in C."""

    __slots__ = ("_inner", "_repeated")
    _inner: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"cannot create {cls.__name__!r} instances")

    def __repr__(self) -> str:
        priced_for_text(getattr(self, "_repeated", None))
        return repr(self._inner)

    def __copy__(self) -> Any:
        if type(self._inner).__module__ != "builtins":  # Python 3.14 stopped copying those of itertools.
            self.__reduce__()
        return metered(copy.copy(self._inner))

    def __reduce__(self) -> NoReturn:  # The inherited one would give `copy` the iterator without its meter.
        raise TypeError(f"cannot copy a {type(self).__name__!r} iterator; use itertools.tee")


def _with_meter(cls: type, iterator: Iterator[Any], meter: Iterator[Any]) -> Any:
    made: Any = compress.__new__(cls, iterator, meter)
    made._inner = iterator
    return made


@functools.cache
def _metered_type(kind: type) -> Any:
    def forward(name: str) -> Callable[..., Any]:
        return lambda self, *args: next(timed_turns()) and getattr(self._inner, name)(*args)

    methods = {name: forward(name) for name in ("close", "send", "throw") if kind is GeneratorType}
    return STAND_INS.get(kind) or class_like(kind, (_Metered,), methods, final=True)


def metered(iterator: Iterator[Any], meter: Iterator[Any] | None = None) -> Any:
    """The same iterator, charging for each item. It is of a class of Python's, never of the source's."""
    return _with_meter(_metered_type(type(iterator)), iterator, meter or timed_turns())


def length_hint(value: Any, default: int = 0, /) -> int:
    """A metered iterator gives no hint itself, because `list` would allocate that much before the first turn."""
    return operator.length_hint(value._inner if issubclass(type(value), _Metered) else value, default)


@stands_for(range, final=True)
class Range:
    __slots__ = ("_range",)
    _range: range

    def __new__(cls, *args: Any, **kwargs: Any) -> "Range":
        self = object.__new__(Range)  # Never of `cls`, whose owner could read the slot.
        self._range = range(*args, **kwargs)
        return self

    # With this, `isinstance(value, range)` holds for the caller.
    __class__ = property(lambda self: range)
    start = property(lambda self: self._range.start)
    stop = property(lambda self: self._range.stop)
    step = property(lambda self: self._range.step)

    def __iter__(self) -> Any:
        return metered(iter(self._range), turns())

    def __reversed__(self) -> Any:
        return metered(reversed(self._range), turns())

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
        if type(value) is int:
            return self._range.index(value)
        return operator.indexOf(iter(self), value)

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


Sequence.register(Range)

_ITERTOOLS = [kind for name, kind in vars(itertools).items() if isinstance(kind, type) and name[0] != "_"]
LAZY_TYPES = frozenset([range, map, filter, zip, enumerate, GeneratorType, type(iter(range(0))), *_ITERTOOLS])


def unwrap(value: Any) -> Any:
    return value._range if type(value) is Range else value


def meter(value: Any) -> Any:
    """Meter a lazy iterable that comes from outside. Other values pass."""
    if type(value) is range:
        return Range(value.start, value.stop, value.step)
    return metered(value) if type(value) in LAZY_TYPES else value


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


def _stand_in(real: Any, check: Callable[..., object] | None = None) -> type:
    """For an iterator class such as `map`."""

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if check:
            check(*args, **kwargs)
        made = _with_meter(cls, real(*args, **kwargs), timed_turns())
        if real is itertools.repeat:  # Its `repr` shows the object.
            made._repeated = args, kwargs
        return made

    members: dict[str, Any] = {"__new__": __new__}
    if real is itertools.chain:
        members["from_iterable"] = callable_like(real.from_iterable, lambda each, /: meter(real.from_iterable(each)))
    if hasattr(real, "__class_getitem__"):
        members["__class_getitem__"] = classmethod(GenericAlias)
    STAND_INS[real] = class_like(real, (_Metered,), members, final=True)
    _TIMED.add(STAND_INS[real])
    return STAND_INS[real]


_SELF_FEEDING: tuple[type, ...] = (type(iter([])), type(iter(bytearray())), type(iter(array("b"))))


def guarded_iter(*args: Any) -> Any:
    iterator = iter(*args)
    # `a.extend(iter(a))` feeds itself for ever, and `iter(int, 1)` never ends.
    return metered(iterator) if len(args) == 2 or type(iterator) in _SELF_FEEDING else iterator


def _reserve_slots(*args: Any, **kwargs: Any) -> None:
    """These iterators allocate a table as long as their integer argument."""
    reserve(64 * max(map(count_of, (*args, *kwargs.values())), default=0) * len(args))


def tee(iterable: Iterable[Any], n: int = 2, /) -> tuple[Any, ...]:
    _reserve_slots(n)
    # A tee is copied and not consumed, and draws on a meter already.
    return itertools.tee(iterable if type(iterable) is _TEE else timed_loop(iterable), n)


_TEE: type = type(itertools.tee(())[0])
_TABLES = ("batched", "combinations", "combinations_with_replacement", "permutations", "product")
BUILTIN_ITERATORS = {kind.__name__: _stand_in(kind) for kind in (enumerate, filter, map, zip)}
ITERTOOLS = {
    kind.__name__: _stand_in(kind, _reserve_slots if kind.__name__ in _TABLES else None) for kind in _ITERTOOLS
}

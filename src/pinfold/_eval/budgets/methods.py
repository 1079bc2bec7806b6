"""Methods that can do unbounded work inside one call, each with a guard that prices it first.

A guard is called as `guard(method, receiver, *args, **kwargs)`, where `method` is the real one, bound.
"""

import codecs
from collections import Counter, deque
from collections.abc import Callable
from io import StringIO
from types import MethodType
from typing import Any

from pinfold._eval.budgets.budget import allocate, current, reserve
from pinfold._eval.budgets.iterators import metered, timed_loop
from pinfold._eval.budgets.operators import PRICES, bits_of, count_of, expect_bits, price_rounding, priced_addend
from pinfold._eval.budgets.text_sizes import priced_for_text, size_of, width_of
from pinfold._eval.disguises import raise_if_miscalled

Guard = Callable[..., Any]
_TEXT = ("builtins.str", "builtins.bytes", "builtins.bytearray")
_NUMBERS = ("builtins.int", "fractions.Fraction")
_SEQUENCES = (*_TEXT, "builtins.list", "builtins.tuple", "collections.deque", "array.array")
_STREAMS = ("_io.StringIO", "_io.BytesIO")
_RANDOM = ("random.Random", "_random.Random")


def _sized(size: Callable[..., int]) -> Guard:
    """A guard from a function of the same arguments that gives the size of the result."""

    def guard(method: Any, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            needed = size(receiver, *args, **kwargs)
        except TypeError:
            raise_if_miscalled(method, args, kwargs)
            raise
        return allocate(needed, method, *args, **kwargs)

    return guard


def _first_argument(receiver: Any, /, *args: Any, **kwargs: Any) -> int:
    return count_of(args[0]) if args else max(map(count_of, kwargs.values()), default=0)


def _base(text: Any) -> Any:
    return str if issubclass(type(text), str) else bytes if issubclass(type(text), bytes) else bytearray


def _replaced(text: Any, old: Any, new: Any, /, count: Any = -1) -> int:
    growth = size_of(new) - size_of(old)
    if growth <= 0 or issubclass(type(old), str) != issubclass(type(text), str):  # Python refuses the second.
        return size_of(text)
    found, count = _base(text).count(text, old), count_of(count)
    return int(size_of(text) + growth * (found if count < 0 else min(found, count)))


def _expanded(text: Any, /, tabsize: Any = 8) -> int:
    return int(_base(text).count(text, "\t" if isinstance(text, str) else b"\t") * count_of(tabsize))


def _translate(method: Any, text: str, table: Any, /) -> Any:
    size, resolved = 0, {}
    for character, count in Counter(str.__iter__(text)).items():
        try:
            resolved[ord(character)] = replacement = table[ord(character)]
        except LookupError:
            replacement = character
        size += count * size_of(replacement)
    return allocate(size, method, resolved)


def price_codec(data: Any, encoding: Any) -> None:
    """The codecs for host names are written in Python, and take quadratic time."""
    size = size_of(data)
    if size > 200 and issubclass(type(encoding), str) and codecs.lookup(encoding).name in ("idna", "punycode"):
        distinct = len(set(str.__iter__(data))) if issubclass(type(data), str) else size / 5000
        current().expect_seconds(size * (distinct + 3) * 2e-7, f"{encoding} takes too long on {size:,} characters")


def _recode(method: Any, data: Any, /, *args: Any, **kwargs: Any) -> Any:
    price_codec(data, args[0] if args else kwargs.get("encoding"))
    return method(*args, **kwargs)


def _join(method: Any, separator: Any, iterable: Any, /) -> Any:
    if type(iterable) is not list and not any(
        "__iter__" in vars(cls) or "__getitem__" in vars(cls) for cls in type(iterable).__mro__[:-1]
    ):
        return method(None)  # For Python's own error.
    items = iterable if type(iterable) is list else list(iterable)
    size = sum(map(len if set(map(type, items)) == {str} else size_of, items))
    return allocate(size + size_of(separator) * len(items), method, items)


def _extend(method: Any, receiver: Any, iterable: Any, /) -> Any:
    return method(priced_addend(iterable))


def _iterate(method: Any, receiver: Any, /) -> Any:
    return metered(method())


def _written(stream: Any, text: Any) -> Any:
    """A StringIO only refers to what is written, and allocates all of it at once when it is read."""
    if issubclass(type(stream), StringIO):
        reserve(StringIO.tell(stream) + size_of(text))
    return priced_addend(text)


def _write_lines(method: Any, stream: Any, lines: Any, /) -> Any:
    return method(_written(stream, line) for line in timed_loop(lines))


def _seek(method: Any, stream: Any, /, *args: Any) -> Any:
    position = method(*args)
    reserve(4 * position)  # The next write fills the gap.
    return position


def _limit_denominator(method: Any, fraction: Any, /, max_denominator: Any = 1000000) -> Any:
    bits = bits_of(fraction)
    current().expect_seconds(bits * min(bits, bits_of(max_denominator)) * 1e-10, "this fraction takes too long")
    return method(max_denominator)


def _shuffle(method: Any, generator: Any, /, x: Any) -> Any:
    """`shuffle` believes the length, which the source can make up."""
    if type(x) is not list:
        return method(_TimedSequence(x))
    current().expect_seconds(len(x) * 5e-7, f"shuffling {len(x):,} items takes too long")
    return method(x)


class _TimedSequence:
    """A sequence that looks at the clock."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        current().check()
        return self._items[index]

    def __setitem__(self, index: int, item: Any) -> None:
        self._items[index] = item


def _show(method: Any, receiver: Any, /, *specification: Any) -> Any:
    priced_for_text(receiver)
    return allocate(sum(map(width_of, specification)), method, *specification)


def _round(method: Any, receiver: Any, /, *args: Any) -> Any:
    price_rounding(receiver, *args)
    return method(*args)


def _random_bits(method: Any, receiver: Any, bits: Any, /) -> Any:
    expect_bits(count_of(bits))
    return method(bits)


def _draw(method: Any, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    count = count_of(kwargs.get("k", args[1] if len(args) > 1 else 1))
    reserve(8 * count)
    current().spend(count)
    current().expect_seconds(count * 5e-7, f"drawing {count:,} random items takes too long")
    return method(*args, **kwargs)


class _TimedGenerator:
    """Stands for a generator in a method that draws until a number fits, which for some arguments none does."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def random(self) -> Any:
        current().check()
        return self._generator.random()

    def __getattr__(self, name: str) -> Any:
        from random import Random

        return MethodType(getattr(Random, name), self)


def _variate(name: str) -> Guard:
    return lambda method, receiver, /, *args, **kwargs: getattr(_TimedGenerator(receiver), name)(*args, **kwargs)


def _operator(name: str, reflected: bool) -> Guard:
    if reflected:
        return _sized(lambda right, left, *modulus: PRICES[name](left, right, *modulus))
    return _sized(PRICES[name])


def _build() -> dict[tuple[str, str], Guard]:
    containers = [f"{kind.__module__}.{kind.__name__}" for kind in (object, list, tuple, dict, set, frozenset, deque)]
    rows: list[tuple[Any, str, Guard]] = [
        (_TEXT, "center ljust rjust zfill resize", _sized(_first_argument)),
        (_TEXT, "replace", _sized(_replaced)),
        (_TEXT, "expandtabs", _sized(_expanded)),
        (_TEXT, "join", _join),
        (_TEXT, "decode encode", _recode),
        (["builtins.str"], "translate", _translate),
        (["builtins.int"], "to_bytes", _sized(_first_argument)),
        (_SEQUENCES, "extend extendleft frombytes fromlist fromunicode", _extend),
        (["builtins.list", "builtins.bytearray", "array.array"], "__iter__", _iterate),
        (["collections.Counter"], "elements", _iterate),
        ([*containers, *_NUMBERS, "builtins.str", "builtins.float", "builtins.complex"], "__format__", _show),
        (["decimal.Decimal"], "__format__", _show),
        (containers, "__repr__ __str__", _show),
        (_NUMBERS, "__round__", _round),
        (["_csv.writer"], "writerow", lambda method, _, row, /: method(priced_for_text(row))),
        (["_csv.writer"], "writerows", lambda method, _, rows, /: method(map(priced_for_text, timed_loop(rows)))),
        (["_io._IOBase", "_io.BytesIO"], "writelines", _write_lines),
        (_STREAMS, "write", lambda method, stream, text, /: method(_written(stream, text))),
        (_STREAMS, "seek", _seek),
        (["fractions.Fraction"], "limit_denominator", _limit_denominator),
        (_RANDOM, "shuffle", _shuffle),
        (_RANDOM, "getrandbits", _random_bits),
        (_RANDOM, "randbytes", _sized(_first_argument)),
        (_RANDOM, "choices sample", _draw),
    ]
    for distribution in "beta binomial gamma lognorm normal vonmises".split():
        rows.append((_RANDOM, f"{distribution}variate", _variate(f"{distribution}variate")))
    for name in PRICES:
        rows.append(((*_SEQUENCES, *_NUMBERS), f"__{name}__ __i{name}__", _operator(name, False)))
        rows.append(((*_SEQUENCES, *_NUMBERS), f"__r{name}__", _operator(name, True)))
    return {(owner, name): guard for owners, names, guard in rows for owner in owners for name in names.split()}


GUARDS = _build()  # By the class that defines the method, and the method's name.

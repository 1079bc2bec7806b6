"""Operators whose cost is not bounded by the size of their operands. Each is priced before it runs."""

import math
import operator
import threading
from collections.abc import Callable
from types import WrapperDescriptorType
from typing import Any

from pinfold._eval.budgets.budget import SMALL, allocate, current, reserve
from pinfold._eval.budgets.text_sizes import percent_size, size_of
from pinfold._eval.reports import refusal

WORD = 1 << 64  # An integer is small if it is within this of zero.
_SMALL_BITS = 8 * SMALL
Binary = Callable[[Any, Any], Any]


def bits_of(value: Any) -> int:
    """The weight of an integer or a fraction in bits, or 0 for anything else."""
    if issubclass(type(value), int):
        return int.bit_length(value)
    if any(kind.__module__ == "fractions" for kind in type(value).__mro__):
        return 2 * (bits_of(value._numerator) + bits_of(value._denominator))  # Each step on it also takes a gcd.
    return 0


def _may_change(value: Any) -> bool:
    """Whether its `__index__` could give one number to a price and another to the operation."""
    for cls in () if issubclass(type(value), int) else type(value).__mro__:
        if "__index__" in vars(cls):
            method = vars(cls)["__index__"]
            return type(method) is not WrapperDescriptorType or method.__name__ != "__index__"
    return False


def count_of(value: Any) -> int:
    """The value as a length or a width, or 0 if it cannot be one."""
    if type(value) is int:
        return value
    if _may_change(value):
        raise refusal("__index__", "a size must be an int here; convert it with int()")
    try:
        return operator.index(value) if hasattr(type(value), "__index__") else 0
    except TypeError:
        return 0


def _as_count(value: Any, sequence: Any, method: str) -> Any:
    """One side of a product. A count of repeats is asked for its number only once."""
    is_count = size_of(sequence) and _may_change(value) and not hasattr(type(value), method)
    return operator.index(value) if is_count else value


def expect_bits(bits: float) -> None:
    if bits > _SMALL_BITS:
        current().expect_bits(bits)


def priced_addend(value: Any) -> Any:
    """Return the value, once there is room to add it to a sequence. Only a large one can double that sequence."""
    kind = type(value)
    if kind is not int and kind is not float and (kind is not str or len(value) > SMALL):
        reserve(size_of(value))
    return value


# Each price function raises if the operation is too costly, and returns the size of a sequence that it makes.


def _price_sum(left: Any, right: Any) -> int:
    priced_addend(right)
    return 0


def _price_product(left: Any, right: Any) -> int:
    for sequence, count in ((left, right), (right, left)):
        if size := size_of(sequence):
            return size * count_of(count)
    expect_bits(bits_of(left) + bits_of(right))
    return 0


def _price_ratio(left: Any, right: Any) -> int:
    if not (issubclass(type(left), int) and issubclass(type(right), int)):  # Only fractions grow.
        expect_bits(bits_of(left) + bits_of(right))
    return 0


def _price_quotient(left: Any, right: Any) -> int:
    if bits_of(right) > 64:
        expect_bits(bits_of(left))
    return 0


def _price_remainder(left: Any, right: Any) -> int:
    if issubclass(type(left), (str, bytes, bytearray)):
        return percent_size(left, right)
    return _price_quotient(left, right)


def _price_power(base: Any, exponent: Any, modulus: Any = None) -> int:
    if modulus is not None:
        words = bits_of(modulus) / 30 + 3
        expect_bits(max(bits_of(base), bits_of(modulus)))
        seconds = bits_of(exponent) * words * words * 2e-9
        if seconds > 0.001:
            current().expect_seconds(seconds, f"this modular power takes about {seconds:.0f} s")
    elif bits_of(base) > 1 and bits_of(exponent):
        if not issubclass(type(exponent), int):
            times = abs(exponent._numerator) if exponent._denominator == 1 else 0
        else:  # An integer to a negative power is a float.
            times = int.__pos__(exponent) if issubclass(type(base), int) else int.__abs__(exponent)
        digits = math.log2(int.__abs__(base)) if issubclass(type(base), int) else bits_of(base)
        expect_bits(digits * max(0, min(times, WORD)))
    return 0


def _price_shift(left: Any, right: Any) -> int:
    if bits_of(left) and issubclass(type(right), int):
        expect_bits(bits_of(left) + int.__pos__(right))
    return 0


PRICES: dict[str, Callable[..., int]] = {
    "add": _price_sum,
    "mul": _price_product,
    "truediv": _price_ratio,
    "floordiv": _price_quotient,
    "divmod": _price_quotient,
    "mod": _price_remainder,
    "pow": _price_power,
    "lshift": _price_shift,
}


def _guard(apply: Binary, name: str) -> Binary:
    price = PRICES[name]
    # Within these bounds on the right operand, word-sized integers need no price.
    bound = 65 if name in ("pow", "lshift") else WORD

    def guarded(left: Any, right: Any, /) -> Any:
        if type(left) is int:
            if type(right) is float or (type(right) is int and -WORD < left < WORD and -bound < right < bound):
                return apply(left, right)
        elif type(left) is float and (type(right) is float or type(right) is int):
            return apply(left, right)
        if name == "mul" and type(left) is not int and type(right) is not int:
            left, right = _as_count(left, right, "__mul__"), _as_count(right, left, "__rmul__")
        return allocate(price(left, right), apply, left, right)

    return guarded


GUARDED: dict[str, Binary] = {
    prefix + name: _guard(getattr(operator, prefix + name), name)
    for name in PRICES
    if name != "divmod"
    for prefix in ("", "i")
}
GUARDED["divmod"] = _guard(divmod, "divmod")


def guarded_pow(base: Any, exp: Any, mod: Any = None) -> Any:
    _price_power(base, exp, mod)
    return pow(base, exp, mod)


def price_rounding(number: Any, ndigits: Any = None) -> None:
    if ndigits is not None and bits_of(number):  # Exact numbers are rounded with a power of ten.
        digits = count_of(ndigits)
        expect_bits(4 * (-digits if issubclass(type(number), int) else abs(digits)))


def guarded_round(number: Any, ndigits: Any = None) -> Any:
    price_rounding(number, ndigits)
    return round(number, ndigits)


class _Operand:
    """The left side of `container[key] op= value` or `thing.name op= value`, which must be evaluated only once."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __imul__(self, other: Any) -> Any:
        return GUARDED["imul"](self.value, other)

    def __itruediv__(self, other: Any) -> Any:
        return GUARDED["itruediv"](self.value, other)

    def __ifloordiv__(self, other: Any) -> Any:
        return GUARDED["ifloordiv"](self.value, other)

    def __imod__(self, other: Any) -> Any:
        return GUARDED["imod"](self.value, other)

    def __ipow__(self, other: Any) -> Any:
        return GUARDED["ipow"](self.value, other)

    def __ilshift__(self, other: Any) -> Any:
        return GUARDED["ilshift"](self.value, other)


class AugmentedTarget:
    """Stands for the `container` or the `thing` of such a statement, and hands out its items as `_Operand`s."""

    __slots__ = ("_target",)

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "_target", target)

    def __getitem__(self, key: Any) -> _Operand:
        return _Operand(_target(self)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        _target(self)[key] = value

    def __getattribute__(self, name: str) -> _Operand:
        return _Operand(getattr(_target(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_target(self), name, value)


_target = vars(AugmentedTarget)["_target"].__get__


class _Shelf(threading.local):
    """Holds the value of a long chain of operators between two of its segments."""

    def __init__(self) -> None:
        self._values: list[Any] = []

    def put_down(self, value: Any) -> None:
        self._values.append(value)

    def pick_up(self) -> Any:
        return self._values.pop()


shelf = _Shelf()

"""Stand-ins for the numeric modules, where a short argument can ask for a huge number."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

from pinfold._eval.budgets.budget import current
from pinfold._eval.budgets.iterators import timed_loop
from pinfold._eval.budgets.methods import GUARDS
from pinfold._eval.budgets.operators import GUARDED, WORD, bits_of, count_of, expect_bits
from pinfold._eval.disguises import callable_like, like_those_of
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.classes import checked_class
from pinfold._eval.runtime.module_allowlist import EXPORTS

_EXPONENT = re.compile(r"[eE][-+]?([\d_]+)")
BITS_IN_A_DIGIT = 4
_HUGE = 1 << 62


def _priced(function: Callable[..., Any], bits: Callable[..., float]) -> Callable[..., Any]:
    def guarded(*args: Any) -> Any:
        numbers = [max(count_of(each), 0) for each in args if each is not None]
        if numbers:
            expect_bits(bits(*numbers))
        return function(*args)

    return guarded


def _falling_bits(n: int, k: int = _HUGE, *_: int) -> float:
    return min(n, k, _HUGE) * math.log2(n or 1)


def _comb_bits(n: int, k: int = 0, *_: int) -> float:
    return min(n, _falling_bits(n, max(0, min(k, n - k))))


def _folded(function: Callable[..., Any], identity: int) -> Callable[..., Any]:
    def step(total: int, number: Any) -> Any:
        expect_bits(bits_of(total) + bits_of(number))
        return function(total, number)

    return lambda *numbers: functools.reduce(step, numbers, identity)


def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    return functools.reduce(GUARDED["mul"], timed_loop(iterable), start)


_GUARDS: dict[str, Any] = {
    "comb": _priced(math.comb, _comb_bits),
    "factorial": _priced(math.factorial, lambda n, *_: _falling_bits(n)),
    "gcd": _folded(math.gcd, 0),
    "isqrt": _priced(math.isqrt, lambda n, *_: n.bit_length()),
    "lcm": _folded(math.lcm, 1),
    "perm": _priced(math.perm, _falling_bits),
    "prod": _prod,
}
MATH = like_those_of(math, _GUARDS)


def math_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return MATH


def price_exponent(*args: Any, **kwargs: Any) -> int:
    """`"1e999999999"` is short, but whatever turns it into an integer writes out every digit."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, (tuple, list)) and len(value) == 3:
            expect_bits(BITS_IN_A_DIGIT * abs(count_of(value[2])))
        elif isinstance(value, str) or any(kind.__name__ == "Decimal" for kind in type(value).__mro__):
            for digits in _EXPONENT.findall(value if isinstance(value, str) else str(value)):
                expect_bits(BITS_IN_A_DIGIT * int(digits.replace("_", "").lstrip("0")[:18] or 0))
    return 0


@functools.cache
def _fraction() -> type:
    import fractions

    return checked_class(fractions.Fraction, price_exponent)


def fractions_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"Fraction": _fraction()}


def colorsys_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import colorsys

    def on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
        """Its arithmetic has no guards, and would repeat a sequence."""

        def exact(value: Any) -> Any:
            return value if type(value) is int and abs(value) < WORD else math.ldexp(value, 0)

        return lambda *args, **named: function(*map(exact, args), **{key: exact(named[key]) for key in named})

    return {name: on_numbers(getattr(colorsys, name)) for name in EXPORTS["colorsys"]}


def random_stand_ins(attributes: Attributes) -> dict[str, Any]:
    """The module's functions share one generator with the host, which the source must neither seed nor read."""
    import random

    generator, functions = random.Random(), {}
    for name in EXPORTS["random"].intersection(dir(generator)):
        method = getattr(generator, name)
        guard = GUARDS.get(("random.Random", name))
        functions[name] = callable_like(method, guard, method, generator) if guard else method
    return functions


def statistics_stand_ins(attributes: Attributes) -> dict[str, Any]:
    """These are Python loops over the data, so they look at the clock while they draw it."""
    import statistics

    def quantiles(data: Any, *, n: Any = 4, method: Any = "exclusive") -> Any:
        current().spend(count_of(n))
        current().expect_seconds(count_of(n) * 5e-7, "so many quantiles take too long")
        return statistics.quantiles(data, n=n, method=method)

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda data, *args, **kwargs: function(timed_loop(data), *args, **kwargs)

    slow = {
        name: timed(getattr(statistics, name))
        for name in ("harmonic_mean", "mean", "pstdev", "pvariance", "stdev", "variance")
    }
    return {**slow, "quantiles": quantiles}

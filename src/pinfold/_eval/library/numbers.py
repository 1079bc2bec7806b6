"""Stand-ins for the numeric modules, where a short argument can ask for a huge number."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from pinfold._eval.budgets.budget import current
from pinfold._eval.budgets.iterators import timed_loop
from pinfold._eval.budgets.methods import GUARDS
from pinfold._eval.budgets.operators import GUARDED, bits_of, count_of, expect_bits
from pinfold._eval.runtime.attributes import WRITABLE_CLASSES, Attributes
from pinfold._eval.runtime.classes import checked_class
from pinfold._eval.runtime.module_allowlist import EXPORTS

_EXPONENT = re.compile(r"[eE][-+]?([\d_]+)")
_BITS_IN_A_DIGIT = 4
_HUGE = 1 << 62


def _priced(function: Callable[..., Any], bits: Callable[..., float]) -> Callable[..., Any]:
    def guarded(*args: Any) -> Any:
        numbers = [max(count_of(each), 0) for each in args if each is not None]
        if numbers:
            expect_bits(bits(*numbers))
        return function(*args)

    guarded.__name__ = guarded.__qualname__ = function.__name__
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


MATH: dict[str, Any] = {
    "comb": _priced(math.comb, _comb_bits),
    "factorial": _priced(math.factorial, lambda n, *_: _falling_bits(n)),
    "gcd": _folded(math.gcd, 0),
    "isqrt": _priced(math.isqrt, lambda n, *_: n.bit_length()),
    "lcm": _folded(math.lcm, 1),
    "perm": _priced(math.perm, _falling_bits),
    "prod": _prod,
}


def math_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return MATH


def _price_exponent(*args: Any, **kwargs: Any) -> int:
    """`"1e999999999"` is short, but whatever turns it into an integer writes out every digit."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, (tuple, list)) and len(value) == 3:
            expect_bits(_BITS_IN_A_DIGIT * abs(count_of(value[2])))
        elif isinstance(value, str) or any(kind.__name__ == "Decimal" for kind in type(value).__mro__):
            for digits in _EXPONENT.findall(value if isinstance(value, str) else str(value)):
                expect_bits(_BITS_IN_A_DIGIT * int(digits.replace("_", "").lstrip("0")[:18] or 0))
    return 0


@functools.cache
def _fraction() -> type:
    import fractions

    return checked_class(fractions.Fraction, _price_exponent)


def fractions_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"Fraction": _fraction()}


@functools.cache
def _decimal() -> dict[str, Any]:
    import decimal

    def own_context() -> decimal.Context:
        """The host's context is put aside until the evaluation ends."""
        budget = current()
        if not budget.depth:
            return decimal.getcontext().copy()
        if budget.undo is None:
            budget.undo = functools.partial(decimal.setcontext, decimal.getcontext())
            context = decimal.getcontext().copy()
            context.Emax = min(context.Emax, budget.limits.bits // _BITS_IN_A_DIGIT)  # `int` writes out every digit.
            decimal.setcontext(context)
        return decimal.getcontext()

    def price(*args: Any, **kwargs: Any) -> int:
        own_context()
        return _price_exponent(*args, **kwargs)

    def set_precision(_: object, digits: int) -> None:
        seconds = (count_of(digits) / 5000) ** 3  # What `ln` and `exp` take.
        current().expect_seconds(seconds, f"a precision of {digits:,} digits takes too long to work with")
        own_context().prec = digits

    class Context:
        __module__ = "decimal"
        __slots__ = ()
        prec = property(lambda _: own_context().prec, set_precision)
        rounding = property(lambda _: own_context().rounding, lambda _, mode: setattr(own_context(), "rounding", mode))

    @contextlib.contextmanager
    def localcontext(*, prec: int | None = None, rounding: str | None = None) -> Iterator[Context]:
        context = Context()
        saved = context.prec, context.rounding
        context.prec, context.rounding = prec or saved[0], rounding or saved[1]
        try:
            yield context
        finally:
            context.prec, context.rounding = saved

    WRITABLE_CLASSES.add(Context)
    number = checked_class(decimal.Decimal, price)
    return {"Decimal": number, "getcontext": Context, "localcontext": localcontext}


def decimal_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return _decimal()


def random_stand_ins(attributes: Attributes) -> dict[str, Any]:
    """The module's functions share one generator with the host, which the source must neither seed nor read."""
    import random

    generator, functions = random.Random(), {}
    for name in EXPORTS["random"] - {"Random"}:
        method = getattr(generator, name)
        guard = GUARDS.get(("random.Random", name))
        functions[name] = _guarded(guard, method) if guard else method
    return functions


def _guarded(guard: Callable[..., Any], method: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: guard(method, method.__self__, *args, **kwargs)


def statistics_stand_ins(attributes: Attributes) -> dict[str, Any]:
    """These are Python loops over the data, so they look at the clock while they draw it."""
    import statistics

    def quantiles(data: Any, *, n: Any = 4, method: Any = "exclusive") -> Any:
        current().spend(count_of(n))
        current().expect_seconds(count_of(n) * 5e-7, "so many quantiles take too long")
        return statistics.quantiles(data, n=n, method=method)

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda data, *args, **kwargs: function(timed_loop(data), *args, **kwargs)

    slow = {name: timed(getattr(statistics, name)) for name in ("mean", "pstdev", "pvariance", "stdev", "variance")}
    return {**slow, "quantiles": quantiles}

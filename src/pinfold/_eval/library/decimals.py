"""`decimal`, with a context of the evaluation's own. The host's is put aside until the evaluation ends.

The context bounds what any operation can cost, so every context that the source can hold has a precision that is quick
enough for `ln` and `exp`, and exponents small enough to be written out as an integer.
"""

import contextlib
import decimal
from collections.abc import Callable, Iterator
from typing import Any

from pinfold._eval.budgets.budget import current
from pinfold._eval.budgets.operators import count_of, expect_bits
from pinfold._eval.disguises import stands_for
from pinfold._eval.library.numbers import BITS_IN_A_DIGIT, price_exponent
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.classes import checked_class
from pinfold._eval.runtime.ownership import source_made

_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "flags", "traps")
_USUAL_EXPONENT = 999_999


def _price_precision(digits: int) -> None:
    seconds = (min(digits, 10**18) / 5000) ** 3
    current().expect_seconds(seconds, f"a precision of {digits:,} digits takes too long to work with")


def _price_least_exponent(least: int) -> None:
    if least < -_USUAL_EXPONENT:
        expect_bits(BITS_IN_A_DIGIT * -least)


def _priced_setting(name: str, price: Callable[[int], None]) -> property:
    real = vars(decimal.Context)[name]

    def write(context: Any, value: Any) -> None:
        price(count_of(value))
        real.__set__(context, value)

    return property(real.__get__, write)


@source_made
@stands_for(decimal.Context, final=True)
class Context(decimal.Context):
    __slots__ = ()
    prec = _priced_setting("prec", _price_precision)
    Emax = _priced_setting("Emax", lambda most: expect_bits(BITS_IN_A_DIGIT * most))
    Emin = _priced_setting("Emin", _price_least_exponent)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        context = decimal.Context.__new__(cls)
        context.Emax = min(context.Emax, _largest_exponent())
        return context

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        wanted = decimal.Context(*args, **kwargs)
        if wanted.Emax == decimal.DefaultContext.Emax:
            wanted.Emax = min(wanted.Emax, _largest_exponent())
        for name in _SETTINGS:
            setattr(self, name, getattr(wanted, name))

    def copy(self) -> Any:
        return _own_copy(self)

    def __copy__(self) -> Any:
        return _own_copy(self)


def _largest_exponent() -> int:
    return current().limits.bits // BITS_IN_A_DIGIT


def _own_copy(context: decimal.Context) -> Any:
    """It takes the precision unpriced, which is either the host's choice or has been priced before."""
    if not issubclass(type(context), decimal.Context):
        raise TypeError("argument must be a context")
    settings: Any = {name: getattr(context, name) for name in _SETTINGS}
    copy = Context.__new__(Context)
    decimal.Context.__init__(copy, **settings | {"Emax": min(context.Emax, _largest_exponent())})
    return copy


def getcontext() -> Any:
    budget = current()
    if not budget.depth:
        return _own_copy(decimal.getcontext())
    if budget.undo is None:
        setcontext(_own_copy(decimal.getcontext()))
    return decimal.getcontext()


def setcontext(context: Any, /) -> None:
    budget, hosts = current(), decimal.getcontext()
    own = context if type(context) is Context else _own_copy(context)

    def undo() -> Callable[[], object]:
        last = decimal.getcontext()
        decimal.setcontext(hosts)
        return lambda: setcontext(_own_copy(last))

    if budget.depth:
        budget.undo = budget.undo or undo
        decimal.setcontext(own)


def localcontext(ctx: Any = None, **settings: Any) -> Any:
    decimal.localcontext(ctx, **settings)  # For its errors.
    context = _own_copy(getcontext() if ctx is None else ctx)
    for name, value in settings.items():
        if value is not None:
            setattr(context, name, getattr(decimal.Context(**{name: value}), name))
    return _using(context)


@contextlib.contextmanager
def _using(context: Any) -> Iterator[Any]:
    before = getcontext()
    setcontext(context)
    try:
        yield context
    finally:
        setcontext(before)


def _price(*args: Any, **kwargs: Any) -> int:
    getcontext()
    return price_exponent(*args, **kwargs)


_Decimal = checked_class(decimal.Decimal, _price)


def decimal_stand_ins(attributes: Attributes) -> dict[str, Any]:
    functions = {"getcontext": getcontext, "localcontext": localcontext, "setcontext": setcontext}
    return {"Context": Context, "Decimal": _Decimal, **functions}

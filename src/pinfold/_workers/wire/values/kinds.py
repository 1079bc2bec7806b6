"""The standard library's value types: how each is taken apart inside, and put together again outside."""

import collections
import datetime as dt

from pinfold._workers.wire.format import Malformed
from pinfold._workers.wire.values.kind import ZONE, Kind, build_zone, split_zone

_MAX_EXPONENT = 100_000  # Turning 1e999999999 into an int, as a validator might, would take hours.
_MAX_FRACTION_BITS = 16_384  # Reducing a fraction takes quadratic time.


def _split_time(value: dt.datetime | dt.time) -> tuple[object, ...]:
    naive = value.replace(tzinfo=None)
    if isinstance(naive, dt.datetime) and isinstance(value, dt.datetime):
        return dt.datetime.isoformat(naive), value.fold, split_zone(value.tzinfo, value)
    return naive.isoformat(), value.fold, split_zone(value.tzinfo, None)


def _time(cls: type[dt.datetime] | type[dt.time]) -> Kind:
    return Kind(
        _split_time,
        (str, int, ZONE),
        lambda text, fold, zone: cls.fromisoformat(text).replace(fold=fold, tzinfo=build_zone(zone)),
    )


def _build_decimal(text: str) -> object:
    import decimal

    value = decimal.Decimal(text)
    if len(text) > _MAX_EXPONENT or abs(value.adjusted()) > _MAX_EXPONENT:
        raise Malformed(f"a Decimal of more than {_MAX_EXPONENT:,} digits")
    return value


def _build_fraction(numerator: int, denominator: int) -> object:
    import fractions

    if max(numerator.bit_length(), denominator.bit_length()) > _MAX_FRACTION_BITS:
        raise Malformed(f"a Fraction of more than {_MAX_FRACTION_BITS:,} bits")
    return fractions.Fraction(numerator, denominator)


def _build_range(*numbers: int) -> range:
    if max(number.bit_length() for number in numbers) > 64:
        raise Malformed("a range beyond 64 bits")
    return range(*numbers)


def _text(module: str, name: str) -> Kind:
    """A type that is made from its own text. Parsing may split the text into many small strings."""
    return Kind(
        lambda value: (str(value),),
        (str,),
        lambda text: getattr(__import__(module), name)(text),
        lambda text: 512 + 32 * len(text),
    )


def _mapping(cls: type) -> Kind:
    return Kind(lambda value: (dict(value),), (dict,), cls, lambda items: 256 + 128 * len(items))


# By "package.Class". The encoder uses the first entry along a class's method resolution order.
KINDS = {
    "builtins.int": Kind(
        lambda value: (value.to_bytes(value.bit_length() // 8 + 1, signed=True),),
        (bytes,),
        lambda digits: int.from_bytes(digits, signed=True),
    ),
    "builtins.str": Kind(
        lambda value: (value.encode("utf-8", "surrogatepass"),),
        (bytes,),
        lambda text: text.decode("utf-8", "surrogatepass"),
        lambda text: 4 * len(text),
    ),
    "builtins.bytearray": Kind(lambda value: (bytes(value),), (bytes,), bytearray),
    "builtins.complex": Kind(lambda value: (value.real, value.imag), (float, float), complex),
    "builtins.range": Kind(
        lambda value: (value.start, value.stop, value.step),
        (int, int, int),
        _build_range,
        lambda *numbers: 8 * len(_build_range(*numbers)),  # Whoever receives it is likely to go through it.
    ),
    "collections.Counter": _mapping(collections.Counter),
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.deque": Kind(
        lambda value: (list(value), value.maxlen), (list, (int, type(None))), collections.deque, lambda *parts: 1024
    ),
    "datetime.date": Kind(lambda value: (value.toordinal(),), (int,), dt.date.fromordinal),
    "datetime.datetime": _time(dt.datetime),
    "datetime.time": _time(dt.time),
    "datetime.timedelta": Kind(lambda value: (value.days, value.seconds, value.microseconds), (int,) * 3, dt.timedelta),
    "datetime.timezone": Kind(lambda value: (split_zone(value, None),), (ZONE,), build_zone),
    "zoneinfo.ZoneInfo": Kind(lambda value: (value.key,), (str,), build_zone),
    "decimal.Decimal": Kind(lambda value: (str(value),), (str,), _build_decimal),
    "fractions.Fraction": Kind(lambda value: value.as_integer_ratio(), (int, int), _build_fraction),
    "uuid.UUID": _text("uuid", "UUID"),
    **{f"pathlib.{name}": _text("pathlib", name) for name in ("PosixPath", "PurePosixPath", "PureWindowsPath")},
    **{
        f"ipaddress.IPv{version}{name}": _text("ipaddress", f"IPv{version}{name}")
        for version in (4, 6)
        for name in ("Address", "Interface", "Network")
    },
}


def find_kind(name: str) -> Kind | None:
    if name.startswith("numpy."):
        from pinfold._workers.wire.values import arrays

        return arrays.KINDS.get(name)
    if name.startswith("pandas."):
        from pinfold._workers.wire.values import dataframes

        return dataframes.KINDS.get(name)
    return KINDS.get(name)

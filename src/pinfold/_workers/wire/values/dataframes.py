"""pandas objects, column by column.

A column crosses in the form in which pandas holds it, so pyarrow is needed only where pandas uses it. Then it is Arrow
buffers of a flat type, validated in full. Arrow's IPC format is not used: its compression, null arrays and metadata
would let a worker choose what the caller allocates and constructs.
"""

from typing import Any

import numpy as np
import pandas as pd

from pinfold._workers.wire.format import Malformed, Unsendable
from pinfold._workers.wire.values.kind import ZONE, Kind, Zone, build_zone, split_zone

_NUMBERS = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_ARROW_TEXT = {"str": "str", "string": "string[pyarrow]"}
_MASKED = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray, **dict.fromkeys("iu", pd.arrays.IntegerArray)}
# Those that are the same step throughout. pandas 2.1 spells them in capitals.
_FIXED_FREQUENCIES = ("D", "h", "min", "s", "ms", "us", "ns", "H", "T", "S", "L", "U", "N")
_ARROW_TYPES = {
    *("bool", "float", "double", "string", "large_string", "binary", "large_binary", "date32[day]"),
    *(name.lower() for name in _NUMBERS),
    *(f"{name}[{unit}]" for name in ("timestamp", "duration") for unit in ("s", "ms", "us", "ns")),
}
_TEXT = {str, type(None)}
_OBJECT_COST = 4096  # Of one Series or Index, without its data.
_MAX_FREQUENCY = 20  # Characters.

Column = tuple[Any, ...]


def _split_column(column: Any) -> Column:
    """Of a Series, an Index or an extension array."""
    dtype, values = column.dtype, getattr(column, "array", column)
    if isinstance(dtype, np.dtype) or type(values) is pd.arrays.NumpyExtensionArray:
        return "numpy", column.to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        return "category", values.codes, values.categories, bool(values.ordered)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", np.asarray(values.tz_convert(None)), _zone_of(dtype.tz)
    if isinstance(dtype, pd.PeriodDtype):
        return "period", values.asi8, values.freqstr
    if isinstance(dtype, pd.IntervalDtype):
        return "interval", values.left, values.right, values.closed
    if type(values) in _MASKED.values():
        return "masked", values.to_numpy(dtype.numpy_dtype, na_value=0), values.isna()
    if isinstance(dtype, pd.StringDtype) and dtype.storage == "python":
        return "text", values.to_numpy(object, na_value=None), dtype.name
    if isinstance(dtype, pd.ArrowDtype | pd.StringDtype):
        pa = _arrow()
        chunks = pa.chunked_array(pa.array(values))
        array = pa.concat_arrays(chunks.chunks or [pa.array([], chunks.type)])  # Also drops a slice's offset.
        if str(array.type) in _ARROW_TYPES:
            buffers = [np.frombuffer(buffer, np.uint8) if buffer else None for buffer in array.buffers()]
            return "arrow", "" if isinstance(dtype, pd.ArrowDtype) else dtype.name, str(array.type), len(array), buffers
    raise Unsendable(f"a column of dtype {dtype} cannot leave the sandbox: return it with .astype(object) instead")


def _zone_of(zone: Any) -> Zone:
    described = split_zone(zone, None)
    if described is None:
        raise Unsendable(f"the time zone {zone!r} has no name: return the column with .dt.tz_convert('UTC') instead")
    return described


def _pandas_zone(zone: Zone) -> Any:
    """Before version 3, pandas makes a pytz zone from a name, and does not take a ZoneInfo for the same."""
    built = build_zone(zone)
    return zone if isinstance(zone, str) and int(pd.__version__.partition(".")[0]) < 3 else built


def _arrow() -> Any:
    try:
        import pyarrow
    except ImportError:
        raise Unsendable("this pandas object crosses through Arrow: install pinfold[pandas]") from None
    return pyarrow


def _build_column(column: Column) -> Any:
    match column:
        case ("numpy", np.ndarray(ndim=1) as values) if values.dtype.kind in "biufcmMO":
            return values
        case ("category", np.ndarray(ndim=1) as codes, pd.Index() as categories, bool(ordered)):
            return pd.Categorical.from_codes(codes, categories, ordered)
        case ("zoned", np.ndarray(ndim=1) as values, zone) if values.dtype.kind == "M":
            return pd.DatetimeIndex(values).tz_localize("UTC").tz_convert(_pandas_zone(zone)).array
        case ("period", np.ndarray(ndim=1) as ordinals, str(frequency)) if ordinals.dtype == np.int64:
            return pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(_short(frequency)))
        case ("interval", pd.Index() as left, pd.Index() as right, str(closed)):
            return pd.arrays.IntervalArray.from_arrays(left, right, closed)
        case ("masked", np.ndarray(ndim=1) as values, np.ndarray(ndim=1) as mask) if values.dtype.kind in _MASKED:
            return _MASKED[values.dtype.kind](values, mask)
        case ("text", np.ndarray(ndim=1) as values, "str" | "string" as name) if set(map(type, values)) <= _TEXT:
            return pd.array(values, pd.StringDtype("python", **({"na_value": np.nan} if name == "str" else {})))
        case ("arrow", str(dtype), str(name), int(length), list(buffers)) if name in _ARROW_TYPES:
            return _build_arrow(dtype, name, length, buffers)
    raise Malformed("a pandas column of an unknown form")


def _build_arrow(dtype: str, type_name: str, length: int, buffers: list[Any]) -> Any:
    pa = _arrow()
    if dtype and dtype not in _ARROW_TEXT:
        raise Malformed("a pandas column of an unknown dtype")
    if not all(buffer is None or (type(buffer) is np.ndarray and buffer.dtype == np.uint8) for buffer in buffers):
        raise Malformed("an Arrow buffer that is not bytes")
    validity, *data = buffers
    held = [None if validity is None else pa.py_buffer(validity)]
    held += [pa.py_buffer(b"" if buffer is None else buffer) for buffer in data]
    array = pa.Array.from_buffers(pa.type_for_alias(type_name), length, held)
    array.validate(full=True)
    return (pd.api.types.pandas_dtype(_ARROW_TEXT[dtype]) if dtype else pd.ArrowDtype(array.type)).__from_arrow__(array)


def _cost(*columns: Column) -> int:
    """pandas may copy a column, and may turn each bit of an Arrow column into a wider value."""
    total = _OBJECT_COST
    for column in columns:
        match column:
            case ("arrow", _, _, int(length), _):
                total += 16 * abs(length)
            case ("category", np.ndarray() as codes, pd.Index() as categories, _):
                total += codes.nbytes + _cost_of_hashing(categories)
            case (_, np.ndarray() as values, *_):
                total += values.nbytes
        total += _OBJECT_COST
    return total


def _cost_of_hashing(labels: Any) -> int:
    """pandas checks categories and levels for duplicates with a hash table, which numbers can be chosen to stall."""
    if labels.inferred_type == "string" or (labels.is_monotonic_increasing and (labels[1:] != labels[:-1]).all()):
        return 0  # Text has a secret hash, and sorted labels need no table.
    return len(labels) ** 2 // 2


def _cost_of_frequency(column: Column, frequency: str | None) -> int:
    """pandas checks a calendar's frequency, such as business hours, with a step of Python for each label."""
    is_fixed = not frequency or frequency.lstrip("-0123456789") in _FIXED_FREQUENCIES
    return 0 if is_fixed else _OBJECT_COST * sum(part.size for part in column if isinstance(part, np.ndarray))


def _short(frequency: str) -> str:
    if len(frequency) > _MAX_FREQUENCY:
        raise Malformed("an unknown frequency")
    return frequency


def _build_index(column: Column, name: object, frequency: str | None) -> Any:
    values = _build_column(column)
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if frequency and isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
        try:
            return type(index)(index, freq=_short(frequency))
        except ValueError:
            pass  # A custom calendar has no full name. The values are the same without it.
    return index


def _build_multi_index(levels: list[Any], codes: list[Any], names: list[object]) -> Any:
    if not all(isinstance(level, pd.Index) for level in levels) or not all(type(code) is np.ndarray for code in codes):
        raise Malformed("a MultiIndex of an unknown form")
    return pd.MultiIndex(levels, codes, names=names)


def _build_series(column: Column, index: Any, name: object) -> Any:
    values = _build_column(column)
    if len(values) != len(index):  # pandas would repeat a single value.
        raise Malformed("a pandas column that does not fit its index")
    return pd.Series(values, index=index, dtype=values.dtype, name=name, copy=False)


def _build_frame(columns: list[Column], index: Any, labels: Any) -> Any:
    rows = pd.RangeIndex(len(index))
    frame = pd.DataFrame({n: _build_series(column, rows, None) for n, column in enumerate(columns)}, index=rows)
    frame.index, frame.columns = index, labels
    return frame


def _build_array(column: Column) -> Any:
    values = _build_column(column)
    return pd.Series(values, dtype=values.dtype, copy=False).array


def _build_timestamp(moment: np.datetime64, zone: Zone) -> Any:
    naive = pd.Timestamp(moment)
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(_pandas_zone(zone))


_INDEX = tuple(
    getattr(pd, f"{name}Index")
    for name in ("", "Range", "Multi", "Datetime", "Timedelta", "Period", "Interval", "Categorical")
)
_END = (int, float, np.int64, np.float64, pd.Timestamp, pd.Timedelta)

KINDS = {
    "pandas.DataFrame": Kind(
        lambda frame: ([_split_column(column) for _, column in frame.items()], frame.index, frame.columns),
        (list, _INDEX, _INDEX),
        _build_frame,
        lambda columns, *_: _cost(*columns),
    ),
    "pandas.Series": Kind(
        lambda series: (_split_column(series), series.index, [series.name]),
        (tuple, _INDEX, list),
        lambda column, index, name: _build_series(column, index, *name),
        lambda column, *_: _cost(column),
    ),
    "pandas.Index": Kind(
        lambda index: (_split_column(index), [index.name], getattr(index, "freqstr", None)),
        (tuple, list, (str, type(None))),
        lambda column, name, frequency: _build_index(column, name[0], frequency),
        lambda column, _, frequency: _cost(column) + _cost_of_frequency(column, frequency),
    ),
    "pandas.ExtensionArray": Kind(lambda values: (_split_column(values),), (tuple,), _build_array, _cost),
    "pandas.ExtensionDtype": Kind(
        lambda dtype: (_split_column(pd.array([], dtype)),),  # An empty column carries all of it.
        (tuple,),
        lambda column: _build_array(column).dtype,
        _cost,
    ),
    "pandas.RangeIndex": Kind(
        lambda index: (range(index.start, index.stop, index.step), [index.name]),
        (range, list),
        lambda numbers, name: pd.RangeIndex.from_range(numbers, name[0]),
        lambda *_: _cost(),
    ),
    "pandas.MultiIndex": Kind(
        lambda index: (list(index.levels), [np.asarray(codes) for codes in index.codes], list(index.names)),
        (list, list, list),
        _build_multi_index,
        lambda levels, *_: _cost() + sum(map(_cost_of_hashing, levels)),
    ),
    "pandas.Timestamp": Kind(
        lambda value: (value.to_datetime64(), split_zone(value.tzinfo, value)), (np.datetime64, ZONE), _build_timestamp
    ),
    "pandas.Timedelta": Kind(lambda value: (value.to_timedelta64(),), (np.timedelta64,), pd.Timedelta),
    "pandas.Period": Kind(
        lambda value: (value.ordinal, value.freqstr),
        (int, str),
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=_short(frequency)),
    ),
    "pandas.Interval": Kind(lambda value: (value.left, value.right, value.closed), (_END, _END, str), pd.Interval),
    "pandas.NaTType": Kind(lambda value: (), (), lambda: pd.NaT),
    "pandas.NAType": Kind(lambda value: (), (), lambda: pd.NA),
}

"""The wire format by itself: what crosses, what does not, and what hostile bytes can and cannot do."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import importlib.util
import ipaddress
import pathlib
import subprocess
import sys
import tracemalloc
import typing
import uuid
import zoneinfo

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold import SandBoxProtocolError
from pinfold._workers.host import records
from pinfold._workers.wire import format
from pinfold._workers.wire.decode import decode
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.framing import read_header
from pinfold._workers.wire.tables import Tables

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def read(message):
    message = bytearray(message)
    _, body_size, _ = read_header(message[: format.HEADER.size])
    return decode(memoryview(message)[format.HEADER.size :], body_size)[0]


def cross(value, **options):
    return read(b"".join(encode(0, value, **options)))


def rebuild(value, hint):
    return records.rebuild(value, hint, Tables())


def forged(steps, atoms=(), blob=b""):
    body = msgspec.msgpack.encode((steps, atoms))
    payload = body + (bytes(-len(body) % format.ALIGNMENT) + blob if blob else b"")
    return decode(memoryview(bytearray(payload)), len(body))[0]


def forged_kind(name, *parts):
    """A value of that kind, made of whatever parts a worker likes."""
    message = b"".join(encode(0, (name, *parts)))
    _, body_size, _ = read_header(message[: format.HEADER.size])
    payload = bytearray(message[format.HEADER.size :])
    payload[payload.index(format.TUPLE, 2)] = format.VALUE
    return decode(memoryview(payload), body_size)[0]


VALUES = [
    None,
    True,
    -(2**200),
    2**63,
    2**64,
    float("inf"),
    -0.0,
    1 + 2j,
    "é\0\U0001f600",
    "lone \udc80",
    b"\xff",
    bytearray(b"ab"),
    (),
    (1, [2, (3,)], {4}, frozenset({5})),
    {(1, 2): {frozenset({3}): None}, 7: b""},
    {frozenset({1, 2})},
    range(1, 10, 3),
    dt.date(2024, 2, 29),
    dt.time(1, 2, 3, 4, tzinfo=dt.UTC),
    dt.datetime(2024, 1, 2, 3, 4, 5, 6),
    dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3), "BRT")),
    dt.timedelta(-1, 5, 7),
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=7),
    pathlib.Path("/a/b"),
    pathlib.PureWindowsPath("c:/a"),
    ipaddress.ip_interface("192.0.2.1/24"),
    collections.Counter("aab"),
    collections.OrderedDict(b=1, a=2),
    collections.deque([1], maxlen=3),
    np.float32(1.5),
    np.float64(1.5),
    np.bool_(True),
    np.datetime64("2024-01-01"),
    pd.Timestamp("2024-01-01 00:00:00.000000001", tz="Europe/Paris"),
    pd.Timedelta(5),
    pd.Period("2024-03", "M"),
    pd.Interval(0, 1),
    pd.NaT,
    pd.NA,
]


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_arrives_intact(value):
    arrived = cross([value])[0]
    assert (type(arrived), repr(arrived)) == (type(value), repr(value))


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = atoms | st.dates() | st.uuids() | st.tuples(atoms, atoms)
values = st.recursive(
    keys | st.datetimes() | st.decimals(allow_nan=False) | st.sets(keys) | st.frozensets(keys),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=15,
)


@seeded
@given(values)
def test_generated_values_arrive_intact(value):
    arrived = cross(value)
    assert arrived == value
    assert type(arrived) is type(value)


@seeded
@given(st.integers(0, len(VALUES) - 1), st.integers(0, 400), st.integers(0, 255))
def test_a_damaged_message_is_data_or_a_protocol_error(which, position, byte):
    message = bytearray().join(encode(0, [VALUES[which], np.arange(3)]))
    message[format.HEADER.size + position % (len(message) - format.HEADER.size)] = byte
    try:
        value = read(message)
    except SandBoxProtocolError as error:
        assert "invalid message" in str(error)
    else:
        assert encode(0, value)


@seeded
@given(st.lists(atoms, max_size=10))
def test_a_worker_that_has_not_loaded_msgspec_writes_the_same_values(items):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "msgspec")
        message = b"".join(encode(0, items))
        assert "msgspec" not in sys.modules
    assert repr(read(message)) == repr(items)


def test_subclasses_cross_as_their_plain_type():
    class Name(str):
        pass

    arrived = cross([Name("a"), collections.defaultdict(list, a=[1]), sys.version_info, memoryview(b"x")])
    assert arrived == ["a", {"a": [1]}, tuple(sys.version_info), b"x"]
    assert list(map(type, arrived)) == [str, dict, tuple, bytes]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">i2").reshape(2, 3, 4).T,
        np.array(3.5),
        np.empty((0, 3)),
        np.array(["a", "bé"]),
        np.array([1, 2], "m8[15s]"),
        np.array([[1, "a"], [None, (2,)]], object),
        np.array([(1, [2.0, 3.0])], [("a", "i4"), ("b", "f8", (2,))]),
        np.arange(100_000),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_arrives_intact_and_writable(array):
    arrived = cross(array)
    assert (arrived.dtype, arrived.shape) == (array.dtype, array.shape)
    assert np.array_equal(arrived, array)
    assert arrived.flags.writeable


def frames():
    mixed = pd.DataFrame(
        {
            "int": [1, 2, 3],
            "text": ["a", None, "é"],
            "string": pd.array(["a", None, ""], "string"),
            "nullable": pd.array([1, None, 3], "Int32"),
            "flag": pd.array([True, None, False], "boolean"),
            "python": pd.array(["a", None, ""], "string[python]"),
            "fraction": pd.array([0.5, None, 3], "Float32"),
            "day": pd.date_range("2024-03-30", periods=3),
            **({"arrow": pd.array([1.5, None, 2], "float64[pyarrow]")} if importlib.util.find_spec("pyarrow") else {}),
            "object": [(1, 2), decimal.Decimal(1), None],
            "category": pd.Categorical(["x", "y", "x"], ordered=True),
            "zoned": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
            "period": pd.period_range("2024-01", periods=3, freq="M"),
            "bins": pd.cut([1, 5, 9], 2),
        }
    )
    series = pd.DataFrame({"a": [1.0, 2.0]}, pd.date_range("2024-01-01", periods=2, name="day"))
    grouped = mixed.groupby(["text", "category"], observed=True).agg({"int": ["sum", "max"]})
    return [mixed, mixed[1:], mixed[:0], series, grouped, pd.DataFrame(), pd.DataFrame([[1, 2]], columns=["a", "a"])]


@pytest.mark.parametrize("frame", frames(), ids=lambda frame: str(frame.shape))
def test_a_frame_arrives_intact(frame):
    pd.testing.assert_frame_equal(cross(frame), frame)
    for _, column in frame.items():
        pd.testing.assert_series_equal(cross(column), column)
        pd.testing.assert_extension_array_equal(cross(column.array), column.array)
        assert type(cross(column.unique())) is type(column.unique())
    pd.testing.assert_series_equal(cross(frame.dtypes), frame.dtypes)


@pytest.mark.slow
def test_frames_cross_without_pyarrow():
    code = "import sys, pytest; sys.modules['pyarrow'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", code, "-q", f"{__file__}::test_a_frame_arrives_intact"], check=True)


def test_a_long_hourly_series_crosses():
    index = pd.date_range("1990-01-01", periods=300_000, freq=pd.offsets.Hour())
    assert cross(pd.Series(0, index)).index.freq == index.freq


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (object(), "type object .* return data instead"),
        ([{1: open}], "type builtin_function_or_method"),
        ((n for n in [1]), "type generator"),
        (np.ma.masked_array([1], [True]), r"\.data and \.mask"),
        (pd.Series(pd.arrays.SparseArray([1])), r"astype\(object\)"),
    ],
    ids=["object", "function", "generator", "masked", "sparse"],
)
def test_anything_else_says_what_to_return(value, advice):
    with pytest.raises(Unsendable, match=advice):
        encode(0, value)


def nest(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def test_the_limit_on_depth():
    assert cross(nest(format.MAX_DEPTH)) == nest(format.MAX_DEPTH)
    cycle = []
    cycle.append(cycle)
    for value in (nest(format.MAX_DEPTH + 1), cycle):
        with pytest.raises(Unsendable, match="nested more than 100 deep"):
            encode(0, value)
    with pytest.raises(SandBoxProtocolError, match="nested more than 100 deep"):
        forged([format.LIST, -1] * 100_000)


def test_the_limit_on_size():
    with pytest.raises(Unsendable, match="the limit is 268,435,456"):
        encode(0, np.empty(format.MAX_SIZE, np.uint8))
    assert read_header(format.HEADER.pack(0, 1, format.MAX_SIZE))
    with pytest.raises(SandBoxProtocolError, match="the limit is 268,435,456"):
        read_header(format.HEADER.pack(0, 1, format.MAX_SIZE + 1))


def test_the_limit_on_values():
    with pytest.raises(Unsendable, match="more than 10,000,000 values"):
        encode(0, [[None] * 1_000_000] * 10)
    with pytest.raises(SandBoxProtocolError, match="more than 10,000,000 values"):
        forged([format.LIST, -(10**12)])


def test_the_limit_on_decoded_size(monkeypatch):
    sets = [set()] * 10_000
    assert cross(sets) == sets
    monkeypatch.setattr(format, "MAX_DECODED", sys.getsizeof(set()) * len(sets))
    with pytest.raises(SandBoxProtocolError, match="bytes of memory"):
        cross(sets)


def test_the_forger_can_make_honest_values():
    assert forged_kind("builtins.bytearray", b"a") == bytearray(b"a")
    assert forged([format.ARRAY, 2, 1], ["|u1", 1], b"\7") == np.array([7])


INDEX = pd.RangeIndex(1)
BYTES = np.zeros(8, np.uint8)
ATTACKS = {
    "a function by name": lambda: forged_kind("os.system", "true"),
    "a module by name": lambda: forged_kind("this.s", ""),
    "a numpy function by name": lambda: forged_kind("numpy.load", "file"),
    "a size for bytearray": lambda: forged_kind("builtins.bytearray", 10**10),
    "a range to copy": lambda: forged_kind("collections.deque", range(10**8), None),
    "an endless range": lambda: forged_kind("builtins.range", 0, 10**15, 1),
    "a huge exponent": lambda: forged_kind("decimal.Decimal", "1e999999999"),
    "a huge fraction": lambda: forged_kind("fractions.Fraction", 3**100_000, 7**100_000),
    "a path as a zone": lambda: forged_kind("zoneinfo.ZoneInfo", "../../../etc/passwd"),
    "pointers in an array": lambda: forged([format.ARRAY, 2, 8], ["|O", 1], b"A" * 8),
    "a dtype that is not listed": lambda: forged([format.ARRAY, 2, 8], ["|V8", 1], b"A" * 8),
    "an array of empty items": lambda: forged([format.ARRAY, 2, 0], ["|S0", 10**12]),
    "an array of empty rows": lambda: forged([format.ARRAY, 3, 0], ["|u1", 10**12, 0]),
    "an array beyond its data": lambda: forged([format.ARRAY, 2, 8], ["<i8", 10**6], b"A" * 8),
    "an array of non-characters": lambda: forged([format.ARRAY, 2, 4], ["<U1", 1], b"\xff" * 4),
    "a blob beyond the message": lambda: forged([format.BYTES, 10**9]),
    "a claimed list": lambda: decode(memoryview(b"\x92\xdd\x7f\xff\xff\xff"), 6),
    "nested MessagePack": lambda: decode(memoryview(b"\x92" + b"\x91" * 100_000), 100_001),
    "a mask that does not fit": lambda: forged_kind("pandas.ExtensionArray", ("masked", BYTES, np.ones(99, bool))),
    "text that is not": lambda: forged_kind("pandas.ExtensionArray", ("text", np.array([range(9), 1], object), "str")),
    "a column of nulls": lambda: forged_kind("pandas.Series", ("arrow", "", "null", 10**7, [None]), INDEX, [0]),
    "Arrow beyond its data": lambda: forged_kind("pandas.Series", ("arrow", "", "int64", 9, [None, BYTES]), INDEX, [0]),
    "Arrow offsets beyond the text": lambda: forged_kind(
        "pandas.Series",
        ("arrow", "str", "string", 1, [None, np.array([0, 999], "i4").view("u1"), BYTES]),
        INDEX,
        [0],
    ),
    "a column to repeat": lambda: forged_kind("pandas.Series", ("numpy", np.zeros(1)), pd.RangeIndex(10**8), [0]),
    "sets of sets of sets": lambda: cross({frozenset({frozenset({1})})}),
    "trailing data": lambda: forged([format.ATOM, format.ATOM], [1, 2]),
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_forged_message_is_refused_without_importing_or_allocating(attack):
    cross(frames()[0])  # Whatever honest values import is loaded now.
    modules = set(sys.modules)
    tracemalloc.start()
    try:
        with pytest.raises(SandBoxProtocolError, match="invalid message"):
            ATTACKS[attack]()
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert {name for name in set(sys.modules) - modules if not name.startswith(("pandas", "numpy", "pyarrow"))} == set()


def test_keys_that_collide_do_not_take_quadratic_time(monkeypatch):
    monkeypatch.setattr("pinfold._workers.wire.tables._SECONDS", 0.1)

    def as_a_set(step):
        message = bytearray().join(encode(0, [n * step for n in range(9, 30_000)]))
        message[message.index(format.LIST, format.HEADER.size + 4)] = format.SET
        return read(message)

    assert len(as_a_set(sys.hash_info.modulus + 1)) == 29_991
    with pytest.raises(SandBoxProtocolError, match="chosen to collide"):
        as_a_set(sys.hash_info.modulus)
    disguised = {format.Record("Number", True, n * sys.hash_info.modulus) for n in range(30_000)}
    with pytest.raises(format.Malformed, match="chosen to collide"):
        rebuild(disguised, typing.Any)


def test_many_labels_that_pandas_would_hash_must_be_sorted_or_text():
    numbers = np.arange(50_000)
    for labels in (numbers, numbers[::-1].astype(str)):
        assert len(cross(pd.CategoricalIndex([], labels)).categories) == len(numbers)
    for index in (pd.CategoricalIndex([], numbers[::-1]), pd.MultiIndex([numbers[::-1]], [[]])):
        with pytest.raises(SandBoxProtocolError, match="as much work"):
            cross(index)


class Colour(enum.Enum):
    RED = "red"


class Pair(typing.NamedTuple):
    left: int
    colour: Colour


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int


@dataclasses.dataclass
class Price:
    cents: int
    parts: "list[Price]" = dataclasses.field(default_factory=list)

    def __post_init__(self):
        if self.cents < 0:
            raise ValueError("negative")
        self.cents *= 100


T = typing.TypeVar("T")


@dataclasses.dataclass
class Box(typing.Generic[T]):
    items: list[T]


class Order(pydantic.BaseModel):
    number: int = pydantic.Field(alias="id", gt=0)
    where: Point | None = None
    colour: Colour = Colour.RED


class Row(typing.TypedDict):
    point: Point


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Point(1), Point),
        (Price(1, [Price(2)]), Price | Point | None),
        ({Point(1): (Point(2), Colour.RED)}, dict[Point, tuple[Point, Colour]]),
        ([Pair(1, Colour.RED)], typing.Annotated[typing.Sequence[Pair], "note"]),
        (Box([Point(1)]), Box[Point]),
        ({"point": Point(1)}, Row),
        ((Order(id=1, where=Point(2)), Order(id=2)), tuple[Order, ...]),
        (pydantic.RootModel[list[int]]([1]), pydantic.RootModel[list[int]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_annotation_rebuilds_classes(value, hint):
    arrived = rebuild(cross(value, records=True), hint)
    assert arrived == value
    assert repr(arrived) == repr(value)


@pytest.mark.parametrize("hint", [typing.Any, dict, Price, list[Point]])
def test_a_worker_cannot_choose_the_class(hint):
    with pytest.raises(Unsendable, match=r"'Point' .* unless the return annotation names that class"):
        rebuild(cross(Point(1), records=True), hint)


def test_a_class_may_reject_what_a_worker_sends():
    price = Price(1)
    price.cents = -1
    with pytest.raises(ValueError, match="negative"):
        rebuild(cross(price, records=True), Price)
    with pytest.raises(pydantic.ValidationError):
        rebuild(cross(Order.model_construct(number=-1), records=True), Order)

"""Fuzzes what the application does with a worker's bytes: `python fuzz/wire.py -max_total_time=600`.

The first byte chooses a real message and the rest damage it, or are the message, so that every decoder is reached.
Only a SandBoxProtocolError may come out.
"""

import contextlib
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import ipaddress
import logging
import pathlib
import sys
import traceback
import typing
import uuid
import warnings
import zoneinfo

import atheris
import numpy as np
import pandas as pd
import pydantic

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._errors import Denial, RulePermissionError, SandBoxProtocolError, sandbox_denials
    from pinfold._policy import Policy
    from pinfold._workers.host import logs, results
    from pinfold._workers.host.channel import Message
    from pinfold._workers.host.interpreter import interpreter
    from pinfold._workers.wire import format
    from pinfold._workers.wire.decode import decode
    from pinfold._workers.wire.encode import encode
    from pinfold._workers.wire.error_description import describe
    from pinfold._workers.wire.error_rebuilding import rebuild
    from pinfold._workers.wire.protocol import Answer
    from pinfold._workers.wire.values import dataframes  # noqa: F401


class Colour(enum.Enum):
    RED = 1


class Pair(typing.NamedTuple):
    colour: Colour


@dataclasses.dataclass
class Point:
    pair: Pair


class Order(pydantic.BaseModel):
    points: list[Point]


def annotated() -> list[Order]: ...


POLICY = Policy.parse("limit-open-files=50")
DENIAL = Denial("read", "a", "no rule")
ERRORS = [
    RulePermissionError(DENIAL),
    SyntaxError("bad", ("f", 1, 2, "text")),
    UnicodeDecodeError("utf-8", b"ab", 0, 1, "bad"),
    ExceptionGroup("group", [KeyError(1), ImportError("m", name="m")]),
    SystemExit(1),
]
COLUMNS = [
    ["a", None],
    pd.array([1, None], "Int8"),
    pd.array([True, None], "boolean"),
    pd.cut([1, 9], 2),
    pd.date_range("2024-01-01", periods=2, tz="UTC"),
    pd.period_range("2024-01", periods=2, freq="M"),
]
RESULTS = [
    {"a": [1, 2.5, None, 2**70, "\udc80"], (1, b"x"): {frozenset({1j})}},
    [dt.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")), dt.time(1, tzinfo=dt.UTC), dt.date.min, range(3)],
    [
        decimal.Decimal("1e5"),
        fractions.Fraction(1, 2),
        uuid.UUID(int=1),
        pathlib.Path("a"),
        ipaddress.ip_network("::/0"),
    ],
    [np.ones((2, 2), "f4"), np.array(["a"]), np.array([None]), np.zeros(1, "i1,M8[s]"), np.int8(1)],
    [pd.Timestamp(0, tz="UTC"), pd.Timedelta(1), pd.Period("2024"), pd.Interval(0, 1), pd.NA],
    *(pd.DataFrame({"a": column}) for column in COLUMNS),
    [pd.array(["a", None], "string[python]"), pd.CategoricalDtype(["a"]), np.dtype("i4,f8")],
    pd.Series([1], pd.MultiIndex.from_tuples([(1, 2)])),
    pd.Series([1, 2], pd.date_range("2024-01-01", periods=2)),
    [Order(points=[Point(Pair(Colour.RED))])],
]
RUN = 99  # Not a kind of the protocol: the result of an Interpreter's run.
SEEDS = [
    b"".join(encode(kind, value, records=True))
    for kind, value in [
        *((Answer.RESULT, value) for value in RESULTS),
        *((Answer.ERROR, describe(error)) for error in ERRORS),
        (Answer.LOG, ("a.b", 30, "f.py", 1, "f", "text", "", {"extra": 1}, 0)),
        (RUN, (1, describe(KeyError(1)), [DENIAL.to_data()], [b"\x89PNG\r\n\x1a\n"])),
    ]
]


def receive(kind, payload, body_size):
    message = Message(kind, *decode(memoryview(payload), body_size), len(payload))
    if kind == Answer.LOG:
        logs.replay(message.value)
    elif kind == Answer.ERROR:
        error = rebuild(message.value)
        assert isinstance(error, Exception)
        traceback.format_exception(error)
        sandbox_denials(error)
    elif kind == RUN:
        interpreter._read_result(message._replace(kind=Answer.RESULT))
    else:
        results.value_of(message, annotated, POLICY)


def test_one_input(data):
    if not data:
        return
    if data[0] >= 240:
        kind, payload, body_size = Answer.RESULT, bytearray(data[1:]), len(data) - 1
    else:
        seed = SEEDS[data[0] % len(SEEDS)]
        kind, body_size, size = format.HEADER.unpack_from(seed)
        payload = bytearray(seed[format.HEADER.size :])
        for at in range(1, len(data) - 2, 3):
            payload[int.from_bytes(data[at : at + 2]) % size] = data[at + 2]
    with contextlib.suppress(SandBoxProtocolError):
        receive(kind, payload, body_size)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.root.addHandler(logging.NullHandler())
    atheris.Setup([*sys.argv, "-timeout=10"], test_one_input)
    atheris.Fuzz()

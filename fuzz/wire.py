"""Fuzzes what the application does with a worker's bytes: `python fuzz/wire.py -max_total_time=600`.

The first byte chooses a real message, so that every decoder is reached. The rest damage its bytes, replace parts of its
value, or are the message. Only a SandBoxProtocolError may come out, and both readers of MessagePack must agree.
"""

import contextlib
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import io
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
    from pinfold._workers.host.interpreter.result import read_result
    from pinfold._workers.host.isolate.lending import Loans
    from pinfold._workers.host.isolate.package import Package
    from pinfold._workers.wire import format, plain_msgpack
    from pinfold._workers.wire.decode import _unpack, decode
    from pinfold._workers.wire.encode import Encoder
    from pinfold._workers.wire.error_description import describe
    from pinfold._workers.wire.error_rebuilding import rebuild
    from pinfold._workers.wire.format import Record
    from pinfold._workers.wire.isolate import EXCEPTION_CLASS, OBJECT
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
HANDLE = Record(OBJECT, False, (1, "Thing", 2**40 - 1, 7, None, False))
TEXT_HANDLE = Record(OBJECT, False, (2, "Text", ["__add__", "strip"], None, "text", True))
CLASS = Record(EXCEPTION_CLASS, False, ("package", "Error", [("builtins", "OSError", []), ("package", "Base", [])]))
RUN, OPERATION, PACKAGE_CALLBACK = 97, 98, 99  # Not kinds of the protocol: they say who reads the message.
MESSAGES = [
    *((Answer.RESULT, value) for value in RESULTS),
    *((Answer.ERROR, describe(error)) for error in ERRORS),
    (Answer.LOG, ("a.b", 30, "f.py", 1, "f", "text", "", {"extra": 1}, 0)),
    (Answer.CALLBACK, (1, "tool", (1,), {"a": 1})),
    (RUN, (1, "1", describe(KeyError(1)), [DENIAL.to_data()], [{"image/png": b"\x89PNG\r\n\x1a\n"}], False)),
    (RUN, ([1], None, None, [], [{"text/plain": "", "text/html": "a"}], True)),
    (OPERATION, ([HANDLE, {TEXT_HANDLE: {HANDLE}}, CLASS], None, [(b"new", 1)], ["list"])),
    *((OPERATION, (None, (describe(error), CLASS, HANDLE, 0), [(None, 0)], [])) for error in ERRORS[:3]),
    (PACKAGE_CALLBACK, (1, "callback", (HANDLE,), {"a": TEXT_HANDLE})),
]
PARTS = [None, True, -1, 0, 2**63, 2**200, float("nan"), "", "\0", "\udc80", "module", "builtins", "__class__", b""]
PARTS += ["SystemExit", "BaseExceptionGroup", [], [[]], (), {}, {1: 1}, HANDLE, TEXT_HANDLE, CLASS, np.ones(2)]


class RecordEncoder(Encoder):
    def add_record(self, value, depth):
        if type(value) is not Record:
            return super().add_record(value, depth)
        self.sequence(format.RECORD, (value.name, value.is_plain, value.content), depth)
        return True


def encoded(value):
    message = b"".join(RecordEncoder.encode(0, value, records=True)[0])
    return bytearray(message[format.HEADER.size :]), format.HEADER.unpack_from(message)[1]


SEEDS = [encoded(value) for _, value in MESSAGES]


def replaced(value, choices):
    """The value with one part exchanged. Damaged bytes seldom decode, and so seldom reach the checks of shape."""
    choice = choices.pop() if choices else 0
    if type(value) is Record and choice & 1:
        return Record(value.name, value.is_plain, replaced(value.content, choices))
    if type(value) not in (list, tuple, dict) or not value or not choice & 1:
        return PARTS[(choice >> 1) % len(PARTS)]
    copy = dict(value) if type(value) is dict else dict(enumerate(value))
    key = list(copy)[(choice >> 1) % len(copy)]
    copy[key] = replaced(copy[key], choices)
    return copy if type(value) is dict else type(value)(copy.values())


def no_sandbox():
    raise SandBoxProtocolError("a handle was used")


def receive_from_package(kind, message):
    package, loans = Package("package", POLICY, None, no_sandbox), Loans()
    if kind == PACKAGE_CALLBACK:
        package._call_back({}, message)
        return
    loans.lend(io.BytesIO(b"old"), may_write_back=True)
    try:
        package._read_answer(message, loans, {})
    except Exception as error:
        # The package's own error is raised from there. Any other comes from deeper down.
        if traceback.extract_tb(error.__traceback__)[-1].line != "raise error":
            raise


def receive(kind, payload, body_size):
    message = Message(kind, *decode(memoryview(payload), body_size), len(payload))
    if kind == Answer.LOG:
        logs.replay(message.value)
    elif kind == Answer.CALLBACK:
        results.callback_of(message)
    elif kind == Answer.ERROR:
        error = rebuild(message.value)
        assert isinstance(error, Exception)
        traceback.format_exception(error)
        sandbox_denials(error)
    elif kind == RUN:
        read_result(message._replace(kind=Answer.RESULT)).text.encode()
    elif kind in (OPERATION, PACKAGE_CALLBACK):
        receive_from_package(kind, message)
    else:
        results.value_of(message, annotated, POLICY)


def unpacked(unpack, body):
    with contextlib.suppress(Exception):  # `decode` turns each of them into a SandBoxProtocolError.
        return repr(unpack(memoryview(body)))


def test_one_input(data):
    if not data:
        return
    index = data[0] % 120 % len(MESSAGES)
    kind, value = MESSAGES[index]
    if data[0] >= 240:
        kind, payload, body_size = Answer.RESULT, bytearray(data[1:]), len(data) - 1
    elif data[0] >= 120:
        choices = list(data[24:0:-1])
        while choices:
            value = replaced(value, choices)
        payload, body_size = encoded(value)
    else:
        payload, body_size = bytearray(SEEDS[index][0]), SEEDS[index][1]
        for at in range(1, len(data) - 2, 3):
            payload[int.from_bytes(data[at : at + 2]) % len(payload)] = data[at + 2]
    assert unpacked(plain_msgpack.unpack, payload[:body_size]) in (None, unpacked(_unpack, payload[:body_size]))
    with contextlib.suppress(SandBoxProtocolError):
        receive(kind, payload, body_size)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.root.addHandler(logging.NullHandler())
    atheris.Setup([*sys.argv, "-timeout=10"], test_one_input)
    atheris.Fuzz()

"""Messages that are valid data, but that would turn the application's own classes and libraries against it."""

import decimal
import ipaddress
import itertools
import os
import socket
import tracemalloc
from os import environ

import numpy as np
import pandas as pd
import pydantic
import pytest

from pinfold import ConfigSyntaxError, Executor, Policy, SandBoxProtocolError
from pinfold._workers.host import channel, deadlines, records
from pinfold._workers.wire import format
from pinfold._workers.wire.decode import decode
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.framing import read_header
from pinfold._workers.wire.tables import Tables

TOKEN = "hunter2"


def cross(value):
    message = bytearray().join(encode(0, value, records=True))
    _, body_size, _ = read_header(message[: format.HEADER.size])
    return decode(memoryview(message)[format.HEADER.size :], body_size)[0]


def forged(cls, name=None, **more):
    lineage = [(cls.__module__, cls.__qualname__), ("builtins", "Exception")]
    lineage = [("elsewhere", name), *lineage] if name else lineage
    return rebuild({"lineage": lineage, "message": "m", "is_whole": True, **more})


class Templated(Exception):
    template = "{0.code}"

    def __str__(self):
        return self.template.format(self)


@pytest.mark.parametrize("template", ["{0.__class__.__str__.__globals__[TOKEN]}", "{0!r:9999999}", "{missing}"])
def test_an_exceptions_own_str_gets_no_template_and_does_not_fail(template):
    error = forged(Templated, attributes={"template": template})
    assert (isinstance(error, Templated), str(error)) == (True, "m")
    honest = forged(Templated, attributes={"code": '{"status": 404}'})
    assert (type(honest), str(honest)) == (Templated, '{"status": 404}')


def test_a_stand_in_enters_no_registry_and_keeps_no_long_name():
    registry = []

    class Registering(type):
        def __init__(cls, *parts):
            registry.append(cls.__name__)

    class Base(Exception, metaclass=Registering):
        def __init_subclass__(cls):
            registry.append(cls.__name__)

    assert isinstance(forged(Base, "Forged"), Base)
    assert registry == ["Base"]
    assert type(forged(Base, "x" * 1000)) is type(forged(Base, "x" * 1001))


LONG = {"text": "\u20ac" * 200_000, "range": range(10**6), "network": ipaddress.ip_network("2001:db8::/110")}


@pytest.mark.parametrize("kind", LONG)
def test_a_short_description_does_not_unfold(kind):
    long = LONG[kind]
    assert forged(KeyError, denied=["a"], denials=[("a", "b", "c")], attributes={"__notes__": ["n"]}).denial
    tracemalloc.start()
    try:
        for part in ({"denied": long}, {"denials": [long]}, {"attributes": {"__notes__": long}}):
            assert isinstance(forged(KeyError, **part), SandBoxProtocolError)
        assert kind == "text" or str(forged(ConfigSyntaxError, attributes={"errors": long})) == "m"
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_huge_integer_is_never_compared_with_a_decimal():
    huge = 1 << 100_000
    assert cross({huge, 1.5}) == {huge, 1.5}
    assert cross({10**100, decimal.Decimal(1)}) == {10**100, 1}
    for value in ([huge, decimal.Decimal(1)], [decimal.Decimal(1), huge]):
        with pytest.raises(SandBoxProtocolError, match="a Decimal together with an integer"):
            cross(value)


def test_pandas_does_not_step_through_a_long_calendar(monkeypatch):
    monkeypatch.setattr(format, "MAX_DECODED", 1_000_000)
    assert cross(pd.date_range("2024", periods=1000, freq="5min")).freq == pd.offsets.Minute(5)
    assert cross(pd.date_range("2024", periods=100, freq="bh")).freq == pd.offsets.BusinessHour()
    with pytest.raises(SandBoxProtocolError, match="as much work"):
        cross(pd.date_range("2024", periods=1000, freq="bh"))


def test_decoding_ends_at_the_calls_deadline(monkeypatch):

    ours, theirs = socket.socketpair()
    with theirs:
        end, message = channel.Channel(ours), b"".join(encode(0, [np.int8(1)] * 1500))
        theirs.sendall(2 * message)
        assert len(end.receive(deadlines.deadline(None)).value) == 1500
        answers = itertools.chain([False], itertools.repeat(True))  # In time for the header, and then late.
        monkeypatch.setattr(deadlines, "is_late", lambda until: next(answers))
        with pytest.raises(deadlines.Expired):
            end.receive(deadlines.deadline(None))


class Hosts(pydantic.BaseModel):
    names: list[str] = []
    networks: list[pydantic.IPvAnyNetwork] = []


def test_pydantic_does_not_go_through_a_network():
    network = ipaddress.ip_network("2001:db8::/110")
    assert records.rebuild(cross(Hosts(networks=[network])), Hosts, Tables()).networks == [network]
    for field in ("names", "networks"):
        with pytest.raises(Unsendable, match="huge range or network"):
            records.rebuild(cross(Hosts.model_construct(**{field: network})), Hosts, Tables())


@pytest.mark.kernel
def test_a_task_that_names_environ_gets_the_sandboxs(monkeypatch):
    monkeypatch.setenv("STAND_IN_TOKEN", TOKEN)
    with Executor(Policy.parse("env=MODE=test"), 1) as pool:
        seen = pool.submit(lambda: dict(environ)).result()
        assert ("STAND_IN_TOKEN" in seen, seen.get("MODE")) == (False, "test")
        assert "STAND_IN_TOKEN" not in pool.submit(dict, os.environ).result()

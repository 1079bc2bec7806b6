"""What the code in an `Interpreter` could try against the application."""

import ipaddress
import tracemalloc

import pytest

from pinfold import Interpreter, Policy, SandBoxProtocolError
from pinfold._workers.host.channel import Message
from pinfold._workers.host.interpreter import result
from pinfold._workers.wire.protocol import Answer

TOKEN = "hunter2"
LONG = {"text": "\u20ac" * 200_000, "range": range(10**6), "network": ipaddress.ip_network("2001:db8::/110")}


@pytest.mark.parametrize("kind", LONG)
def test_a_short_list_of_denials_does_not_unfold(kind):
    tracemalloc.start()
    try:
        with pytest.raises(SandBoxProtocolError):
            result.read_result(Message(Answer.RESULT, (None, None, None, [LONG[kind]], [], False), False, 0))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def doubled(number):
    return 2 * number


class Row:
    price = 4

    def total(self):
        return doubled(self.price)

    def save(self):
        return TOKEN


@pytest.mark.kernel
def test_a_tools_result_does_not_bring_the_values_that_its_methods_name():
    with Interpreter(Policy.parse(""), tools={"find": Row}) as py:
        with pytest.warns(RuntimeWarning, match="the tool 'find' returned an object of type"):
            assert py.run("find().total()").value == 8
        assert isinstance(py.run("find().save()").error, NameError)
        assert py.run("row.save()", inputs={"row": Row()}).value == TOKEN

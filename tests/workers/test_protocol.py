"""Framing, and the rule that neither half of the workers imports the other."""

import ast
import pickle
from pathlib import Path

import pytest

import pinfold._workers
from pinfold._workers.wire import protocol
from pinfold._workers.wire.decode import decode
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.framing import AnswerReader, RequestReader, frame_request


def feed(reader, data, step):
    """The first message, and the bytes that the reader did not ask for."""
    while (message := reader.take()) is None:
        count = min(step, len(reader.space))
        reader.space[:count], data = data[:count], data[count:]
        reader.advance(count)
    return message, data


@pytest.mark.parametrize("step", [1, 7, 10**6])
def test_a_reader_takes_its_message_in_any_pieces_and_nothing_of_the_next(step):
    request = protocol.Call(3, {"": 30})
    data = b"".join(frame_request(request, [b"pickle", b"", b"buffer"]))
    (found, parts), rest = feed(RequestReader(pickle.loads), data + b"next", step)
    assert (type(found), found, parts, rest) == (protocol.Call, request, [b"pickle", b"", b"buffer"], b"next")

    reader, data = AnswerReader(), b"".join(encode(protocol.Answer.YIELD, [b"blob", 1]))
    for expected_rest in (data, b""):
        assert reader.is_between_messages
        frame, rest = feed(reader, data + expected_rest, step)
        assert (frame.kind, decode(frame.payload, frame.body_size)[0]) == (protocol.Answer.YIELD, [b"blob", 1])
        assert rest == expected_rest


@pytest.mark.parametrize(
    ("part", "closed"),
    [
        ("host", ["_workers.guest", "_python"]),
        ("guest", ["_workers.host"]),
        ("wire", ["_workers.host", "_workers.guest"]),
    ],
)
def test_the_halves_do_not_import_each_other(part, closed):
    files = list((Path(pinfold._workers.__file__).parent / part).rglob("*.py"))
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert imported
    assert [name for name in imported if name.startswith(tuple(f"pinfold.{other}" for other in closed))] == []

"""Where a message begins and ends. A reader says where the next bytes belong, and its caller fetches them:

    while (message := reader.take()) is None:
        reader.advance(socket.recv_into(reader.space))

A reader never asks for a byte of the next message, so a channel can change hands between two messages.

A request is the size of its head, the head (a pickle of the request and the sizes of its parts), and the parts. An
answer is a header and a payload, which `format.py` describes.
"""

import mmap
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.wire import format

_HEAD_SIZE = struct.Struct("<I")
_SMALL = 65536

Parts = list[bytes | memoryview]


def frame_request(request: tuple[Any, ...], pickled: Sequence[bytes | memoryview] = ()) -> Parts:
    """`request` is of one of the protocol's types. `pickled` is a pickle with its buffers."""
    head = pickle.dumps((request, list(map(len, pickled))))
    return [_HEAD_SIZE.pack(len(head)) + head, *pickled]


def join_if_small(parts: Parts) -> Parts:
    """A small message should take one write, and a large one no copy."""
    return [b"".join(parts)] if sum(map(len, parts)) < _SMALL else parts


def read_header(header: bytes | bytearray | memoryview) -> tuple[int, int, int]:
    """An answer's kind, the size of its body and the size of all that follows the header."""
    kind, body_size, size = format.HEADER.unpack(header)
    if not 0 < body_size <= size <= format.MAX_SIZE:
        raise SandBoxProtocolError(
            f"the sandbox sent an invalid message: it claims {size:,} bytes, and the limit is {format.MAX_SIZE:,}"
        )
    return kind, body_size, size


class Reader:
    """Collects a given number of bytes."""

    def __init__(self, size: int) -> None:
        self._expect(size)

    def _expect(self, size: int) -> None:
        # A mapping takes memory only as the bytes arrive, whatever size a header claims.
        self.data = self.space = memoryview(
            bytearray(size) if size <= _SMALL else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        )

    def advance(self, count: int) -> None:
        self.space = self.space[count:]


class Frame(NamedTuple):
    kind: int
    payload: memoryview
    body_size: int


class AnswerReader(Reader):
    """Reads hostile bytes."""

    def __init__(self) -> None:
        super().__init__(format.HEADER.size)
        self._header: tuple[int, int, int] | None = None

    @property
    def is_between_messages(self) -> bool:
        return self._header is None and len(self.space) == format.HEADER.size

    def take(self) -> Frame | None:
        """None if more bytes are needed."""
        if self.space:
            return None
        if self._header is None:
            self._header = read_header(self.data)
            self._expect(self._header[2])
            return None
        frame = Frame(self._header[0], self.data, self._header[1])
        self._header = None
        self._expect(format.HEADER.size)
        return frame


class RequestReader(Reader):
    """Reads one request. `load` unpickles its head."""

    def __init__(self, load: Callable[[memoryview], Any]) -> None:
        super().__init__(_HEAD_SIZE.size)
        self._load = load
        self._pieces: list[memoryview] = []
        self._request: Any = None
        self._sizes: list[int] = []

    def take(self) -> tuple[Any, list[memoryview]] | None:
        """The request and its parts, or None if more bytes are needed."""
        while not self.space:
            self._pieces.append(self.data)
            if len(self._pieces) == 1:
                self._sizes = list(_HEAD_SIZE.unpack(self.data))
            elif len(self._pieces) == 2:
                self._request, self._sizes = self._load(self.data)
            if not self._sizes:
                return self._request, self._pieces[2:]
            self._expect(self._sizes.pop(0))
        return None

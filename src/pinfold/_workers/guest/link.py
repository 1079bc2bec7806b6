"""The sandbox's end of a channel."""

import functools
import io
import os
import pickle
import sys
from _socket import AF_UNIX, CMSG_SPACE, SOCK_STREAM, socket
from _thread import RLock
from collections.abc import Mapping, Sequence
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.guest import unpacking
from pinfold._workers.wire import protocol
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.framing import Parts, RequestReader, join_if_small

_ROOM_FOR_DESCRIPTORS = CMSG_SPACE(8 * 4)
_WIRE = f"{protocol.__package__}."

Pickled = Sequence[memoryview]


class _Unpickler(pickle.Unpickler):
    """The guards would allow `pickle.loads` here, but only after a look at the stack that costs as much as a call."""

    stand_ins: Mapping[str, object] = {}

    def find_class(self, module: str, name: str) -> object:
        if module.startswith(_WIRE) and module in sys.modules:
            if name == protocol.Unpacking.__name__:
                return unpacking
            return self.stand_ins.get(name) or getattr(sys.modules[module], name)
        if module != "builtins":  # Nearly every pickle names it, and the import guard costs a new worker many pages.
            __import__(module)
        return functools.reduce(getattr, name.split("."), sys.modules[module])


def unpickle(pickled: Pickled, stand_ins: Mapping[str, object] | None = None) -> Any:
    """`stand_ins` are called in place of the protocol's types of those names."""
    unpickler = _Unpickler(io.BytesIO(pickled[0]), buffers=pickled[1:])
    if stand_ins:
        unpickler.stand_ins = stand_ins
    return unpickler.load()


def _load_head(head: memoryview) -> Any:
    return _Unpickler(io.BytesIO(head)).load()


def encode_result(kind: protocol.Answer, value: object, *, records: bool = False) -> Parts:
    try:
        return encode(kind, value, records=records)
    except Unsendable as error:
        raise SandBoxProtocolError(str(error)) from None


class _Socket(socket):
    def __del__(self) -> None:
        """The host takes the channel's end for the end of the process, so only the exit may close it."""
        self.detach()


class Link:
    """Speaks on descriptor 3, whichever channel that is. So a forked process moves to another one with `dup2`."""

    def __init__(self) -> None:
        self._socket = _Socket(AF_UNIX, SOCK_STREAM, 0, protocol.CHANNEL)
        self._socket.setblocking(True)
        self._sending = RLock()
        self.descriptors: list[int] = []  # Those that came with the last message. Its handler must close them.

    def receive(self) -> tuple[Any, Pickled]:
        """Raises EOFError when the host has closed the channel."""
        reader, self.descriptors = RequestReader(_load_head), []
        while (message := reader.take()) is None:
            reader.advance(self._read_into(reader.space))
        return message

    def receive_command(self) -> tuple[int, int]:
        data, self.descriptors = bytearray(protocol.COMMAND.size), []
        self._read_into(data)
        return protocol.COMMAND.unpack(data)

    def _read_into(self, space: memoryview | bytearray) -> int:
        count, ancillary, _, _ = self._socket.recvmsg_into([space], _ROOM_FOR_DESCRIPTORS)
        if not count:
            raise EOFError
        for _, _, data in ancillary:
            self.descriptors += memoryview(data).cast("i")
        return count

    def send(self, kind: protocol.Answer, value: object) -> None:
        self.write(encode(kind, value))

    def write(self, parts: Parts) -> None:
        with self._sending:
            for part in join_if_small(parts):
                rest = memoryview(part)
                while rest:
                    rest = rest[os.write(protocol.CHANNEL, rest) :]

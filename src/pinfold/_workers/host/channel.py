"""The application's end of a channel. The other end may send anything or nothing, so no operation here blocks."""

import contextvars
import math
import mmap
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.wire.decode import Late, decode, decode_header
from pinfold._workers.wire.format import HEADER
from pinfold._workers.wire.protocol import Request

STALL_SECONDS = 5.0  # A message is written in one go, so one that stops halfway will not be finished.
_CANCEL_SECONDS = 0.05
_CHUNK = 65536
_MAX_CHUNKS = 16  # The largest pipe holds this many. More than that at one turn is a flood.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

# Set in a thread that works for a task. Once the event is set, every wait ends as if its time were up.
cancellation: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancellation", default=None)


class Expired(Exception):
    """The deadline has passed. Receiving can be taken up again."""


class Closed(Exception):
    """The other end has gone."""


class Message(NamedTuple):
    kind: int
    value: Any
    has_records: bool
    size: int


def deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def _is_late(until: float) -> bool:
    cancelled = cancellation.get()
    return time.monotonic() >= until or (cancelled is not None and cancelled.is_set())


def check_deadline(until: float) -> None:
    if _is_late(until):
        raise Expired


class Channel:
    def __init__(self, connection: socket.socket, pipes: Sequence[int] = ()) -> None:
        """`pipes` carry stdout and stderr. While the channel waits, what they bring goes to `on_output`."""
        self.connection = connection
        self.on_output: Callable[[int, bytes], None] = lambda stream, data: None
        connection.setblocking(False)
        self._pipes = list(pipes)
        self._poller = select.poll()
        # The socket is polled first, so whatever was printed before a message is seen together with it.
        self._poller.register(connection, select.POLLIN)
        for pipe in pipes:
            os.set_blocking(pipe, False)
            self._poller.register(pipe, select.POLLIN)
        self._hang_up = select.poll()
        self._hang_up.register(connection, 0)
        self._expect(HEADER.size, None)

    def has_hung_up(self) -> bool:
        return bool(self._hang_up.poll(0))

    def send(self, request: Request, until: float) -> None:
        if sum(map(len, request)) < _CHUNK:
            request = [b"".join(request)]
        for part in request:
            rest = memoryview(part)
            while rest:
                try:
                    rest = rest[self.connection.send(rest, _NO_SIGPIPE) :]
                except BlockingIOError:
                    self._poller.modify(self.connection, select.POLLOUT)
                    try:
                        self._wait(until)
                    finally:
                        self._poller.modify(self.connection, select.POLLIN)
                except OSError:
                    raise Closed from None

    def receive(self, until: float) -> Message:
        if self._header is None:
            self._fill(until)
            header = decode_header(bytes(self._buffer))
            self._expect(header[2], header)
        self._fill(until)
        assert self._header
        (kind, body_size, size), payload = self._header, self._buffer
        self._expect(HEADER.size, None)
        try:
            return Message(kind, *decode(payload, body_size, lambda: _is_late(until)), size)
        except Late:
            raise Expired from None

    def receive_bytes(self, size: int, until: float) -> bytes:
        self._expect(size, None)
        self._fill(until)
        return bytes(self._buffer)

    def _expect(self, size: int, header: tuple[int, int, int] | None) -> None:
        # A mapping takes memory only as the bytes arrive, whatever size the header claims.
        memory = bytearray(size) if size <= _CHUNK else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self._buffer, self._filled, self._header = memoryview(memory), 0, header

    def _fill(self, until: float) -> None:
        if self._header is None and not self._filled:
            self._wait(until)
        while self._filled < len(self._buffer):
            try:
                count = self.connection.recv_into(self._buffer[self._filled :])
            except BlockingIOError:
                stalled = deadline(STALL_SECONDS)
                try:
                    self._wait(min(until, stalled))
                except Expired:
                    if time.monotonic() < stalled:
                        raise
                    raise SandBoxProtocolError("the sandbox stopped in the middle of a message") from None
                continue
            except OSError:
                raise Closed from None
            if not count:
                raise Closed
            self._filled += count

    def _wait(self, until: float) -> None:
        longest = _CANCEL_SECONDS if cancellation.get() else 3600
        while True:
            check_deadline(until)
            if self.poll(min(longest, until - time.monotonic())):
                return

    def poll(self, seconds: float = 0) -> int:
        """Pass on what has been printed, and return the socket's events."""
        found = 0
        for descriptor, events in self._poller.poll(max(seconds, 0) * 1000):
            if descriptor in self._pipes:
                self._pump(descriptor)
            else:
                found = events
        return found

    def _pump(self, pipe: int) -> None:
        for _ in range(_MAX_CHUNKS):
            try:
                data = os.read(pipe, _CHUNK)
            except BlockingIOError:
                return
            if not data:
                self._poller.unregister(pipe)
                return
            self.on_output(self._pipes.index(pipe), data)
            if len(data) < _CHUNK:
                return

    def close(self) -> None:
        self.connection.close()
        while self._pipes:
            os.close(self._pipes.pop())

    def __del__(self) -> None:
        self.close()

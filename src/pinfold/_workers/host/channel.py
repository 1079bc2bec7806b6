"""The application's end of a channel. The other end may send anything or nothing, so every wait has a deadline."""

import array
import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.host import deadlines
from pinfold._workers.host.deadlines import Expired, check_deadline, deadline, now
from pinfold._workers.wire.decode import Late, decode
from pinfold._workers.wire.framing import AnswerReader, Parts, Reader, join_if_small

if TYPE_CHECKING:
    from pinfold._workers.host.questions import Questions

STALL_SECONDS = 5.0  # A message is written in one go, so one that stops halfway will not be finished.
_LONGEST_POLL = 86400  # Seconds. `poll` takes no infinite or huge timeout.
_CHUNK = 65536
_MAX_CHUNKS = 16  # The largest pipe holds this many. More than that at one turn is a flood.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Closed(Exception):
    """The other end has gone."""


class Message(NamedTuple):
    kind: int  # An `Answer`, if the worker is honest.
    value: Any
    has_records: bool
    size: int


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end and the sandbox's, which must block whatever `socket.setdefaulttimeout` says."""
    ours, theirs = socket.socketpair()
    if theirs.gettimeout() is not None:
        theirs.setblocking(True)
    return ours, theirs


class Channel:
    def __init__(
        self, connection: socket.socket, pipes: Sequence[int] = (), questions: "Questions | None" = None
    ) -> None:
        """`pipes` carry stdout and stderr. While the channel waits, what they bring goes to `on_output`.

        It also attends to the `questions` of its sandbox, which stands still until they are answered.
        """
        self._questions = questions
        self.connection = connection
        self.on_output: Callable[[int, bytes], None] = lambda stream, data: None
        self._pipes = list(pipes)
        connection.setblocking(False)
        self._poller = select.poll()
        # The socket is polled first, so whatever was printed before a message is seen together with it.
        self._poller.register(connection, select.POLLIN)
        for pipe in pipes:
            os.set_blocking(pipe, False)
            self._poller.register(pipe, select.POLLIN)
        if questions:
            self._poller.register(questions, select.POLLIN)
        self._hang_up = select.poll()
        self._hang_up.register(connection, 0)
        self._reader = AnswerReader()

    def has_hung_up(self) -> bool:
        return bool(self._hang_up.poll(0))

    def send(self, parts: Parts, until: float, descriptors: Sequence[int] = ()) -> None:
        for part in join_if_small(parts):
            rest = memoryview(part)
            while rest:
                try:
                    if descriptors:
                        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
                        rest, descriptors = rest[self.connection.sendmsg([rest], rights, _NO_SIGPIPE) :], ()
                    else:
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
        if self._reader.is_between_messages:
            self._wait(until)
        while (frame := self._reader.take()) is None:
            self._fill(self._reader, until)
        try:
            value, has_records = decode(frame.payload, frame.body_size, lambda: deadlines.is_late(until))
        except Late:
            raise Expired from None
        return Message(frame.kind, value, has_records, len(frame.payload))

    def wait_for_message(self, until: float, wake: int) -> bool:
        """Wait as `receive` does. Returns False if the descriptor `wake` becomes readable before a message begins."""
        if not self._reader.is_between_messages:
            return True
        self._poller.register(wake, select.POLLIN)
        try:
            return self._wait(until, wake)
        finally:
            self._poller.unregister(wake)

    def receive_bytes(self, size: int, until: float) -> bytes:
        reader = Reader(size)
        self._wait(until)
        self._fill(reader, until)
        return bytes(reader.data)

    def _fill(self, reader: Reader, until: float) -> None:
        while reader.space:
            try:
                count = self.connection.recv_into(reader.space)
            except BlockingIOError:
                stalled = deadline(STALL_SECONDS)
                try:
                    self._wait(min(until, stalled))
                except Expired:
                    if now() < stalled:
                        raise
                    raise SandBoxProtocolError("the sandbox stopped in the middle of a message") from None
                continue
            except OSError:
                raise Closed from None
            if not count:
                raise Closed
            reader.advance(count)

    def _wait(self, until: float, wake: int = -1) -> bool:
        if cancellation := deadlines.cancellation.get():
            self._poller.register(cancellation, select.POLLIN)
        try:
            while True:
                check_deadline(until)
                ready = self._poll(min(_LONGEST_POLL, until - now()))
                if self.connection.fileno() in ready or wake in ready:
                    return self.connection.fileno() in ready
                if self._questions and self._questions.fileno() in ready and not self._questions.attend():
                    self._poller.unregister(self._questions)
        finally:
            if cancellation:
                self._poller.unregister(cancellation)

    def poll(self) -> bool:
        """Pass on what has been printed, and say whether the socket has an event."""
        return self.connection.fileno() in self._poll(0)

    def _poll(self, seconds: float) -> dict[int, int]:
        if self.connection.fileno() < 0:
            raise Closed
        ready = dict(self._poller.poll(max(seconds, 0) * 1000))
        for pipe in self._pipes:
            if pipe in ready:
                self._pump(pipe)
        return ready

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

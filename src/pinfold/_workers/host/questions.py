"""The application's end of the socket on which a sandbox's supervisor asks. See `_os/supervisor/asking`.

Whichever thread waits for the sandbox answers. A question stays unread on the socket until it has been answered. So
every other thread that waits for the same sandbox sees it too, and stops its clock while the sandbox is frozen.
"""

import contextlib
import marshal
import select
import socket
import threading
from collections.abc import Callable
from typing import NamedTuple

from pinfold._errors import Denial, SandBoxError
from pinfold._os.control import ANSWER, NO, NO_ANSWER, RENEW, YES
from pinfold._workers.host.deadlines import clock_stopped

# It gets a test for whether the supervisor has stopped waiting. It returns None if there was no answer.
Decide = Callable[[Denial, Callable[[], bool]], bool | None]

_ALL_THAT_WAITS = 1 << 18
_SECONDS_BETWEEN_LOOKS = 0.05


class _Latest(NamedTuple):
    number: int
    denial: Denial | None  # None unless the supervisor is waiting for an answer.
    size: int  # Of all that is unread.


class Questions:
    def __init__(self, connection: socket.socket, decide: Decide) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._decide = decide
        self._lock = threading.Lock()
        self._answering = 0  # The thread.

    def fileno(self) -> int:
        return self._connection.fileno()

    def renew(self) -> None:
        """A new run begins, with its own allowance of questions."""
        self._send(RENEW, 0)

    def give_up(self) -> None:
        """Lets the sandbox go on as after a no, if it is waiting."""
        if (latest := self._peek()).denial:
            self._send(NO_ANSWER, latest.number)

    def attend(self) -> bool:
        """Answers the question that waits, or waits a while for the thread that does. False if no more can come."""
        if self._answering == threading.get_ident():
            raise SandBoxError("on_denial cannot use the sandbox that is waiting for its answer")
        with clock_stopped() if self._peek().denial else contextlib.nullcontext():
            if self._lock.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
                self._answering = threading.get_ident()
                try:
                    self._answer(self._peek())
                finally:
                    self._answering = 0
                    self._lock.release()
        return not self._has_hung_up()

    def _answer(self, latest: _Latest) -> None:
        answer = None
        try:
            if latest.denial:
                answer = self._decide(latest.denial, lambda: self._peek()[:2] != latest[:2])
        finally:
            with contextlib.suppress(OSError):
                self._connection.recv(latest.size)
            if latest.denial:
                self._send({True: YES, False: NO, None: NO_ANSWER}[answer], latest.number)

    def _peek(self) -> _Latest:
        try:
            waiting = rest = self._connection.recv(_ALL_THAT_WAITS, socket.MSG_PEEK)
        except OSError:
            waiting = rest = b""
        number, fields = 0, None
        while rest:  # All but the last have been given up.
            end = 4 + int.from_bytes(rest[:4], "little")
            (number, fields), rest = marshal.loads(rest[4:end]), rest[end:]
        return _Latest(number, Denial(*fields) if fields and not self._has_hung_up() else None, len(waiting))

    def _has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self._connection, 0)
        return bool(poll.poll(0))

    def _send(self, kind: bytes, number: int) -> None:
        with contextlib.suppress(OSError):  # The sandbox has ended, which its channel will tell.
            self._connection.send(ANSWER.pack(kind, number), getattr(socket, "MSG_NOSIGNAL", 0))

    def __del__(self) -> None:
        self._connection.close()

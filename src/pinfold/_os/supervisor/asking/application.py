"""Asks the application, over a socket of its own. `_workers/host/questions.py` is the other end."""

import _socket
import os
import select
import sys
import time

from pinfold._errors import SandBoxError
from pinfold._os.control import ANSWER, COUNT_PROCESSES, NO, RENEW, RESTART_CPU_COUNT, YES
from pinfold._os.job import frame
from pinfold._os.linux.raw import syscall
from pinfold._os.supervisor.waiting import is_ready

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.control import Application
    from pinfold._os.supervisor.asking.asker import Question
    from pinfold._os.supervisor.loop import Loop


class ApplicationVoice:
    def __init__(self, application: "Application", loop: "Loop") -> None:
        """The application has sent the socket right after its request."""
        self._application = application
        self._loop = loop
        self._control = _socket.socket(fileno=os.dup(application.control))
        _, attached, _, _ = self._control.recvmsg(1, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
        if not attached:
            raise SandBoxError("the application has gone")
        self._socket = _socket.socket(fileno=int.from_bytes(attached[0][2][:4], sys.byteorder))
        self._number = 0
        self._is_renewed = False
        self.obey: Callable[[], None] = lambda: None  # Carries out the next order on the control socket.
        loop.watch(self._socket.fileno(), lambda events: self._receive())

    def is_new_run(self) -> bool:
        while is_ready(self._socket.fileno(), select.POLLIN) and self._receive() != b"":
            pass  # The loop may have taken the run's first call ahead of the message.
        is_renewed, self._is_renewed = self._is_renewed, False
        return is_renewed

    def ask(self, question: "Question") -> bool | None:
        self._number += 1
        self._send((self._number, question.denial.to_data()))
        verdict = self._wait(question.deadline)
        if verdict not in (YES, NO):
            self._send((self._number, None))  # So that nobody is asked about what no longer waits.
        return {YES: True, NO: False}.get(verdict or b"")

    def tell_of_flood(self, reason: str) -> None:
        """The refusals say it."""

    def _wait(self, deadline: float) -> bytes | None:
        """An order that ends processes ends the wait, and so does the end of the application."""
        application = syscall("pidfd_open", self._application.pid, 0)
        try:
            poll = select.poll()
            for descriptor in (self._socket.fileno(), self._control.fileno(), application):
                poll.register(descriptor, select.POLLIN)
            while ready := dict(poll.poll(max(deadline - time.monotonic(), 0) * 1000)):
                if self._socket.fileno() in ready:
                    if (verdict := self._receive()) is not None:
                        return verdict
                elif application in ready or self._next_order() not in (COUNT_PROCESSES, RESTART_CPU_COUNT):
                    break
                else:
                    self.obey()
            return None
        finally:
            os.close(application)

    def _next_order(self) -> bytes:
        return self._control.recv(1, _socket.MSG_PEEK)

    def _receive(self) -> bytes | None:
        """The answer to the latest question, if that has come. It is empty if the application has closed the socket."""
        try:
            message = self._socket.recv(ANSWER.size, _socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError:
            message = b""
        if len(message) < ANSWER.size:
            self._loop.forget(self._socket.fileno())
            return b""
        kind, number = ANSWER.unpack(message)
        self._is_renewed |= kind == RENEW
        return kind if kind != RENEW and number == self._number else None

    def _send(self, message: object) -> None:
        try:
            self._socket.send(frame(message), _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
        except OSError:
            raise SandBoxError("the application is not listening") from None

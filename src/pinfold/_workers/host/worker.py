"""The application's handle on one worker."""

import codecs
import contextlib
import math
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pinfold._errors import SandBoxError, SandBoxProtocolError
from pinfold._policy import Policy
from pinfold._workers.host import logs
from pinfold._workers.host.channel import Closed, Message
from pinfold._workers.host.deadlines import Expired, deadline, is_cancelled, uncancelled
from pinfold._workers.host.limits import limit_error, timeout_error
from pinfold._workers.host.worker_sandbox import ForkServer, WorkerSandbox
from pinfold._workers.wire.framing import Parts, frame_request
from pinfold._workers.wire.protocol import Answer, Cancel

_FINAL = frozenset({Answer.RESULT, Answer.ERROR, Answer.YIELD})


class Worker:
    def __init__(self, sandbox: WorkerSandbox, server: ForkServer | None = None) -> None:
        """Has a worker forked, by the sandbox's first process unless another `server` is given."""
        self.sandbox = sandbox
        self._process = sandbox.fork(server)
        self.channel = self._process.channel
        self.loaded: set[object] = set()
        self.has_ended = False
        self._output = self.channel.on_output = _Output(sandbox.policy)

    @property
    def is_alive(self) -> bool:
        return not self.has_ended and self.sandbox.is_open and not self.channel.has_hung_up()

    def ask(
        self,
        request: tuple[Any, ...],
        pickled: Sequence[bytes | memoryview] = (),
        *,
        seconds: float | None,
        descriptors: Sequence[int] = (),
        grace: float = 0,
        on_callback: Callable[[Message], Parts] | None = None,
    ) -> Message:
        """Wait for the final answer to a request, passing on output and log records. Any fault ends the worker.

        If the waiting task is cancelled, the worker is told, and has `grace` seconds left in which to answer.
        `on_callback` makes the reply to each of the worker's callbacks.
        """
        until = deadline(seconds)
        try:
            self._output.restart()
            self.channel.send(frame_request(request, pickled), until, descriptors)
            try:
                message = self.receive(until)
            except Expired:
                if not (grace and is_cancelled()):
                    raise
                with uncancelled():
                    until = min(until, deadline(grace))
                    self.channel.send(frame_request(Cancel()), until)
                    message = self.receive(until)
            while on_callback and message.kind == Answer.CALLBACK:
                self.channel.send(on_callback(message), until)
                message = self.receive(until)
            if message.kind not in _FINAL:
                raise SandBoxProtocolError("the sandbox sent a message of an unknown kind")
            return message
        except BaseException as fault:
            self.fail(fault, seconds)

    def receive(self, until: float) -> Message:
        """The next message that is not a log record."""
        while (message := self.channel.receive(until)).kind == Answer.LOG:
            self._output.count(message.size)
            logs.replay(message.value)
        return message

    def fail(self, fault: BaseException, seconds: float | None) -> NoReturn:
        """End the worker, and raise what the caller should see."""
        status = self.end()
        if isinstance(fault, Closed):
            raise self.sandbox.explain_death(status) from None
        if isinstance(fault, Expired):
            raise timeout_error(self.sandbox.policy, seconds) from None
        raise fault

    def interrupt(self) -> None:
        self.sandbox.interrupt(self._process)

    def ask_to_exit(self) -> None:
        """The worker then ends as a script does: it waits for its threads, runs exit handlers and closes its files."""
        with contextlib.suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_WR)

    def wait_for_exit(self, until: float) -> bool:
        """Returns whether it is gone."""
        try:
            with contextlib.suppress(Expired, SandBoxError):
                self.receive(until)
        except Closed:
            return True
        return False

    def end(self) -> int | None:
        """Kill it. Returns its exit status, if that is known."""
        if self.has_ended:
            return None
        self.has_ended = True
        try:
            is_ours = self.sandbox.is_open
            status = self.sandbox.end(self._process)
            if is_ours:
                with contextlib.suppress(SandBoxError, Closed):
                    self.channel.poll()  # Its last words.
            return status
        finally:
            self.channel.close()


class _Output:
    """Passes what a worker prints to the application's streams, within `limit-output` for each call."""

    def __init__(self, policy: Policy) -> None:
        self._rule = policy.rule_for("limit-output")
        self._limit = self._left = math.inf if self._rule is None else self._rule.number or 0
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}

    def restart(self) -> None:
        self._left = self._limit

    def count(self, size: int) -> None:
        self._left -= size
        if self._rule and self._left < 0:
            raise limit_error(self._rule.refuse("limit", "output"))

    def __call__(self, stream: int, data: bytes) -> None:
        if stream not in self._decoders:
            self._decoders[stream] = codecs.getincrementaldecoder("utf-8")("replace")
        show(stream, self._decoders[stream].decode(data[: int(max(0, min(self._left, len(data))))]))
        self.count(len(data))


def show(stream: int, text: str) -> None:
    target = sys.stderr if stream else sys.stdout
    if target is not None and text:
        try:
            target.write(text)
        except UnicodeEncodeError:
            target.write(text.encode("ascii", "backslashreplace").decode())

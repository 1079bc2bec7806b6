"""One request to an interpreter's worker, from sending it to its `RunResult`.

When the time is up, or the caller has cancelled, the worker is interrupted a few times and then asked to stop its
threads. If it obeys both, its variables are kept. Otherwise it is killed, and the result says that the state is lost.
"""

import codecs
import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable

from pinfold._errors import Denial, SandBoxError
from pinfold._learn.probes import is_routine
from pinfold._workers.host.channel import Message
from pinfold._workers.host.deadlines import Cancellation, Expired, cancellation, deadline, uncancelled
from pinfold._workers.host.interpreter.calls import Calls
from pinfold._workers.host.interpreter.result import RunResult, read_result
from pinfold._workers.host.limits import timeout_error
from pinfold._workers.host.results import callback_of
from pinfold._workers.host.worker import Worker
from pinfold._workers.wire.framing import Parts, frame_request
from pinfold._workers.wire.interpreter import StopThreads
from pinfold._workers.wire.protocol import Answer

DEFAULT_OUTPUT = 2**20  # Bytes kept of each stream in one run, where the policy has no limit-output.
_INTERRUPTS, _SECONDS_BETWEEN_INTERRUPTS = 4, 0.25
_SECONDS_TO_STOP_THREADS = 3.0
_STREAMS = ("stdout", "stderr")
_LIMIT_BEHIND = {errno.EFBIG: "limit-file-size", errno.EMFILE: "limit-open-files", errno.ENOMEM: "limit-memory"}

OnOutput = Callable[[str, str], object]


class Exchange:
    def __init__(self, worker: Worker, calls: Calls, on_output: OnOutput | None = None) -> None:
        self._worker = worker
        self._calls = calls
        self._policy = worker.sandbox.policy
        self._limit = self._policy.rule_for("limit-output")
        self._room = [DEFAULT_OUTPUT if self._limit is None else int(self._limit.number or 0)] * 2
        self._output = bytearray(), bytearray()
        self._on_output = on_output
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in _STREAMS] if on_output else []
        self.listener_error: Exception | None = None  # What `on_output` raised. It interrupts the run.
        self._cancellation = (cancellation.get() or Cancellation()) if on_output else cancellation.get()

    def complete(self, request: Parts, seconds: float | None) -> RunResult:
        self._worker.channel.on_output = self._capture
        token = cancellation.set(self._cancellation)
        try:
            try:
                result = self._converse(request, deadline(seconds))
            except BaseException as fault:
                self._calls.is_late = True
                self._worker.fail(fault, seconds)
            if self._calls.is_late:
                place = result.traceback.removesuffix("KeyboardInterrupt") if result.error else ""
                result = _failed(result, timeout_error(self._policy, seconds), place)
        except SandBoxError as error:
            result = _failed(RunResult(state_lost=True), error, "")
        finally:
            cancellation.reset(token)
            self._calls.cancel()
            self._worker.channel.on_output = lambda stream, data: None
        return self._with_what_we_saw(result)

    def _converse(self, request: Parts, until: float) -> RunResult:
        self._worker.sandbox.restart_cpu_count()
        if questions := self._worker.sandbox.questions:
            questions.renew()
        self._worker.channel.send(request, until)
        with contextlib.suppress(Expired):
            return read_result(self._serve_calls(until))
        self._calls.is_late = True
        with uncancelled():
            result = read_result(self._interrupt())
            until = deadline(_SECONDS_TO_STOP_THREADS)
            self._worker.channel.send(frame_request(StopThreads()), until)
            if read_result(self._worker.channel.receive(until)).value is not True:
                raise Expired
        return result

    def _interrupt(self) -> Message:
        for _ in range(_INTERRUPTS):
            self._worker.interrupt()
            with contextlib.suppress(Expired):
                return self._serve_calls(deadline(_SECONDS_BETWEEN_INTERRUPTS))
        raise Expired

    def _serve_calls(self, until: float) -> Message:
        channel, calls = self._worker.channel, self._calls
        while True:
            if calls.open:
                for reply in calls.finished():
                    self._reply(reply, until)
                if not channel.wait_for_message(until, calls.wake):
                    continue
            if (message := channel.receive(until)).kind != Answer.CALLBACK:
                return message
            if at_once := calls.take(callback_of(message), message.size, until):
                self._reply(at_once, until)

    def _reply(self, reply: Parts, until: float) -> None:
        """A reply that stopped halfway could not be taken up again."""
        try:
            with uncancelled():
                self._worker.channel.send(reply, max(until, deadline(_INTERRUPTS * _SECONDS_BETWEEN_INTERRUPTS)))
        except Expired:
            raise timeout_error(self._policy, None) from None

    def _capture(self, stream: int, data: bytes) -> None:
        kept = data[: max(0, self._room[stream])]
        self._output[stream].extend(kept)
        self._room[stream] -= len(data)
        if self._on_output and kept:
            self._tell(stream, self._decoders[stream].decode(kept))

    def _tell(self, stream: int, text: str) -> None:
        if self._on_output and text:
            try:
                self._on_output(_STREAMS[stream], text)
            except Exception as error:
                self._on_output, self.listener_error = None, error
                if self._cancellation:
                    self._cancellation.set()

    def _with_what_we_saw(self, result: RunResult) -> RunResult:
        """Adds the output, and the refusals that only the supervisor knows of."""
        refused = self._worker.sandbox.box.take_denials()
        if isinstance(result.error, SandBoxError) and result.error.denial:
            refused.append(result.error.denial)
        if isinstance(result.error, OSError | MemoryError):  # The kernel tells only the process that hit the limit.
            number = getattr(result.error, "errno", errno.ENOMEM)
            key = _LIMIT_BEHIND.get(number) if isinstance(number, int) else None
            named = {denial.rule for denial in (*result.denials, *refused)}
            if key and (rule := self._policy.rule_for(key)) and rule.text not in named:
                refused.append(rule.refuse("limit", key))
        if not (refused or result.denials or any(self._output) or min(self._room) < 0):
            return result
        marks = [f"\n[output cut: {-room:,} more bytes]\n" if room < 0 else "" for room in self._room]
        for stream, decoder in enumerate(self._decoders):
            self._tell(stream, decoder.decode(b"", final=True) + marks[stream])
        if self._limit and any(marks):
            refused.append(self._limit.refuse("limit", "output"))
        return dataclasses.replace(
            result,
            stdout=self._output[0].decode(errors="replace") + marks[0],
            stderr=self._output[1].decode(errors="replace") + marks[1],
            truncated=result.truncated or any(marks),
            denials=list(filter(_deserves_mention, dict.fromkeys([*result.denials, *refused]))),
        )


def _deserves_mention(denial: Denial) -> bool:
    """Only the application can see that the host lacks an environment variable too."""
    if denial.rule:
        return True
    if denial.action == "env":
        return denial.target in set(os.environ)
    return not is_routine(denial.action, denial.target, "")


def _failed(result: RunResult, error: SandBoxError, place: str) -> RunResult:
    place += "\n" if place and not place.endswith("\n") else ""
    traceback = f"{place}{type(error).__name__}: {error}"
    return dataclasses.replace(result, value=None, _value_text=None, error=error, traceback=traceback)

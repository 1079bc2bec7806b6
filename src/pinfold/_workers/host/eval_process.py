"""`eval-isolation=process`: each evaluation runs in a fresh worker without rights, which is killed at its limits."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from pinfold._errors import Denial, EvalInterrupted, SandBoxCrashError, SandBoxError, SandBoxProtocolError
from pinfold._os.job import RIGHTLESS_NAME
from pinfold._policy import Policy
from pinfold._session import current
from pinfold._workers.host.channel import Channel, Closed
from pinfold._workers.host.deadlines import Expired, deadline
from pinfold._workers.host.shipping.shipper import Shipper
from pinfold._workers.host.worker import Worker, show
from pinfold._workers.host.worker_sandbox import FOR_RESULTS, WorkerSandbox, greet
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.framing import frame_request
from pinfold._workers.wire.protocol import Answer, Evaluate, Setup

_GRACE_SECONDS = 0.5  # The worker's own budgets come first: they can say where the source was.
_MAX_IDLE = 4
_SERVICE = "pinfold._workers.guest.evaluator"


class _Evaluator:
    """A sandbox that forks a worker for each request."""

    def __init__(self, provider: str) -> None:
        self.key = provider, os.getpid()
        self._sandbox = None
        if current():
            self.channel = Channel(rightless_channel())
            try:
                greet(self.channel, Setup(_SERVICE, sys.path, list(FOR_RESULTS), shares_channel=True))
            except Closed:
                raise SandBoxCrashError("the sandbox for eval-isolation=process did not start") from None
        else:
            policy = Policy.parse(f"python-import=*\npython-api=ALLOW:threads\nos-sandbox={provider}")
            self._sandbox = WorkerSandbox(policy, _SERVICE, preload=FOR_RESULTS, may_import=False)
            self._sandbox.start()
            self.channel = self._sandbox.server.channel

    @property
    def is_usable(self) -> bool:
        if self._sandbox:
            return self._sandbox.is_open and not self.channel.has_hung_up()
        return not self.channel.poll()

    @contextlib.contextmanager
    def worker(self) -> Iterator[Channel]:
        """A worker that has answered must not stay to see the next request. Only an unconfined caller can end it."""
        if self._sandbox is None:
            yield self.channel
            return
        worker = Worker(self._sandbox)
        try:
            yield worker.channel
        finally:
            worker.end()
        self._sandbox.fork_ahead()

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self.channel.close()


_idle: list[_Evaluator] = []


def evaluate(
    policy: Policy, source: str, names: Mapping[str, object], profile: str, mode: str, timeout: float, max_alloc: int
) -> Any:
    rules = [rule for rule in policy.rules if rule.key.startswith("eval-")]  # The others are not the worker's to see.
    language = Policy(rules=rules, directory="/", learning=policy.learning)
    pickled = Shipper(language, by_value=True).pack(dict(names))
    request = frame_request(Evaluate(language.to_data(), str(source), profile, mode, int(max_alloc)), pickled)
    evaluator = _take(policy.provider)
    try:
        with evaluator.worker() as channel:
            until = deadline(timeout + _GRACE_SECONDS)
            channel.send(request, until)
            while (message := channel.receive(until)).kind == Answer.LOG:
                show(0, message.value if isinstance(message.value, str) else "")
        if message.has_records or message.kind not in (Answer.RESULT, Answer.ERROR):
            raise SandBoxProtocolError("the sandbox sent an invalid result")
    except BaseException as error:
        evaluator.close()
        if isinstance(error, Expired):
            reason = f"it ran for more than {timeout:g} s, and its process was killed"
            raise EvalInterrupted(Denial("eval", "the source", reason, f"eval-timeout={2 * timeout:g}s")) from None
        if isinstance(error, Closed):
            raise SandBoxCrashError("the process that evaluated the source died") from None
        raise
    if len(_idle) < _MAX_IDLE:
        _idle.append(evaluator)
    else:
        evaluator.close()
    if message.kind == Answer.ERROR:
        raise rebuild(message.value)
    return message.value


def _take(provider: str) -> _Evaluator:
    with contextlib.suppress(IndexError):
        while evaluator := _idle.pop():
            if evaluator.key == (provider, os.getpid()) and evaluator.is_usable:
                return evaluator
            evaluator.close()
    return _Evaluator(provider)


def rightless_channel() -> socket.socket:
    """From inside a sandbox: the channel of a new one without rights. Closing the channel ends it."""
    session = current()
    if not (session and session.kernel):
        raise SandBoxError("inside a sandbox, eval-isolation=process needs a kernel provider: use os-sandbox=auto")
    from pinfold._os.linux.raw import syscall

    address = socket.AF_UNIX.to_bytes(2, "little") + RIGHTLESS_NAME
    with socket.socket(socket.AF_UNIX) as channel:
        channel.setblocking(True)
        try:
            # Not `channel.connect`: the Python layer would take it for the program's own connection.
            syscall("connect", channel.fileno(), address, len(address))
        except OSError as error:
            raise SandBoxError(f"cannot start a worker for eval-isolation=process: {error.strerror}") from None
        return socket.socket(fileno=channel.detach())

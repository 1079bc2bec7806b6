"""`eval-isolation=process`: each evaluation runs in a fresh worker without rights, which is killed at its limits."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from pinfold._errors import Denial, EvalInterrupted, SandBoxCrashError, SandBoxProtocolError
from pinfold._os.launcher import handle
from pinfold._policy import Policy
from pinfold._session import current
from pinfold._workers.host.channel import Channel, Closed, Expired, deadline
from pinfold._workers.host.processes import FOR_RESULTS, Template, greet, show
from pinfold._workers.host.shipping import Shipper
from pinfold._workers.wire import failures, protocol

_GRACE_SECONDS = 0.5  # The worker's own budgets come first: they can say where the source was.
_MAX_IDLE = 4
_PRELOAD = ("pinfold._workers.guest.evaluator", *FOR_RESULTS)


class _Evaluator:
    """A sandbox that forks a worker for each request."""

    def __init__(self, provider: str) -> None:
        self.key = provider, os.getpid()
        self._template = None
        if current():
            self.channel = Channel(handle.rightless_channel())
            try:
                greet(self.channel, protocol.request("evaluate", (sys.path, _PRELOAD)))
            except Closed:
                raise SandBoxCrashError("the sandbox for eval-isolation=process did not start") from None
        else:
            policy = Policy.parse(f"python-import=*\npython-api=ALLOW:threads\nos-sandbox={provider}")
            self._template = Template(policy, preload=_PRELOAD, verb="fork evaluators")
            self._template.start()
            self.channel = self._template.channel

    @property
    def is_usable(self) -> bool:
        if self._template:
            return self._template.is_open and not self.channel.has_hung_up()
        return not self.channel.poll()

    @contextlib.contextmanager
    def worker(self) -> Iterator[Channel]:
        """A worker that has answered must not stay to see the next request. Only an unconfined caller can end it."""
        if self._template is None:
            yield self.channel
            return
        worker = self._template.fork()
        try:
            yield worker.channel
        finally:
            worker.end()
        self._template.fork_ahead()

    def close(self) -> None:
        if self._template:
            self._template.close()
        self.channel.close()


_idle: list[_Evaluator] = []


def evaluate(
    policy: Policy, source: str, names: Mapping[str, object], profile: str, mode: str, timeout: float, max_alloc: int
) -> Any:
    rules = [rule for rule in policy.rules if rule.key.startswith("eval-")]  # The others are not the worker's to see.
    language = Policy(rules=rules, directory="/", learning=policy.learning)
    pickled = Shipper(language, by_value=True).pack(dict(names))
    request = protocol.request("evaluate", (language.to_data(), str(source), profile, mode, int(max_alloc)), pickled)
    evaluator = _take(policy.provider)
    try:
        with evaluator.worker() as channel:
            until = deadline(timeout + _GRACE_SECONDS)
            channel.send(request, until)
            while (message := channel.receive(until)).kind == protocol.LOG:
                show(0, message.value if isinstance(message.value, str) else "")
        if message.has_records or message.kind not in (protocol.RESULT, protocol.ERROR):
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
    if message.kind == protocol.ERROR:
        raise failures.rebuild(message.value)
    return message.value


def _take(provider: str) -> _Evaluator:
    with contextlib.suppress(IndexError):
        while evaluator := _idle.pop():
            if evaluator.key == (provider, os.getpid()) and evaluator.is_usable:
                return evaluator
            evaluator.close()
    return _Evaluator(provider)

"""`Executor`: a fresh process for each task.

Each running task has a sandbox to itself, which the supervisor sweeps afterwards. So tasks cannot see or signal each
other, the policy's limits hold for each task, and no process or temporary file reaches the next.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from pinfold._errors import SandBoxError, SandBoxProtocolError
from pinfold._workers.host import logs
from pinfold._workers.host.limits import time_limit
from pinfold._workers.host.results import value_of
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.host.shipping.shipper import Shipper
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import CALLS, FOR_RESULTS, ForkServerLost, WorkerSandbox
from pinfold._workers.wire import protocol
from pinfold._workers.wire.arguments import PolicyLike, check_preload, check_timeout

P = ParamSpec("P")
T = TypeVar("T")

# With one sandbox more than there are tasks, the next process starts while the last one runs.
_TASKS_BEFORE_A_SPARE = 50


class Executor(concurrent.futures.Executor):
    """Runs each task in a fresh, confined process. Tasks may be lambdas and closures.

    `timeout` is in seconds, for each task. The modules in `preload` are imported once, before the processes fork.
    """

    __module__ = "pinfold"

    def __init__(
        self,
        policy: PolicyLike | None = None,
        max_workers: int | None = None,
        *,
        timeout: float | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self._policy = policy_for_new_sandbox(policy, "an Executor")
        self._seconds = time_limit(self._policy, check_timeout(timeout))
        self._preload = (*check_preload(preload), *FOR_RESULTS)
        self._shipper = Shipper(self._policy, by_value=True, preloaded=self._preload)
        self._max_workers = (os.cpu_count() or 1) if max_workers is None else max_workers
        self._threads = concurrent.futures.ThreadPoolExecutor(self._max_workers, "pinfold")
        self._tasks = itertools.count(1)
        # A host that cannot confine, or a module that cannot load, is reported here.
        self._idle = collections.deque([self._new_sandbox()])

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        """The function, the arguments, and the values of the variables that the function names are copied now."""
        try:
            pickled = [bytes(part) for part in self._shipper.pack((fn, args, kwargs))]
        except SandBoxProtocolError as error:
            return self._threads.submit(_fail, error)
        if "cloudpickle" not in self._preload and b"cloudpickle" in pickled[0]:
            self._preload += ("cloudpickle",)  # Classes need it. It slows every fork, so it is not loaded sooner.
        return self._threads.submit(self._run, fn, pickled)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait, cancel_futures=cancel_futures)
        if not wait:
            threading.Thread(target=self.shutdown, name="pinfold").start()
            return
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _new_sandbox(self) -> WorkerSandbox:
        sandbox = WorkerSandbox(self._policy, CALLS, preload=self._preload)
        sandbox.start()
        return sandbox

    def _run(self, function: object, pickled: list[bytes]) -> Any:
        try:
            sandbox = self._idle.popleft()
        except IndexError:
            sandbox = self._new_sandbox()
        if sandbox.preload != self._preload:
            sandbox.close()
        try:
            try:
                worker = Worker(sandbox)
            except ForkServerLost:  # It was closed or died while idle, and has not seen this task.
                sandbox = self._new_sandbox()
                worker = Worker(sandbox)
            try:
                message = worker.ask(protocol.RunTask(logs.levels()), pickled, seconds=self._seconds)
            finally:
                worker.end()
        finally:
            if sandbox.is_open:
                sandbox.fork_ahead()
                self._idle.append(sandbox)
        if next(self._tasks) == _TASKS_BEFORE_A_SPARE:
            with contextlib.suppress(OSError, SandBoxError):
                self._idle.append(self._new_sandbox())
        try:
            return value_of(message, function)
        except (StopIteration, concurrent.futures.CancelledError) as error:  # These would hang or cancel an `await`.
            raise RuntimeError(f"the task raised {type(error).__name__}") from error


def _fail(error: Exception) -> Any:
    raise error

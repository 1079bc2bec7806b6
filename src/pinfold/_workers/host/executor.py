"""`Executor`: a fresh process for each task.

Each running task has a sandbox to itself, which the supervisor sweeps afterwards. So tasks cannot see or signal each
other, the policy's limits hold for each task, and no process or temporary file reaches the next.
"""

import collections
import concurrent.futures
import concurrent.futures.thread  # Its exit handler must be registered before ours, to run after it.
import contextlib
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pinfold._errors import SandBoxCrashError, SandBoxError, SandBoxProtocolError
from pinfold._os.launcher.template import Template
from pinfold._workers.host import logs
from pinfold._workers.host.channel import Closed, Message
from pinfold._workers.host.deadlines import Expired, deadline
from pinfold._workers.host.limits import time_limit, timeout_error
from pinfold._workers.host.results import value_of
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.host.shipping import settings
from pinfold._workers.host.shipping.shipper import Shipper
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import FOR_RESULTS, ForkServerLost, WorkerSandbox
from pinfold._workers.wire import protocol
from pinfold._workers.wire.arguments import PolicyLike, check_preload, check_timeout

if TYPE_CHECKING:
    from pinfold._workers.host.on_denial import OnDenial

P = ParamSpec("P")
T = TypeVar("T")

# With one sandbox more than there are tasks, the next process starts while the last one runs.
_TASKS_BEFORE_A_SPARE = 50
_SERVICE = "pinfold._workers.guest.tasks"

_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()


class Executor(concurrent.futures.Executor):
    """Runs each task in a fresh, confined process. Tasks may be lambdas and closures.

    `timeout` is in seconds, for each task. The modules in `preload` are imported once, before the processes fork.
    Those of a `template` are imported once for all sandboxes. `on_denial(denial)` is asked before a refusal, and
    grants `denial.suggestion` to this task and later ones with True.
    """

    __module__ = "pinfold"

    def __init__(
        self,
        policy: PolicyLike | None = None,
        max_workers: int | None = None,
        *,
        timeout: float | None = None,
        preload: Sequence[str] = (),
        template: Template | None = None,
        on_denial: "OnDenial | None" = None,
    ) -> None:
        self._template = template
        self._policy = policy_for_new_sandbox(policy, "an Executor")
        self._decide = None
        if on_denial is not None:
            from pinfold._workers.host.event_loops import OwnLoop
            from pinfold._workers.host.on_denial import decider

            self._decide = decider(on_denial, self._policy, OwnLoop())
        self._seconds = time_limit(self._policy, check_timeout(timeout))
        self._preload = (*check_preload(preload), *FOR_RESULTS)
        self._shipper = Shipper(self._policy, by_value=True, preloaded=self._preload)
        self._max_workers = (os.cpu_count() or 1) if max_workers is None else max_workers
        self._settings = settings.Watch(None, "make that setting in the task")
        self._tasks = itertools.count(1)
        self._is_shut_down = self._is_aborted = False
        self._forget_tasks()
        # A host that cannot confine, or a module that cannot load, is reported here.
        self._idle.append(self._new_sandbox())
        _executors.add(self)

    def _forget_tasks(self) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(self._max_workers, "pinfold")
        self._sandboxes: weakref.WeakSet[WorkerSandbox] = weakref.WeakSet()
        self._idle: collections.deque[WorkerSandbox] = collections.deque()
        self._pending: set[concurrent.futures.Future[Any]] = set()
        if self._is_shut_down:
            self._threads.shutdown()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        """The function, the arguments, and the values of the variables that the function names are copied now."""
        self._settings.check(fn)
        try:
            pickled = [bytes(part) for part in self._shipper.pack((fn, args, kwargs))]
        except SandBoxProtocolError as error:
            return self._threads.submit(_fail, error)
        if "cloudpickle" not in self._preload and b"cloudpickle" in pickled[0]:
            self._preload += ("cloudpickle",)  # Classes need it. It slows every fork, so it is not loaded sooner.
        future = self._threads.submit(self._run, fn, pickled)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        try:
            self._threads.shutdown(wait, cancel_futures=cancel_futures)
        except KeyboardInterrupt:
            self._abort()
            raise
        if not wait:
            threading.Thread(target=self.shutdown, name="pinfold").start()
            return
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind and issubclass(kind, KeyboardInterrupt):
            self._abort()
        self.shutdown()

    def _abort(self) -> None:
        """After Ctrl-C, which reaches the workers of a process pool but not those in a sandbox."""
        self._is_aborted = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for sandbox in list(self._sandboxes):
            sandbox.close()

    def _new_sandbox(self) -> WorkerSandbox:
        sandbox = WorkerSandbox(
            self._policy, _SERVICE, preload=self._preload, template=self._template, decide=self._decide
        )
        self._sandboxes.add(sandbox)
        if self._is_aborted:
            sandbox.close()
            raise SandBoxCrashError("the task was ended by Ctrl-C")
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
            message = self._complete(worker, pickled)
        finally:
            if sandbox.is_open:
                sandbox.fork_ahead()
                self._idle.append(sandbox)
        if next(self._tasks) == _TASKS_BEFORE_A_SPARE:
            with contextlib.suppress(OSError, SandBoxError):
                self._idle.append(self._new_sandbox())
        try:
            return value_of(message, function, self._policy)
        except (StopIteration, concurrent.futures.CancelledError) as error:  # These would hang or cancel an `await`.
            raise RuntimeError(f"the task raised {type(error).__name__}") from error

    def _complete(self, worker: Worker, pickled: list[bytes]) -> Message:
        """A task has ended when its process has, as a script has. Its threads and exit handlers are part of it."""
        if questions := worker.sandbox.questions:
            questions.renew()
        until = deadline(self._seconds)
        message = worker.ask(protocol.RunTask(logs.levels()), pickled, seconds=self._seconds)
        try:
            worker.receive(until)
            raise SandBoxProtocolError("the sandbox sent a message after the task's result")
        except Closed:
            if (status := worker.end()) != 0:
                raise worker.sandbox.explain_death(status) from None
            return message
        except Expired:
            worker.end()
            error = timeout_error(self._policy, self._seconds)
            error.add_note("the function had ended, but not its threads or exit handlers")
            raise error from None
        finally:
            worker.end()


def _fail(error: Exception) -> Any:
    raise error


def _abort_after_ctrl_c() -> None:
    """Python is about to wait for the threads of every executor, and so for all their tasks."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for executor in list(_executors):
            executor._abort()


def _after_fork() -> None:
    """A forked copy of the application has none of the threads, so it starts afresh."""
    for executor in _executors:
        pending = executor._pending
        executor._forget_tasks()
        for future in pending:
            future.__init__()  # type: ignore[misc]  # Its lock may be held, and its callbacks are the parent's.
            future.set_exception(SandBoxError("the task was submitted before the fork, and stays with the parent"))


with contextlib.suppress(RuntimeError):  # Python is exiting already.
    threading._register_atexit(_abort_after_ctrl_c)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_after_fork)

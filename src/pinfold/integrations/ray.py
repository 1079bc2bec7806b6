"""`Executor` on a Ray cluster. Each Ray task hands its function to an `Executor` on the node where it lands.

What leaves a sandbox is decoded as data on the node, so Ray pickles only objects that trusted code has built.
"""

import concurrent.futures
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, ParamSpec, TypeVar

import pinfold
from pinfold import Executor, Policy, SandBoxCrashError, SandBoxError, SandBoxProtocolError
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.wire.arguments import check_preload, check_timeout
from pinfold._workers.wire.error_description import describe
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold.integrations._extras import needs_extra

with needs_extra("ray"):
    import ray
    from ray.exceptions import RayTaskError

__all__ = ["RayExecutor"]

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 5.0  # Ray does not tell a worker that an executor has shut down.


class _Job(NamedTuple):
    """What travels with each task."""

    version: str
    policy: Policy
    timeout: float | None
    preload: tuple[str, ...]


class RayExecutor(concurrent.futures.Executor):
    """Runs each task in a fresh, confined process on some node of the cluster that `ray.init` has joined.

    `timeout` and `preload` are as for `Executor`. `ray_options` are those of a Ray task, such as `num_cpus`.
    A task whose node is lost raises `SandBoxCrashError`, and is run again only if they have `max_retries`.
    """

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        timeout: float | None = None,
        preload: Sequence[str] = (),
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        policy = policy_for_new_sandbox(policy, "a RayExecutor")
        if policy.learning:
            raise SandBoxError("a policy cannot be learned on a cluster; learn it with pinfold.Executor")
        self._job = _Job(pinfold.__version__, policy, check_timeout(timeout), tuple(check_preload(preload)))
        if not ray.is_initialized():
            raise SandBoxError("call ray.init() before making a RayExecutor")
        self._task = ray.remote(_run_on_node).options(**{"max_retries": 0, **(ray_options or {})})
        self._lock = threading.Lock()
        self._unfinished: set[Future[Any]] = set()
        self._is_shut_down = False
        # A future's callbacks may block or submit, which they must not do on Ray's own thread.
        self._delivery = concurrent.futures.ThreadPoolExecutor(1, "pinfold")

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Ray does not say when a task starts, so `cancel` succeeds until it has ended, and stops it."""
        future: Future[T] = Future()
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                reference = self._task.remote(self._job, (fn, args, kwargs))
            except TypeError as error:
                future.set_exception(SandBoxProtocolError(f"a value cannot be sent to the cluster: {error}"))
                return future
            self._unfinished.add(future)
        future.add_done_callback(lambda _: future.cancelled() and ray.cancel(reference, force=True))
        reference.future().add_done_callback(lambda done: self._delivery.submit(self._deliver, future, done))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            unfinished = list(self._unfinished)
        if cancel_futures:
            for future in unfinished:
                future.cancel()
        if wait:
            concurrent.futures.wait(unfinished)
            self._delivery.shutdown()

    def _deliver(self, future: Future[Any], finished: Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                value = _value_of(finished)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(value)
        with self._lock:
            self._unfinished.discard(future)


def _value_of(finished: Future[Any]) -> Any:
    try:
        value, failure = finished.result()
    except RayTaskError as error:
        raise SandBoxError(f"a node cannot start the task: {error.cause}") from error
    except Exception as error:
        raise SandBoxCrashError(f"the cluster lost the task: {error}") from error
    if failure is not None:
        raise rebuild(failure)
    return value


# The rest runs in Ray's worker processes, one task at a time.

_idle: dict[_Job, tuple[Executor, threading.Timer]] = {}


def _run_on_node(job: _Job, call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]) -> tuple[Any, Any]:
    """The value, or the description of an exception. Unpickling one would run a constructor that the sandbox chose."""
    node = f"Ray node {ray.get_runtime_context().get_node_id()[:8]} on {socket.gethostname()}"
    if job.version != pinfold.__version__:
        raise SandBoxError(f"{node} has Pinfold {pinfold.__version__}, and the driver has {job.version}")
    try:
        executor = _take(job) or Executor(job.policy, 1, timeout=job.timeout, preload=job.preload)
    except SandBoxError as error:
        raise SandBoxError(f"{node}: {error}") from error
    function, args, kwargs = call
    try:
        return executor.submit(function, *args, **kwargs).result(), None
    except Exception as error:
        remote_traceback = str(error.__cause__ or "").removeprefix("in the sandbox:\n")
        return None, describe(error, with_traceback=False) | {"traceback": remote_traceback}
    finally:
        timer = threading.Timer(_IDLE_SECONDS, _retire, [job])
        timer.daemon = True
        _idle[job] = executor, timer
        timer.start()


def _take(job: _Job) -> Executor | None:
    """Whoever removes the entry owns the executor: the next task, or the timer."""
    if entry := _idle.pop(job, None):
        entry[1].cancel()
        return entry[0]
    return None


def _retire(job: _Job) -> None:
    if executor := _take(job):
        executor.shutdown()

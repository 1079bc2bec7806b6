"""The workers behind `@sandbox` for one policy. Each serves one call at a time, and is kept for the next."""

import atexit
import functools
import os
import threading
import time
import typing
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from pinfold._errors import SandBoxError, SandBoxTimeoutError
from pinfold._policy import Policy
from pinfold._workers.host import logs
from pinfold._workers.host.channel import Message
from pinfold._workers.host.deadlines import Expired, check_deadline, deadline
from pinfold._workers.host.limits import time_limit
from pinfold._workers.host.results import value_of
from pinfold._workers.host.shipping.shipper import Pickled, Shipper
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import CALLS, START_SECONDS, ForkServerLost, WorkerSandbox
from pinfold._workers.wire import protocol
from pinfold._workers.wire.protocol import Answer

MAX_CALLS = 64  # At once. Further calls wait for their turn.
_IDLE_SECONDS = 60.0  # After this, the extra workers of a burst are ended.
_SHUTDOWN_SECONDS = 5.0
# These limits hold for a whole sandbox. Under one of them each worker gets its own, so that no call pays for another.
_SHARED_LIMITS = ("limit-memory", "limit-cpu", "limit-processes")

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Call(typing.NamedTuple):
    function: Callable[..., Any]
    key: int  # Names the function among those that a worker has loaded.
    timeout: float | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Pool:
    def __init__(
        self,
        policy: Policy,
        init_fn: Callable[[], object] | None = None,
        python_args: Sequence[str] = (),
        host: Mapping[str, str] | None = None,
    ) -> None:
        self.policy = policy
        self._init_fn = init_fn
        self._new_sandbox = functools.partial(
            WorkerSandbox, policy, CALLS, python_args=python_args, host_environment=host
        )
        self._shipper = Shipper(policy)
        self._shares_sandbox = not any(map(policy.rule_for, _SHARED_LIMITS))
        self._is_closed = False
        self._forget_workers()
        _pools.add(self)

    def _forget_workers(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may close a generator at any moment.
        self._changed = threading.Condition(self._lock)
        self._shared: WorkerSandbox | None = None
        self._idle: list[tuple[Worker, float]] = []  # The last is used first, so calls in a row see the same state.
        self._busy: set[Worker] = set()
        self._running = 0

    def start(self) -> None:
        self._give_back(self._take())

    def call(self, call: Call) -> Any:
        worker, message = self._begin(call, protocol.Call)
        self._give_back(worker)
        return value_of(message, call.function)

    def iterate(self, call: Call) -> Generator[Any, Any, Any]:
        """The generator has a worker to itself until it ends. The timeout holds for each step."""
        worker, message = self._begin(call, protocol.Iterate)
        try:
            while message.kind == Answer.YIELD:
                item = self._item_of(worker, message, call)
                try:
                    sent = yield item
                except Exception as error:
                    step: tuple[tuple[()], object] = protocol.ThrowIntoGenerator(), error
                except BaseException:
                    self._close_generator(worker, call)
                    raise
                else:
                    step = protocol.SendToGenerator(), sent
                message = self._ask(worker, step[0], self._shipper.pack(step[1]), call.timeout)
            return value_of(message, call.function, hint_of=functools.partial(_type_argument, 2))
        finally:
            self._give_back(worker)

    def _item_of(self, worker: Worker, message: Message, call: Call) -> Any:
        try:
            return value_of(message, call.function, hint_of=functools.partial(_type_argument, 0))
        except BaseException:
            self._close_generator(worker, call)
            raise

    def _close_generator(self, worker: Worker, call: Call) -> None:
        if worker.is_alive:
            value_of(self._ask(worker, protocol.CloseGenerator(), [], call.timeout), None)

    def _begin(self, call: Call, kind: type[protocol.Call | protocol.Iterate]) -> tuple[Worker, Message]:
        self._wait_for_turn()
        try:
            worker = self._take()
            try:
                key = call.key if call.key in worker.loaded else self._load(worker, call)
                pickled = self._shipper.pack_call(call.function if key is None else None, call.args, call.kwargs)
                return worker, self._ask(worker, kind(key, logs.levels()), pickled, call.timeout)
            except BaseException:
                self._give_back(worker)
                raise
        finally:
            self._end_turn()

    def _wait_for_turn(self) -> None:
        with self._lock:
            while self._running >= MAX_CALLS:
                self._changed.wait(1)
                try:
                    check_deadline(deadline(None))
                except Expired:
                    self._changed.notify()
                    raise SandBoxTimeoutError("the call was cancelled") from None
            self._running += 1

    def _end_turn(self) -> None:
        with self._lock:
            self._running -= 1
            if self._is_closed:
                self._changed.notify_all()
            else:
                self._changed.notify()

    def _load(self, worker: Worker, call: Call) -> int | None:
        """Run the function's imports outside its timeout, or a short one could never be met."""
        key = call.key if self._shipper.is_fixed(call.function) else None
        mark = getattr(call.function, "__code__", None) if key is None else key
        if mark not in worker.loaded:
            request, pickled = protocol.Load(key, logs.levels()), self._shipper.pack(call.function)
            seconds = time_limit(self.policy, call.timeout)
            value_of(worker.ask(request, pickled, seconds=seconds and max(seconds, START_SECONDS)), None)
            worker.loaded.add(mark)
        return key

    def _ask(self, worker: Worker, request: tuple[Any, ...], pickled: Pickled, timeout: float | None) -> Message:
        if worker.has_ended:
            raise SandBoxError("the `with sandboxes()` block has ended")
        if not self._shares_sandbox:
            worker.sandbox.restart_cpu_count()
        return worker.ask(request, pickled, seconds=time_limit(self.policy, timeout))

    def _take(self) -> Worker:
        while True:
            with self._lock:
                if self._is_closed:
                    raise SandBoxError("the `with sandboxes()` block has ended")
                if not self._idle:
                    break
                worker, _ = self._idle.pop()
                self._busy.add(worker)
            if worker.is_alive:
                return worker
            worker.end()
            self._give_back(worker)
        try:
            worker = self._fork()
        except ForkServerLost:  # It died while idle.
            worker = self._fork()
        try:
            if self._init_fn:
                pickled = self._shipper.pack((self._init_fn, (), {}))
                request = protocol.Initialize(logs.levels())
                seconds = self.policy.limit("limit-time")
                value_of(worker.ask(request, pickled, seconds=seconds and max(seconds, START_SECONDS)), None)
        except BaseException:
            worker.end()
            self._give_back(worker)
            raise
        return worker

    def _fork(self) -> Worker:
        with self._lock:
            if self._shares_sandbox and not (self._shared and self._shared.is_open):
                self._shared = self._new_sandbox()
            sandbox = self._shared
        worker = Worker(sandbox or self._new_sandbox())
        with self._lock:
            self._busy.add(worker)
        return worker

    def _give_back(self, worker: Worker) -> None:
        """After a fault the sandbox gets no new call, and is closed when its last call ends.

        Only the fork server's word says that the worker is dead, and what it started may have left its process group.
        """
        now = time.monotonic()
        with self._lock:
            self._busy.discard(worker)
            if worker.has_ended and worker.sandbox is self._shared and worker.sandbox.in_use:
                self._shared = None
            self._idle.append((worker, now))
            unwanted = [
                idle
                for idle, since in self._idle
                if idle.has_ended
                or self._is_closed
                or now - since > _IDLE_SECONDS
                or (self._shares_sandbox and idle.sandbox is not self._shared)
            ]
            if unwanted:
                self._idle = [entry for entry in self._idle if entry[0] not in unwanted]
        for idle in unwanted:
            idle.end()
            if not idle.sandbox.in_use and idle.sandbox is not self._shared:
                idle.sandbox.close()

    def close(self, graceful: bool) -> None:
        """If `graceful`, running calls get a few seconds to finish, and workers to run their exit handlers."""
        until = deadline(_SHUTDOWN_SECONDS)
        with self._lock:
            self._is_closed = True
            if graceful:
                self._changed.wait_for(lambda: not self._running, _SHUTDOWN_SECONDS)
            idle, self._idle = [worker for worker, _ in self._idle], []
            sandboxes = {self._shared, *(worker.sandbox for worker in (*idle, *self._busy))}
        try:
            if graceful:
                living = [worker for worker in idle if worker.is_alive]
                for worker in living:
                    worker.ask_to_exit()
                for worker in living:
                    worker.wait_for_exit(until)
            for worker in idle:
                worker.end()
        finally:
            for sandbox in filter(None, sandboxes):
                sandbox.close()


def _type_argument(position: int, hint: object) -> object:
    """Of `Generator[Item, Sent, Result]` and its kin."""
    arguments = typing.get_args(hint)
    return arguments[position] if position < len(arguments) else Any


@atexit.register
def _close_all() -> None:
    for pool in list(_pools):
        pool.close(graceful=True)


def _after_fork() -> None:
    for pool in _pools:
        pool._forget_workers()


os.register_at_fork(after_in_child=_after_fork)

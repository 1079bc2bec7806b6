"""Makes the calls of the `@sandbox` functions that have one policy."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import typing
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from pinfold._errors import SandBoxError
from pinfold._policy import Policy
from pinfold._workers.host import logs
from pinfold._workers.host.channel import Message
from pinfold._workers.host.deadlines import in_thread, is_cancelled
from pinfold._workers.host.functions.supply import SHUTDOWN_SECONDS, Supply
from pinfold._workers.host.functions.turns import Turns
from pinfold._workers.host.limits import time_limit, timeout_error
from pinfold._workers.host.results import value_of
from pinfold._workers.host.shipping import settings
from pinfold._workers.host.shipping.module_copy import ModuleCopy, OutOfOrder
from pinfold._workers.host.shipping.outline import Outline
from pinfold._workers.host.shipping.shipper import Needs, Pickled, Shipper
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import CALLS, START_SECONDS, WorkerSandbox
from pinfold._workers.wire import protocol
from pinfold._workers.wire.protocol import Answer

MAX_CALLS = 64  # At once. Further calls wait for their turn.
_CANCEL_SECONDS = 0.5  # For a cancelled coroutine to stop. Then its worker is killed.
# These limits hold for a whole sandbox. Under one of them each worker gets its own, so that no call pays for another.
_SHARED_LIMITS = ("limit-memory", "limit-cpu", "limit-processes", "limit-threads")

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()

T = typing.TypeVar("T")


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
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.policy = policy
        self._init_fn = init_fn
        self._new_sandbox = functools.partial(
            WorkerSandbox, policy, CALLS, python_args=python_args, host_environment=environment
        )
        self._shipper = Shipper(policy)
        self._shares_sandbox = not any(map(policy.rule_for, _SHARED_LIMITS))
        self._needs: dict[int, Needs] = {}  # Of the functions that workers keep, by key.
        self._settings = settings.Watch(init_fn, "make that setting in the init_fn of sandboxes(), or in the function")
        self._is_closed = False
        self._forget_workers()
        _pools.add(self)

    def _forget_workers(self) -> None:
        self._turns = Turns(MAX_CALLS)
        self._copies: dict[Outline, ModuleCopy] = {}
        self._supply = Supply(self._new_sandbox, self._shares_sandbox)
        self._supply.is_closed = self._is_closed
        self._when_dropped = weakref.finalize(self, _close_in_background, self._supply)
        self._when_dropped.atexit = False

    def start(self) -> None:
        self._supply.give_back(self._prepare(None)[0])

    def call(self, call: Call) -> Any:
        turns = self._turns
        turns.take()
        try:
            return self._call(call)
        finally:
            turns.give_back()

    async def call_async(self, call: Call) -> Any:
        return await self.in_turn(self._call, call)

    async def in_turn(self, work: Callable[..., T], *arguments: object) -> T:
        """A thread starts only when the turn has come, and keeps it until it ends, even after a cancellation."""
        turns = self._turns
        await turns.take_async()
        return await in_thread(work, *arguments, then=turns.give_back)

    def _call(self, call: Call) -> Any:
        worker, message = self._begin(call, protocol.Call)
        self._supply.give_back(worker)
        return value_of(message, call.function, self.policy)

    def iterate(self, call: Call, *, has_turn: bool = False) -> Generator[Any, Any, Any]:
        """The generator has a worker to itself until it ends. The timeout holds for each step."""
        with contextlib.ExitStack() as turn:
            if not has_turn:
                self._turns.take()
                turn.callback(self._turns.give_back)
            supply, (worker, message) = self._supply, self._begin(call, protocol.Iterate)
        try:
            while message.kind == Answer.YIELD:
                try:
                    item = value_of(message, call.function, self.policy, hint_of=functools.partial(_type_argument, 0))
                    step: tuple[()]
                    try:
                        step, value = protocol.SendToGenerator(), (yield item)
                    except Exception as error:
                        step, value = protocol.ThrowIntoGenerator(), error
                    pickled = self._pack(worker, value, call.timeout)
                except BaseException:
                    if worker.is_alive:
                        value_of(self._ask(worker, protocol.CloseGenerator(), [], call.timeout), None, self.policy)
                    raise
                message = self._ask(worker, step, pickled, call.timeout)
            return value_of(message, call.function, self.policy, hint_of=functools.partial(_type_argument, 2))
        finally:
            supply.give_back(worker)

    def _begin(self, call: Call, kind: type[protocol.Call | protocol.Iterate]) -> tuple[Worker, Message]:
        self._settings.check(call.function)
        worker, key, pickled = self._prepare(call)
        try:
            if is_cancelled():
                raise timeout_error(self.policy, None)
            return worker, self._ask(worker, kind(key, logs.levels()), pickled, call.timeout)
        except BaseException:
            self._supply.give_back(worker)
            raise

    def _prepare(self, call: Call | None) -> tuple[Worker, int | None, Pickled]:
        """A worker that has all that the call needs, the function's key if the worker keeps it, and the pickle."""
        worker = self._supply.take()
        while True:
            try:
                if self._init_fn and self._init_fn not in worker.loaded:
                    self._initialize(worker)
                if call is None:
                    return worker, None, []
                key, needs = self._load(worker, call), Needs()
                pickled = self._shipper.pack_call(call.function if key is None else None, call.args, call.kwargs, needs)
                self._provide(worker, needs, call.timeout)
                return worker, key, pickled
            except OutOfOrder:
                self._supply.retire([worker], in_background=False)
                worker = self._supply.take(may_be_used=False)
            except BaseException:
                self._supply.give_back(worker)
                raise

    def _initialize(self, worker: Worker) -> None:
        try:
            needs = Needs()
            pickled = self._shipper.pack((self._init_fn, (), {}), needs)
            self._provide(worker, needs, None, is_for_init_fn=True)
            self._set_up(worker, None, protocol.Initialize(logs.levels()), pickled)
        except OutOfOrder:
            raise
        except BaseException:
            worker.end()
            raise
        worker.loaded.add(self._init_fn)

    def _load(self, worker: Worker, call: Call) -> int | None:
        if call.key in worker.loaded:
            self._provide(worker, self._needs[call.key], call.timeout)
            return call.key
        key = call.key if self._shipper.is_fixed(call.function) else None
        mark = getattr(call.function, "__code__", None) if key is None else key
        if mark not in worker.loaded:
            needs = Needs()
            pickled = self._shipper.pack(call.function, needs)
            self._provide(worker, needs, call.timeout)
            self._set_up(worker, call.timeout, protocol.Load(key, logs.levels()), pickled)
            if key is not None:
                self._needs[key] = needs
            worker.loaded.add(mark)
        return key

    def _pack(self, worker: Worker, value: object, timeout: float | None) -> Pickled:
        needs = Needs()
        pickled = self._shipper.pack(value, needs)
        self._provide(worker, needs, timeout)
        return pickled

    def _provide(self, worker: Worker, needs: Needs, timeout: float | None, *, is_for_init_fn: bool = False) -> None:
        for outline, names in needs.items():
            copy = self._copies.get(outline) or self._copies.setdefault(outline, ModuleCopy(outline, self.policy))
            copy.provide(worker, names, functools.partial(self._set_up, worker, timeout), is_for_init_fn)

    def _set_up(self, worker: Worker, timeout: float | None, request: tuple[Any, ...], pickled: Pickled = ()) -> Any:
        """Imports run outside the call's timeout, or a short one could never be met. The next call needs them too, so
        a cancellation lets them finish."""
        seconds = time_limit(self.policy, timeout)
        seconds = seconds and max(seconds, START_SECONDS)
        return value_of(worker.ask(request, pickled, seconds=seconds, grace=START_SECONDS), None, self.policy)

    def _ask(self, worker: Worker, request: tuple[Any, ...], pickled: Pickled, timeout: float | None) -> Message:
        if worker.has_ended or not worker.sandbox.is_ours:
            raise SandBoxError(
                "the `with sandboxes()` block has ended"
                if worker.sandbox.is_ours
                else "this generator was started before the application forked, and stays with the parent process"
            )
        if not self._shares_sandbox:
            worker.sandbox.restart_cpu_count()
        return worker.ask(request, pickled, seconds=time_limit(self.policy, timeout), grace=_CANCEL_SECONDS)

    def close(self, graceful: bool) -> None:
        """If `graceful`, running calls get a few seconds to finish, and workers to end as a script does."""
        self._is_closed = self._supply.is_closed = True
        self._when_dropped.detach()
        try:
            if graceful:
                self._turns.wait_until_unused(SHUTDOWN_SECONDS)
        finally:
            self._supply.close(graceful)


def _type_argument(position: int, hint: object) -> object:
    """Of `Generator[Item, Sent, Result]` and its kin."""
    arguments = typing.get_args(hint)
    return arguments[position] if position < len(arguments) else Any


def _close_in_background(supply: Supply) -> None:
    """The last function of a pool has been dropped. What its workers have yet to write must not be lost."""
    if not supply.is_closed and not sys.is_finalizing():
        with contextlib.suppress(RuntimeError):  # No thread can start.
            threading.Thread(target=supply.close, args=(True,), name="pinfold").start()


@atexit.register
def _close_all() -> None:
    for pool in list(_pools):
        pool.close(graceful=True)


def _after_fork() -> None:
    for pool in _pools:
        pool._when_dropped.detach()
        pool._forget_workers()


os.register_at_fork(after_in_child=_after_fork)

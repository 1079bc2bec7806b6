"""The worker behind one `Interpreter`: whose turn it is, and how a worker is started, frozen, replaced and ended.

A worker is forked either from the sandbox's first process, and is then empty, or from a snapshot. When one is lost,
its successor comes from the last snapshot if there is one. The next run's result tells of the loss, whenever it came.
A command that does not wait for its turn gets a spare session: an empty worker in the same sandbox and workspace.
"""

import contextlib
import contextvars
import dataclasses
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from pinfold._errors import SandBoxCrashError, SandBoxError
from pinfold._workers.host.channel import Channel, Closed, socket_pair
from pinfold._workers.host.deadlines import Expired, check_deadline, deadline, is_cancelled, uncancelled
from pinfold._workers.host.interpreter.calls import Calls
from pinfold._workers.host.interpreter.exchange import Exchange, OnOutput
from pinfold._workers.host.interpreter.family import Family, Snapshot
from pinfold._workers.host.interpreter.result import RunResult, read_result
from pinfold._workers.host.interpreter.workspace import copies
from pinfold._workers.host.interpreter.workspace.directory import Workspace
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import START_SECONDS, ForkServer, ForkServerLost
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.framing import Parts
from pinfold._workers.wire.interpreter import Enter, Freeze
from pinfold._workers.wire.protocol import REPLY, Answer

# The turns that this thread or task is working for. An async tool inherits them.
_turns: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("turns", default=())
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_IDLE_SPARES = 2  # At least one, because the end of a sandbox's last worker kills what runs in the background.


class Session:
    def __init__(self, family: Family, workspace: Workspace | None) -> None:
        self.family = family
        self.workspace = workspace
        self.worker: Worker | None = None
        self.has_state = False
        self.is_closed = False
        self._lock = threading.RLock()
        self._turn: object = None
        self._last_snapshot: Snapshot | None = None
        self._untold: dict[str, bool] = {}  # The fields with which the next result must tell of a loss.
        self._spares: set[Session] = set()
        self._idle_spares: list[Session] = []
        _sessions.add(self)

    def refuse_inside_a_tool(self) -> None:
        if self._turn is not None and self._turn in _turns.get():
            raise SandBoxError(
                "a tool cannot use the Interpreter that called it, and neither can on_output or on_denial"
            )

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The methods below need it, except `close`."""
        self.refuse_inside_a_tool()
        with self._lock:
            check_deadline(deadline(None))  # It may have been cancelled while it waited.
            self._turn = object()
            token = _turns.set((*_turns.get(), self._turn))
            try:
                yield
            finally:
                self._turn = None
                _turns.reset(token)

    @contextlib.contextmanager
    def spare(self) -> Iterator["Session"]:
        """Another session, and its turn. It needs no turn of this one."""
        try:
            spare = self._idle_spares.pop()
        except IndexError:
            spare = Session(self.family, self.workspace)
            self._spares.add(spare)
        try:
            spare.is_closed |= self.is_closed
            with spare.turn():
                yield spare
        finally:
            if spare.is_closed or len(self._idle_spares) >= _IDLE_SPARES:
                self._spares.discard(spare)
                spare.close(0)
            else:
                self._idle_spares.append(spare)

    def _close_spares(self) -> None:
        self._idle_spares = []
        for spare in self._spares.copy():
            self._spares.discard(spare)
            spare.close(0)

    def ensure_worker(self) -> Worker:
        if self.is_closed:
            raise SandBoxError("this Interpreter is closed")
        if self.worker and not self.worker.is_alive:
            self._recover()
        if self.worker is None:
            self._adopt(self.family.start_worker())
            self.has_state = False
        assert self.worker
        return self.worker

    def ensure_state(self) -> Worker:
        """For keeping the variables: it must not happen quietly that there are none."""
        worker = self.ensure_worker()
        if self._untold:
            self._untold = {}
            raise SandBoxCrashError("the interpreter has been restarted since its last run, and has lost variables")
        return worker

    def _adopt(self, worker: Worker) -> None:
        try:
            self.enter(worker)
        except BaseException:
            worker.end()
            raise
        self.worker = worker

    def enter(self, worker: Worker) -> None:
        _ask(worker, Enter(self.workspace.path if self.workspace else None))

    def _recover(self) -> None:
        """Files stay as they are: only the application may decide to lose some."""
        lost, self.worker = self.worker, None
        if lost:
            lost.end()
        if self._last_snapshot and not self.is_closed:
            with contextlib.suppress(SandBoxError):
                self._adopt(self._thaw(self._last_snapshot))
        self._untold = {"state_lost": True, "restored": self.worker is not None}

    def perform(
        self, request: Parts, calls: Calls, seconds: float | None, on_output: OnOutput | None = None
    ) -> RunResult:
        exchange = Exchange(self.ensure_worker(), calls, on_output)
        self.has_state = True
        result = exchange.complete(request, seconds)
        if result.state_lost:
            self._recover()
        if exchange.listener_error:
            raise exchange.listener_error
        return result

    def tell_of_loss(self, result: RunResult) -> RunResult:
        untold: dict[str, Any] = self._untold
        if untold and not is_cancelled():  # Nobody reads the result of a cancelled run.
            self._untold = {}
        return dataclasses.replace(result, **untold) if untold else result

    def freeze(self) -> Snapshot:
        worker = self.ensure_state()
        ours, theirs = socket_pair()
        channel = Channel(ours, questions=worker.sandbox.questions)
        with theirs:
            if _ask(worker, Freeze(), theirs.fileno()) is True:
                message = "pinfold: the code has used polars, which will not work after this snapshot or in this branch"
                warnings.warn(f"{message}. save() and load() do keep its data frames", RuntimeWarning, stacklevel=1)
        try:
            channel.receive_bytes(REPLY.size, deadline(START_SECONDS))
        except (Closed, Expired):
            raise SandBoxCrashError("the process that was to keep the snapshot did not start") from None
        snapshot = Snapshot(self.family, worker.sandbox, ForkServer(channel), self.workspace)
        if self.workspace:
            earlier = self._last_snapshot._files if self._last_snapshot else None
            off_limits = self.family.off_limits(self.workspace, self.workspace)
            snapshot._files = copies.copy(self.workspace, off_limits, earlier)
        return snapshot

    def snapshot(self) -> Snapshot:
        self._last_snapshot = self.freeze()
        return self._last_snapshot

    def restore(self, snapshot: Snapshot) -> None:
        """The present state is given up only when the snapshot has proved to be alive."""
        if self.is_closed:
            raise SandBoxError("this Interpreter is closed")
        with uncancelled():
            worker = self._thaw(snapshot)
            try:
                self._end_worker(0)
                self._untold = {"state_lost": True}
                if self.workspace and snapshot._files and snapshot._source:
                    off_limits = self.family.off_limits(self.workspace, snapshot._source)
                    copies.put_back(snapshot._files, self.workspace, off_limits)
            except BaseException:
                worker.end()
                raise
            self._adopt(worker)
        self._last_snapshot, self._untold, self.has_state = snapshot, {}, True

    def _thaw(self, snapshot: Snapshot) -> Worker:
        try:
            return Worker(snapshot._sandbox, snapshot._server)
        except ForkServerLost:
            raise SandBoxCrashError("the snapshot is gone: its process, or the whole sandbox, has ended") from None

    def reset(self, seconds: float) -> None:
        self._last_snapshot, self._untold = None, {}
        self._close_spares()
        self._end_worker(seconds)

    def close(self, seconds: float) -> bool:
        """Returns whether the code ended by itself within that time. A run in another thread is not waited for."""
        self.is_closed, self._last_snapshot = True, None
        self._close_spares()
        if self._lock.acquire(blocking=False):
            try:
                if self._turn is None:
                    return self._end_worker(seconds)
            finally:
                self._lock.release()
        if worker := self.worker:
            worker.sandbox.end(worker._process)
        return True

    def _end_worker(self, seconds: float) -> bool:
        """With some time, it may first end as a script does. Returns whether there was nothing left to kill."""
        worker, self.worker = self.worker, None
        if worker is None:
            return True
        try:
            if not (seconds and self.has_state and worker.is_alive):
                return True
            worker.ask_to_exit()
            return worker.wait_for_exit(deadline(seconds)) or is_cancelled()
        finally:
            worker.end()

    def _leave_to_the_parent(self) -> None:
        """In a forked copy of the application. Another thread may have held the lock, and the sandbox is not ours."""
        self._lock, self._turn = threading.RLock(), None
        if self.worker and self.has_state:
            self._untold = {"state_lost": True}
        self.worker = self._last_snapshot = None
        self.family.leave_to_the_parent()


def _ask(worker: Worker, request: tuple[Any, ...], *descriptors: int) -> object:
    """For a step of our own, which is not held to a run's timeout. What the code prints meanwhile is dropped."""
    worker.channel.on_output = lambda stream, data: None
    with uncancelled():
        answer = worker.ask(request, seconds=START_SECONDS, descriptors=descriptors)
    result = RunResult(error=rebuild(answer.value)) if answer.kind == Answer.ERROR else read_result(answer)
    if (error := result.error) is not None:
        raise SandBoxError(f"the interpreter could not go on: {type(error).__name__}: {error}") from error
    return result.value


def _after_fork() -> None:
    for session in list(_sessions):
        session._leave_to_the_parent()


os.register_at_fork(after_in_child=_after_fork)

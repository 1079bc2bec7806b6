"""The workers of one pool. Each serves one call at a time, and is kept for the next."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Sequence

from pinfold._errors import SandBoxError
from pinfold._workers.host.deadlines import deadline, uncancelled
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import ForkServerLost, WorkerSandbox

SHUTDOWN_SECONDS = 5.0
_IDLE_SECONDS = 60.0  # After this, the extra workers of a burst are ended.


class Supply:
    def __init__(self, new_sandbox: Callable[[], WorkerSandbox], shares_sandbox: bool) -> None:
        self._new_sandbox = new_sandbox
        self._shares_sandbox = shares_sandbox
        self._lock = threading.RLock()  # The garbage collector may close a generator at any moment.
        self._shared: WorkerSandbox | None = None
        self._idle: list[tuple[Worker, float]] = []  # The last is used first, so calls in a row see the same state.
        self._busy: set[Worker] = set()
        self.is_closed = False

    def take(self, may_be_used: bool = True) -> Worker:
        while True:
            with self._lock:
                if self.is_closed:
                    raise SandBoxError("the `with sandboxes()` block has ended")
                if not (self._idle and may_be_used):
                    break
                worker, _ = self._idle.pop()
                self._busy.add(worker)
            if worker.is_alive:
                return worker
            worker.end()
            self.give_back(worker)
        try:
            return self._fork()
        except ForkServerLost:  # It died while idle.
            return self._fork()

    def _fork(self) -> Worker:
        with self._lock:
            if self._shares_sandbox and not (self._shared and self._shared.is_open):
                self._shared = self._new_sandbox()
            sandbox = self._shared
        worker = Worker(sandbox or self._new_sandbox())
        with self._lock:
            self._busy.add(worker)
        return worker

    def give_back(self, worker: Worker) -> None:
        """Only the fork server's word says that a worker is dead, and what it started may have left its process group.

        So the supervisor counts the processes. If some are unaccounted for, the sandbox gets no new call, and is closed
        when its last call ends.
        """
        is_tainted = worker.has_ended and worker.sandbox is self._shared and worker.sandbox.has_strays()
        now = time.monotonic()
        with self._lock:
            self._busy.discard(worker)
            if is_tainted and worker.sandbox is self._shared:
                self._shared = None
            self._idle.append((worker, now))
            unwanted = [
                idle
                for idle, since in self._idle
                if idle.has_ended
                or self.is_closed
                or now - since > _IDLE_SECONDS
                or (self._shares_sandbox and idle.sandbox is not self._shared)
            ]
            if not unwanted:
                return
            self._idle = [entry for entry in self._idle if entry[0] not in unwanted]
            self._busy.update(unwanted)
        self.retire(unwanted, in_background=worker not in unwanted)

    def retire(self, workers: Sequence[Worker], *, in_background: bool) -> None:
        """End workers that are not in use, as a script ends. In the background, the call that noticed need not wait."""
        if in_background:
            with contextlib.suppress(RuntimeError):  # No thread can start.
                return threading.Thread(target=self._retire, args=(workers,), name="pinfold").start()
        return self._retire(workers)

    def _retire(self, workers: Sequence[Worker], seconds: float = SHUTDOWN_SECONDS) -> None:
        until = deadline(seconds)
        living = [worker for worker in workers if seconds and worker.is_alive]
        try:
            for worker in living:
                worker.ask_to_exit()
            with uncancelled():
                late = [worker for worker in living if not worker.wait_for_exit(until)]
        finally:
            for worker in workers:
                worker.end()
                with self._lock:
                    self._busy.discard(worker)
                if not worker.sandbox.in_use and worker.sandbox is not self._shared:
                    worker.sandbox.close()
        if late:
            text = (
                f"a @sandbox worker was killed, as its threads or exit handlers were still at work after {seconds:g} s"
            )
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def close(self, graceful: bool) -> None:
        with self._lock:
            self.is_closed = True
            idle, self._idle = [worker for worker, _ in self._idle], []
            sandboxes = {self._shared, *(worker.sandbox for worker in (*idle, *self._busy))}
        try:
            self._retire(idle, SHUTDOWN_SECONDS if graceful else 0)
        finally:
            for sandbox in filter(None, sandboxes):
                sandbox.close()

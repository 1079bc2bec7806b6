"""`Interpreter`: a confined CPython that keeps its variables between runs. `guest/interpreter` is its other half."""

import contextlib
import contextvars
import dataclasses
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from pinfold._errors import SandBoxError
from pinfold._os.launcher.template import Template
from pinfold._policy import Policy
from pinfold._workers.host.deadlines import check_deadline, deadline, is_cancelled
from pinfold._workers.host.interpreter import instructions
from pinfold._workers.host.interpreter.calls import Calls, OwnLoop
from pinfold._workers.host.interpreter.exchange import Exchange, OnOutput
from pinfold._workers.host.interpreter.result import RunResult
from pinfold._workers.host.interpreter.tools import Toolbox, Tools
from pinfold._workers.host.limits import time_limit
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import START_SECONDS, ForkServerLost, WorkerSandbox
from pinfold._workers.wire import protocol
from pinfold._workers.wire.arguments import PolicyLike, check_preload, check_timeout
from pinfold._workers.wire.framing import frame_request
from pinfold._workers.wire.interpreter import Run

_SERVICE = "pinfold._workers.guest.interpreter.service"
_SECONDS_TO_EXIT = 10.0  # At `close`, where there is no timeout.
_SECONDS_TO_EXIT_AT_RESET = 1.0

# The turns that this thread or task is working for. An async tool inherits them.
_turns: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("turns", default=())
# The event loop of the `AsyncInterpreter` that this thread is working for.
callers_loop: contextvars.ContextVar[Any] = contextvars.ContextVar("callers_loop", default=None)
_interpreters: "weakref.WeakSet[Interpreter]" = weakref.WeakSet()


class Interpreter:
    """Runs source in a confined CPython whose variables last from one run to the next.

    The code may call the functions in `tools` by name, and await those in `async_tools`; they run in the application,
    with data as arguments. `timeout` is the default for each run, in seconds. The modules in `preload` are imported
    once and survive a `reset`; those of a `template` are imported once for all sandboxes.
    """

    __module__ = "pinfold"

    def __init__(
        self,
        policy: PolicyLike | None = None,
        *,
        tools: Tools | None = None,
        async_tools: Tools | None = None,
        timeout: float | None = None,
        preload: Sequence[str] = (),
        template: Template | None = None,
    ) -> None:
        self._policy = policy_for_new_sandbox(policy, "an Interpreter")
        self.tools, self.async_tools = dict(tools or {}), dict(async_tools or {})
        self._timeout = check_timeout(timeout)
        self._preload = check_preload(preload)
        if template is not None and not isinstance(template, Template):
            raise TypeError(f"template must be a pinfold.Template, not {type(template).__name__}")
        self._template = template
        self._toolbox = Toolbox(self._policy, [*self._preload, *(template.preload if template else ())])
        self._toolbox.describe(self.tools, self.async_tools)
        self._own_loop = OwnLoop()
        self._lock = threading.RLock()
        self._turn: object = None
        self._sandbox: WorkerSandbox | None = None
        self._worker: Worker | None = None
        self._has_run = self._is_loss_untold = self._is_closed = False
        _interpreters.add(self)

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        raise AttributeError(
            "the policy of an Interpreter cannot be changed, as the kernel holds its sandbox to it: make a new "
            "Interpreter with the other policy. save() and load() carry the variables over"
        )

    @property
    def instructions(self) -> str:
        """The policy and the tools, worded for a language model."""
        tools = self._toolbox.describe(self.tools, self.async_tools)
        return instructions.describe(self._policy, self._seconds(None), tools, None)

    def __enter__(self) -> Self:
        with self._take_turn():
            self._ensure_worker()
        return self

    def __exit__(self, *exception: object) -> None:
        if exception and isinstance(exception[1], KeyboardInterrupt):
            self._has_run = False  # Nobody wants to wait for the code's threads now.
        self.close()

    def run(
        self,
        code: str,
        inputs: Mapping[str, object] | None = None,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResult:
        """Run `code`, with `inputs` as variables. Whatever the code does is in the result, and is not raised.

        `on_output(stream, text)` gets what the code writes to "stdout" or "stderr", as it is written.
        """
        if not isinstance(code, str):
            raise TypeError(f"code must be a str, not {type(code).__name__}")
        if on_output is not None and not callable(on_output):
            raise TypeError("on_output must be a function that takes the stream's name and the text")
        seconds = self._seconds(timeout)
        tools, async_tools = dict(self.tools), dict(self.async_tools)
        run = Run(str(code), self._toolbox.describe(tools, async_tools), on_output is not None)
        request = frame_request(run, self._toolbox.pack_inputs(inputs or {}))
        with self._take_turn():
            exchange = Exchange(self._ensure_worker(), self._calls(tools, async_tools), on_output)
            self._has_run = True
            result = exchange.complete(request, seconds)
            if exchange.listener_error:
                raise exchange.listener_error
            if result.state_lost:
                self._worker, self._is_loss_untold = None, True
            if self._is_loss_untold:
                result = dataclasses.replace(result, state_lost=True)
                self._is_loss_untold = is_cancelled()  # Then nobody reads this result.
            return result

    def reset(self) -> None:
        """Forget all variables, and remove the processes and temporary files that the code made."""
        with self._take_turn():
            self._end_worker(_SECONDS_TO_EXIT_AT_RESET)
            self._is_loss_untold = False

    def close(self) -> None:
        """End the code as a script ends, and then the sandbox. A run in another thread gets a SandBoxCrashError."""
        self._is_closed = True
        try:
            if self._lock.acquire(blocking=False):
                try:
                    seconds = self._seconds(None) or _SECONDS_TO_EXIT
                    if self._turn is None and not self._end_worker(seconds):
                        message = f"pinfold: the code's threads or exit handlers were killed after {seconds:g} s"
                        warnings.warn(message, RuntimeWarning, stacklevel=2)
                finally:
                    self._lock.release()
        finally:
            self._close_sandbox()

    def _close_sandbox(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        with self._lock:
            if self._sandbox:  # A run in another thread may just have started a new one.
                self._sandbox.close()
            if self._worker and self._turn is None:
                self._worker.end()
        self._own_loop.close()

    def _seconds(self, timeout: float | None) -> float | None:
        return time_limit(self._policy, check_timeout(timeout) or self._timeout)

    def _calls(self, tools: Tools, async_tools: Tools) -> Calls:
        loop = callers_loop.get()
        find_loop: Callable[[], Any] = self._own_loop if loop is None else lambda: loop
        return Calls(self._toolbox, tools, async_tools, find_loop)

    def _refuse_inside_a_tool(self) -> None:
        if self._turn is not None and self._turn in _turns.get():
            raise SandBoxError("a tool cannot use the Interpreter that called it, and neither can on_output")

    @contextlib.contextmanager
    def _take_turn(self) -> Iterator[None]:
        self._refuse_inside_a_tool()
        with self._lock:
            check_deadline(deadline(None))  # It may have been cancelled while it waited.
            self._turn = object()
            token = _turns.set((*_turns.get(), self._turn))
            try:
                yield
            finally:
                self._turn = None
                _turns.reset(token)

    def _ensure_worker(self) -> Worker:
        if self._is_closed:
            raise SandBoxError("this Interpreter is closed")
        if self._worker and self._worker.is_alive:
            return self._worker
        if self._worker:
            self._worker.end()
            self._worker, self._is_loss_untold = None, True
        worker = self._start_worker()
        worker.ask(protocol.Ping(), seconds=START_SECONDS)  # Not within a run, whose timeout may be short.
        self._worker, self._has_run = worker, False
        return worker

    def _start_worker(self) -> Worker:
        if self._sandbox:
            with contextlib.suppress(ForkServerLost):
                return Worker(self._sandbox)
        self._sandbox = WorkerSandbox(self._policy, _SERVICE, preload=self._preload, template=self._template)
        return Worker(self._sandbox)

    def _end_worker(self, seconds: float) -> bool:
        """Returns whether it ended by itself within that time."""
        worker, self._worker = self._worker, None
        if worker is None:
            return True
        try:
            if not (self._has_run and worker.is_alive):
                return True
            worker.ask_to_exit()
            return worker.wait_for_exit(deadline(seconds)) or is_cancelled()
        finally:
            worker.end()

    def _leave_to_the_parent(self) -> None:
        """In a forked copy of the application. Another thread may have held the lock, and the sandbox is not ours."""
        self._lock, self._turn, self._own_loop = threading.RLock(), None, OwnLoop()
        self._is_loss_untold |= self._worker is not None and self._has_run
        self._sandbox = self._worker = None


def _after_fork() -> None:
    for interpreter in list(_interpreters):
        interpreter._leave_to_the_parent()


os.register_at_fork(after_in_child=_after_fork)

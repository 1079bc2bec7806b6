"""`Interpreter`: a confined CPython that keeps its variables between runs. `notebook` is its half in the sandbox."""

import contextlib
import dataclasses
import inspect
import keyword
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from pinfold._errors import Denial, SandBoxError, SandBoxProtocolError
from pinfold._workers.host.channel import Message
from pinfold._workers.host.deadlines import Expired, check_deadline, deadline, in_thread, is_cancelled, uncancelled
from pinfold._workers.host.limits import time_limit, timeout_error
from pinfold._workers.host.results import callback_of
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.host.shipping.shipper import Shipper
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import START_SECONDS, ForkServerLost, WorkerSandbox
from pinfold._workers.wire import protocol
from pinfold._workers.wire.arguments import PolicyLike, check_preload, check_timeout
from pinfold._workers.wire.error_description import outline
from pinfold._workers.wire.error_rebuilding import rebuild, rebuild_denials
from pinfold._workers.wire.framing import Parts, frame_request
from pinfold._workers.wire.interpreter import Run
from pinfold._workers.wire.protocol import Answer, Callback

DEFAULT_OUTPUT = 2**20  # Bytes kept of each stream in one run, where the policy has no limit-output.
_INTERRUPTS, _SECONDS_BETWEEN_INTERRUPTS = 4, 0.25
_ENVIRONMENT = {"MPLBACKEND": "module://pinfold._workers.guest.interpreter.figures"}
_NOTEBOOK = "pinfold._workers.guest.interpreter.notebook"
_PNG = b"\x89PNG\r\n\x1a\n"

Tools = Mapping[str, Callable[..., object]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunResult:
    """What one run of an `Interpreter` did."""

    __module__ = "pinfold"

    value: Any = None  # That of the last expression, or its repr if it is not data.
    stdout: str = ""
    stderr: str = ""
    error: Exception | None = None
    traceback: str = ""  # Of the error, as Python would print it.
    denials: list[Denial] = dataclasses.field(default_factory=list)  # Also those that the code caught.
    images: list[bytes] = dataclasses.field(default_factory=list, repr=False)  # matplotlib figures, as PNG.
    truncated: bool = False  # stdout or stderr was cut.
    state_lost: bool = False  # The variables of earlier runs are gone.


class Interpreter:
    """Runs source in a confined CPython whose variables last from one run to the next.

    The code may call the functions in `tools` by name; they run in the application, with data as arguments. `timeout`
    is the default for each run, in seconds. The modules in `preload` are imported once and survive a `reset`.
    """

    __module__ = "pinfold"

    def __init__(
        self,
        policy: PolicyLike | None = None,
        *,
        tools: Tools | None = None,
        timeout: float | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self.policy = policy_for_new_sandbox(policy, "an Interpreter")
        self.tools = _check_tools(dict(tools or {}))
        self._timeout = check_timeout(timeout)
        self._preload = check_preload(preload)
        self._shipper = Shipper(self.policy, by_value=True, preloaded=self._preload)
        self._tool_shipper = Shipper(self.policy, by_value=True, preloaded=self._preload, code_only=True)
        self._lock = threading.RLock()
        self._sandbox: WorkerSandbox | None = None
        self._worker: Worker | None = None
        self._is_running = self._is_closed = False
        self._wait_for: Callable[[Awaitable[object], float], object] = _wait_on_a_new_loop

    def __enter__(self) -> Self:
        with self._lock:
            self._ensure_worker()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, code: str, inputs: Mapping[str, object] | None = None, *, timeout: float | None = None) -> RunResult:
        """Run `code`, with `inputs` as variables. Whatever the code does is in the result, and is not raised."""
        if not isinstance(code, str):
            raise TypeError(f"code must be a str, not {type(code).__name__}")
        seconds = time_limit(self.policy, check_timeout(timeout) or self._timeout)
        _check_names(inputs or (), "input")
        tools = _check_tools(dict(self.tools))
        request = frame_request(Run(str(code), list(tools)), self._shipper.pack(dict(inputs or {})))
        with self._lock:
            self._refuse_inside_a_tool()
            was_lost = self._ensure_worker()
            assert self._worker
            self._is_running = True
            try:
                result = _Run(self._worker, self._tool_shipper, tools, self._wait_for).complete(request, seconds)
            finally:
                self._is_running = False
            if result.state_lost and not is_cancelled():  # Else the next result must say it.
                self._worker = None
            return dataclasses.replace(result, state_lost=True) if was_lost else result

    def reset(self) -> None:
        """Forget all variables, and remove the processes and temporary files that the code made."""
        with self._lock:
            self._refuse_inside_a_tool()
            if self._worker:
                self._worker.end()
                self._worker = None

    def close(self) -> None:
        """End the sandbox. A run in another thread ends with a SandBoxCrashError."""
        self._is_closed = True
        if self._sandbox:
            self._sandbox.close()
        with self._lock:
            if self._sandbox:  # That run may just have started a new one.
                self._sandbox.close()
            if self._worker and not self._is_running:
                self._worker.end()

    def _refuse_inside_a_tool(self) -> None:
        if self._is_running:
            raise SandBoxError("a tool cannot use the Interpreter that called it")

    def _ensure_worker(self) -> bool:
        """Returns whether the last worker was lost unnoticed."""
        if self._is_closed:
            raise SandBoxError("this Interpreter is closed")
        if self._worker and self._worker.is_alive:
            return False
        lost = self._worker
        if lost:
            lost.end()
        worker = self._fork()
        worker.ask(protocol.Ping(), seconds=START_SECONDS)  # Not within a run, whose timeout may be short.
        self._worker = worker
        return lost is not None

    def _fork(self) -> Worker:
        if self._sandbox:
            with contextlib.suppress(ForkServerLost):
                return Worker(self._sandbox)
        self._sandbox = WorkerSandbox(self.policy, _NOTEBOOK, preload=self._preload, environment=_ENVIRONMENT)
        return Worker(self._sandbox)


class _Run:
    def __init__(
        self, worker: Worker, shipper: Shipper, tools: Tools, wait_for: Callable[[Awaitable[object], float], object]
    ) -> None:
        self._worker = worker
        self._shipper = shipper
        self._tools = tools
        self._wait_for = wait_for
        self._policy = worker.sandbox.policy
        limit = self._policy.limit("limit-output")
        self._limit = DEFAULT_OUTPUT if limit is None else int(limit)
        self._output = [bytearray(), bytearray()]
        self._cut = [0, 0]
        self._is_late = False
        worker.channel.on_output = self._capture

    def complete(self, request: Parts, seconds: float | None) -> RunResult:
        try:
            try:
                result = _read_result(self._exchange(request, deadline(seconds)))
            except BaseException as fault:
                self._worker.fail(fault, seconds)
            if self._is_late:
                result = dataclasses.replace(result, value=None, error=timeout_error(self._policy, seconds))
        except SandBoxError as error:
            result = RunResult(error=error, state_lost=True)
        denials, traceback = result.denials, result.traceback
        if isinstance(result.error, SandBoxError) and result.error.denial and result.error.denial not in denials:
            denials = [*denials, result.error.denial]
        if result.error is not None and (self._is_late or result.state_lost):
            place = traceback.rstrip().removesuffix("KeyboardInterrupt") if self._is_late else ""
            traceback = f"{place}{type(result.error).__name__}: {result.error}"
        stdout, stderr = (
            data.decode(errors="replace") + (f"\n[output cut: {cut:,} more bytes]\n" if cut else "")
            for data, cut in zip(self._output, self._cut, strict=True)
        )
        return dataclasses.replace(
            result, stdout=stdout, stderr=stderr, truncated=any(self._cut), denials=denials, traceback=traceback
        )

    def _capture(self, stream: int, data: bytes) -> None:
        room = self._limit - len(self._output[stream])
        self._output[stream] += data[:room]
        self._cut[stream] += max(0, len(data) - room)

    def _exchange(self, request: Parts, until: float) -> Message:
        self._worker.sandbox.restart_cpu_count()
        self._worker.channel.send(request, until)
        with contextlib.suppress(Expired):
            return self._serve_tools(until)
        self._is_late = True
        with uncancelled():
            for _ in range(_INTERRUPTS):
                self._worker.interrupt()
                with contextlib.suppress(Expired):
                    return self._serve_tools(deadline(_SECONDS_BETWEEN_INTERRUPTS))
        raise Expired

    def _serve_tools(self, until: float) -> Message:
        while (message := self._worker.channel.receive(until)).kind == Answer.CALLBACK:
            reply = self._call_tool(callback_of(message), until)
            try:
                with uncancelled():  # A reply that stopped halfway could not be taken up again.
                    self._worker.channel.send(reply, max(until, deadline(_INTERRUPTS * _SECONDS_BETWEEN_INTERRUPTS)))
            except Expired:
                raise timeout_error(self._policy, None) from None
        return message

    def _call_tool(self, call: Callback, until: float) -> Parts:
        try:
            if self._is_late:
                raise Expired
            if call.name not in self._tools:
                raise NameError(f"there is no tool named {call.name!r}")
            value = self._tools[call.name](*call.args, **call.kwargs)
            if inspect.isawaitable(value):
                value = self._wait_for(value, until)
            check_deadline(until)
            return frame_request(protocol.CallbackReturned(call.number), self._shipper.pack(value))
        except Expired:
            return frame_request(protocol.CallbackInterrupted(call.number))
        except Exception as error:  # Its traceback and attributes may hold secrets, so they stay here.
            return frame_request(protocol.CallbackRaised(call.number, outline(error)))


def _read_result(message: Message) -> RunResult:
    match message.value:
        case (value, None | dict() as failure, list(denials), list(images)) if (
            message.kind == Answer.RESULT
            and not message.has_records
            and all(isinstance(image, bytes) and image.startswith(_PNG) for image in images)
        ):
            error = None if failure is None else rebuild(failure)
            traceback = failure.get("traceback") if failure else ""
            with contextlib.suppress(TypeError):
                return RunResult(
                    value=value,
                    error=error,
                    traceback=traceback.rstrip() if isinstance(traceback, str) else "",
                    denials=rebuild_denials(denials),
                    images=images,
                )
    raise SandBoxProtocolError("the sandbox sent an invalid result")


def _check_names(names: Iterable[object], what: str) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"the {what} name {name!r} is not a Python identifier")


def _check_tools(tools: dict[str, Callable[..., object]]) -> dict[str, Callable[..., object]]:
    _check_names(tools, "tool")
    for name, tool in tools.items():
        if not callable(tool):
            raise TypeError(f"the tool {name!r} is not callable; values go in `inputs`")
    return tools


def _wait_on_a_new_loop(awaitable: Awaitable[object], until: float) -> object:
    """In a thread, because this one may be running a loop already."""
    import asyncio

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=lambda: (loop.run_forever(), loop.close()), name="pinfold", daemon=True)
    thread.start()
    try:
        return _wait_on(loop, awaitable, until)
    finally:
        loop.call_soon_threadsafe(loop.call_later, 0.1, loop.stop)  # A cancelled tool gets a moment to clean up.


def _wait_on(loop: Any, awaitable: Awaitable[object], until: float) -> object:
    import asyncio
    import concurrent.futures

    async def wait() -> object:
        return await awaitable

    future = asyncio.run_coroutine_threadsafe(wait(), loop)
    try:
        while not concurrent.futures.wait([future], max(0, min(0.05, until - time.monotonic()))).done:
            check_deadline(until)
        return future.result()
    finally:
        future.cancel()


class AsyncInterpreter:
    """`Interpreter` for an event loop. Async tools run on that loop. Cancelling a run interrupts the code."""

    __module__ = "pinfold"

    def __init__(
        self,
        policy: PolicyLike | None = None,
        *,
        tools: Tools | None = None,
        timeout: float | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self._plain = Interpreter(policy, tools=tools, timeout=timeout, preload=preload)
        self.policy, self.tools = self._plain.policy, self._plain.tools

    async def __aenter__(self) -> Self:
        await in_thread(self._plain.__enter__)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def run(
        self, code: str, inputs: Mapping[str, object] | None = None, *, timeout: float | None = None
    ) -> RunResult:
        import asyncio

        loop = asyncio.get_running_loop()

        def run() -> RunResult:
            with self._plain._lock:
                check_deadline(deadline(None))  # It may have been cancelled while it waited for its turn.
                self._plain.tools = self.tools
                self._plain._wait_for = lambda awaitable, until: _wait_on(loop, awaitable, until)
                return self._plain.run(code, inputs, timeout=timeout)

        return await in_thread(run)

    async def reset(self) -> None:
        await in_thread(self._plain.reset)

    async def close(self) -> None:
        await in_thread(self._plain.close)

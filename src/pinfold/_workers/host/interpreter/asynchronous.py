"""`AsyncInterpreter`: each method runs the plain one in a thread. A call that waits for its turn holds none."""

import inspect
import weakref
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pinfold._os.launcher.template import Template
from pinfold._policy import Policy
from pinfold._workers.host.deadlines import Expired, deadline, in_thread
from pinfold._workers.host.event_loops import callers_loop, wait_on
from pinfold._workers.host.interpreter.exchange import OnOutput
from pinfold._workers.host.interpreter.family import Snapshot
from pinfold._workers.host.interpreter.interpreter import CompletedCommand, Interpreter
from pinfold._workers.host.interpreter.result import RunResult
from pinfold._workers.host.interpreter.tools import Tools
from pinfold._workers.host.interpreter.workspace.files import AsyncFiles, Path
from pinfold._workers.wire.arguments import PolicyLike

if TYPE_CHECKING:
    from pinfold._workers.host.on_denial import OnDenial

T = TypeVar("T")


class AsyncInterpreter:
    """`Interpreter` for an event loop. Async tools and `on_output` run on that loop. Cancelling a run interrupts it."""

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
        workspace: Path | None = None,
        on_denial: "OnDenial | None" = None,
    ) -> None:
        self._wrap(
            Interpreter(
                policy,
                tools=tools,
                async_tools=async_tools,
                timeout=timeout,
                preload=preload,
                template=template,
                workspace=workspace,
                on_denial=on_denial,
            )
        )

    def _wrap(self, plain: Interpreter) -> None:
        self._plain = plain
        self.tools, self.async_tools = plain.tools, plain.async_tools
        self._queues: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # A lock for each event loop.

    @property
    def policy(self) -> Policy:
        return self._plain.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._plain.policy = policy

    @property
    def instructions(self) -> str:
        """The policy and the tools, worded for a language model."""
        self._plain.tools, self._plain.async_tools = self.tools, self.async_tools
        return self._plain.instructions

    @property
    def workspace(self) -> str | None:
        return self._plain.workspace

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._plain.files)

    async def __aenter__(self) -> Self:
        await self._in_turn(self._plain.__enter__)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def run(
        self,
        code: str,
        inputs: Mapping[str, object] | None = None,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        list_files: bool = True,
    ) -> RunResult:
        """`on_output` may be async. The code waits for it once its pipe is full."""

        async def tell(stream: str, text: str) -> None:
            if on_output and inspect.isawaitable(told := on_output(stream, text)):
                await told

        def run() -> RunResult:
            until = deadline(self._plain._seconds(timeout))

            def tell_on_the_loop(stream: str, text: str) -> None:
                try:
                    wait_on(callers_loop.get(), tell(stream, text), max(until, deadline(1)))
                except Expired:
                    pass  # The run notices that by itself.

            listener = tell_on_the_loop if callable(on_output) else on_output
            return self._plain.run(code, inputs, timeout=timeout, on_output=listener, list_files=list_files)

        return await self._in_turn(run)

    async def exec(
        self,
        command: Sequence[Path],
        *,
        stdin: bytes | str = b"",
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        concurrent: bool = False,
    ) -> CompletedCommand:
        def execute() -> CompletedCommand:
            return self._plain.exec(command, stdin=stdin, timeout=timeout, cwd=cwd, env=env, concurrent=concurrent)

        return await (_for_this_loop(execute) if concurrent else self._in_turn(execute))

    async def install(self, *requirements: str, timeout: float | None = None) -> list[str]:
        return await self._in_turn(lambda: self._plain.install(*requirements, timeout=timeout))

    async def snapshot(self) -> Snapshot:
        return await self._in_turn(self._plain.snapshot)

    async def restore(self, snapshot: Snapshot) -> None:
        await self._in_turn(lambda: self._plain.restore(snapshot))

    def fork(self) -> "_Forking":
        """Either `branch = await py.fork()` or `async with py.fork() as branch`."""
        return _Forking(self._fork())

    async def _fork(self) -> "AsyncInterpreter":
        branch = object.__new__(type(self))
        branch._wrap(await self._in_turn(self._plain.fork))
        return branch

    async def save(self, path: Path, *, timeout: float | None = None) -> list[str]:
        return await self._in_turn(lambda: self._plain.save(path, timeout=timeout))

    async def load(self, path: Path, *, timeout: float | None = None) -> None:
        await self._in_turn(lambda: self._plain.load(path, timeout=timeout))

    async def reset(self) -> None:
        await self._in_turn(self._plain.reset)

    async def close(self) -> None:
        await in_thread(self._plain.close)

    async def _in_turn(self, work: Callable[[], T]) -> T:
        import asyncio

        def with_our_tools() -> T:
            self._plain.tools, self._plain.async_tools = self.tools, self.async_tools
            return work()

        self._plain._session.refuse_inside_a_tool()
        async with self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            return await _for_this_loop(with_our_tools)


async def _for_this_loop(work: Callable[[], T]) -> T:
    """Runs `work` in a thread, from which the application's async functions come back to the running loop."""
    import asyncio

    loop = asyncio.get_running_loop()

    def work_for_the_loop() -> T:
        callers_loop.set(loop)
        return work()

    return await in_thread(work_for_the_loop)


class _Forking(Coroutine[Any, Any, AsyncInterpreter]):
    """A coroutine that `async with` takes too."""

    def __init__(self, forking: Coroutine[Any, Any, AsyncInterpreter]) -> None:
        self._forking = forking

    def __await__(self) -> Generator[Any, None, AsyncInterpreter]:
        return self._forking.__await__()

    def send(self, value: Any) -> Any:
        return self._forking.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._forking.throw(*exception)

    def close(self) -> None:
        self._forking.close()

    async def __aenter__(self) -> AsyncInterpreter:
        self._branch = await self._forking
        return self._branch

    async def __aexit__(self, *exception: object) -> None:
        await self._branch.close()

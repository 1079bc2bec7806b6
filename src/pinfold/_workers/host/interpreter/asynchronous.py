"""`AsyncInterpreter`: each method runs the plain one in a thread. A call that waits for its turn holds none."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from pinfold._os.launcher.template import Template
from pinfold._policy import Policy
from pinfold._workers.host.deadlines import Expired, deadline, in_thread
from pinfold._workers.host.interpreter.calls import wait_on
from pinfold._workers.host.interpreter.exchange import OnOutput
from pinfold._workers.host.interpreter.interpreter import Interpreter, callers_loop
from pinfold._workers.host.interpreter.result import RunResult
from pinfold._workers.host.interpreter.tools import Tools
from pinfold._workers.wire.arguments import PolicyLike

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
    ) -> None:
        self._wrap(
            Interpreter(
                policy, tools=tools, async_tools=async_tools, timeout=timeout, preload=preload, template=template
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
            return self._plain.run(code, inputs, timeout=timeout, on_output=listener)

        return await self._in_turn(run)

    async def reset(self) -> None:
        await self._in_turn(self._plain.reset)

    async def close(self) -> None:
        await in_thread(self._plain.close)

    async def _in_turn(self, work: Callable[[], T]) -> T:
        import asyncio

        loop = asyncio.get_running_loop()

        def work_for_the_loop() -> T:
            callers_loop.set(loop)
            self._plain.tools, self._plain.async_tools = self.tools, self.async_tools
            return work()

        self._plain._refuse_inside_a_tool()
        async with self._queues.setdefault(loop, asyncio.Lock()):
            return await in_thread(work_for_the_loop)

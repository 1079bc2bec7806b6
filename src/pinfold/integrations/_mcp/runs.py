"""A run, from the request that starts it to its result.

Up to protocol version 2025-11-25, a server asks the user by a request of its own. Since 2026-07-28 it must
end the call with the question instead, and the client calls again with the answer. The code is not run again for that:
the run stays paused between the two calls, and a random ticket leads back to it. A client that gives up does not say
so. Any other call therefore withdraws the question and interrupts the run, as it would otherwise wait behind it.
"""

import asyncio
import contextlib
import secrets
import time

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from pinfold import AsyncInterpreter, Denial, RunResult, SandBoxError
from pinfold.integrations._mcp.questions import answer_in, can_be_asked, form_for

_SECONDS_BETWEEN_REPORTS = 0.1
_SECONDS_OF_SILENCE = 2.0  # Clients may give up on a request that reports no progress.
_MAX_REPORTED = 4_000  # Characters in one report. The result has the whole output.
_MAX_ROUNDS = 10  # The SDKs' clients give up on a call that comes back with more questions.
_QUESTION = "permission"


class Runs:
    """Lets runs take turns, so that a refusal is known to belong to one request."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._current: _Run | None = None
        self._paused: dict[str, _Run] = {}  # By ticket.

    async def ask(self, denial: Denial) -> bool | None:
        """For `on_denial`."""
        return await self._current.ask(denial) if self._current else None

    async def call(
        self, request: ServerRequestContext, call: types.CallToolRequestParams, interpreter: AsyncInterpreter, code: str
    ) -> RunResult | types.InputRequiredResult:
        if call.request_state is None:
            self.withdraw_question()
            run = _Run(request)
            run.task = asyncio.create_task(self._in_turn(run, interpreter, code))
        elif call.request_state in self._paused:
            run = self._paused.pop(call.request_state)
            run.resume(request, answer_in((call.input_responses or {}).get(_QUESTION)))
        else:
            raise SandBoxError("The answer was ignored: another call had withdrawn the question and stopped the code.")
        outcome = await run.follow()
        if isinstance(outcome, RunResult):
            return outcome
        self._paused[ticket := secrets.token_urlsafe()] = run
        question = types.ElicitRequest(params=form_for(outcome))
        return types.InputRequiredResult(input_requests={_QUESTION: question}, request_state=ticket)

    def withdraw_question(self) -> None:
        while self._paused:
            self._paused.popitem()[1].task.cancel()

    async def _in_turn(self, run: "_Run", interpreter: AsyncInterpreter, code: str) -> RunResult:
        async with self._turn:
            self._current = run
            try:
                return await interpreter.run(code, on_output=run.note_output)
            finally:
                self._current = None


class _Run:
    task: asyncio.Task[RunResult]

    def __init__(self, request: ServerRequestContext) -> None:
        self._request = request
        self._started = time.monotonic()
        self._unreported = ""
        self._has_output = asyncio.Event()
        self._rounds = 0
        self._question: asyncio.Future[Denial] = asyncio.Future()
        self._answer: asyncio.Future[bool | None] = asyncio.Future()

    async def follow(self) -> RunResult | Denial:
        """Waits for the result, or for a question that must end the request."""
        reporter = asyncio.create_task(self._report_progress(self._request))
        try:
            await asyncio.wait((self.task, self._question), return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        finally:
            reporter.cancel()
        return self.task.result() if self.task.done() else self._question.result()

    async def ask(self, denial: Denial) -> bool | None:
        if not can_be_asked(self._request):
            return None
        if self._request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            form, session = form_for(denial), self._request.session
            try:
                reply = await session.elicit_form(form.message, form.requested_schema, self._request.request_id)
            except MCPError:
                return None
            return answer_in(reply)
        if self._question.done() or self._rounds == _MAX_ROUNDS:  # If it is done, the last one has timed out.
            return None
        self._rounds += 1
        self._question.set_result(denial)
        return await self._answer

    def resume(self, request: ServerRequestContext, answer: bool | None) -> None:
        if not self._answer.done():  # It is cancelled if the user took too long.
            self._answer.set_result(answer)
        self._request, self._question, self._answer = request, asyncio.Future(), asyncio.Future()

    def note_output(self, stream: str, text: str) -> None:
        self._unreported += text
        if len(self._unreported) > _MAX_REPORTED:
            self._unreported = f"[...]{self._unreported[-_MAX_REPORTED:]}"
        self._has_output.set()

    async def _report_progress(self, request: ServerRequestContext) -> None:
        """The amount is the seconds so far, and the message is the new output. Nothing is sent unless asked for."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_REPORTS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_OF_SILENCE):
                    await self._has_output.wait()
            self._has_output.clear()
            message, self._unreported = self._unreported, ""
            await request.session.report_progress(round(time.monotonic() - self._started, 2), message=message or None)

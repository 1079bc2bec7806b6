"""A run, from the request that starts it to its result."""

import asyncio
import contextlib
import time

from mcp.server import ServerRequestContext

from pinfold import AsyncInterpreter, RunResult

_SECONDS_BETWEEN_REPORTS = 0.1
_SECONDS_OF_SILENCE = 2.0  # Clients may give up on a request that reports no progress.
_MAX_REPORTED = 4_000  # Characters in one report. The result has the whole output.


class Run:
    def __init__(self, interpreter: AsyncInterpreter, code: str) -> None:
        self._started = time.monotonic()
        self._unreported = ""
        self._has_output = asyncio.Event()
        self._task = asyncio.create_task(interpreter.run(code, on_output=self._note_output))

    async def follow(self, request: ServerRequestContext) -> RunResult:
        reporter = asyncio.create_task(self._report_progress(request))
        try:
            return await self._task
        finally:
            reporter.cancel()

    def _note_output(self, stream: str, text: str) -> None:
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

"""Runs a command for `Interpreter.exec`. The policy judges it as if the code had started it."""

import contextlib
import math
import os
import select
import time
from collections.abc import Callable
from typing import Any

from pinfold._python.callers import call_as_program
from pinfold._session import current
from pinfold._workers.wire.interpreter import Execute

_CHUNK = 65536
_SECONDS_BETWEEN_LOOKS = 0.05  # At whether the command has ended while a child of its own keeps the pipes open.


def execute(request: Execute) -> tuple[int | None, bytes, bytes, bool]:
    import signal
    import subprocess

    time_left = _timer(request.seconds)
    process = call_as_program(
        subprocess.Popen,
        request.arguments,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=request.directory,
        env={**os.environ, **request.environment} if request.environment else None,
        start_new_session=True,
    )
    with process:
        try:
            stdout, stderr = _communicate(process, request, time_left)
            while process.poll() is None and (seconds := time_left()) > 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(None if seconds == math.inf else seconds)
        finally:
            if (status := process.poll()) is None:
                os.killpg(process.pid, signal.SIGKILL)
    limit = request.max_output
    return status, bytes(stdout[:limit]), bytes(stderr[:limit]), max(len(stdout), len(stderr)) > limit


def _timer(seconds: float | None) -> Callable[[], float]:
    """Tells how many of the seconds are left. Those in which the sandbox stood still for a question do not count."""
    session = current()

    def now() -> float:
        return time.monotonic() - (session.seconds_asking() if session else 0)

    if seconds is None:
        return lambda: math.inf
    until = now() + seconds
    return lambda: until - now()


def _communicate(process: Any, request: Execute, time_left: Callable[[], float]) -> list[bytearray]:
    """Unlike `Popen.communicate`, it keeps little more than the limit, and returns when the command itself ends."""
    outputs = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    unsent, waiting = memoryview(request.stdin), {process.stdin.fileno(), *outputs}
    os.set_blocking(process.stdin.fileno(), False)
    poller = select.poll()
    for descriptor in waiting:
        poller.register(descriptor, select.POLLIN if descriptor in outputs else select.POLLOUT)
    while waiting and time_left() > 0:
        has_ended = process.poll() is not None
        for descriptor, _ in poller.poll(0 if has_ended else _SECONDS_BETWEEN_LOOKS * 1000):
            if descriptor in outputs:
                more: object = os.read(descriptor, 16 * _CHUNK)  # All that a pipe can hold.
                if isinstance(more, bytes) and len(outputs[descriptor]) <= request.max_output:
                    outputs[descriptor] += more
            else:
                try:
                    more = unsent = unsent[os.write(descriptor, unsent[:_CHUNK]) :]
                except BrokenPipeError:
                    more = None
            if not more:
                waiting.remove(descriptor)
                poller.unregister(descriptor)
                if descriptor not in outputs:
                    process.stdin.close()
        if has_ended:
            break
    return list(outputs.values())

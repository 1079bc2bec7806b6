"""Runs a command for `Interpreter.exec`. The policy judges it as if the code had started it."""

import contextlib
import math
import os
import select
import time
from typing import Any

from pinfold._python.callers import call_as_program
from pinfold._workers.wire.interpreter import Execute

_CHUNK = 65536
_SECONDS_BETWEEN_LOOKS = 0.05  # At whether the command has ended while a child of its own keeps the pipes open.


def execute(request: Execute) -> tuple[int | None, bytes, bytes, bool]:
    import signal
    import subprocess

    until = math.inf if request.seconds is None else time.monotonic() + request.seconds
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
            stdout, stderr = _communicate(process, request, until)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(None if until == math.inf else max(0, until - time.monotonic()))
        finally:
            if (status := process.poll()) is None:
                os.killpg(process.pid, signal.SIGKILL)
    limit = request.max_output
    return status, bytes(stdout[:limit]), bytes(stderr[:limit]), max(len(stdout), len(stderr)) > limit


def _communicate(process: Any, request: Execute, until: float) -> list[bytearray]:
    """Unlike `Popen.communicate`, it keeps little more than the limit, and returns when the command itself ends."""
    outputs = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    unsent, waiting = memoryview(request.stdin), {process.stdin.fileno(), *outputs}
    os.set_blocking(process.stdin.fileno(), False)
    poller = select.poll()
    for descriptor in waiting:
        poller.register(descriptor, select.POLLIN if descriptor in outputs else select.POLLOUT)
    while waiting and time.monotonic() < until:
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

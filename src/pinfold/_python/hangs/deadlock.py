"""Ends a program that can only wait, because a refusal has ended the thread that it waits for.

Plain Python prints the traceback of a thread and carries on, and often the program does well without that thread. So
nothing is ended unless every thread stays in a wait that has no timeout, and that only another thread could end.
"""

import _thread
import os
import sys
import time

from pinfold._errors import printable
from pinfold._python import callers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_INTERVAL, _SAMPLES = 0.25, 8
# Each waits for another thread, unless its variable `timeout` holds a positive number.
_WAITS = (
    "threading.Condition.wait threading.Thread.join threading.Thread._wait_for_tstate_lock threading._shutdown "
    "concurrent.futures.thread._worker multiprocessing.pool.worker multiprocessing.pool.Pool._handle_tasks "
    "multiprocessing.pool.Pool._handle_results"
).split()
_watching: set[int] = set()  # Processes, since a fork copies this set but not the thread.


def watch(ended_thread: str) -> None:
    if os.getpid() not in _watching:
        _watching.add(os.getpid())
        _thread.start_new_thread(_watch, (ended_thread,))


def _watch(ended_thread: str) -> None:
    before, unchanged = None, 0
    while unchanged < _SAMPLES:
        time.sleep(_INTERVAL)
        waits = {ident: _wait_of(frame) for ident, frame in sys._current_frames().items()}
        del waits[_thread.get_ident()]
        unchanged = unchanged + 1 if all(waits.values()) and waits == before else 0
        before = waits
    message = f"pinfold: the refusal above ended '{ended_thread}', and all other threads would wait for ever"
    try:
        print(printable(message), file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)


def _wait_of(frame: "FrameType") -> "FrameType | None":
    """The frame itself, which tells this wait from the next, or None if the thread may go on by itself."""
    function = callers.function_of(frame)
    if function == "selectors._PollLikeSelector.select" and frame.f_back and frame.f_back.f_back:
        # A pool's own thread, which waits for its workers to end. Only those of a thread pool are in this process.
        variables = frame.f_back.f_back.f_locals
        return frame if variables.get("sentinels") and len(variables["sentinels"]) == 1 else None
    timeout = frame.f_locals.get("timeout") if function in _WAITS else 1
    return frame if timeout is None or timeout < 0 else None

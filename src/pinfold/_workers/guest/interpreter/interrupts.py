"""Stops the code when its time is up: the main thread by a signal, and then the threads that it left at work."""

import _signal as signal  # `signal` wraps each value in an enum, slowly.
import _thread
import contextlib
import sys
import time
import types
from collections.abc import Iterator

from pinfold._python import callers

_SECONDS_TO_STOP = 1.0
_SECONDS_TO_WATCH = 0.05
_IDLE_CPU_SECONDS = 0.0005  # In that time, of all other threads together.

are_wanted = False
_main_thread = 0


def listen() -> None:
    global _main_thread
    _main_thread = _thread.get_ident()
    signal.signal(signal.SIGINT, _interrupt)


def _interrupt(*_: object) -> None:
    """A signal that comes at a bad moment is dropped: the caller sends several."""
    if are_wanted:
        raise KeyboardInterrupt


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """For an exchange of messages, which could not be taken up again."""
    global are_wanted
    if _thread.get_ident() != _main_thread:
        yield
        return
    before, are_wanted = are_wanted, False
    try:
        yield
    finally:
        are_wanted = before


def other_threads() -> set[int]:
    return sys._current_frames().keys() - {_main_thread} if _thread._count() else set()


def stop_threads(earlier: set[int]) -> bool:
    """Raise SystemExit in the threads that run the code's functions, and say whether all is quiet then.

    Threads from earlier runs are spared unless something stays busy. A pool's idle threads are always spared.
    """
    until = time.monotonic() + _SECONDS_TO_STOP
    spared = {_main_thread, *earlier}
    while other_threads():
        import ctypes

        for thread, frame in sys._current_frames().items():
            if thread not in spared and _is_in_program(frame):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
        before = time.process_time() - time.thread_time()
        time.sleep(_SECONDS_TO_WATCH)
        if time.process_time() - time.thread_time() - before < _IDLE_CPU_SECONDS:
            break
        if time.monotonic() > until:
            return False
        if time.monotonic() > until - _SECONDS_TO_STOP / 2:
            spared = {_main_thread}
    return True


def _is_in_program(frame: types.FrameType | None) -> bool:
    while frame and not callers.is_program(frame):
        frame = frame.f_back
    return frame is not None

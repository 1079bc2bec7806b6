"""Stops every confined thread, so that none can write to the terminal, read the answer, or use uncounted time.

SIGSTOP would not do: a program can set a timer that sends it SIGCONT, and parents see the stop and act on it. A thread
that ptrace has interrupted stays still whatever signal comes, and nobody else is told. The tracer is a thread of its
own, because a thread in a trapped call cannot be detached, and the end of a tracer lets all of its tracees go.

The sandboxes of isolated packages and those without rights have supervisors of their own, which run on and may start a
process at any time. So the tracer keeps looking during the question. None of those processes has the terminal.
"""

import _signal
import _thread
import contextlib
import os
import time

from pinfold._errors import SandBoxError
from pinfold._os.linux import procfs
from pinfold._os.linux.raw import syscall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from pinfold._os.supervisor.confined_tree import ConfinedTree

_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_SECONDS_TO_STOP, _PAUSE, _SECONDS_BETWEEN_LOOKS = 5, 0.0005, 0.05
_DEAD: tuple[list[bytes], ...] = ([], [b"Z"], [b"X"])


@contextlib.contextmanager
def frozen(tree: "ConfinedTree") -> "Iterator[None]":
    """Raises SandBoxError, with all running again, unless every thread could be stopped."""
    stopped, released = _thread.allocate_lock(), _thread.allocate_lock()
    tracer, failure = 0, "the sandbox could not be stopped for a question"

    def trace() -> None:
        nonlocal tracer, failure
        known: set[int] = set()
        try:
            tracer = _thread.get_native_id()
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            _stop_all(tree, known)
            failure = ""
        except OSError as error:
            failure += f" (ptrace: {error.strerror})"
        finally:
            stopped.release()
        while not released.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
            _stop_if_possible([*tree.members_with_rightless(), *tree.of_packages()], known)

    stopped.acquire()
    released.acquire()
    try:
        _thread.start_new_thread(trace, ())
    except RuntimeError as error:
        raise SandBoxError(f"{failure} ({error})") from None
    try:
        stopped.acquire()
        if failure:
            raise SandBoxError(failure)
        yield
    finally:
        released.release()
        while os.path.exists(f"/proc/self/task/{tracer}"):  # Until then, our `waitpid` would report its tracees.
            time.sleep(_PAUSE)


def _stop_all(tree: "ConfinedTree", known: set[int]) -> None:
    """A thread may start another before it stops, so this goes on until two listings in a row bring nothing new."""
    deadline = time.monotonic() + _SECONDS_TO_STOP
    quiet_listings = 0
    _stop_if_possible(tree.of_packages(), known)
    while quiet_listings < 2:
        threads = _threads_of(tree.members_with_rightless())
        for thread in threads - known:
            _interrupt(thread)
        # An interrupted thread that sleeps in the kernel stops before it runs any more of its own code.
        is_quiet = threads <= known and not any(procfs.stat(thread)[:1] == [b"R"] for thread in threads)
        known |= threads
        quiet_listings = quiet_listings + 1 if is_quiet else 0
        if not is_quiet:
            if time.monotonic() > deadline:
                raise TimeoutError(0, "new threads kept appearing")
            time.sleep(_PAUSE)


def _stop_if_possible(processes: list[int], known: set[int]) -> None:
    """A package's gateway, for one, lets nobody trace it."""
    for thread in _threads_of(processes) - known:
        known.add(thread)
        with contextlib.suppress(OSError):
            _interrupt(thread)


def _threads_of(processes: list[int]) -> set[int]:
    """A process that has gone since it was listed counts too, as it may have left a child."""
    return {*processes, *(int(name) for pid in processes for name in procfs.listdir(f"/proc/{pid}/task"))}


def _interrupt(thread: int) -> None:
    try:
        syscall("ptrace", _PTRACE_SEIZE, thread, 0, 0)
        syscall("ptrace", _PTRACE_INTERRUPT, thread, 0, 0)
    except OSError:
        if procfs.stat(thread)[:1] not in _DEAD:
            raise

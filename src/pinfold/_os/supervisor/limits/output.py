"""Carries the program's output to the real streams, up to `limit-output`.

Threads do this, because the reader may stop reading, and the supervisor must go on.
"""

import _thread
import os
import select

from pinfold._os.supervisor.waiting import is_ready

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.child.last_steps import Recipe


class Output:
    def __init__(self, limit: int, recipe: "Recipe") -> None:
        self._room = limit
        self._counting = _thread.allocate_lock()
        self._routes = []
        self._for_terminal: set[int] = set()  # The open pipes that lead to a terminal.
        self._in_hand: set[int] = set()  # Those from which a chunk is on its way.
        # One pipe where both streams go to one place, which keeps their order.
        for streams in [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]:
            source, end = os.pipe()
            os.set_blocking(source, False)
            recipe.redirections |= dict.fromkeys(streams, end)
            self._routes.append((source, os.dup(streams[0]), _thread.allocate_lock()))
            if os.isatty(streams[0]):
                self._for_terminal.add(source)

    def start(self, on_excess: "Callable[[], None]") -> None:
        for route in self._routes:
            route[2].acquire()
            _thread.start_new_thread(self._carry, (*route, on_excess))

    def finish(self, patiently: bool) -> bool:
        """Waits for what is still in the pipes. Returns whether the limit was passed."""
        for _, _, running in self._routes:
            running.acquire(timeout=-1 if patiently else 1)
        return self._room < 0

    def is_due_on_terminal(self) -> bool:
        """Whether some of what the program has written is still to appear there."""
        with self._counting:
            return any(source in self._in_hand or is_ready(source, select.POLLIN) for source in self._for_terminal)

    def _carry(self, source: int, target: int, running: _thread.LockType, on_excess: "Callable[[], None]") -> None:
        try:
            while self._room >= 0 and select.select([source], [], [])[0]:
                with self._counting:
                    try:
                        chunk = os.read(source, 65536)
                    except BlockingIOError:  # The program has opened the pipe anew, and read from it.
                        continue
                    if not chunk:
                        break
                    self._in_hand.add(source)
                    allowed, self._room = chunk[: max(self._room, 0)], self._room - len(chunk)
                if self._room < 0:
                    on_excess()
                while allowed:
                    select.select([], [target], [])
                    allowed = allowed[os.write(target, allowed) :]
                self._in_hand.discard(source)
        except OSError:
            os.close(source)  # The program now gets the broken pipe that we got.
        finally:
            with self._counting:
                self._for_terminal.discard(source)
            os.close(target)
            running.release()

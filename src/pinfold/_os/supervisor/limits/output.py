"""Carries the program's output to the real streams, up to `limit-output`.

Threads do this, because the reader may stop reading, and the supervisor must go on.
"""

import _thread
import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.child.last_steps import Recipe


class Output:
    def __init__(self, limit: int, recipe: "Recipe") -> None:
        self._room = limit
        self._counting = _thread.allocate_lock()
        self._routes = []
        # One pipe where both streams go to one place, which keeps their order.
        for streams in [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]:
            source, end = os.pipe()
            recipe.redirections |= dict.fromkeys(streams, end)
            self._routes.append((source, os.dup(streams[0]), _thread.allocate_lock()))

    def start(self, on_excess: "Callable[[], None]") -> None:
        for route in self._routes:
            route[2].acquire()
            _thread.start_new_thread(self._carry, (*route, on_excess))

    def finish(self, patiently: bool) -> bool:
        """Waits for what is still in the pipes. Returns whether the limit was passed."""
        for _, _, running in self._routes:
            running.acquire(timeout=-1 if patiently else 1)
        return self._room < 0

    def _carry(self, source: int, target: int, running: _thread.LockType, on_excess: "Callable[[], None]") -> None:
        try:
            while self._room >= 0 and (chunk := os.read(source, 65536)):
                with self._counting:
                    allowed, self._room = chunk[: max(self._room, 0)], self._room - len(chunk)
                if self._room < 0:
                    on_excess()
                while allowed:
                    select.select([], [target], [])
                    allowed = allowed[os.write(target, allowed) :]
        except OSError:
            os.close(source)  # The program now gets the broken pipe that we got.
        finally:
            os.close(target)
            running.release()

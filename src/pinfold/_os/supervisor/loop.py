"""The supervisor's event loop. Nothing on it may block: it also keeps the limits."""

import os
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.job import Outcome


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callable[[int], object]] = {}
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._wake_up, self.wake_up_end = os.pipe()
        os.set_blocking(self.wake_up_end, False)
        self._handed_over: list[Callable[[], None]] = []
        self.on_signal: Callable[[bytes], None] = lambda numbers: None
        self.outcome: Outcome | None = None
        self.at_close: list[Callable[[], None]] = []  # Run once the last confined process has gone.
        self.watch(self._wake_up, self._woken)

    def watch(self, descriptor: int, callback: "Callable[[int], object]", events: int = select.POLLIN) -> None:
        self._watchers[descriptor] = callback
        self._poll.register(descriptor, events)

    def forget(self, descriptor: int) -> None:
        if self._watchers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def later(self, seconds: float, callback: "Callable[[], None]") -> None:
        self._timers.append((time.monotonic() + seconds, callback))
        self._timers.sort(key=lambda timer: timer[0])

    def put_off(self, seconds: float) -> None:
        """Every timer, for a time that does not count."""
        self._timers[:] = [(due + seconds, callback) for due, callback in self._timers]

    def from_thread(self, callback: "Callable[[], None]") -> None:
        self._handed_over.append(callback)
        try:
            os.write(self.wake_up_end, b"\0")
        except BlockingIOError:
            pass  # It is awake already.

    def end(self, outcome: "Outcome") -> None:
        """The first reason to end the run stands."""
        self.outcome = self.outcome or outcome

    def run(self) -> None:
        while self.outcome is None:
            self.step()

    def close(self, default: "Outcome") -> "Outcome":
        self.end(default)
        for action in self.at_close:
            action()
        return self.outcome or default

    def step(self) -> None:
        wait = min(max(self._timers[0][0] - time.monotonic(), 0), 3600) * 1000 if self._timers else None
        # An earlier callback may close a descriptor, and its number may be reused for another watcher.
        ready = [(descriptor, self._watchers[descriptor], events) for descriptor, events in self._poll.poll(wait)]
        for descriptor, callback, events in ready:
            if self._watchers.get(descriptor) is callback:
                callback(events)
        if self._timers:
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                self._timers.pop(0)[1]()

    def _woken(self, events: int) -> None:
        self.on_signal(os.read(self._wake_up, 4096))
        while self._handed_over:
            self._handed_over.pop(0)()

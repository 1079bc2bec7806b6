"""Fills sets and dicts within a budget of CPU time: keys that are chosen to collide would take quadratic time."""

import time
from collections.abc import Sequence
from typing import Any

from pinfold._workers.wire.format import Malformed

KEYS_BETWEEN_CHECKS = 32
_SECONDS, _SECONDS_PER_KEY = 1.0, 5e-6


class Tables:
    """The budget of one message."""

    def __init__(self) -> None:
        self._seconds = _SECONDS

    def fill(self, table: Any, entries: Sequence[object]) -> Any:
        for start in range(0, len(entries), KEYS_BETWEEN_CHECKS):
            batch = entries[start : start + KEYS_BETWEEN_CHECKS]
            before = time.thread_time()
            table.update(batch)
            self._seconds += _SECONDS_PER_KEY * len(batch) - (time.thread_time() - before)
            if self._seconds < 0:
                raise Malformed("keys that were chosen to collide")
        return table

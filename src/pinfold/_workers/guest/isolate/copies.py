"""Notices that a package has changed its copy of an argument, which plain Python's caller would have seen.

Each copy is compared after its call. A package may also keep an object and change it later, as a parser does with its
target. So the latest few objects are compared again after 1, 2, 4 and more operations, which keeps the cost low.
"""

import collections
import contextlib
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from pinfold._workers.wire.fingerprint import Walk, instance_data, is_simple

_MAX_WATCHED = 8
_WITH_CACHES = frozenset({*sys.stdlib_module_names, "numpy", "pandas", "pinfold"})  # Their attributes prove nothing.


class Copy(NamedTuple):
    value: Any  # After its call, a weak reference.
    before: bytes
    theirs: set[int]  # The ids of the package's own objects that came with it.
    operation: int = 0


def copies_among(arguments: Iterable[object], theirs: set[int]) -> list[Copy]:
    mutable = (each for each in arguments if not (is_simple(each) or id(each) in theirs))
    return [Copy(each, before, theirs) for each in mutable if (before := _Walk(theirs).fingerprint(each))]


class Watcher:
    def __init__(self) -> None:
        self._kept: collections.deque[Copy] = collections.deque(maxlen=_MAX_WATCHED)
        self._reported: set[str] = set()
        self._operation = 0

    def changed(self, copies: list[Copy]) -> list[str]:
        """After an operation that received `copies`: the names of the changed ones' classes, each only once."""
        self._operation += 1
        due = [each for each in self._kept if (self._operation - each.operation).bit_count() == 1]
        found = []
        for value, before, theirs, _ in (*copies, *(each._replace(value=each.value()) for each in due)):
            name = type(value).__name__
            if value is not None and name not in self._reported and _Walk(theirs).fingerprint(value) != before:
                self._reported.add(name)
                found.append(name)
        for each in copies:
            with contextlib.suppress(TypeError):  # A list or a dict.
                self._kept.append(each._replace(value=weakref.ref(each.value), operation=self._operation))
        return found


class _Walk(Walk):
    def __init__(self, theirs: set[int]) -> None:
        super().__init__("", deep=False)
        self._theirs = theirs

    def content(self, value: Any) -> bytes | memoryview | None:
        if id(value) in self._theirs:
            return None
        plain = super().content(value)
        if plain is not None or isinstance(value, type) or str(type(value).__module__).split(".")[0] in _WITH_CACHES:
            return plain
        return self.digest(instance_data(value))

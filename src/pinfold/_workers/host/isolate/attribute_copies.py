"""Notices that the caller has changed a list, dict or set that it read from a package's object.

The read gave a copy, so `environment.globals["who"] = "me"` leaves the package's own dict as it was. Each copy is
compared before the next few operations on the package, which is when the change would have mattered.
"""

import collections
import operator
from typing import NamedTuple

_OPERATIONS_WATCHED = 4
_MEMBERS_COMPARED = 256
_CONTAINERS = (dict, list, set, collections.deque)


class _Copy(NamedTuple):
    what: str
    value: object
    members: list[object]
    read_at: int


class AttributeCopies:
    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._operation = 0

    def watch(self, what: str, value: object) -> None:
        if isinstance(value, _CONTAINERS):
            self._copies.append(_Copy(what, value, _members(value), self._operation))

    def take_changed(self, arguments: tuple[object, ...]) -> list[str]:
        """Before an operation. A copy among its arguments is on its way back, and is not lost."""
        self._operation += 1
        if not self._copies:
            return []
        copies, self._copies, changed = self._copies, [], []
        for copy in copies:
            if any(argument is copy.value for argument in arguments):
                continue
            members = _members(copy.value)
            if len(members) != len(copy.members) or not all(map(operator.is_, members, copy.members)):
                changed.append(copy.what)
            elif self._operation - copy.read_at < _OPERATIONS_WATCHED:
                self._copies.append(copy)
        return changed


def _members(value: object) -> list[object]:
    """The first and the last ones, also of the containers in it. Comparing their identities runs no code of theirs."""
    found = [value]
    for current in found:
        if isinstance(current, _CONTAINERS) and len(found) < _MEMBERS_COMPARED:
            members = [*current, *current.values()] if isinstance(current, dict) else list(current)
            found += members if len(members) <= 2 * _MEMBERS_COMPARED else _both_ends(members)
    return found


def _both_ends(members: list[object]) -> list[object]:
    return members[:_MEMBERS_COMPARED] + members[-_MEMBERS_COMPARED:]

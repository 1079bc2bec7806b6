"""Keeps the application's secrets from entering the sandbox by accident, inside an object that it hands in.

Plain data is what the application chose to send. Any other object takes along all that it refers to: a
`requests.Response` holds its request, and that holds the token. So such an object gets a warning, and its pickle is
searched for the values of the secret-looking environment variables that the policy does not forward.
"""

import base64
import collections
import dataclasses
import enum
import os
import urllib.parse
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pinfold._policy import Policy
from pinfold._policy.review.risks import holds_secret
from pinfold._workers.wire.encode import type_name
from pinfold._workers.wire.error_description import outline
from pinfold._workers.wire.error_rebuilding import Description
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.values.kinds import find_kind

_SHORTEST_SECRET = 8  # A shorter value, such as "true", would be found by chance.
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


def classes_in(value: object) -> tuple[type | None, bool]:
    """The class of some part that is not data, and whether any part is a record such as a dataclass."""
    pending: list[Any] = [value]
    seen: dict[int, object] = {}
    has_records = False
    while pending:
        item = pending.pop()
        cls = type(item)
        if cls in _ATOMS or id(item) in seen:
            continue
        if cls is dict and _ATOMS.issuperset(map(type, (*item, *item.values()))):  # Most rows of most tables.
            continue
        seen[id(item)] = item
        found = (_items_of(item), False) if cls in _CONTAINERS else _look_into(item)
        if found is None:
            return cls, has_records
        parts, is_record = found
        has_records |= is_record
        if not _ATOMS.issuperset(map(type, parts)):
            pending += parts
    return None, has_records


def _items_of(item: Any) -> Collection[object]:
    return [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, _CONTAINERS) else ()


def _look_into(item: Any) -> tuple[Collection[object], bool] | None:
    """What it holds, and whether it is a record. None if it is not data."""
    cls = type(item)
    if isinstance(item, enum.Enum):
        return (), True
    name, kind = next(((name, kind) for name in map(type_name, cls.__mro__) if (kind := find_kind(name))), ("", None))
    if name in ("numpy.ndarray", "numpy.generic"):
        return item.__array__().ravel().tolist() if item.dtype.hasobject else (), False
    if kind and name.startswith("pandas."):
        try:
            return [*kind.split(item), getattr(item, "attrs", None)], False
        except Unsendable:  # It has a column that cannot be taken apart, so its pickle must be searched.
            return (), True
    if name == type_name(cls) and not isinstance(item, dict):  # A date, a path or the like.
        return (), False
    is_subclass_of_data = kind or isinstance(item, (*_CONTAINERS, float))
    if is_subclass_of_data or dataclasses.is_dataclass(cls) or hasattr(cls, "__pydantic_fields__"):
        return [*_items_of(item), object.__getstate__(item)], True  # Unlike `vars`, the state has the slots too.
    return None


def withheld_secrets(policy: Policy) -> dict[str, str]:
    host = dict(os.environ)
    forwarded = set(policy.environment(host).values())
    return {
        name: value
        for name, value in host.items()
        if holds_secret(name, policy) and len(value) >= _SHORTEST_SECRET and value not in forwarded
    }


def find_secret(policy: Policy, pickled: Iterable[bytes | memoryview]) -> str | None:
    """The name of a withheld environment variable whose value is in the pickle."""
    secrets = withheld_secrets(policy)
    for data in map(bytes, pickled if secrets else ()):
        for name, value in secrets.items():
            if any(form in data for form in _forms(value)):
                return name
    return None


def redact(policy: Policy, text: str) -> str:
    for name, value in withheld_secrets(policy).items():
        for form in _forms(value):
            text = text.replace(os.fsdecode(form), f"[the value of {name}]")
    return text


def redacted_outline(policy: Policy, error: BaseException) -> Description:
    """Its traceback and attributes may hold secrets, so they stay here. A URL in its message may hold one too."""
    return outline(error, lambda message: redact(policy, message))


def _forms(value: str) -> Iterator[bytes]:
    """As it is, in a URL, and at each possible offset in the base64 of Basic authentication."""
    data = os.fsencode(value)
    yield data
    yield urllib.parse.quote_plus(data).encode()
    for start in range(3):
        whole_groups = (len(data) - start) // 3 * 3
        yield base64.b64encode(data[start : start + whole_groups])

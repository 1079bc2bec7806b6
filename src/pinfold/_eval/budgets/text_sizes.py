"""The size of text before it is made: padding, format widths, and containers that share their parts."""

import builtins
import re
from array import array
from collections import deque
from types import SimpleNamespace
from typing import Any

from pinfold._eval.budgets.budget import SMALL, allocate, current, reserve

_NUMBER = re.compile(r"\d+")
_PERCENT = re.compile(r"%[-#0 +]*(\*|\d*)\.?(\*|\d*)")
_PERCENT_WITH_KEYS = re.compile(r"[%)][-#0 +]*(\*|\d*)\.?(\*|\d*)")
_SCALARS = frozenset([int, float, bool, complex, type(None)])
_CONTAINERS: tuple[Any, ...] = (list, tuple, set, frozenset, deque, type({}.values()), type({}.items()))
_MAPPINGS: tuple[Any, ...] = (dict, vars(builtins).get("frozendict", dict))  # The second is new in Python 3.15.
_CONTAINERS += (*_MAPPINGS, SimpleNamespace)
_ITEM_SIZES: dict[Any, int] = {str: 1, bytes: 1, bytearray: 1, list: 8, tuple: 8, deque: 8, array: 8}


def size_of(value: Any) -> int:
    """The bytes that a copy of a sequence takes, or 0 for anything else. A subclass's `__len__` is not believed."""
    kind = type(value)
    if kind is array:
        return int(len(value) * value.itemsize)
    if kind in _ITEM_SIZES:
        return len(value) * _ITEM_SIZES[kind]
    if kind not in _SCALARS:
        for base, item_size in _ITEM_SIZES.items():
            if issubclass(kind, base):
                return int(base.__len__(value)) * item_size
    return 0


def text_size(value: Any, known: dict[int, int] | None = None) -> int:
    """A lower bound on the length of `str(value)`, in time linear in the number of distinct parts."""
    kind = type(value)
    if kind in _SCALARS:
        return value.bit_length() // 4 + 1 if kind is int else 3
    if issubclass(kind, (str, bytes, bytearray, array)):
        return size_of(value)
    base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    if base is None and not issubclass(kind, BaseException):
        return 1
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = 1  # What a cycle prints is short.
        if base in _MAPPINGS:
            parts = [*base.keys(value), *base.values(value)]
        elif base is SimpleNamespace:
            parts = [vars(value)]
        else:
            parts = list(base.__iter__(value) if base else value.args)
        if len(known) % 64 == 0 or len(parts) > SMALL:
            current().check()
        if set(map(type, parts)) <= _SCALARS:
            known[id(value)] = 3 * len(parts) + 2
        else:
            known[id(value)] = sum([text_size(part, known) + 2 for part in parts])
    return known[id(value)]


def priced_for_text(value: Any) -> Any:
    """Return the value, once there is room for its text."""
    kind = type(value)
    if kind in _SCALARS or (kind is str and len(value) <= SMALL):
        return value
    reserve(text_size(value))
    return value


def width_of(specification: Any) -> int:
    """The most padding and digits that a format specification can ask for."""
    if not isinstance(specification, str):
        return 0
    return sum(int(digits.lstrip("0")[:18] or 0) for digits in _NUMBER.findall(specification))


def checked_specification(specification: str) -> str:
    reserve(width_of(specification))
    return specification


def guarded_format(value: object, specification: str = "", /) -> str:
    return allocate(width_of(specification), format, priced_for_text(value), specification)


def percent_size(template: Any, values: Any) -> int:
    """A bound on the length of `template % values`."""
    text = template if isinstance(template, str) else str(template, "latin-1")
    keyed = "%(" in text
    widths = [width for pair in (_PERCENT_WITH_KEYS if keyed else _PERCENT).findall(text) for width in pair if width]
    size = len(text) + width_of(" ".join(widths))
    if "*" in widths and isinstance(values, tuple):
        size += sum(abs(each) for each in values if isinstance(each, int))
    if keyed and isinstance(values, dict):
        return size + sum(text.count(f"%({key})") * text_size(each) for key, each in dict.items(values))
    return size + text_size(values)

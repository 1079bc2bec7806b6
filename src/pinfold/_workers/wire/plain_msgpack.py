"""Reads a message's body without msgspec, which an interpreter other than Pinfold's own may lack.

It takes what msgspec is told to take: a list of integers and a list of atoms, and nothing nested.
"""

from struct import Struct
from typing import Any

from pinfold._workers.wire.format import MAX_VALUES, Malformed

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + index: Struct(">" + code) for index, code in enumerate("fdBHIQbhiq")}
_TEXT_SIZES = {0xD9 + index: Struct(">" + code) for index, code in enumerate("BHI")}
_LIST_SIZES = {0xDC + index: Struct(">" + code) for index, code in enumerate("HI")}


def unpack(body: memoryview) -> tuple[list[int], list[Any]]:
    if body[0] != 0x92:
        raise Malformed("a body that is not a pair")
    steps, at = _read_list(body, 1, 2 * MAX_VALUES + 2)
    atoms, at = _read_list(body, at, MAX_VALUES + 1)
    if at != len(body) or not {int}.issuperset(map(type, steps)):
        raise Malformed("a body of an unknown form")
    return steps, atoms


def _read_list(body: memoryview, at: int, most: int) -> tuple[list[Any], int]:
    tag, at = body[at], at + 1
    if tag in _LIST_SIZES:
        (count,), at = _LIST_SIZES[tag].unpack_from(body, at), at + _LIST_SIZES[tag].size
    else:
        count = tag - 0x90 if 0x90 <= tag <= 0x9F else most + 1
    if count > most:
        raise Malformed("no list, or too long a one")
    items: list[Any] = []
    for _ in range(count):
        tag, at = body[at], at + 1
        if tag in _NUMBERS:
            items += _NUMBERS[tag].unpack_from(body, at)
            at += _NUMBERS[tag].size
        elif tag in _TEXT_SIZES or 0xA0 <= tag <= 0xBF:
            size = tag - 0xA0
            if tag in _TEXT_SIZES:
                (size,), at = _TEXT_SIZES[tag].unpack_from(body, at), at + _TEXT_SIZES[tag].size
            items.append(str(body[at : at + size], "utf-8"))
            at += size  # If that is past the end, the next read or the last check fails.
        elif tag in _CONSTANTS:
            items.append(_CONSTANTS[tag])
        elif not 0x80 <= tag < 0xE0:
            items.append(tag if tag < 0x80 else tag - 0x100)
        else:
            raise Malformed("a value that is not an atom")
    return items, at

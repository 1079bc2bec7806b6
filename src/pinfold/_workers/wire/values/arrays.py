"""numpy arrays and scalars. Only dtypes without pointers are ever laid over a worker's bytes."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pinfold._workers.wire.format import Malformed, Unsendable
from pinfold._workers.wire.values.kind import Kind

Array = np.ndarray[Any, Any]

_PLAIN_DTYPE = re.compile(r"[<>|]([biufcSU][1-9]\d{0,8}|[mM]8(\[\d{0,9}[A-Za-z]{1,2}\])?)")
_MAX_DIMENSIONS = 32


def is_plain(array: Array) -> bool:
    return _PLAIN_DTYPE.fullmatch(array.dtype.str) is not None


def contents(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def extent(shape: Sequence[Any]) -> int:
    """How many items or empty rows there are: an array of shape (10**12, 0) is small, but its `tolist()` is not."""
    if len(shape) > _MAX_DIMENSIONS or not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise Malformed("an array with an impossible shape")
    return math.prod(length or 1 for length in shape)


def build(dtype: object, shape: Sequence[int], data: memoryview | bytearray) -> Array:
    if not isinstance(dtype, str) or not _PLAIN_DTYPE.fullmatch(dtype) or re.search(r"\[0", dtype):
        raise Malformed("an array of an unknown dtype")
    array: Array = np.frombuffer(data, dtype).reshape(shape)
    if array.dtype.kind == "U" and np.frombuffer(data, dtype[0] + "u4").max(initial=0) > sys.maxunicode:
        raise Malformed("an array of text that is not Unicode")
    return array


def _split_other(array: Array) -> tuple[object, ...]:
    if type(array) not in (np.ndarray, np.recarray):
        if type(array).__name__ == "MaskedArray":
            raise Unsendable("a masked array cannot leave the sandbox: return its .data and .mask instead")
        raise Unsendable(f"a {type(array).__name__} cannot leave the sandbox: return numpy.array(value) instead")
    if array.dtype.names:
        return array.shape, {name: np.asarray(array[name]) for name in array.dtype.names}
    return array.shape, array.reshape(-1).tolist()


def _build_other(shape: tuple[int, ...], items: list[object] | dict[str, Array]) -> Array:
    if isinstance(items, list):
        return np.fromiter(items, object, len(items)).reshape(shape)
    if not items or not all(
        type(field) is np.ndarray and field.shape[: len(shape)] == shape for field in items.values()
    ):
        raise Malformed("a structured array whose fields do not fit")
    if not all(type(name) is str for name in items):
        raise Malformed("a structured array with a field that has no name")
    array = np.empty(shape, [(name, field.dtype, field.shape[len(shape) :]) for name, field in items.items()])
    for name, field in items.items():
        array[name] = field
    return array


def _cost_of_other(shape: tuple[int, ...], items: list[object] | dict[str, Array]) -> int:
    copied = sum(field.nbytes for field in items.values()) if isinstance(items, dict) else 0
    return 256 + 8 * extent(shape) + copied


def _split_dtype(dtype: Any) -> tuple[Array]:
    """As an empty array, so that only the dtypes which an array may have are ever made."""
    return (np.empty(0, dtype),)


KINDS = {
    "numpy.dtype": Kind(_split_dtype, (np.ndarray,), lambda array: array.dtype),
    "numpy.ndarray": Kind(_split_other, (tuple, (list, dict)), _build_other, _cost_of_other),  # Objects or fields.
    "numpy.generic": Kind(lambda value: (np.array([value]),), (np.ndarray,), lambda array: array.reshape(())[()]),
}

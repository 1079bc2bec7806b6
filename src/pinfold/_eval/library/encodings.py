"""Stand-ins for the modules that work on bytes."""

import operator
from collections.abc import Callable
from typing import Any

from pinfold._eval.budgets.budget import allocate, current, reserve
from pinfold._eval.budgets.iterators import metered
from pinfold._eval.budgets.operators import count_of
from pinfold._eval.budgets.text_sizes import size_of
from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.classes import checked_class
from pinfold._eval.runtime.module_allowlist import EXPORTS

_CHUNK = 1 << 20


def _length(data: Any) -> int:
    try:
        return size_of(data) or memoryview(data).nbytes
    except TypeError:
        return 0  # The function itself says what is wrong.


def _slow(function: Any, seconds_per_byte: float) -> Callable[..., Any]:
    """For a function that cannot be interrupted, and whose time grows with its data."""

    def guarded(*args: Any, **options: Any) -> Any:
        size = sum(map(_length, (*args, *options.values())))
        current().expect_seconds(size * seconds_per_byte, f"{function.__name__} of {size:,} bytes takes too long")
        return function(*args, **options)

    return guarded


def base64_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import base64

    in_python = [name for name in EXPORTS["base64"] if ("85" in name or "32" in name) and hasattr(base64, name)]
    return {name: _slow(getattr(base64, name), 2e-7) for name in in_python}


def hmac_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import hashlib
    import hmac

    def checked(digest: Any) -> Any:
        if type(digest) is not str and not any(digest is getattr(hashlib, name) for name in EXPORTS["hashlib"]):
            raise refusal("digestmod", "it must be a name or a function of hashlib")  # It would choose a block size.
        return digest

    def price(key: Any, msg: Any = None, digestmod: Any = "") -> int:
        checked(digestmod)
        return 0

    return {
        "HMAC": checked_class(hmac.HMAC, price),
        "digest": lambda key, msg, digest: hmac.digest(key, msg, checked(digest)),
        "new": lambda key, msg=None, digestmod="": hmac.new(key, msg, checked(digestmod)),
    }


def secrets_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import secrets

    def token(function: Any) -> Callable[..., Any]:
        return lambda nbytes=None: allocate(3 * count_of(nbytes), function, nbytes)

    tokens = {name: token(getattr(secrets, name)) for name in ("token_bytes", "token_hex", "token_urlsafe")}
    return {
        **tokens,
        "randbelow": lambda exclusive_upper_bound: secrets.randbelow(operator.index(exclusive_upper_bound)),
    }


def struct_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import struct

    def priced(function: Any, bytes_per_byte: int) -> Callable[..., Any]:
        def guarded(format: Any, /, *args: Any, **options: Any) -> Any:
            reserve(bytes_per_byte * struct.calcsize(format))
            return function(format, *args, **options)

        return guarded

    iter_unpack = priced(struct.iter_unpack, 8)
    return {
        "iter_unpack": lambda format, buffer, /: metered(iter_unpack(format, buffer)),
        "pack": priced(struct.pack, 1),
        "unpack": priced(struct.unpack, 8),
        "unpack_from": priced(struct.unpack_from, 8),
    }


def zlib_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import zlib

    def decompress(data: Any, /, wbits: Any = zlib.MAX_WBITS, bufsize: Any = zlib.DEF_BUF_SIZE) -> bytes:
        """A first pass keeps nothing, and finds the size."""
        reader, rest, size, wbits = zlib.decompressobj(wbits), data, 0, count_of(wbits)
        while part := reader.decompress(rest, _CHUNK):
            size, rest = size + len(part), reader.unconsumed_tail
            reserve(size)
        return zlib.decompress(data, wbits)

    return {"compress": _slow(zlib.compress, 2e-7), "decompress": decompress}

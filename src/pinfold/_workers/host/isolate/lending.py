"""What the application lends to a package for one call: callbacks, open files and buffers."""

import functools
import inspect
import io
import itertools
from collections.abc import Callable
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._workers.wire.fingerprint import ATOMS
from pinfold._workers.wire.format import MAX_SIZE
from pinfold._workers.wire.isolate import FILE_METHODS, FILE_PIECE, BufferOf, FileOf, FunctionOf

_numbers = itertools.count()  # No name is used twice, so a package that keeps one cannot reach a later call's.


class Loans:
    def __init__(self) -> None:
        self.offered: dict[str, Callable[..., object]] = {}
        self._buffers: list[Any] = []

    def lend(self, value: Any, *, may_write_back: bool) -> tuple[Any, ...] | None:
        """What to send in place of `value`, or None if it is to be copied."""
        if type(value) in (io.BytesIO, io.StringIO):
            self._buffers += [value] if may_write_back else []
            return BufferOf(value.getvalue(), value.tell(), _newline_of(value))
        if isinstance(value, type):
            return None
        name = str(next(_numbers))
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            self.offered[name] = value
            return FunctionOf(name)
        if _is_file(value):
            return self._lend_file(name, value)
        if callable(value):
            self.offered[name] = value
            return FunctionOf(name)
        return None

    def _lend_file(self, name: str, file: Any) -> FileOf:
        for method in FILE_METHODS:
            self.offered[f"{name}.{method}"] = functools.partial(_use_file, file, method)
        readable, writable, seekable = (
            bool(getattr(file, question)() if _can(file, question) else _can(file, method))
            for question, method in (("readable", "read"), ("writable", "write"), ("seekable", "seek"))
        )
        shown = {key: found for key in ("name", "mode", "encoding") if type(found := getattr(file, key, 0)) is str}
        return FileOf(
            name, isinstance(file, io.TextIOBase) or "encoding" in shown, (readable, writable, seekable), shown
        )

    def write_back(self, states: list[object]) -> None:
        for buffer, state in zip(self._buffers, states, strict=False):
            match state:
                case (content, int(position)) if 0 <= position <= MAX_SIZE and (
                    content is None or type(content) is (bytes if type(buffer) is io.BytesIO else str)
                ):
                    if isinstance(content, str):  # `write` would translate its newlines a second time.
                        buffer.__setstate__((content, _newline_of(buffer), 0, None))
                    elif content is not None:
                        buffer.seek(0)
                        buffer.truncate()
                        buffer.write(content)
                    buffer.seek(position)
                case _:
                    raise SandBoxProtocolError("the sandbox sent an invalid buffer")


def _newline_of(buffer: Any) -> str | None:
    """The argument that a `StringIO` was made with. It shows that only to pickle."""
    return buffer.__getstate__()[1] if hasattr(buffer, "newlines") else None


def would_be_lent(value: object) -> bool:
    return _is_file(value) or (callable(value) and not isinstance(value, type))


def _is_file(value: object) -> bool:
    """`read` or `write` alone proves nothing: those of ElementTree, ZipFile and ConfigParser take a path."""
    return isinstance(value, io.IOBase) or (_can(value, "tell") and (_can(value, "read") or _can(value, "write")))


def members_of(value: object) -> set[int]:
    """The ids of what it holds in built-in containers. Only those are lent: an object is copied whole."""
    seen: set[int] = set()
    pending = [value]
    for current in pending:
        if id(current) not in seen:
            seen.add(id(current))
            if isinstance(current, list | tuple | set | frozenset | dict):
                items = current.values() if isinstance(current, dict) else current
                pending += [item for item in items if type(item) not in ATOMS]
    return seen


def _can(value: object, method: str) -> bool:
    return callable(getattr(value, method, None))


def _use_file(file: Any, method: str, /, *args: object) -> object:
    if not {*map(type, args)} <= {int, str, bytes}:
        raise TypeError(f"{method}() takes a number, text or bytes")
    if method in ("read", "readline"):
        (size,) = args
        if not (isinstance(size, int) and 0 <= size <= FILE_PIECE):
            raise ValueError(f"{method}() takes a size of at most {FILE_PIECE:,}")
    return None if method == "flush" and not _can(file, method) else getattr(file, method)(*args)

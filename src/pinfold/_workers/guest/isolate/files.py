"""What a package gets in place of the application's files and buffers."""

import io
import sys
from collections.abc import Callable
from typing import Any

from pinfold._errors import SandBoxError
from pinfold._workers.wire.isolate import FILE_PIECE


class _RemoteFile:
    """Asks the application for each step. It has no descriptor, and closing it does not close the real file."""

    def __init__(
        self, call: Callable[..., Any], abilities: tuple[bool, bool, bool], attributes: dict[str, str]
    ) -> None:
        self._call = call
        self._abilities = abilities
        vars(self).update(attributes)

    def readable(self) -> bool:
        return self._abilities[0]

    def writable(self) -> bool:
        return self._abilities[1]

    def seekable(self) -> bool:
        return self._abilities[2]

    def read(self, size: int | None = -1, /) -> Any:
        return self._in_pieces("read", size)

    def readline(self, size: int | None = -1, /) -> Any:
        return self._in_pieces("readline", size)

    def _in_pieces(self, method: str, size: int | None) -> Any:
        is_to_the_end = size is None or size < 0
        left, pieces = sys.maxsize if is_to_the_end else size or 0, []
        while True:
            pieces.append(piece := self._call(method, min(left, FILE_PIECE)))
            left -= len(piece or "")
            # A raw file may return less than was asked for before its end.
            wants_more = len(piece or "") == FILE_PIECE or (method == "read" and piece and is_to_the_end)
            if not (left and wants_more) or (method == "readline" and piece[-1:] in ("\n", b"\n")):
                return piece if len(pieces) == 1 else pieces[0][:0].join(filter(None, pieces))

    def write(self, data: Any, /) -> Any:
        return self._call("write", data if isinstance(data, str) else bytes(data))

    def seek(self, offset: int, whence: int = 0, /) -> Any:
        return self._call("seek", offset, whence)

    def tell(self) -> Any:
        return self._call("tell")

    def flush(self) -> None:
        if self.writable():
            self._call("flush")

    def close(self) -> None:
        pass


class BinaryFile(_RemoteFile, io.BufferedIOBase):
    read1 = _RemoteFile.read


class TextFile(_RemoteFile, io.TextIOBase):
    encoding = ""


class _Buffer:
    """What is written during the call goes back to the application. A later write could only be lost."""

    is_connected = True

    def _check(self) -> None:
        if not self.is_connected:
            raise SandBoxError("a buffer can be written only during the call that it was passed to")

    def write(self, data: Any, /) -> Any:
        self._check()
        return super().write(data)  # type: ignore[misc]

    def writelines(self, lines: Any, /) -> None:
        for line in lines:
            self.write(line)

    def truncate(self, size: int | None = None, /) -> Any:
        self._check()
        return super().truncate(size)  # type: ignore[misc]

    def close(self) -> None:
        pass


class BytesBuffer(_Buffer, io.BytesIO):
    pass


class TextBuffer(_Buffer, io.StringIO):
    pass

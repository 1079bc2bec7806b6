"""What a package gets in place of the application's files and buffers."""

import io
from collections.abc import Callable
from typing import Any

from pinfold._errors import SandBoxError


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
        return self._call("read", -1 if size is None else size)

    def readline(self, size: int | None = -1, /) -> Any:
        return self._call("readline", -1 if size is None else size)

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

"""The standard streams of a worker, which are put back after each run so that no run spoils the next."""

import contextlib
import fcntl
import io
import os
import sys
from typing import Any

_FIRST_SPARE = 200  # Out of the way of code that picks descriptors' numbers itself.


class _Buffer(io.BufferedWriter):
    def close(self) -> None:
        """A logging handler or a progress bar from an earlier run may still hold this stream."""
        self.flush()

    def seekable(self) -> bool:
        return False

    def write_at_once(self, data: Any) -> int:
        count = super().write(data)
        self.flush()
        return count


class Streams:
    def __init__(self) -> None:
        self._streams = {1: _open(1), 2: _open(2)}
        self._is_immediate = False
        self._spares: dict[int, tuple[int, int]] = {}  # For 1 and 2, a copy of the descriptor and its inode.
        self.adopt_descriptors()
        self.repair()

    def adopt_descriptors(self) -> None:
        for number in (1, 2):
            lowest = min(_FIRST_SPARE, os.sysconf("SC_OPEN_MAX") // 2)
            self._spares[number] = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, lowest), os.fstat(number).st_ino

    def close_spares(self) -> None:
        for spare, inode in self._spares.values():
            with contextlib.suppress(OSError):
                if os.fstat(spare).st_ino == inode:
                    os.close(spare)

    def pass_on_at_once(self, is_immediate: bool) -> None:
        if is_immediate != self._is_immediate:
            self._is_immediate = is_immediate
            for stream in self._streams.values():
                stream.reconfigure(write_through=is_immediate)
                vars(stream.buffer).pop("write", None)
                if is_immediate:
                    stream.buffer.write = stream.buffer.write_at_once

    def repair(self) -> None:
        names = vars(sys)
        for number, name in ((1, "stdout"), (2, "stderr")):
            if names.get(name) is not self._streams[number]:
                with contextlib.suppress(Exception):
                    names[name].flush()
                names[name] = None  # If this was its last reference, it may close the descriptor now.
            spare, inode = self._spares[number]
            try:
                if os.fstat(spare).st_ino == inode:
                    os.dup2(spare, number)
                self._streams[number].flush()
            except ValueError:  # The code took it apart with `detach`.
                self._streams[number], self._is_immediate = _open(number), False
            except OSError:
                pass  # The code has closed the spare too.
            names[name] = names[f"__{name}__"] = self._streams[number]
        if names.get("stdin") is not sys.__stdin__ or sys.stdin.closed:  # `exit()` closes it.
            names["stdin"] = names["__stdin__"] = io.TextIOWrapper(io.BytesIO(), "utf-8")


def _open(number: int) -> Any:
    buffer = _Buffer(io.FileIO(number, "w", closefd=False))
    return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)  # A crash loses no line.


def _unbuffer_native_output() -> None:
    """C's stdout would hold text back until the process ends, as it is a pipe. `ctypes` is too slow to import."""
    with contextlib.suppress(ImportError, OSError):
        c: Any = __import__("_ctypes")
        pointer = type(c._SimpleCData)("pointer", (c._SimpleCData,), {"_type_": "P"})
        libc = c.dlopen(None)
        stdout = pointer.from_address(c.dlsym(libc, "__stdoutp" if sys.platform == "darwin" else "stdout"))
        c.call_function(c.dlsym(libc, "setbuf"), (stdout, None))


_unbuffer_native_output()

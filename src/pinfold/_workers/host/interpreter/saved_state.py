"""The file of `Interpreter.save`. The application writes and checks its header, and never looks into the rest.

16 bytes   "pinfold state\\n", padded with zeros
 4 bytes   the version of this format, little-endian
32 bytes   the Python that wrote it, such as "cpython-311", padded with zeros: functions are saved as bytecode
 8 bytes   the size of the rest
32 bytes   the SHA-256 of the rest. It shows damage, not forgery: only a sandbox ever unpickles the rest
the rest   a pickle, as `guest/interpreter/saved_state.py` makes it
"""

import contextlib
import errno
import hashlib
import os
import struct
import sys
from collections.abc import Callable, Iterator

from pinfold._errors import SandBoxError, SandBoxProtocolError, printable
from pinfold._facts.links import MAX_LINKS
from pinfold._workers.host.interpreter.workspace import directory
from pinfold._workers.host.interpreter.workspace.directory import Workspace
from pinfold._workers.host.interpreter.workspace.files import Path

VERSION = 1
MAX_SIZE = 4 * 2**30
_MAGIC = b"pinfold state\n\0\0"
_HEADER = struct.Struct("<16sI32sQ32s")
_PYTHON = str(sys.implementation.cache_tag).encode()
_PIECE = 2**20


@contextlib.contextmanager
def writing(path: Path, workspaces: list[Workspace]) -> Iterator[Callable[[object], None]]:
    """Gives a function that takes the pieces. The file is replaced only if the block ends well and all were written."""
    digest, failures = hashlib.sha256(), []
    with _parent_of(path, workspaces) as (parent, name), directory.replacing(parent, name, 0o600) as descriptor:
        with open(descriptor, "wb", closefd=False) as file:

            def write(piece: object) -> None:
                try:
                    if not isinstance(piece, bytes):
                        raise SandBoxProtocolError("the sandbox sent an invalid piece of its state")
                    if file.tell() + len(piece) > MAX_SIZE:
                        raise SandBoxError(f"the variables take more than {MAX_SIZE:,} bytes, and cannot be saved")
                    digest.update(piece)
                    file.write(piece)
                except (OSError, SandBoxError) as error:
                    failures.append(error)
                    raise

            file.seek(_HEADER.size)
            yield write
            if failures:  # The sandbox did not own up to it.
                raise failures[0]
            size = file.tell() - _HEADER.size
            file.seek(0)
            file.write(_HEADER.pack(_MAGIC, VERSION, _PYTHON, size, digest.digest()))
        os.fsync(descriptor)


@contextlib.contextmanager
def reading(path: Path, workspaces: list[Workspace]) -> Iterator[Callable[[int], bytes]]:
    """Checks the whole file, and gives a function that returns the next piece."""
    with (
        _parent_of(path, workspaces) as (parent, name),
        directory.open_file(parent, name) as (descriptor, status),
        open(descriptor, "rb", closefd=False) as file,
    ):
        if cause := _fault(file.read, status.st_size):
            raise SandBoxError(f"cannot load {os.fspath(path)!r}: {cause}")
        file.seek(_HEADER.size)
        yield lambda size: file.read(max(0, min(size, _PIECE)))


def _fault(read: Callable[[int], bytes], file_size: int) -> str:
    header = read(_HEADER.size)
    if not header.startswith(_MAGIC):
        return "it is not a file that Interpreter.save wrote" if header else "it is empty"
    if len(header) < _HEADER.size:
        return "it is damaged: it ends within its header"
    _, version, python, size, checksum = _HEADER.unpack(header)
    if version != VERSION:
        return f"its format has version {version}, and this Pinfold reads version {VERSION}"
    if size != file_size - _HEADER.size or size > MAX_SIZE:
        return f"it is damaged: it has {file_size:,} bytes, and should have {size + _HEADER.size:,}"
    digest = hashlib.sha256()
    for _ in range(0, size, _PIECE):
        digest.update(read(_PIECE))
    if digest.digest() != checksum:
        return "it is damaged: its checksum does not match"
    if (python := python.rstrip(b"\0")) != _PYTHON:
        return f"it was saved by {printable(python.decode('latin-1'))}, and this Python is {_PYTHON.decode()}"
    return ""


@contextlib.contextmanager
def _parent_of(path: Path, workspaces: list[Workspace]) -> Iterator[tuple[int, str]]:
    """The application's own links are followed, up to a workspace. There the code could have made one."""
    reached, names, links = "/", os.path.join(os.getcwd(), path).split("/"), 0
    while names:
        step = os.path.normpath(os.path.join(reached, names.pop(0)))
        if os.path.islink(step):
            if (links := links + 1) > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(path))
            reached, names = "/", os.path.join(reached, os.readlink(step)).split("/") + names
            continue
        reached = step
        for workspace in workspaces:
            if reached == workspace.path and names[:1] != [".."]:
                with workspace.parent_of("/".join(names)) as found:
                    yield found
                return
    parent, name = os.path.split(reached)
    try:
        with directory.open_directory(None, parent) as descriptor:
            yield descriptor, name
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None

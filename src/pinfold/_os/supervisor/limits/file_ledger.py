"""Keeps account of the space that a run adds to file systems, without ever walking a tree.

Under `limit-disk` or `limit-memory` the supervisor performs every call that makes or removes a name, and every open
for writing. So it sees each name come and go, and charges or credits it on the spot. Writes are not trapped, but a
file can grow only while it is open for writing. The ledger holds on to each such file, and measures it at every count.

It lets a file go once the kernel grants a lease on it, which proves that nobody has it open for writing. That also
covers a descriptor which is mapped, or on its way through a socket, and which /proc would not show.

A file counts with its length if that is more than its blocks, since a mapping can fill a hole at any time. What a run
removes is credited, down to zero.
"""

import errno
import fcntl
import os
import resource
import stat

from pinfold._os.linux import procfs
from pinfold._os.linux.raw import address_of, open_without_links, syscall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

ENTRY_BYTES = 4096  # For each name, so that empty files count too.
_MAX_HELD, _HELD_BETWEEN_SETTLINGS = 8192, 128
_MEMORY_FILE_SYSTEMS = (0x01021994, 0x858458F6)  # TMPFS_MAGIC and RAMFS_MAGIC


class _Held:
    __slots__ = ("descriptor", "size")

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor  # O_PATH, so that it does not count as open.
        self.size = size  # As last charged.


class FileLedger:
    def __init__(self, members: "Callable[[], list[int]]") -> None:
        self.added = 0
        self.added_in_memory = 0  # The part of it that is on a tmpfs.
        self._members = members
        self._held: dict[tuple[int, int], _Held] = {}
        self._is_memory: dict[int, bool] = {}
        self._next_settling = _HELD_BETWEEN_SETTLINGS
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._max_held = min(_MAX_HELD, most // 2)

    @property
    def is_full(self) -> bool:
        return len(self._held) >= self._max_held

    def around(self, paths: "tuple[str, ...]", change: "Callable[[], T]") -> "T":
        """Carries out a change to these resolved names, and charges what came of it."""
        if len(self._held) >= self._next_settling:
            self.settle()
        names = list({*paths, *map(os.path.dirname, paths)})
        before = [self._measure(name, is_new=False) for name in names]
        try:
            return change()
        finally:
            for name, (old_device, old) in zip(names, before, strict=True):
                device, new = self._measure(name, is_new=True)
                self.charge(device if new else old_device, new - old)

    def hold(self, descriptor: int, *, is_new: bool) -> None:
        """Follows the size of a file from now on, if it is a regular one."""
        facts = os.fstat(descriptor)
        if facts.st_dev not in self._is_memory:
            self._is_memory[facts.st_dev] = _is_in_memory(descriptor)
        if stat.S_ISREG(facts.st_mode) and (facts.st_dev, facts.st_ino) not in self._held:
            copy = os.open(f"/proc/self/fd/{descriptor}", os.O_PATH)
            self._held[facts.st_dev, facts.st_ino] = _Held(copy, 0 if is_new else _size(facts))

    def charge(self, device: int, amount: int) -> None:
        self.added = max(self.added + amount, 0)
        if self._is_memory.get(device):
            self.added_in_memory = max(self.added_in_memory + amount, 0)

    def settle(self) -> None:
        """Charges what the held files have grown by, and lets go of those that can grow no more."""
        shown: set[tuple[int, int]] | None = None
        for identity, held in list(self._held.items()):
            try:
                is_finished = _finish(held.descriptor)
            except OSError:  # Another user's file, or a file system without leases.
                shown = self._open_in_proc() if shown is None else shown
                is_finished = identity not in shown
            size = 0 if is_finished and _is_removed(held.descriptor) else _size(os.fstat(held.descriptor))
            self.charge(identity[0], size - held.size)
            held.size = size
            if is_finished:
                os.close(self._held.pop(identity).descriptor)
        self._next_settling = len(self._held) + _HELD_BETWEEN_SETTLINGS

    def restart(self) -> None:
        self.settle()
        self.added = self.added_in_memory = 0

    def _measure(self, path: str, *, is_new: bool) -> tuple[int, int]:
        """The device, and what the name costs apart from a regular file's content."""
        try:
            descriptor = open_without_links(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise
            return 0, 0
        try:
            self.hold(descriptor, is_new=is_new)
            facts = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return facts.st_dev, ENTRY_BYTES + (0 if stat.S_ISREG(facts.st_mode) else facts.st_blocks * 512)

    def _open_in_proc(self) -> set[tuple[int, int]]:
        found = set()
        for pid in self._members():
            for number in procfs.listdir(f"/proc/{pid}/fd"):
                try:
                    facts = os.stat(f"/proc/{pid}/fd/{number}")
                except OSError:
                    continue
                found.add((facts.st_dev, facts.st_ino))
        return found


def _size(facts: os.stat_result) -> int:
    return max(facts.st_size, facts.st_blocks * 512)


def _is_in_memory(descriptor: int) -> bool:
    facts = bytearray(120)  # struct statfs, which begins with the type.
    syscall("fstatfs", descriptor, address_of(facts))
    return int.from_bytes(facts[:4], "little") in _MEMORY_FILE_SYSTEMS


def _is_removed(held: int) -> bool:
    """Both signs, since some file systems count no links at all."""
    return not os.fstat(held).st_nlink and os.readlink(f"/proc/self/fd/{held}").endswith(" (deleted)")


def _finish(held: int) -> bool:
    """Whether nobody can write to the file. One without a name must not be open at all, and is then emptied."""
    name, facts, is_removed = f"/proc/self/fd/{held}", os.fstat(held), _is_removed(held)
    is_closed_to_us = not facts.st_mode & (stat.S_IWUSR if is_removed else stat.S_IRUSR)
    if is_closed_to_us:
        os.chmod(name, 0o600)
    try:
        descriptor = os.open(name, (os.O_WRONLY if is_removed else os.O_RDONLY) | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ETXTBSY, errno.EAGAIN):
            return False
        raise
    finally:
        if is_closed_to_us:
            os.chmod(name, stat.S_IMODE(facts.st_mode))
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK if is_removed else fcntl.F_RDLCK)
        if is_removed and _is_removed(held):
            os.ftruncate(descriptor, 0)  # An O_PATH descriptor of the program's would keep its blocks.
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True

"""Private pseudo-terminals. A program may make new ones and open those, and no other terminal of the host's.

Landlock cannot single out one file in /dev/pts before it exists, so it denies them all, and /dev/ptmx too. The
supervisor opens /dev/ptmx for the program, and notes which terminal that made. It keeps no open end, or the program's
`close` would not hang up. It keeps an O_PATH descriptor of the terminal's inode, and opens the terminal only through
that. The number may pass to somebody else's terminal once the program has closed it, but the inode never does.

A terminal's name goes when its master is closed, but its number stays taken until the other end is closed too, and
nothing tells us of that. The kernel gives out the lowest free number, though. So each new terminal shows that the
numbers below it are still taken, and those of them that we gave out and that have no name are counted too.
"""

import errno
import os
from fcntl import ioctl

from pinfold._errors import Denial
from pinfold._os.supervisor.files.paths import own_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.linux.notify import TrappedCall
    from pinfold._os.supervisor.judge import Judge

MAX_TERMINALS = 64  # The host has only kernel.pty.max of them, for all of its users.
_MULTIPLEXERS = ("/dev/ptmx", "/dev/pts/ptmx")
_TIOCGPTN = 0x80045430


class Terminals:
    def __init__(self, judge: "Judge") -> None:
        self._judge = judge
        self._inodes: dict[str, int] = {}
        self._numbers: set[int] = set()  # All that the program has had, unless another has been seen to have it since.

    def open(self, call: "TrappedCall", path: str, flags: int) -> int | None:
        """A descriptor for the program. None if the resolved path is not for us, and the file rules decide."""
        if path not in self._inodes and path not in _MULTIPLEXERS:
            return None
        for name, inode in list(self._inodes.items()):
            if not os.fstat(inode).st_nlink:
                os.close(self._inodes.pop(name))
        flags = flags & (os.O_WRONLY | os.O_RDWR | os.O_NONBLOCK | os.O_DIRECTORY) | os.O_NOCTTY
        if path in _MULTIPLEXERS:
            return self._make(call, flags)
        return os.open(own_name(self._inodes[path]), flags) if path in self._inodes else None

    def _make(self, call: "TrappedCall", flags: int) -> int:
        master = os.open("/dev/ptmx", flags)
        try:
            number = int.from_bytes(ioctl(master, _TIOCGPTN, bytes(4)), "little")
            if len(self._inodes) + self._count_hung_up(below=number) >= MAX_TERMINALS:
                reason = f"a sandbox may have {MAX_TERMINALS} pseudo-terminals at a time, which no rule changes"
                raise self._judge.refusal(call, Denial("write", "/dev/ptmx", reason), errno.ENOSPC)
            self._inodes[_name(number)] = os.open(_name(number), os.O_PATH | os.O_NOFOLLOW)
            self._numbers.add(number)
        except OSError:
            os.close(master)
            raise
        return master

    def _count_hung_up(self, below: int) -> int:
        closed = {number for number in self._numbers if number < below and _name(number) not in self._inodes}
        self._numbers -= {number for number in closed if os.path.exists(_name(number))}
        return len(closed & self._numbers)


def _name(number: int) -> str:
    return f"/dev/pts/{number}"

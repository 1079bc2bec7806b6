"""Borrows the controlling terminal from the job for the time of a question.

The job is the launcher's process group: the program, and whatever the shell started beside it, such as the `tee` of a
pipeline. Those others are not frozen, and the program can make them write. So the supervisor's own group takes the
foreground and sets TOSTOP. The kernel then stops the job if any of it touches the terminal, and we continue it
afterwards. If the shell sees that stop and takes the terminal, the question waits for `fg`, as it does after Ctrl-Z.

The supervisor's loop stands still meanwhile, so the signals that the launcher passes on are looked at here. Those of
job control are taken. Any other stays in the pipe for the loop, and ends the question.
"""

import _signal
import contextlib
import fcntl
import os
import select
import termios
import time

from pinfold._errors import SandBoxError
from pinfold._os.linux.raw import syscall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_STOPS_FOR_THE_TERMINAL = {_signal.SIGTTIN, _signal.SIGTTOU}
_JOB_CONTROL = {*_STOPS_FOR_THE_TERMINAL, _signal.SIGTSTP, _signal.SIGCONT, _signal.SIGWINCH}
_PAUSE = 0.02


class Ended(Exception):
    """The launcher has died, or has got a signal that is meant for the program."""


class Lost(Exception):
    """The shell has taken the terminal."""


class Foreground:
    def __init__(self, terminal: int, orders: int, job_group: int, launcher: int) -> None:
        """`terminal` does not block. `orders` brings a pair of bytes for each signal that the launcher gets."""
        self._terminal = terminal
        self._orders = orders
        self._job_group = job_group
        self._launcher = launcher
        self._modes: list[Any] = []  # The program's.
        self._signals: set[int] = set()

    @property
    def has_shell(self) -> bool:
        """Whether there is somebody to continue the job after a stop."""
        return self._job_group != os.getsid(0)

    @property
    def columns(self) -> int:
        return os.get_terminal_size(self._terminal).columns

    @contextlib.contextmanager
    def turn(self, deadline: float) -> "Iterator[None]":
        """Several runs may share the terminal. They lock their session, as /dev/tty is one file for all terminals."""
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # The session's leader is out of our sight.
                session = os.open(f"/proc/{os.getsid(0)}", os.O_RDONLY)
                undo.callback(os.close, session)
                while not _try_lock(session):
                    if time.monotonic() > deadline:
                        raise SandBoxError("another run kept the terminal")
                    self._signals.clear()
                    self._poll(0, time.monotonic() + _PAUSE)
                    if _signal.SIGTSTP in self._signals and _signal.SIGCONT not in self._signals:
                        os.kill(self._launcher, _signal.SIGSTOP)  # Ctrl-Z at the other's question.
            yield

    @contextlib.contextmanager
    def taken(self) -> "Iterator[None]":
        """SIGTTOU is blocked, so we may do this from outside the foreground."""
        self._require_job_in_front()
        self._signals.clear()
        self._modes = self._modes or termios.tcgetattr(self._terminal)
        size = os.get_terminal_size(self._terminal)
        os.tcsetpgrp(self._terminal, os.getpgrp())
        try:
            self._set_modes(0)
            termios.tcflow(self._terminal, termios.TCOOFF)  # TCOON undoes only this, which in turn replaces a Ctrl-S.
            termios.tcflow(self._terminal, termios.TCOON)
            yield
        finally:
            if self._is_ours():  # Otherwise the shell has set its own modes.
                termios.tcflush(self._terminal, termios.TCIFLUSH)
                termios.tcsetattr(self._terminal, termios.TCSANOW, self._modes)
                os.tcsetpgrp(self._terminal, self._job_group)
                with contextlib.suppress(Ended):
                    self._poll(0, time.monotonic())
                if self._signals & _STOPS_FOR_THE_TERMINAL:
                    self.signal_job(_signal.SIGCONT)
                if os.get_terminal_size(self._terminal) != size:  # The kernel has told only us.
                    self.signal_job(_signal.SIGWINCH)

    def stop_other_writers(self) -> None:
        self._set_modes(termios.TOSTOP)

    def signal_job(self, number: int) -> None:
        os.killpg(self._job_group, number)

    def suspend_job(self) -> None:
        """Returns when it has been continued. SIGCONT discards the frozen program's SIGTSTP."""
        self._signals.clear()
        self.signal_job(_signal.SIGTSTP)
        os.kill(self._launcher, _signal.SIGSTOP)
        while _signal.SIGCONT not in self._signals:
            self._poll(0, None)

    def await_job(self, deadline: float) -> None:
        """After `Lost`: returns when the shell has continued the job."""
        while os.tcgetpgrp(self._terminal) != self._job_group and _signal.SIGCONT not in self._signals:
            if time.monotonic() >= deadline:
                return
            self._poll(0, deadline)

    def read(self, deadline: float) -> bytes:
        """Empty if nothing has come by then."""
        while self._wait(select.POLLIN, deadline):
            with contextlib.suppress(BlockingIOError):  # A read that began before we took the terminal comes first.
                if data := os.read(self._terminal, 4096):
                    return data
                raise SandBoxError("the terminal has hung up")
        return b""

    def write(self, text: str, deadline: float) -> None:
        data = text.encode()
        while data and self._is_ours():
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(self._terminal, data) :]
            if data and not self._wait(select.POLLOUT, deadline):
                raise SandBoxError("the terminal takes no output")

    def _wait(self, event: int, deadline: float) -> bool:
        while True:
            is_ready = self._poll(event, deadline)
            if not self._is_ours():
                raise Lost
            if is_ready or time.monotonic() >= deadline:
                return is_ready

    def _poll(self, event: int, deadline: float | None) -> bool:
        """Whether the terminal is ready. It returns early for an order."""
        poll = select.poll()
        poll.register(self._orders, select.POLLIN)
        if event:
            poll.register(self._terminal, event)
        ready = dict(poll.poll(None if deadline is None else max(deadline - time.monotonic(), 0) * 1000))
        if self._orders in ready:
            orders = _peek(self._orders)
            if not orders or not _JOB_CONTROL.issuperset(orders[::2]):
                raise Ended
            self._signals.update(os.read(self._orders, len(orders))[::2])
        return self._terminal in ready

    def _is_ours(self) -> bool:
        return os.tcgetpgrp(self._terminal) == os.getpgrp()

    def _require_job_in_front(self) -> None:
        if os.tcgetpgrp(self._terminal) != self._job_group:
            raise SandBoxError("the run is not in the terminal's foreground")

    def _set_modes(self, local_modes: int) -> None:
        """Nothing is kept but the line's own settings. Each key comes to us as it is, Ctrl-C too."""
        _, _, control, _, *speeds, keys = self._modes
        keys = [b"\1" if index == termios.VMIN else b"\0" for index in range(len(keys))]
        modes = [0, termios.OPOST | termios.ONLCR, control | termios.CREAD, local_modes]
        termios.tcsetattr(self._terminal, termios.TCSANOW, [*modes, *speeds, keys])


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _peek(pipe: int) -> bytes:
    """What a readable pipe holds, without taking it out."""
    reading, writing = os.pipe()
    try:
        return os.read(reading, size) if (size := syscall("tee", pipe, writing, 512, 0)) else b""
    finally:
        os.close(reading)
        os.close(writing)

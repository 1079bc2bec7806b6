"""A pseudo-terminal for a command to run on."""

import fcntl
import os
import select
import termios
import time


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        self.screen = ""
        self._read_to = 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self.master)
        os.close(self.slave)

    def controlling(self, *streams):
        """Arguments for `Project.start` that make this the controlling terminal, and put it on `streams`."""
        take = {"preexec_fn": lambda: fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0)}
        return take | dict.fromkeys(streams or ("stdin", "stdout", "stderr"), self.slave)

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text, timeout=30):
        """Wait for `text` to appear after whatever was last expected."""
        deadline = time.monotonic() + timeout
        while (found := self.screen.find(text, self._read_to)) < 0:
            ready = select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready, f"{text!r} did not appear in:\n{self.screen}"
            self.screen += os.read(self.master, 4096).decode(errors="replace")
        self._read_to = found + len(text)

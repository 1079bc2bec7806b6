"""Forks workers at the application's command, and tells it how they ended."""

import _signal as signal  # `signal` wraps each value in an enum, slowly.
import contextlib
import errno
import os
import select
from _socket import AF_UNIX, SHUT_RDWR, SOCK_STREAM, socket
from os import setpgid  # In a template, before the guards wrap it.

from pinfold._workers.guest.link import Link
from pinfold._workers.wire.protocol import CHANNEL, REPLY, Command


def _reply(number: int) -> None:
    os.write(CHANNEL, REPLY.pack(number))


class ForkServer:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._running: dict[int, tuple[int, int]] = {}  # By the caller's number: the pid and the channel.
        self._statuses: dict[int, int] = {}
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> bool:
        """Returns True in each new worker, and False in the server when the caller has gone."""
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        poller.register(CHANNEL, select.POLLIN)
        while True:
            for descriptor, _ in poller.poll():
                if descriptor == self._woken:
                    os.read(self._woken, 4096)
                    for number in list(self._running):
                        self._reap(number, os.WNOHANG)
                    if os.getpid() == 1:
                        self._reap_orphans()
                    continue
                try:
                    command, number = self._link.receive_command()
                except (EOFError, ConnectionError):
                    return False
                if command == Command.FORK:
                    if self._fork(number, self._link.descriptors):
                        return True
                elif command == Command.END:
                    self._signal(number, signal.SIGKILL)
                    self._reap(number, 0)
                    _reply(self._statuses.pop(number, 0))
                else:
                    self._signal(number, signal.SIGINT)
                    _reply(0)

    def _fork(self, number: int, descriptors: list[int]) -> bool:
        if len(descriptors) < 3:  # The kernel drops those that there is no room for.
            _reply(errno.EMFILE)
            for descriptor in descriptors:
                os.close(descriptor)
            return False
        try:
            pid = os.fork()
        except OSError as error:
            _reply(error.errno or -1)
            os.close(descriptors[0])
        else:
            if pid == 0:
                self._become_worker(*descriptors)
                return True
            _reply(0)
            self._running[number] = pid, descriptors[0]
            with contextlib.suppress(OSError):
                setpgid(pid, 0)  # The supervisor need not look at a call with 0, which means a group of its own.
        os.close(descriptors[1])
        os.close(descriptors[2])
        return False

    def _become_worker(self, channel: int, stdout: int, stderr: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(channel, CHANNEL, False)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for descriptor in (channel, stdout, stderr, self._woken, self._wake):
            os.close(descriptor)
        for _, other in self._running.values():
            os.close(other)

    def _signal(self, number: int, which: int) -> None:
        """To the worker and the programs that it started."""
        if number in self._running:
            pid = self._running[number][0]
            try:
                os.killpg(pid, which)
            except OSError:
                os.kill(pid, which)
            else:
                if which == signal.SIGKILL:  # It may have left its group.
                    os.kill(pid, which)

    def _reap_orphans(self) -> None:
        """In a PID namespace the server is process 1, and inherits whatever a worker leaves behind."""
        numbers = {pid: number for number, (pid, _) in self._running.items()}
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in numbers:
                    self._reap(numbers.pop(ended.si_pid), 0)
                else:
                    os.waitpid(ended.si_pid, 0)

    def _reap(self, number: int, options: int) -> None:
        if number not in self._running:
            return
        pid, channel = self._running[number]
        ended, status = os.waitpid(pid, options)
        if ended:
            del self._running[number]
            self._statuses[number] = os.waitstatus_to_exitcode(status)
            with contextlib.suppress(OSError), contextlib.closing(socket(AF_UNIX, SOCK_STREAM, 0, channel)) as end:
                end.shutdown(SHUT_RDWR)  # The caller learns of it even if a child of the worker holds a copy.

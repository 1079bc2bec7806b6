"""The first process of a sandbox. It runs no code of the program's but preloaded modules, and forks the workers."""

import _signal as signal  # `signal` wraps each value in an enum, slowly.
import contextlib
import gc
import os
import select
import struct
import sys
import types
from _socket import AF_UNIX, CMSG_SPACE, SHUT_RDWR, SOCK_STREAM, socket

from pinfold._workers.guest import worker
from pinfold._workers.wire import failures, protocol

_CHANNEL = 3
_DESCRIPTORS = struct.Struct("3i")


def main() -> None:
    os.set_inheritable(_CHANNEL, False)
    link = worker.Link(_CHANNEL)
    verb, (path, preload), _ = link.receive()
    sys.path[:] = path
    sys.argv[:] = [""]
    sys.modules["__main__"] = types.ModuleType("__main__")
    future_worker = worker.Worker(link)
    try:
        for module in preload:
            __import__(module)
    except BaseException as error:
        link.send(protocol.ERROR, failures.describe(error))
        return
    link.send(protocol.RESULT, None)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # A collection in a worker would otherwise copy every page.
    if verb == "evaluate":
        _evaluate_for_ever(link)
    elif _Forker().serve():
        if verb == "fork evaluators":
            _evaluate_once(link)
        future_worker.serve()


def _evaluate_for_ever(link: worker.Link) -> None:
    """One worker after another, on the template's own channel: a caller that is confined cannot pass descriptors."""
    while pid := os.fork():
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            os._exit(status if status > 0 else 128 - status)
    _evaluate_once(link)


def _evaluate_once(link: worker.Link) -> None:
    from pinfold._workers.guest import evaluator

    try:
        evaluator.answer_one(link)
        os._exit(0)
    finally:
        os._exit(1)


def _reply(number: int) -> None:
    os.write(_CHANNEL, protocol.REPLY.pack(number))


class _Forker:
    def __init__(self) -> None:
        self._commands = socket(AF_UNIX, SOCK_STREAM, 0, _CHANNEL)
        self._running: dict[int, tuple[int, socket]] = {}  # By the caller's number: the pid and the channel.
        self._statuses: dict[int, int] = {}
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> bool:
        """Returns True in each new worker, and False in the template when the caller has gone."""
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        poller.register(_CHANNEL, select.POLLIN)
        while True:
            for descriptor, _ in poller.poll():
                if descriptor == self._woken:
                    os.read(self._woken, 4096)
                    for number in list(self._running):
                        self._reap(number, os.WNOHANG)
                    continue
                data, ancillary, *_ = self._commands.recvmsg(protocol.COMMAND.size, CMSG_SPACE(_DESCRIPTORS.size))
                if not data:
                    return False
                command, number = protocol.COMMAND.unpack(data)
                if command == protocol.FORK:
                    if self._fork(number, _DESCRIPTORS.unpack(ancillary[0][2])):
                        return True
                elif command == protocol.END:
                    self._signal(number, signal.SIGKILL)
                    self._reap(number, 0)
                    _reply(self._statuses.pop(number, 0))
                else:
                    self._signal(number, signal.SIGINT)
                    _reply(0)

    def _fork(self, number: int, descriptors: tuple[int, ...]) -> bool:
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
            self._running[number] = pid, socket(AF_UNIX, SOCK_STREAM, 0, descriptors[0])
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
        os.close(descriptors[1])
        os.close(descriptors[2])
        return False

    def _become_worker(self, channel: int, stdout: int, stderr: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._commands.detach()
        os.dup2(channel, _CHANNEL, False)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for descriptor in (channel, stdout, stderr, self._woken, self._wake):
            os.close(descriptor)
        for _, other in self._running.values():
            other.close()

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

    def _reap(self, number: int, options: int) -> None:
        if number not in self._running:
            return
        pid, channel = self._running[number]
        ended, status = os.waitpid(pid, options)
        if ended:
            del self._running[number]
            self._statuses[number] = os.waitstatus_to_exitcode(status)
            with contextlib.suppress(OSError):
                channel.shutdown(SHUT_RDWR)  # The caller learns of it even if a child of the worker holds a copy.
            channel.close()


if __name__ == "__main__":
    main()

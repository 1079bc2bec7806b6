"""A confined program's handle on a package's sandbox. `_os/launcher/packages.py` starts it, and says how."""

import contextlib
import marshal
import os
import socket
import sys
import weakref
from typing import Any

from pinfold._errors import Denial, SandBoxError
from pinfold._os import control
from pinfold._policy import Policy
from pinfold._workers.host.channel import Channel
from pinfold._workers.host.worker_sandbox import START_SECONDS, ForkServer, Process, WorkerSandbox

_MAX_MESSAGE = 65536
_SECONDS_TO_EXIT = 2
_sandboxes: "weakref.WeakSet[KeptSandbox]" = weakref.WeakSet()


class KeptSandbox(WorkerSandbox):
    """It has one worker and no fork server, and ends with that worker."""

    def __init__(self, run_directory: str, modules: str, policy: Policy) -> None:
        self.policy = policy
        self._limit_reached = None
        self._status: int | None = None
        self._keeper = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._keeper.settimeout(START_SECONDS)
        _sandboxes.add(self)
        try:
            address = os.open(f"{run_directory}/{control.PACKAGES}", os.O_PATH)  # Its path may be too long for one.
            try:
                self._keeper.connect(f"/proc/self/fd/{address}")
            finally:
                os.close(address)
            with contextlib.suppress(BrokenPipeError):  # It has refused us, and says why.
                self._keeper.send(os.fsencode(f"{modules}\0{sys.executable}"), socket.MSG_NOSIGNAL)
            channel, *pipes = self._await(control.FORKED)
            self._channel = Channel(socket.socket(fileno=channel), pipes)
            self._await(control.STARTED)
        except (OSError, ValueError, SandBoxError) as error:
            self.close()
            raise SandBoxError(f"cannot start the sandbox of the isolated package '{modules}': {error}") from None

    def _await(self, kind: str) -> list[int]:
        """Returns the descriptors that came with the message."""
        while True:
            try:
                data, descriptors, _, _ = socket.recv_fds(self._keeper, _MAX_MESSAGE, 3)
            except ConnectionResetError:  # It left an order unread. That is reported once, ahead of its last words.
                continue
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            message: Any = marshal.loads(data) if data else ("", None, None, "")
            if message[0] == control.ENDED:
                self._status, self._limit_reached = message[1], message[2] and Denial(*message[2])
            if message[0] == kind:
                return descriptors
            if message[0] in (control.ENDED, ""):
                raise SandBoxError(message[3] or "it has ended")

    def _order(self, order: bytes, answer: str) -> None:
        with contextlib.suppress(OSError):
            self._keeper.send(order, socket.MSG_NOSIGNAL)
        with contextlib.suppress(OSError, SandBoxError):  # The call will find that the sandbox is gone.
            self._await(answer)

    @property
    def is_open(self) -> bool:
        return self._keeper.fileno() >= 0

    def close(self) -> None:
        self._keeper.close()

    def fork(self, server: ForkServer | None = None) -> Process:
        return Process(ForkServer(self._channel), 0, self._channel)

    def restart_cpu_count(self) -> None:
        if self.policy.rule_for("limit-cpu"):
            self._order(control.RESTART_CPU_COUNT, control.DONE)

    def end(self, process: Process) -> int | None:
        if self.is_open and self._status is None:
            if process.channel.has_hung_up():  # It is about to exit, and an order would replace its status.
                self._keeper.settimeout(_SECONDS_TO_EXIT)
                with contextlib.suppress(OSError, SandBoxError):
                    self._await(control.ENDED)
                self._keeper.settimeout(START_SECONDS)
            if self._status is None:
                self._order(control.CLOSE, control.ENDED)
        self.close()
        return self._status

    def _lose(self) -> None:
        self.close()


def _let_go() -> None:
    """A forked copy of the program asks for sandboxes of its own."""
    for sandbox in list(_sandboxes):
        sandbox.close()
        if "_channel" in vars(sandbox):
            sandbox._channel.close()


os.register_at_fork(after_in_child=_let_go)

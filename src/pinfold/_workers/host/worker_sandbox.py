"""The application's handles on a sandbox and on the fork server in it.

A fork server shares its sandbox with hostile code, so it is asked but not believed. What must happen for certain is
done by the supervisor: it sweeps the sandbox when its last worker ends, and closes it if the server does not obey.
"""

import atexit
import contextlib
import itertools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from pinfold._errors import Denial, SandBoxCrashError, SandBoxError, SandBoxProtocolError, SandBoxTimeoutError
from pinfold._os.launcher.handle import Sandbox
from pinfold._os.launcher.template import Template
from pinfold._policy import Policy
from pinfold._workers.host.channel import Channel, Closed, socket_pair
from pinfold._workers.host.deadlines import Expired, deadline, uncancelled
from pinfold._workers.host.limits import limit_error, start_error
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.framing import frame_request
from pinfold._workers.wire.protocol import COMMAND, REPLY, Answer, Command, Setup

if TYPE_CHECKING:
    from socket import socket

    from pinfold._workers.host.questions import Decide, Questions

START_SECONDS = 60.0  # For starting, and for the imports before a first call.
CALLS = "pinfold._workers.guest.calls"  # The service that calls functions.
# What a worker loads on first use. A sandbox whose workers serve only once preloads it.
FOR_RESULTS = ("msgspec", "pinfold._workers.wire.values.kinds", "traceback")
_OBEY_SECONDS = 5.0
_OBEY_SECONDS_WHEN_ALONE = 1.0  # Then closing the sandbox harms no other call.

_sandboxes: "weakref.WeakSet[WorkerSandbox]" = weakref.WeakSet()


class ForkServerLost(SandBoxCrashError):
    """It happened before any request was sent, so another sandbox can be tried."""


class ForkServer:
    """The channel to a process that forks workers. Its sandbox's lock guards it."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._replies_due = 0

    def command(self, command: Command, number: int, seconds: float | None, descriptors: Sequence[int]) -> int:
        """The reply. Without `seconds` it is not awaited, and the next command skips it."""
        with uncancelled():
            self.channel.send([COMMAND.pack(command, number)], deadline(seconds or _OBEY_SECONDS), descriptors)
            self._replies_due += 1
            if seconds is None:
                return 0
            size, self._replies_due = self._replies_due * REPLY.size, 0
            return int(REPLY.unpack(self.channel.receive_bytes(size, deadline(seconds))[-REPLY.size :])[0])


class Process(NamedTuple):
    """A worker, as its sandbox knows it."""

    server: ForkServer
    number: int
    channel: Channel


class WorkerSandbox:
    def __init__(
        self,
        policy: Policy,
        service: str,
        *,
        preload: Sequence[str] = (),
        python_args: Sequence[str] = (),
        host_environment: Mapping[str, str] | None = None,
        path: Sequence[str] | None = None,
        may_import: bool = True,
        template: Template | None = None,
        decide: "Decide | None" = None,
    ) -> None:
        """Returns while the sandbox starts.

        `service` names the module that the workers run. `host_environment` replaces `os.environ` as what `env=` rules
        choose from. `path` replaces the application's `sys.path`. Without `may_import`, nothing on it becomes readable.
        `decide` is asked before the sandbox refuses something.
        """
        self.policy = policy
        self.preload = preload
        self.in_use: set[object] = set()  # The processes that the application needs. When none is left, all are killed.
        self.is_ours = True  # False in a forked copy of the application.
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._ahead: Process | None = None
        self._limit_reached: Denial | None = None
        path = [os.path.abspath(entry) for entry in (sys.path if path is None else path) if isinstance(entry, str)]
        # A sandbox that could not be forked from the template imports its modules for itself.
        modules = [*template.preload, *preload] if isinstance(template, Template) else list(preload)
        self._setup: Setup | None = Setup(service, path, modules)
        self.questions: Questions | None = None
        with _open_null_device() as nowhere, self._asking(decide) as questions:
            self.box = Sandbox(
                policy,
                python_args=python_args,
                import_roots=path if may_import else (),
                modules=modules,
                host_environment=host_environment,
                learn_file=policy.learn_file if policy.learning else None,
                template=template,
                questions=questions,
                stdout=nowhere.fileno(),  # The application's own may carry a protocol.
                stderr=None if os.get_inheritable(2) else nowhere.fileno(),
            )
        self.server = ForkServer(Channel(self.box.channel, questions=self.questions))
        self._close = weakref.finalize(self, self.box.close)
        self._close.atexit = False  # Pools end their workers first.
        _sandboxes.add(self)

    def _asking(self, decide: "Decide | None") -> "contextlib.AbstractContextManager[socket | None]":
        """The supervisor's end of the socket for questions."""
        if decide is None:
            return contextlib.nullcontext()
        from pinfold._workers.host.questions import Questions

        ours, theirs = socket_pair()
        self.questions = Questions(ours, decide)
        return theirs

    @property
    def is_open(self) -> bool:
        return self._close.alive

    def close(self) -> None:
        self._close()
        self._ahead = None

    def start(self) -> None:
        with self._lock, uncancelled():
            if self._setup is None:
                return
            setup, self._setup = self._setup, None
            try:
                self.box.wait_started()
                greet(self.server.channel, setup)
            except Closed:
                self._lose()
                if self._limit_reached:
                    raise limit_error(self._limit_reached) from None
                raise SandBoxCrashError("the sandbox ended while it was starting; its reason is on stderr") from None
            except BaseException:
                self.close()
                raise

    def fork(self, server: ForkServer | None = None) -> Process:
        if server is None and (ahead := self._ahead):
            self._ahead = None
            if self.is_open and not ahead.channel.has_hung_up():
                return ahead
            self.end(ahead)
        return self._fork(server or self.server, _OBEY_SECONDS)

    def fork_ahead(self) -> None:
        """Have the next worker made meanwhile, without waiting for it."""
        with contextlib.suppress(OSError, SandBoxError):  # `fork` will try again, and report it.
            self._ahead = self._fork(self.server, None)

    def _fork(self, server: ForkServer, seconds: float | None) -> Process:
        self.start()
        connection, far_end = socket_pair()
        pipes: list[int] = []  # For stdout and for stderr, our end and theirs.
        try:
            pipes += os.pipe()
            pipes += os.pipe()
            with self._lock:
                number = next(self._numbers)
                failure = self._command(server, Command.FORK, number, seconds, [far_end.fileno(), *pipes[1::2]])
                if failure is None:
                    raise ForkServerLost("the sandbox ended before the call could start")
                if failure:
                    raise start_error(self.policy, failure)
                self.in_use.add(number)
            ours, pipes = pipes[::2], pipes[1::2]
            return Process(server, number, Channel(connection, ours, self.questions))
        except BaseException:
            connection.close()
            raise
        finally:
            far_end.close()
            for pipe in pipes:
                os.close(pipe)

    def interrupt(self, process: Process) -> None:
        with self._lock:
            self._command(process.server, Command.INTERRUPT, process.number, _OBEY_SECONDS_WHEN_ALONE)

    def restart_cpu_count(self) -> None:
        if self.policy.rule_for("limit-cpu"):
            with contextlib.suppress(SandBoxError):  # The call will find that the sandbox is gone.
                self.box.restart_cpu_count()

    def has_strays(self) -> bool:
        """Whether the supervisor sees more processes than are in use."""
        if not self.in_use:  # It has just been swept.
            return False
        with self._lock, contextlib.suppress(OSError, SandBoxError):
            return self.box.count_processes() > len(self.in_use)
        return True

    def end(self, process: Process) -> int | None:
        """Kill a worker. Returns its exit status, or None if its fork server is lost."""
        if not self.is_open:
            return None
        with self._lock:
            self.in_use.discard(process.number)
            if self.in_use:
                return self._command(process.server, Command.END, process.number, _OBEY_SECONDS)
            try:
                self.box.sweep()
            except (OSError, SandBoxError):
                self._lose()
            return self._command(process.server, Command.END, process.number, _OBEY_SECONDS_WHEN_ALONE)

    def _command(
        self, server: ForkServer, command: Command, number: int, seconds: float | None, descriptors: Sequence[int] = ()
    ) -> int | None:
        """The reply, or None if the server is lost. The loss of the first one closes the sandbox."""
        if not self.is_open:
            return None
        try:
            return server.command(command, number, seconds, descriptors)
        except (OSError, ValueError, Closed, Expired, SandBoxProtocolError):
            if server is self.server:
                self._lose()
            server.channel.close()
            return None
        except BaseException:  # Such as Ctrl-C. The reply would be taken for that of the next command.
            self.close()
            raise

    def _lose(self) -> None:
        with contextlib.suppress(OSError, SandBoxError):
            if self.is_open and (outcome := self.box.outcome(0.2)):
                self._limit_reached = outcome.denial
        self.close()

    def explain_death(self, status: int | None) -> SandBoxCrashError:
        if status is None:
            self._lose()
        if status == -signal.SIGXFSZ and (rule := self.policy.rule_for("limit-file-size")):
            return limit_error(rule.refuse("limit", "file size"))
        if self._limit_reached:
            return limit_error(self._limit_reached)
        if status is None:
            return SandBoxCrashError("the sandbox ended during the call")
        if status >= 0:
            return SandBoxCrashError(f"the worker exited with status {status} during the call")
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        return SandBoxCrashError(f"the worker was killed by {name} during the call")


def _open_null_device() -> BinaryIO:
    """A daemon may have closed its standard streams. They are filled, so that no channel takes the number of one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    return open(descriptor, "wb")


def greet(channel: Channel, setup: Setup) -> None:
    """Send a sandbox its first request, and wait until it is ready."""
    try:
        channel.send(frame_request(setup), deadline(START_SECONDS))
        answer = channel.receive(deadline(START_SECONDS))
    except Expired:
        raise SandBoxTimeoutError(f"the sandbox did not start within {START_SECONDS:g} s") from None
    if answer.kind != Answer.RESULT:
        raise rebuild(answer.value)


@atexit.register
def _close_all() -> None:
    for sandbox in list(_sandboxes):
        sandbox.close()


def _let_go() -> None:
    """In a forked copy of the application. The sandboxes stay the parent's, and so do the threads that held locks."""
    for sandbox in list(_sandboxes):
        sandbox.is_ours, sandbox._lock = False, threading.Lock()
        sandbox.close()


os.register_at_fork(after_in_child=_let_go)

"""The application's handles on a template and its workers.

The template shares a sandbox with hostile code, so it is asked but not believed. What must happen for certain is done
by the supervisor: it sweeps the sandbox when its last worker ends, and closes it if the template does not obey.
"""

import atexit
import codecs
import contextlib
import itertools
import math
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from pinfold._errors import Denial, SandBoxCrashError, SandBoxError, SandBoxProtocolError, SandBoxTimeoutError
from pinfold._os.launcher.handle import Sandbox
from pinfold._policy import Policy
from pinfold._workers.host import logs
from pinfold._workers.host.channel import Channel, Closed, Expired, Message, cancellation, deadline
from pinfold._workers.host.limits import limit_error, timeout_error
from pinfold._workers.wire import failures, protocol
from pinfold._workers.wire.format import Unsendable
from pinfold._workers.wire.records import rebuild, return_hint
from pinfold._workers.wire.tables import Tables

START_SECONDS = 60.0  # For starting, and for the imports before a first call.
# What a worker loads on first use. A template whose workers serve only once preloads it.
FOR_RESULTS = ("msgspec", "pinfold._workers.wire.kinds", "traceback")
_OBEY_SECONDS = 5.0
_OBEY_SECONDS_WHEN_ALONE = 1.0  # Then closing the sandbox harms no other call.

_templates: "weakref.WeakSet[Template]" = weakref.WeakSet()


class TemplateLost(SandBoxCrashError):
    """It happened before any request was sent, so another template can be tried."""


class Template:
    def __init__(
        self,
        policy: Policy,
        *,
        preload: Sequence[str] = (),
        python_args: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        host: Mapping[str, str] | None = None,
        verb: str = "fork",
    ) -> None:
        """Returns while the sandbox starts. `host` replaces os.environ as the source of forwarded variables."""
        self.policy = policy
        self.preload = preload
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._workers: set[int] = set()
        self._ahead: tuple[int, Channel] | None = None
        self._replies_due = 0
        self._limit_reached: Denial | None = None
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._setup: protocol.Request | None = protocol.request(verb, (path, list(preload)))
        with open(os.devnull, "wb") as nowhere:  # The application's stdout may carry a protocol.
            self.box = Sandbox(
                policy,
                python_args=python_args,
                import_roots=path if verb == "fork" else (),
                modules=preload,
                environment=environment,
                host_environment=host,
                learn_file=policy.learn_file if policy.learning else None,
                stdout=nowhere.fileno(),
            )
        self.channel = Channel(self.box.channel)
        self._close = weakref.finalize(self, self.box.close)
        self._close.atexit = False  # Pools end their workers first.
        _templates.add(self)

    @property
    def is_open(self) -> bool:
        return self._close.alive

    @property
    def is_empty(self) -> bool:
        return not self._workers

    def close(self) -> None:
        self._close()
        self._ahead = None

    def start(self) -> None:
        with self._lock, _uncancelled():
            if self._setup is None:
                return
            setup, self._setup = self._setup, None
            try:
                self.box.wait_started()
                greet(self.channel, setup)
            except Closed:
                self._lose()
                if self._limit_reached:
                    raise limit_error(self._limit_reached) from None
                raise SandBoxCrashError("the sandbox ended while it was starting; its reason is on stderr") from None
            except BaseException:
                self.close()
                raise

    def fork(self) -> "Worker":
        ahead, self._ahead = self._ahead, None
        if ahead:
            worker = Worker(self, *ahead)
            if worker.is_alive:
                return worker
            worker.end()
        return Worker(self, *self._fork(_OBEY_SECONDS))

    def fork_ahead(self) -> None:
        """Have the next worker made meanwhile, without waiting for it."""
        with contextlib.suppress(OSError, SandBoxError):  # `fork` will try again, and report it.
            self._ahead = self._fork(None)

    def _fork(self, seconds: float | None) -> tuple[int, Channel]:
        self.start()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            connection, far_end = socket.socketpair()
            ours.enter_context(connection)
            descriptors, pipes = [theirs.enter_context(far_end).fileno()], []
            for _ in ("stdout", "stderr"):
                reader, writer = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writer)
                pipes.append(reader)
                descriptors.append(writer)
            with self._lock:
                number = next(self._numbers)
                failure = self._command(protocol.FORK, number, seconds, descriptors)
                if failure is None:
                    raise TemplateLost("the sandbox ended before the call could start")
                if failure:
                    limit = self.policy.rule_for("limit-processes")
                    hint = f"; '{limit.text}' also counts the process that starts the workers" if limit else ""
                    raise SandBoxError(f"cannot start a worker: {os.strerror(failure)}{hint}")
                self._workers.add(number)
            ours.pop_all()
        return number, Channel(connection, pipes)

    def interrupt(self, number: int) -> None:
        with self._lock:
            self._command(protocol.INTERRUPT, number, _OBEY_SECONDS_WHEN_ALONE)

    def restart_cpu_count(self) -> None:
        if self.policy.rule_for("limit-cpu"):
            with contextlib.suppress(SandBoxError):  # The call will find that the sandbox is gone.
                self.box.restart_cpu_count()

    def end(self, number: int) -> int | None:
        """Kill a worker. Returns its exit status, or None if the template is lost."""
        if not self.is_open:
            return None
        with self._lock:
            self._workers.discard(number)
            if self._workers:
                return self._command(protocol.END, number, _OBEY_SECONDS)
            try:
                self.box.sweep()
            except (OSError, SandBoxError):
                self._lose()
            return self._command(protocol.END, number, _OBEY_SECONDS_WHEN_ALONE)

    def _command(
        self, command: bytes, number: int, seconds: float | None, descriptors: Sequence[int] = ()
    ) -> int | None:
        """The reply, or None if the template is lost. Without `seconds`, the reply is skipped by the next command."""
        if not self.is_open:
            return None
        data = protocol.COMMAND.pack(command, number)
        try:
            with _uncancelled():
                if descriptors:
                    socket.send_fds(self.channel.connection, [data], descriptors)
                else:
                    self.channel.send([data], deadline(seconds))
                self._replies_due += 1
                if seconds is None:
                    return 0
                size, self._replies_due = self._replies_due * protocol.REPLY.size, 0
                replies = self.channel.receive_bytes(size, deadline(seconds))
                return int(protocol.REPLY.unpack(replies[-protocol.REPLY.size :])[0])
        except (OSError, ValueError, Closed, Expired, SandBoxProtocolError):
            self._lose()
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
        if self._limit_reached:
            return limit_error(self._limit_reached)
        if status is None:
            return SandBoxCrashError("the sandbox ended during the call")
        if status >= 0:
            return SandBoxCrashError(f"the worker exited with status {status} during the call")
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        return SandBoxCrashError(f"the worker was killed by {name} during the call")


def check_preload(modules: Sequence[str]) -> tuple[str, ...]:
    if isinstance(modules, str) or not all(isinstance(name, str) for name in modules):
        raise TypeError('preload must be a list of module names, such as ["numpy"]')
    return tuple(modules)


def greet(channel: Channel, setup: protocol.Request) -> None:
    """Send a template its set-up, and wait until it is ready."""
    try:
        channel.send(setup, deadline(START_SECONDS))
        answer = channel.receive(deadline(START_SECONDS))
    except Expired:
        raise SandBoxTimeoutError(f"the sandbox did not start within {START_SECONDS:g} s") from None
    if answer.kind != protocol.RESULT:
        raise failures.rebuild(answer.value)


class Worker:
    def __init__(self, template: Template, number: int, channel: Channel) -> None:
        self.template = template
        self.channel = channel
        self.loaded: set[object] = set()
        self.has_ended = False
        self._number = number
        self._output = channel.on_output = _Output(template.policy)

    @property
    def is_alive(self) -> bool:
        return not self.has_ended and self.template.is_open and not self.channel.has_hung_up()

    def ask(self, request: protocol.Request, seconds: float | None) -> Message:
        """Wait for the final answer to a request, passing on output and log records. Any fault ends the worker."""
        until = deadline(seconds)
        try:
            self._output.restart()
            self.channel.send(request, until)
            while (message := self.channel.receive(until)).kind == protocol.LOG:
                self._output.count(message.size)
                logs.replay(message.value)
            if message.kind not in (protocol.RESULT, protocol.ERROR, protocol.YIELD):
                raise SandBoxProtocolError("the sandbox sent a message of an unknown kind")
            return message
        except BaseException as fault:
            self.fail(fault, seconds)

    def fail(self, fault: BaseException, seconds: float | None) -> NoReturn:
        """End the worker, and raise what the caller should see."""
        status = self.end()
        if isinstance(fault, Closed):
            raise self.template.explain_death(status) from None
        if isinstance(fault, Expired):
            raise timeout_error(self.template.policy, seconds) from None
        raise fault

    def interrupt(self) -> None:
        self.template.interrupt(self._number)

    def ask_to_exit(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_WR)

    def wait_for_exit(self, until: float) -> None:
        with contextlib.suppress(Closed, Expired, SandBoxError):
            while (message := self.channel.receive(until)).kind == protocol.LOG:
                logs.replay(message.value)

    def end(self) -> int | None:
        if self.has_ended:
            return None
        self.has_ended = True
        try:
            is_ours = self.template.is_open
            status = self.template.end(self._number)
            if is_ours:
                with contextlib.suppress(SandBoxError):
                    self.channel.poll()  # Its last words.
            return status
        finally:
            self.channel.close()


class _Output:
    """Passes what a worker prints to the application's streams, within `limit-output` for each call."""

    def __init__(self, policy: Policy) -> None:
        self._rule = policy.rule_for("limit-output")
        self._limit = self._left = math.inf if self._rule is None else self._rule.number or 0
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}

    def restart(self) -> None:
        self._left = self._limit

    def count(self, size: int) -> None:
        self._left -= size
        if self._rule and self._left < 0:
            raise limit_error(self._rule.refuse("limit", "output"))

    def __call__(self, stream: int, data: bytes) -> None:
        if stream not in self._decoders:
            self._decoders[stream] = codecs.getincrementaldecoder("utf-8")("replace")
        show(stream, self._decoders[stream].decode(data[: int(max(0, min(self._left, len(data))))]))
        self.count(len(data))


def show(stream: int, text: str) -> None:
    target = sys.stderr if stream else sys.stdout
    if target is not None and text:
        try:
            target.write(text)
        except UnicodeEncodeError:
            target.write(text.encode("ascii", "backslashreplace").decode())


def value_of(message: Message, function: object, *, hint_of: Any = lambda hint: hint) -> Any:
    """What `function` returned, rebuilt by its annotation. Raises what it raised."""
    if message.kind == protocol.ERROR:
        raise failures.rebuild(message.value)
    if not message.has_records:
        return message.value
    try:
        return rebuild(message.value, hint_of(return_hint(function)), Tables())
    except Unsendable as error:
        raise SandBoxProtocolError(str(error)) from None
    except Exception as error:
        raise SandBoxProtocolError(f"the result does not fit the return annotation: {error}") from error


@contextlib.contextmanager
def _uncancelled() -> Iterator[None]:
    """A template serves other calls too, so one task's cancellation must not cut an exchange with it short."""
    token = cancellation.set(None)
    try:
        yield
    finally:
        cancellation.reset(token)


@atexit.register
def _close_all() -> None:
    for template in list(_templates):
        template.close()


# In a forked copy of the application this only lets go of the sandboxes, which stay the parent's.
os.register_at_fork(after_in_child=_close_all)

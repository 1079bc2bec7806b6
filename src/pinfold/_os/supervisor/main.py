"""The supervisor's life: start the program, follow it until it or a limit ends the run, and clean up.

The supervisor is one process with one event loop, outside the sandbox. The loop waits for trapped calls, for the
children's statuses, for signals that the launcher passes on, for the application's orders and for the limits' timers.
Nothing on it may block, or the program could stall its own limits. Whatever must wait, such as a slow `connect` or a
lookup, is put aside and tried again. Only a question blocks it, while the whole sandbox is frozen (see `asking`).

Once the program has started, the supervisor gives up its capabilities and its standard streams. It is not under
Landlock itself, since it renames across directories for the program. So its code is part of the boundary.

If it fails, it fails closed. An error in a handler becomes that call's error. If the supervisor dies, every trapped
call fails, and the launcher kills the tree.
"""

import _signal
import _socket
import gc
import os
import sys

from pinfold._errors import SandBoxError
from pinfold._os import process_tree, run_directory
from pinfold._os.child import last_steps
from pinfold._os.job import CANNOT_START, READY, Outcome, PreparedJob, say
from pinfold._os.plan import limits_of
from pinfold._os.providers.host_facts import is_replaced
from pinfold._os.supervisor import starting
from pinfold._os.supervisor.loop import Loop
from pinfold._os.supervisor.records import Records
from pinfold._policy.capabilities import capabilities_of
from pinfold._session import unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.control import Application
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.asking.application import ApplicationVoice
    from pinfold._os.supervisor.asking.asker import Asker, Voice
    from pinfold._os.supervisor.gateway import Gateway
    from pinfold._os.supervisor.limits.enforcement import Limits

_SECONDS_AFTER_SIGTERM = 5


class Launcher:
    def __init__(self, orders: int) -> None:
        """`orders` brings signals, and closes when the launcher dies."""
        self.pid = os.getppid()
        self.orders = orders


def supervise(
    directory: str,
    get_job: "Callable[[], PreparedJob]",
    launcher: Launcher | None,
    application: "Application | None",
    blocked_signals: list[int],
    forked_program: "last_steps.ForkedProgram | None" = None,
) -> int:
    """Returns the status of the run. A supervisor that a template has forked has no launcher."""
    supervisor, failure, outcome = None, "", Outcome(CANNOT_START)
    try:
        job = get_job()
        supervisor = _Supervisor(job, launcher, application)
        supervisor.run(last_steps.Recipe(job.executable, job.command, job.environment, blocked_signals, forked_program))
    except SandBoxError as error:
        failure = str(error)
    except OSError as error:
        failure = f"cannot supervise the program: {error}"
    finally:
        os.closerange(0, 1)  # Cleaning up takes a descriptor, and the run may have failed for lack of one.
        try:
            outcome = supervisor.close() if supervisor else outcome
        finally:
            run_directory.remove(directory)
    if application:
        from pinfold._os.supervisor.application import send_end

        send_end(application, outcome, failure)
    elif failure:
        say(failure)
    elif supervisor and supervisor.limits:
        for denial in supervisor.limits.hit.values():
            say(denial.reason)
    return outcome.status


class _Supervisor:
    def __init__(self, job: PreparedJob, launcher: Launcher | None, application: "Application | None") -> None:
        self._job = job
        self._policy, self._files = unpack(job.rules)
        self._launcher = launcher
        self._application = application
        self._loop = Loop()
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._records = Records(job, self._policy, self._files, self._loop, is_served=application is not None)
        self.limits: Limits | None = None
        self._started: starting.Started | None = None
        self._child = 0  # Until it is reaped.
        self._is_stopped = False
        self._is_backed = False
        self._voice: Voice | None = None
        self._application_voice: ApplicationVoice | None = None

    def run(self, recipe: last_steps.Recipe) -> None:
        job, loop = self._job, self._loop
        gateway = self._start_gateway()
        self._prepare_parts(recipe)
        process_tree.adopt_orphans()
        # These came for the whole group, before the program was in it.
        too_early = _signal.sigpending() - {_signal.SIGCHLD, _signal.SIGCONT}
        started = self._started = starting.start(
            job,
            self._policy,
            self._files,
            recipe,
            is_recorded=self._records.sees_every_path,
            is_served=self._application is not None,
            await_launcher=self._await_launcher,
        )
        self._child = started.child
        if gateway:
            started.tree.gateway = gateway
            started.tree.other_children.add(gateway.pid)
        if job.keeper:
            started.tree.keeper = job.keeper.pid
            started.tree.other_children.add(job.keeper.pid)
        self._step_aside(recipe)
        for number in too_early:
            os.kill(started.tree.program, number)
        self._start_parts(started)
        if launcher := self._launcher:
            loop.watch(launcher.orders, lambda events: self._obey(started, os.read(launcher.orders, 512)))
        loop.on_signal = lambda numbers: self._on_signal(started, numbers)
        _signal.set_wakeup_fd(loop.wake_up_end, warn_on_full_buffer=False)
        for number in (_signal.SIGTERM, _signal.SIGALRM):  # SIGALRM only interrupts a call that blocks.
            _signal.signal(number, lambda number, frame: None)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGCHLD, _signal.SIGTERM, _signal.SIGALRM])
        sys.dont_write_bytecode = True  # Our umask is about to be the program's.
        gc.freeze()
        gc.enable()
        loop.run()

    def close(self) -> Outcome:
        """Kills what is left, and finishes the records."""
        if self._child:  # Without /proc, it is the only one that we know of.
            os.kill(self._child, _signal.SIGKILL)
            os.waitpid(self._child, 0)
        if keeper := self._job.keeper:
            process_tree.kill_children(spare={keeper.pid})
            keeper.finish()
        process_tree.kill_children()
        if self._is_stopped:
            self._signal_launcher(_signal.SIGCONT)
        os.umask(self._umask)  # We took the program's for the calls that we performed.
        outcome = self._loop.close(Outcome(CANNOT_START))
        if not self._started:
            return outcome
        plan = self._started.plan
        if plan and not plan.traps_every_open:
            _tell_of_replaced_paths(plan)
        is_written = self._records.close(outcome, saw_every_open=bool(plan and plan.decides_every_open))
        return outcome if is_written or outcome.status else Outcome(CANNOT_START)

    def _start_gateway(self) -> "Gateway | None":
        if not (self._policy.gateway_origins and capabilities_of(self._policy).confines):
            return None
        from pinfold._os.supervisor.gateway import Gateway

        return Gateway(self._job, self._policy, self._files, self._loop, self._records)

    def _prepare_parts(self, recipe: last_steps.Recipe) -> None:
        job, policy = self._job, self._policy
        recipe.redirections |= {number: os.dup(number) for number in job.descriptors}
        if self._application:
            from pinfold._os.control import CHANNEL

            recipe.redirections[CHANNEL] = os.dup(CHANNEL)
        if job.asks and self._application:
            from pinfold._os.supervisor.asking.application import ApplicationVoice

            self._voice = self._application_voice = ApplicationVoice(self._application, self._loop)
        elif job.asks and self._launcher:
            from pinfold._os.supervisor.asking.terminal import TerminalVoice

            self._voice = TerminalVoice(policy.sources[0], self._launcher.orders, self._umask, self._carries_output)
        if limits_of(policy) and capabilities_of(policy).confines:
            from pinfold._os.supervisor.limits.enforcement import Limits

            self.limits = Limits(
                policy, capabilities_of(policy), self._loop, self._records, self._application is not None
            )
            self.limits.prepare(recipe)

    def _carries_output(self) -> bool:
        return self.limits is not None and self.limits.has_output_for_terminal()

    def _start_parts(self, started: starting.Started) -> None:
        job, loop, tree = self._job, self._loop, started.tree
        asker = self._make_asker(started)
        if started.plan:
            from pinfold._os.supervisor.dispatch import Dispatcher

            Dispatcher(
                started.listener, job, started.rules, started.plan, loop, tree, self.limits, self._records, asker
            )
            loop.watch(started.channel.fileno(), lambda events: self._read_channel(started))
        if self._application:
            from pinfold._os.supervisor.application import Orders

            orders = Orders(self._application, job.run_directory, loop, tree, self.limits)
            self._records.on_kernel_denial = orders.report
            if self._application_voice:
                self._application_voice.obey = orders.obey
        if self.limits:
            self.limits.start(tree, started.plan)

    def _make_asker(self, started: starting.Started) -> "Asker | None":
        if not (self._voice and started.plan):
            return None
        from pinfold._os.supervisor.asking.asker import Asker

        asker = Asker(self._job, started.session, started.plan, self._loop, started.tree, self._voice)
        if started.tree.gateway:
            started.tree.gateway.asker = asker
        return asker

    def _await_launcher(self) -> None:
        """No program starts before the launcher could clean up after us."""
        if self._launcher and not self._is_backed and os.read(self._launcher.orders, 1) != READY:
            raise SandBoxError("the launcher died")
        self._is_backed = True

    def _step_aside(self, recipe: last_steps.Recipe) -> None:
        """The program has inherited what it needs. From here on we hold as little as we can."""
        if self._launcher:
            os.setpgid(0, 0)  # So that we outlive a SIGKILL to the launcher's whole group.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, *(number for number in recipe.redirections if number > 2)):
            os.dup2(nothing, descriptor, inheritable=descriptor < 3)
        for descriptor in (nothing, *recipe.redirections.values()):
            os.closerange(descriptor, descriptor + 1)
        if recipe.abi:
            from pinfold._os.linux.raw import drop_privileges

            drop_privileges()

    def _read_channel(self, started: starting.Started) -> None:
        while self._loop.outcome is None:
            try:
                message = started.channel.recv(4096, _socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            if not message:
                self._loop.forget(started.channel.fileno())
                return
            if message[:1] == last_steps.STATUS:
                self._on_status(int(message[1:]))
            elif message[:1] == last_steps.FAILED:
                raise SandBoxError(os.fsdecode(message[1:]))

    def _on_signal(self, started: starting.Started, numbers: bytes) -> None:
        if _signal.SIGTERM in numbers:
            self._obey(started, bytes([_signal.SIGTERM, False]))
        while self._child:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid == 0:
                return
            has_ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
            if has_ended:
                started.tree.other_children.discard(pid)
            if pid == self._child:
                if has_ended:
                    self._child = 0
                    self._read_channel(started)
                if pid == started.tree.program:
                    self._on_status(status)
                elif has_ended:  # Process 1 was killed before it could tell us more.
                    self._loop.end(Outcome(-_signal.SIGKILL))

    def _on_status(self, status: int) -> None:
        """The launcher stops and continues with the program, so that a shell's job control sees it."""
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._loop.end(Outcome(os.waitstatus_to_exitcode(status)))
        elif self._application is None:
            self._is_stopped = os.WIFSTOPPED(status)
            self._signal_launcher(_signal.SIGSTOP if self._is_stopped else _signal.SIGCONT)

    def _signal_launcher(self, number: int) -> None:
        if self._launcher and os.getppid() == self._launcher.pid:
            os.kill(self._launcher.pid, number)

    def _obey(self, started: starting.Started, orders: bytes) -> None:
        """Pairs of bytes: a signal that the launcher got, and whether the program got it too."""
        loop = self._loop
        if not orders:
            loop.end(Outcome(-_signal.SIGKILL))
        for number, was_delivered in zip(orders[::2], orders[1::2], strict=True):
            if number == _signal.SIGTERM:
                loop.later(_SECONDS_AFTER_SIGTERM, lambda: loop.end(Outcome(-_signal.SIGTERM)))
            is_due = self._is_stopped if number == _signal.SIGCONT else not was_delivered
            if is_due and loop.outcome is None:
                try:
                    os.kill(started.tree.program, number)
                except ProcessLookupError:
                    pass


def _tell_of_replaced_paths(plan: "Plan") -> None:
    for grant in plan.held_by_inode:
        if is_replaced(grant, plan.host) and os.path.exists(grant.path):
            say(f"{grant.path!r} was replaced during the run, and only a run with --audit-log can use the new one")

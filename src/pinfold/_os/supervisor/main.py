"""The supervisor's life: start the program, follow it until it or a limit ends the run, and clean up."""

import _signal
import _socket
import gc
import os
import select
import sys

from pinfold._errors import SandBoxError
from pinfold._os import process_tree, providers, run_directory
from pinfold._os.child import last_steps
from pinfold._os.child.mount_namespace import View
from pinfold._os.job import CANNOT_START, READY, Job, Outcome, read_frame, say
from pinfold._os.plan import Plan, limits_of
from pinfold._os.supervisor.context import Context
from pinfold._policy.capabilities import CAPABILITIES
from pinfold._policy.decisions import Rules
from pinfold._session import Session, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SECONDS_AFTER_SIGTERM = 5


def supervise(run_name: str, orders: int, control: int | None, blocked_signals: list[int]) -> int:
    """Returns the status of the run.

    `orders` brings the prepared job or the reason why there is none, then signals, and closes when the launcher dies.
    """
    launcher, run_folder = os.getppid(), run_directory.choose(run_name)
    prepared = read_frame(orders)
    supervisor = None
    failure = prepared if isinstance(prepared, str) else ""
    outcome = Outcome(CANNOT_START)
    try:
        if isinstance(prepared, dict):
            supervisor = _Supervisor(prepared, launcher, blocked_signals)
            outcome = supervisor.run(orders)
    except SandBoxError as error:
        failure = str(error)
    except OSError as error:
        failure = f"cannot supervise the program: {error}"
    finally:
        try:
            if supervisor:
                supervisor.kill_all()
                supervisor.context.close(outcome)
                outcome = supervisor.context.outcome or outcome
        finally:
            run_directory.remove(run_folder)
    if control is not None:
        from pinfold._os.supervisor.control import send_end

        send_end(control, outcome, failure)
    elif failure:
        say(failure)
    elif supervisor:
        for denial in supervisor.context.limits_hit.values():
            say(denial.reason)
    return outcome.status


class _Supervisor:
    def __init__(self, prepared: "dict[str, Any]", launcher: int, blocked_signals: list[int]) -> None:
        policy, files = unpack(prepared["rules"])
        self._job = Job(policy, **prepared["job"])
        self._launcher = launcher
        self._executables = prepared["executables"]
        self.context = Context(self._job, files, prepared["folder"], prepared["import_roots"])
        self._recipe = last_steps.Recipe(prepared["command"], prepared["environment"], blocked_signals)
        self._child = 0
        self._is_stopped = False
        self._is_backed = False

    def run(self, orders: int) -> Outcome:
        context, loop = self.context, self.context.loop
        if self._job.audit_log or self._job.learn_file:
            from pinfold._os.supervisor.records import Records

            context.records = Records(context)
        if self._job.control is not None:
            self._recipe.redirections[3] = os.dup(3)
        if limits_of(context.policy) and context.policy.provider != "none":
            from pinfold._os.supervisor.limits.enforcement import Limits

            context.limits = Limits(context)
            context.limits.prepare(self._recipe)
        process_tree.adopt_orphans()
        too_early = _signal.sigpending() - {
            _signal.SIGCHLD,
            _signal.SIGCONT,
        }  # For the group, before the program was in it.
        self._orders = orders
        self._start()
        self._step_aside()
        for number in too_early:
            os.kill(context.program, number)
        if self._job.control is not None:
            from pinfold._os.supervisor.control import Control

            Control(context, self._job.control)
        if context.limits:
            context.limits.start()
        loop.watch(orders, lambda events: self._obey(os.read(orders, 512)))
        loop.on_signal = self._on_signal
        _signal.set_wakeup_fd(loop.wake_up_end, warn_on_full_buffer=False)
        for number in (_signal.SIGTERM, _signal.SIGALRM):  # SIGALRM only interrupts a call that blocks.
            _signal.signal(number, lambda number, frame: None)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGCHLD, _signal.SIGTERM, _signal.SIGALRM])
        sys.dont_write_bytecode = True  # Our umask is about to be the program's.
        gc.freeze()
        gc.enable()
        while context.outcome is None:
            loop.step()
        return context.outcome

    def kill_all(self) -> None:
        if self._child:  # Without /proc, it is the only one that we know of.
            os.kill(self._child, _signal.SIGKILL)
            os.waitpid(self._child, 0)
        process_tree.kill_children()
        if self._is_stopped:
            self._signal_launcher(_signal.SIGCONT)

    def _start(self) -> None:
        wanted = self.context.policy.provider
        if wanted in ("subprocess", "none"):
            self._start_with(wanted, 0)
            return
        abi = providers.require_kernel()
        if self.context.policy.learning:
            wanted = "landlock"  # A view would hide what the run is about to need.
        refusal = self._start_with("unshare" if wanted == "auto" else wanted, abi)
        if refusal and wanted == "auto":
            refusal = self._start_with("landlock", abi)
        if refusal:
            raise SandBoxError(
                f"os-sandbox={wanted} cannot work on this host, which withholds user namespaces or mounts in them "
                f"({refusal}); os-sandbox=landlock holds the same rules without them"
            )

    def _start_with(self, provider: str, abi: int) -> str:
        """Returns why the host refused this provider's namespaces, if it did."""
        context, recipe = self.context, self._recipe
        rules = Rules(context.policy, context.files)
        session = Session(context.folder, rules, CAPABILITIES[provider], context.records is not None)
        if abi:
            self._plan(provider, abi)
        else:
            session.save()
            self._await_launcher()
        channel, far_end = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET if abi else _socket.SOCK_STREAM)
        try:
            if provider in ("unshare", "bwrap"):
                view = View(context.files, context.folder, context.plan)
                rules.shown = [*(target for _, target, _, _ in view.binds), "/proc"]
            if provider == "bwrap":
                self._child = providers.start_in_bubblewrap(recipe, far_end.fileno(), view, context.files)
            elif provider == "unshare":
                try:
                    os.mkdir(context.folder + "/root")
                    self._child = providers.start_in_namespaces(
                        recipe, far_end.fileno(), view, context.folder + "/root"
                    )
                except OSError as error:
                    return str(error)
            else:
                self._child = context.program = providers.start_directly(recipe, far_end.fileno())
        finally:
            far_end.close()
        self._channel = channel
        if not abi:
            return self._await_exec()
        # While the child builds its view and its Landlock rules. It cannot go on without the filter.
        session.save()
        self._send_filter()
        return self._await_listener()

    def _send_filter(self) -> None:
        from pinfold._os.filter import verdicts
        from pinfold._os.linux.seccomp import compile_filter

        program = compile_filter(verdicts(self.context.plan))
        self._await_launcher()
        try:
            self._channel.send(program, _socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass  # The child has given up, and has left its reason on the channel.

    def _await_launcher(self) -> None:
        """No program starts before the launcher could clean up after us."""
        if not self._is_backed and os.read(self._orders, 1) != READY:
            raise SandBoxError("the launcher died")
        self._is_backed = True

    def _plan(self, provider: str, abi: int) -> None:
        from pinfold._os.linux import landlock

        context, recipe = self.context, self._recipe
        plan = context.plan = Plan(
            context.policy,
            context.files,
            provider=provider,
            abi=abi,
            can_borrow=providers.can_borrow_descriptors(),
            sees_all=context.records is not None or self._job.control is not None,
        )
        recipe.abi = abi
        recipe.traps_sends = plan.datagrams
        recipe.rights = dict(plan.rights)
        for path in self._executables:
            recipe.rights[path] = recipe.rights.get(path, 0) | landlock.READ_FILE | landlock.EXECUTE

    def _await_exec(self) -> str:
        if message := self._channel.recv(4096):
            raise SandBoxError(os.fsdecode(message[1:]))
        return ""

    def _await_listener(self) -> str:
        from pinfold._os.supervisor.dispatch import Dispatcher

        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        # If bubblewrap is killed early, its child waits for it for ever, with the channel open.
        while not poll.poll(200):
            if os.waitid(os.P_PID, self._child, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not poll.poll(0):
                raise SandBoxError("the sandbox's first process died")
        try:
            message, attached, _, _ = self._channel.recvmsg(4096, 1024, _socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:  # It left our filter unread. That is reported once, ahead of its reason.
            message, attached = self._channel.recv(4096), []
        if message == last_steps.LISTENER and attached:
            Dispatcher(self.context, int.from_bytes(attached[0][2][:4], "little")).admit_program()
            self.context.loop.watch(self._channel.fileno(), lambda events: self._read_channel())
            return ""
        reason = os.fsdecode(message[1:])
        if message.startswith(b"bwrap"):
            reason = os.fsdecode(message + self._rest_of_complaint()).strip()
        elif message[:1] != last_steps.NO_NAMESPACES:
            raise SandBoxError(reason if message[:1] == last_steps.FAILED else "the sandbox's first process died")
        os.waitpid(self._child, 0)
        self._child = 0
        return reason

    def _rest_of_complaint(self) -> bytes:
        try:
            chunk = self._channel.recv(4096)
        except ConnectionResetError:
            return self._rest_of_complaint()
        return chunk and chunk + self._rest_of_complaint()

    def _step_aside(self) -> None:
        """The program has inherited what it needs. From here on we hold as little as we can."""
        os.setpgid(0, 0)  # So that we outlive a SIGKILL to the launcher's whole group.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, *([] if self._job.control is None else [3])):
            os.dup2(nothing, descriptor, inheritable=descriptor < 3)
        for descriptor in (nothing, *self._recipe.redirections.values()):
            os.closerange(descriptor, descriptor + 1)
        if self._recipe.abi:
            from pinfold._os.linux.raw import drop_privileges

            drop_privileges()

    def _read_channel(self) -> None:
        while self.context.outcome is None:
            try:
                message = self._channel.recv(4096, _socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            if not message:
                self.context.loop.forget(self._channel.fileno())
                return
            if message[:1] == last_steps.STATUS:
                self._on_status(int(message[1:]))
            elif message[:1] == last_steps.FAILED:
                raise SandBoxError(os.fsdecode(message[1:]))

    def _on_signal(self, numbers: bytes) -> None:
        if _signal.SIGTERM in numbers:
            self._obey(bytes([_signal.SIGTERM, False]))
        while self._child:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid == 0:
                return
            has_ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
            if has_ended:
                self.context.siblings.discard(pid)
            if pid == self._child:
                if has_ended:
                    self._child = 0
                    self._read_channel()
                if pid == self.context.program:
                    self._on_status(status)
                elif has_ended:  # Process 1 was killed before it could tell us more.
                    self.context.end(Outcome(-_signal.SIGKILL))

    def _on_status(self, status: int) -> None:
        """The launcher stops and continues with the program, so that a shell's job control sees it."""
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self.context.end(Outcome(os.waitstatus_to_exitcode(status)))
        elif self._job.control is None:
            self._is_stopped = os.WIFSTOPPED(status)
            self._signal_launcher(_signal.SIGSTOP if self._is_stopped else _signal.SIGCONT)

    def _signal_launcher(self, number: int) -> None:
        if os.getppid() == self._launcher:
            os.kill(self._launcher, number)

    def _obey(self, orders: bytes) -> None:
        """Pairs of bytes: a signal that the launcher got, and whether the program got it too."""
        context = self.context
        if not orders:
            context.end(Outcome(-_signal.SIGKILL))
        for number, was_delivered in zip(orders[::2], orders[1::2], strict=True):
            if number == _signal.SIGTERM:
                context.loop.later(_SECONDS_AFTER_SIGTERM, lambda: context.end(Outcome(-_signal.SIGTERM)))
            is_due = self._is_stopped if number == _signal.SIGCONT else not was_delivered
            if is_due and context.outcome is None:
                try:
                    os.kill(context.program, number)
                except ProcessLookupError:
                    pass

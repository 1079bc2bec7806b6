"""Starts the program's first process through a provider, and sees it as far as its first `execve`.

The child builds its mount namespace and its Landlock rules while we compile the seccomp filter. It cannot go on without
the filter, so we hold that back until the launcher is ready to clean up after us. The child installs the filter and
sends us its listener. Its `execve` is then trapped like any other, which tells us the program's process id.
"""

import _socket
import os
import select

from pinfold._errors import SandBoxError
from pinfold._os import providers
from pinfold._os.aside import work_aside
from pinfold._os.child import last_steps
from pinfold._os.job import NO_MORE_PROCESSES
from pinfold._os.providers.host_facts import require_readable_memory
from pinfold._os.supervisor.confined_tree import ConfinedTree
from pinfold._policy.decisions import Rules
from pinfold._session import Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.job import PreparedJob
    from pinfold._os.plan import Plan
    from pinfold._policy import Policy
    from pinfold._policy.decisions.files import FileRules

_DIED = "the sandbox's first process died"


class Started:
    def __init__(
        self,
        child: int,
        channel: _socket.socket,
        session: Session,
        tree: ConfinedTree,
        plan: "Plan | None",
        listener: int,
    ) -> None:
        self.child = child  # Ours: the program itself, process 1 of its namespaces, or bubblewrap.
        self.channel = channel
        self.session = session
        self.rules = session.rules
        self.tree = tree
        self.plan = plan  # None without a kernel provider. There is then no listener either.
        self.listener = listener


def start(
    job: "PreparedJob",
    policy: "Policy",
    files: "FileRules",
    recipe: last_steps.Recipe,
    *,
    is_recorded: bool,
    is_served: bool,
    await_launcher: "Callable[[], None]",
) -> Started:
    host = None
    for provider in providers.candidates(policy.provider, learning=policy.learning):
        host = host or provider.probe(policy, files, job)
        plan = host and provider.plan(policy, files, host, is_recorded=is_recorded, is_served=is_served, asks=job.asks)
        session = Session(
            job.run_directory, Rules(policy, files, plan.shown if plan else ["/"]), provider.capabilities, is_recorded
        )
        session.asks = job.asks
        recipe.session = session if recipe.forked_program else None
        try:
            if plan:
                return _start_confined(provider, recipe, plan, session, await_launcher)
            return _start_plainly(provider, recipe, session, await_launcher)
        except providers.NamespacesRefused as error:
            refusal = error
        except BlockingIOError:
            raise SandBoxError(NO_MORE_PROCESSES) from None
    raise SandBoxError(
        f"os-sandbox={policy.provider} cannot work on this host, which withholds user namespaces or mounts in them "
        f"({refusal}); os-sandbox=landlock holds the same rules without them"
    )


def _start_plainly(
    provider: providers.Provider, recipe: last_steps.Recipe, session: Session, await_launcher: "Callable[[], None]"
) -> Started:
    session.save()
    await_launcher()
    channel, far_end = _socket.socketpair()
    try:
        child = provider.start(recipe, far_end.fileno(), None, session.files)
    finally:
        far_end.close()
    if message := channel.recv(4096):  # The exec closes it.
        raise SandBoxError(os.fsdecode(message[1:]))
    return Started(child, channel, session, ConfinedTree(child, os.getpid()), None, -1)


def _start_confined(
    provider: providers.Provider,
    recipe: last_steps.Recipe,
    plan: "Plan",
    session: Session,
    await_launcher: "Callable[[], None]",
) -> Started:
    if plan.namespaced and plan.host.forbidden_calls:
        raise providers.NamespacesRefused(f"a seccomp filter forbids {', '.join(plan.host.forbidden_calls)}")
    recipe.abi, recipe.rights, recipe.traps_sends = plan.host.abi, plan.rights, plan.datagrams
    channel, far_end = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        child = provider.start(recipe, far_end.fileno(), plan, session.files)
    finally:
        far_end.close()
    program = work_aside(lambda: _save_and_compile(session, plan))
    await_launcher()
    try:
        channel.send(program, _socket.MSG_NOSIGNAL)
    except ConnectionError:
        pass  # The child has given up, and has left its reason on the channel.
    from pinfold._os.linux.notify import admit_first_exec

    listener = _receive_listener(channel, child)
    if not plan.namespaced:
        require_readable_memory(child, plan.host)
    pid = admit_first_exec(listener)
    if not pid:
        raise SandBoxError(_DIED)
    tree = ConfinedTree(pid, os.getpid() if pid == child else provider.parent_of_program(child))
    return Started(child, channel, session, tree, plan, listener)


def _save_and_compile(session: Session, plan: "Plan") -> bytes:
    from pinfold._os.filter import verdicts
    from pinfold._os.linux.seccomp import compile_filter

    session.save()
    return compile_filter(verdicts(plan))


def _receive_listener(channel: _socket.socket, child: int) -> int:
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    # If bubblewrap is killed early, its child waits for it for ever, with the channel open.
    while not poll.poll(200):
        if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not poll.poll(0):
            raise SandBoxError(_DIED)
    try:
        message, attached, _, _ = channel.recvmsg(4096, 1024, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:  # It left our filter unread. That is reported once, ahead of its reason.
        message, attached = channel.recv(4096), []
    if message == last_steps.LISTENER and attached:
        return int.from_bytes(attached[0][2][:4], "little")
    reason = os.fsdecode(message[1:])
    if message.startswith(b"bwrap"):
        reason = os.fsdecode(message + _rest_of_complaint(channel)).strip()
    elif message[:1] != last_steps.NO_NAMESPACES:
        raise SandBoxError(reason if message[:1] == last_steps.FAILED else _DIED)
    os.waitpid(child, 0)
    channel.close()
    raise providers.NamespacesRefused(reason)


def _rest_of_complaint(channel: _socket.socket) -> bytes:
    try:
        chunk = channel.recv(4096)
    except ConnectionResetError:
        return _rest_of_complaint(channel)
    return chunk and chunk + _rest_of_complaint(channel)

"""Starts a sandbox without rights beside a running one, for `eval-isolation=process`.

A process can have only one supervisor, so the program cannot start one itself. The new one counts towards the first
sandbox's limits, and ends with it.
"""

import _socket
import errno
import os

from pinfold._os import control
from pinfold._os.job import read_frame
from pinfold._os.linux.notify import fail
from pinfold._policy import Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.loop import Loop

_MAX_AT_ONCE = 16
_INHERITED_LIMITS = ("limit-memory", "limit-processes", "limit-open-files", "limit-file-size")


def _policy_beside(policy: Policy) -> Policy:
    """No rights, not even to local sources. The first supervisor counts both against a limit."""
    kept = [f"{key}={int(amount)}" for key in _INHERITED_LIMITS if (amount := policy.limit(key)) is not None]
    return Policy.parse("\n".join(["os-sandbox=landlock", "python-import=@stdlib", "python-api=ALLOW:threads", *kept]))


def start_rightless(channel: int, policy: Policy, run_directory: str, loop: "Loop", tree: "ConfinedTree") -> None:
    if len(tree.other_children) >= _MAX_AT_ONCE:
        raise fail(errno.EAGAIN)
    ours, theirs = _socket.socketpair()
    try:
        ours.sendall(
            control.launcher_request(control.describe_job(_policy_beside(policy), ["-P", "-m", control.WORKER_MODULE]))
        )
        above = max(channel, theirs.fileno()) + 1
        command = control.launcher_command(above, above + 1)
        copies = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), above), (os.POSIX_SPAWN_DUP2, channel, above + 1)]
        copies += [(os.POSIX_SPAWN_DUP2, 0, 2)]  # Its output would pass limit-output. Ours is /dev/null by now.
        os.umask(0o077)  # It is the program's after each call that we perform.
        variables = {**os.environ, "TMPDIR": run_directory}
        tree.other_children.add(os.posix_spawn(command[0], command, variables, file_actions=copies, setsigmask=()))
    finally:
        theirs.close()

    def drain(events: int) -> None:
        if read_frame(ours.fileno()) is None:
            loop.forget(ours.fileno())
            ours.close()

    loop.watch(ours.fileno(), drain)

"""Ends every process below this one."""

import _signal
import os
import sys

from pinfold._os.linux import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection


def adopt_orphans() -> None:
    """Then no process leaves the tree, whether by `setsid` or by a double fork."""
    if sys.platform == "linux":
        from pinfold._os.linux.raw import PR_SET_CHILD_SUBREAPER, syscall
        from pinfold._os.linux.syscalls import NATIVE

        if NATIVE:
            syscall("prctl", PR_SET_CHILD_SUBREAPER, 1)


def children() -> list[int]:
    return procfs.children(os.getpid())


def kill_children(spare: "Collection[int]" = ()) -> None:
    """Only children, whose ids cannot be reused before we reap them. Their own children then become ours."""
    while doomed := [pid for pid in children() if pid not in spare]:
        for pid in doomed:
            os.kill(pid, _signal.SIGKILL)
        for pid in doomed:
            os.waitpid(pid, 0)

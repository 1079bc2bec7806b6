"""Which processes are the sandbox's."""

import os

from pinfold._os.linux import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.gateway import Gateway


class ConfinedTree:
    def __init__(self, program: int, parent: int) -> None:
        self.program = program
        self.parent = parent  # Of the program and of its orphans: the supervisor, or process 1 of the namespaces.
        self.other_children: set[int] = set()  # The gateway, the keeper, and the launchers that `rightless` starts.
        self.keeper = 0  # Of isolated packages, which have limits of their own.
        self.gateway: Gateway | None = None

    def members(self) -> list[int]:
        roots = [pid for pid in procfs.children(self.parent) if pid not in self.other_children]
        return [*roots, *(pid for root in roots for pid in procfs.descendants(root))]

    def members_with_rightless(self) -> list[int]:
        """With the confined processes of the rightless sandboxes, which lie below a launcher and a supervisor each."""
        helpers = [pid for launcher in self.other_children - {self.keeper} for pid in procfs.children(launcher)]
        return [*self.members(), *(pid for helper in helpers for pid in procfs.descendants(helper))]

    def of_packages(self) -> list[int]:
        """The confined processes of isolated packages: those below the keeper with more seccomp filters than we."""
        below = procfs.descendants(self.keeper) if self.keeper else []
        return [pid for pid in below if _filters(pid) > _filters(os.getpid())]

    def counted(self) -> list[int]:
        """Every process whose CPU time and memory count against the limits."""
        return [pid for pid in procfs.descendants(os.getpid()) if not (self.gateway and pid == self.gateway.pid)]

    def has_member(self, thread: int) -> bool:
        pid = procfs.status(thread, "Tgid")
        while pid > 1 and pid not in self.other_children:
            pid = procfs.status(pid, "PPid")
            if pid == self.parent:
                return True
        return False


def _filters(pid: int) -> int:
    try:
        return procfs.status(pid, "Seccomp_filters")
    except ProcessLookupError:
        return 0

"""Shares a policy's work between Landlock and the supervisor.

Landlock is given a path only if the policy allows everything below it. All else it denies, and the supervisor opens on
the program's behalf. So a call that the supervisor lets continue can never get more than the policy grants.
"""

import os
import stat

from pinfold._os.linux import landlock
from pinfold._policy.decisions.files import FileRules, Grant, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy import Policy

LIMITS = (
    "limit-time limit-cpu limit-memory limit-processes limit-open-files limit-file-size limit-output"
).split()  # fmt: skip
# Such a file would hand any local user all the rights that the sandbox withholds.
REFUSED_MODES = stat.S_ISUID | stat.S_ISGID
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def limits_of(policy: "Policy") -> dict[str, float]:
    return {key: amount for key in LIMITS if (amount := policy.limit(key)) is not None}


class Plan:
    def __init__(
        self, policy: "Policy", files: FileRules, *, provider: str, abi: int, can_borrow: bool, sees_all: bool
    ) -> None:
        """`can_borrow`: pidfd_getfd works. `sees_all`: every open must reach the supervisor, as for a log."""
        self.abi = abi
        self.namespaced = provider != "landlock"
        self.can_borrow = can_borrow
        self.scopes_signals = abi >= landlock.ABI_WITH_SCOPES
        self.learning = policy.learning
        # In a network namespace the supervisor must make each socket, on the host. If it can borrow them and Landlock
        # stands behind it, a policy that uses the network gains nothing by that, and pays with each connection.
        uses_network = any(rule.value.startswith("ALLOW") for rule in policy.rules_for("net"))
        self.hides_network = self.namespaced and not (uses_network and can_borrow and abi >= landlock.ABI_WITH_TCP)
        self.limits = limits_of(policy)
        self.rights: dict[str, int] = {}
        self.runs_programs = self.learning or any(grant.access == "exec" for grant in files.grants)
        # Landlock's rule on /proc/self covers the first process only. The others get theirs from the supervisor, or
        # from a /proc that shows nothing but the sandbox's own processes and what is granted.
        has_children = self.runs_programs or not policy.python_layer or policy.deny_call("os.fork") is None
        has_rules_in_proc = any(path.startswith("/proc/") for path in files.exposed)
        self.masks_proc = has_children and provider == "unshare" and not has_rules_in_proc
        if self.masks_proc:
            self.rights["/proc"] = landlock.READ
        self.traps_every_open = sees_all or (has_children and not self.masks_proc) or "limit-open-files" in self.limits
        self.trapped_open_flags = WRITING_FLAGS if "limit-file-size" in self.limits else 0
        self.allows_udp = self.learning or policy.allows_udp
        self.datagrams = (
            self.allows_udp
            or any(grant.access == "write" and _is_socket(grant) for grant in files.exposed.values())
            or any(_is_datagram_socket(descriptor) for descriptor in range(3))
        )
        for grant in files.grants:
            self._place(grant, files)
        if self.learning:
            self.rights["/"] = landlock.READ | landlock.WRITE | landlock.EXECUTE
        if "limit-memory" in self.limits and "/dev/zero" in self.rights:
            self.rights["/dev/zero"] = landlock.READ  # Mapped for writing it is shared memory that nobody counts.
            self.trapped_open_flags |= WRITING_FLAGS

    def landlock_allows(self, path: str, wanted: int) -> bool:
        granted = 0
        for place in lineage(path):
            granted |= self.rights.get(place, 0)
        return wanted & granted == wanted

    def _add(self, path: str, rights: int) -> None:
        self.rights[path] = self.rights.get(path, 0) | rights

    def _place(self, grant: Grant, files: FileRules) -> None:
        if grant.kind == "virtual":
            # Semaphores open their files in /dev/shm for reading and writing.
            self.trapped_open_flags |= 0 if self.namespaced else os.O_RDWR
        elif grant.access == "list":
            if self.namespaced:
                self._add(grant.path, landlock.READ_DIR)
            else:  # Landlock would let all folders below it be listed too.
                self.trapped_open_flags |= os.O_DIRECTORY
        elif grant.access == "exec":
            self._place_program(grant, files)
        elif grant.rule is None:
            self._add(grant.path, landlock.READ | (landlock.WRITE if grant.access == "write" else 0))
        elif not files.is_hidden(grant.path):
            self._place_exposed(grant, files)

    def _place_program(self, grant: Grant, files: FileRules) -> None:
        if grant.kind != "missing":
            self._add(grant.path, landlock.READ | landlock.EXECUTE)
        if grant.kind == "missing" or files.deny_write(grant.path) is None:
            # It may be built during the run. The supervisor checks the name, and it must be readable by a rule.
            folder = existing_folder(grant.path)
            if files.deny_write(grant.path) is None:
                self._add(folder, landlock.EXECUTE)

    def _place_exposed(self, grant: Grant, files: FileRules) -> None:
        if is_replaceable(grant) or (files.has_ignores and grant.kind == "directory"):
            self.traps_every_open = True
            return
        self._add(grant.path, landlock.READ)
        if grant.access != "write":
            return
        if files.deny_write(grant.path) or (grant.kind == "directory" and not files.is_wholly_writable(grant.path)):
            self.trapped_open_flags |= WRITING_FLAGS
        else:
            self._add(grant.path, landlock.WRITE)


def is_replaceable(grant: Grant) -> bool:
    """Landlock's rules and bind mounts hold on to an inode, and this path may get a new one."""
    return grant.kind == "missing" or (grant.kind == "file" and grant.access == "write")


def existing_folder(path: str) -> str:
    return next((place for place in lineage(path)[1:] if os.path.isdir(place)), "/")


def _is_socket(grant: Grant) -> bool:
    try:
        return grant.kind == "special" and stat.S_ISSOCK(os.stat(grant.path).st_mode)
    except OSError:
        return False


def _is_datagram_socket(descriptor: int) -> bool:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    import _socket

    copy = _socket.socket(fileno=os.dup(descriptor))
    try:
        return copy.type not in (_socket.SOCK_STREAM, _socket.SOCK_SEQPACKET)
    finally:
        copy.close()

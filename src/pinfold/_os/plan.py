"""Shares a policy's work between Landlock and the supervisor. Nothing here does I/O.

Landlock is quick but blunt. Its rules attach to inodes that exist, and can only add rights, so it cannot be told "this
tree except .env" or "this file, once it exists". The supervisor can decide anything, but each call that it traps
costs a round trip. seccomp, which chooses what to trap, sees a call's numbers and never its path.

The plan keeps one invariant: Landlock is given a right on a path only if the policy allows it for everything below that
path. Whatever else the policy allows, Landlock denies, and the supervisor performs on the program's behalf. So a call
that is not trapped, or that the supervisor lets continue, can never get more than the policy grants, however its
arguments change meanwhile. An `open` is trapped to add rights, to be recorded, or to be counted against a limit.

In three cases Landlock is given more, and only the supervisor's check of the name holds the difference:

- The supervisor cannot perform an `execve`. So for an allowed program that the run may build, Landlock lets the
  readable files of its directory be executed.
- For the same reason, a run that asks is given the installed programs in advance, to read and to execute.
- A learning run is trusted, and is given everything.

A kind of call is trapped for the whole run if any grant needs that. Making a directory, a node or a symbolic link,
removing a directory, and changing metadata are always trapped; there the supervisor is the only barrier.
"""

import os
import stat

from pinfold._os.linux import landlock
from pinfold._policy.decisions.files import FileRules, Grant, is_within, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.mount_layout import MountLayout
    from pinfold._os.providers.host_facts import HostFacts
    from pinfold._policy import Policy

LIMITS = [f"limit-{name}" for name in "time cpu memory processes threads open-files file-size disk output".split()]
# Such a file would hand any local user all the rights that the sandbox withholds.
REFUSED_MODES = stat.S_ISUID | stat.S_ISGID
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def limits_of(policy: "Policy") -> dict[str, float]:
    return {key: amount for key in LIMITS if (amount := policy.limit(key)) is not None}


class Plan:
    def __init__(
        self,
        policy: "Policy",
        files: FileRules,
        host: "HostFacts",
        *,
        mounts: "MountLayout | None" = None,
        can_mask_proc: bool = False,
        is_recorded: bool = False,
        is_served: bool = False,
        asks: bool = False,
    ) -> None:
        """`mounts` is None without namespaces. A log, a learner or an application has the supervisor see every path."""
        is_watched = is_recorded or is_served or asks
        self.asks = asks
        self.host = host
        self.mounts = mounts
        self.namespaced = mounts is not None
        self.can_borrow = host.can_borrow
        self.scopes_signals = host.abi >= landlock.ABI_WITH_SCOPES
        self.learning = policy.learning
        self.limits = limits_of(policy)
        self.runs_programs = self.learning or asks or any(grant.access == "exec" for grant in files.grants)

        # In a network namespace the supervisor must make each socket, on the host. If it can borrow them and Landlock
        # stands behind it, a policy that uses the network gains nothing by that, and pays with each connection.
        uses_network = any(rule.value.startswith("ALLOW") for rule in policy.rules_for("net"))
        is_backed = host.can_borrow and host.abi >= landlock.ABI_WITH_TCP
        self.hides_network = self.namespaced and not (uses_network and is_backed)
        self.allows_udp = self.learning or policy.allows_udp
        self.datagrams = self.allows_udp or host.has_other_datagrams
        self.hides_interfaces = mounts is not None and not (mounts.shows_nearby or uses_network or self.learning)
        # A descriptor with these bits set may be a stand-in for a UDP or netlink socket: 960 to 1023 of each 1024.
        block = 1 << int(min(max(self.limits.get("limit-open-files", 1024), 64), 1024)).bit_length() - 1
        self.stand_in_bits = block - block // 16

        # Landlock's rule on /proc/self covers the first process only. The others get theirs from the supervisor, or
        # from a /proc that shows nothing but the sandbox's own processes and what is granted.
        has_children = self.runs_programs or not policy.python_layer or policy.deny_call("os.fork") is None
        self.masks_proc = has_children and can_mask_proc and not any(is_within(p, "/proc") for p in files.exposed)
        self.rights: dict[str, int] = {"/proc": landlock.READ} if self.masks_proc else {}

        self.decides_every_open = is_watched or (has_children and not self.masks_proc)
        self.decides_every_open |= "limit-open-files" in self.limits
        self.decided_open_flags = os.O_RDWR  # As pseudo-terminals and semaphores are opened.
        self.decided_open_flags |= WRITING_FLAGS if "limit-file-size" in self.limits else 0
        # The exposed paths that Landlock holds by their inode, which it misses if the host puts another there.
        self.held_by_inode: list[Grant] = []
        self._writable_trees: list[str] = []
        self._has_partly_writable = False
        for grant in files.grants:
            self._place(grant, files)
        if policy.network.names_other_hosts:
            self.held_by_inode += [grant for grant in files.grants if grant.path in host.name_files]
        for path in host.executables:
            self._add(path, landlock.READ_FILE | landlock.EXECUTE)
        if asks:
            self._add("/", landlock.EXECUTE)  # The kernel starts only a file that may be read too.
            for path in host.startable_later:
                self._add(path, landlock.READ)
        if self.learning:
            self.rights["/"] = landlock.READ | landlock.WRITE | landlock.EXECUTE
        self.keeps_file_ledger = bool(self.limits.keys() & {"limit-disk", "limit-memory"})
        if self.keeps_file_ledger:
            self._leave_writing_to_the_supervisor(files)

        # Hosts replace what they publish to a program. The working directory stays the old one in any case.
        self.traps_every_open = self.decides_every_open or any(
            grant.access != "write" and not is_within(host.working_directory, grant.path)
            for grant in self.held_by_inode
        )
        # While learning, so that the policy shows what was looked at. Otherwise, to tell a log what was out of sight.
        self.traps_stat = self.learning or (is_recorded and mounts is not None and not mounts.shows_nearby)
        self.traps_unlink = is_watched or self._has_partly_writable or self.keeps_file_ledger
        self.traps_rename = self.traps_unlink or not self._landlock_can_decide_renames(files)
        for tree in self._writable_trees:
            self._add(
                tree, (0 if self.traps_unlink else landlock.REMOVE_FILE) | (0 if self.traps_rename else landlock.MOVE)
            )

    @property
    def shown(self) -> list[str]:
        """The trees of the host that exist for the program."""
        return self.mounts.shown if self.mounts else ["/"]

    def landlock_allows(self, path: str, wanted: int) -> bool:
        granted = 0
        for place in lineage(path):
            granted |= self.rights.get(place, 0)
        return wanted & granted == wanted

    def _add(self, path: str, rights: int) -> None:
        self.rights[path] = self.rights.get(path, 0) | rights

    def _place(self, grant: Grant, files: FileRules) -> None:
        if grant.kind == "virtual":
            if not self.namespaced:  # The supervisor turns /dev/shm to the sandbox's own directory.
                self._has_partly_writable = True
        elif grant.access == "list":
            # Landlock would let all directories below it be listed too, which is harmless only where they are hidden.
            if self.mounts and not self.mounts.shows_nearby:
                self._add(grant.path, landlock.READ_DIR)
            else:
                self.decided_open_flags |= os.O_DIRECTORY
        elif grant.access == "exec":
            self._place_program(grant, files)
        elif grant.rule is None:
            self._add(grant.path, landlock.READ | (landlock.WRITE if grant.access == "write" else 0))
            if grant.access == "write" and grant.kind == "directory":
                self._writable_trees.append(grant.path)
        elif not files.is_hidden(grant.path):
            self._place_exposed(grant, files)

    def _place_program(self, grant: Grant, files: FileRules) -> None:
        if grant.kind != "missing":
            self._add(grant.path, landlock.READ | landlock.EXECUTE)
        if files.deny_write(grant.path) is None:
            # It may be built during the run. The supervisor checks the name, and it must be readable by a rule.
            self._add(self.host.existing_parents[grant.path], landlock.EXECUTE)

    def _place_exposed(self, grant: Grant, files: FileRules) -> None:
        is_wholly_writable = False
        if may_get_new_inode(grant) or (files.has_ignores and grant.kind == "directory"):
            self.decides_every_open = True
        else:
            self._add(grant.path, landlock.READ)
            self.held_by_inode.append(grant)
            if grant.access == "write" and files.is_wholly_writable(grant.path):
                self._add(grant.path, landlock.WRITE)
                is_wholly_writable = grant.kind == "directory"
            elif grant.access == "write":
                self.decided_open_flags |= WRITING_FLAGS
        if is_wholly_writable:
            self._writable_trees.append(grant.path)
        elif grant.access == "write":
            self._has_partly_writable = True

    def _leave_writing_to_the_supervisor(self, files: FileRules) -> None:
        """It must get to hold every file that is opened for writing, so no such open may succeed without it."""
        self.decided_open_flags |= WRITING_FLAGS
        not_files = {grant.path for grant in files.grants if grant.kind == "special"}
        if "limit-memory" in self.limits:
            not_files.discard("/dev/zero")  # Mapped for writing it is shared memory that nobody counts.
        for path in self.rights.keys() - not_files:
            self.rights[path] &= ~landlock.WRITE

    def _landlock_can_decide_renames(self, files: FileRules) -> bool:
        """And hard links. Landlock needs REFER for them, and does not know which paths a link must not be carried onto.

        Two mounts of one file system would also turn a rename that works on the host into EXDEV.
        """
        trees = self._writable_trees
        if self.host.abi < landlock.ABI_WITH_REFER:
            return False
        if any(path != tree and is_within(path, tree) for tree in trees for path in files.granted_paths):
            return False
        # /dev/shm is a file system of its own on any host.
        devices = [self.host.identities[tree][0] for tree in trees if tree != self.host.run_directory + "/shm"]
        return len(set(devices)) == len(devices)


def may_get_new_inode(grant: Grant) -> bool:
    """Landlock's rules and bind mounts are attached to an inode, and the program may put another at this path."""
    return grant.kind == "missing" or (grant.kind == "file" and grant.access == "write")

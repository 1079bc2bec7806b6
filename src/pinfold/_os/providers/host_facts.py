"""What the plan and the mount layout need to know of this host, so that they need no I/O themselves."""

import os
import stat
import sys

from pinfold._errors import SandBoxError
from pinfold._facts.nearby import existing_directory, nearby_directories
from pinfold._policy.decisions.files import FileRules, Grant

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold._os.job import PreparedJob
    from pinfold._policy import Policy

_WEAKER = "`pinfold doctor` says more, and os-sandbox=subprocess runs without a kernel boundary"


class HostFacts:
    def __init__(
        self,
        *,
        abi: int,
        can_borrow: bool,
        working_directory: str,
        run_directory: str,
        executables: "Sequence[str]",
        nearby: "Sequence[str]",
        existing_parents: dict[str, str],
        identities: dict[str, tuple[int, int]],
        has_other_datagrams: bool,
    ) -> None:
        self.abi = abi  # Landlock's.
        self.can_borrow = can_borrow  # pidfd_getfd works.
        self.working_directory = working_directory
        self.run_directory = run_directory
        self.executables = executables
        self.nearby = nearby
        self.existing_parents = existing_parents  # By granted path: the nearest directory above it that exists.
        self.identities = identities  # By exposed or writable path: its device and inode.
        self.has_other_datagrams = has_other_datagrams  # A granted Unix socket, or a standard stream, may take them.


def gather(policy: "Policy", files: FileRules, job: "PreparedJob") -> HostFacts:
    abi = require_kernel()
    varying = [
        grant for grant in files.grants if grant.rule or grant.access in ("write", "exec") or grant.kind == "missing"
    ]
    return HostFacts(
        abi=abi,
        can_borrow=can_borrow_descriptors(),
        working_directory=os.getcwd(),
        run_directory=job.run_directory,
        executables=job.executables,
        nearby=nearby_directories(policy, files, os.getcwd()),
        existing_parents={grant.path: existing_directory(os.path.dirname(grant.path)) for grant in varying},
        identities={grant.path: _identity_of(grant.path) for grant in varying},
        has_other_datagrams=any(_is_socket(g.path) for g in files.exposed.values() if g.access == "write")
        or any(map(_is_datagram_socket, range(3))),
    )


def require_kernel() -> int:
    """The Landlock ABI, or the reason why no kernel provider can work here."""
    if sys.platform != "linux":
        raise SandBoxError(f"the OS layer needs Linux, and this is {sys.platform}; {_WEAKER}")
    from pinfold._os.linux.syscalls import MACHINE, NATIVE

    if not NATIVE or sys.maxsize < 2**32:
        raise SandBoxError(f"the OS layer needs a 64-bit Python on x86-64 or aarch64, and this is {MACHINE}; {_WEAKER}")
    from pinfold._os.linux import landlock

    abi = landlock.abi()
    if not abi:
        raise SandBoxError(
            "this kernel offers no Landlock: it needs Linux 5.13 or later, with landlock in the boot option lsm=, and "
            f"a container profile that allows it; {_WEAKER}"
        )
    if not os.access(f"/proc/{os.getpid()}/mem", os.R_OK):
        raise SandBoxError(f"the supervisor needs /proc to be mounted; {_WEAKER}")
    return abi


def can_borrow_descriptors() -> bool:
    """Docker's and containerd's default profiles refuse pidfd_getfd."""
    from pinfold._os.linux.raw import syscall

    try:
        own = syscall("pidfd_open", os.getpid(), 0)
        try:
            os.close(syscall("pidfd_getfd", own, own, 0))
        finally:
            os.close(own)
    except OSError:
        return False
    return True


def is_replaced(grant: Grant, host: HostFacts) -> bool:
    """Whether an exposed path, as its rule spells it, leads to another inode than at the start."""
    return _identity_of(grant.rule.value if grant.rule else grant.path) != host.identities[grant.path]


def _identity_of(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:
        return -1, -1
    return found.st_dev, found.st_ino


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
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

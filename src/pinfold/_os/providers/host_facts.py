"""What the plan and the mount layout need to know of this host, so that they need no I/O themselves."""

import os
import stat
import sys

from pinfold._errors import SandBoxError
from pinfold._facts.nearby import existing_directory, nearby_directories
from pinfold._os.linux import procfs
from pinfold._policy.decisions.files import FileRules, Grant

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold._os.job import PreparedJob
    from pinfold._policy import Policy

_WEAKER = "`pinfold doctor` says more, and os-sandbox=subprocess runs without a kernel boundary"
_CANNOT_READ = "the supervisor must read the arguments of calls from the program's memory"
_NEEDS_CAPABILITY = 2  # Of Yama's scopes.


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
        forbidden_calls: "Sequence[str]" = (),
        ptrace_scope: int = 0,
        has_terminals: bool = False,
        name_files: "Sequence[str]" = (),
        name_servers: "Sequence[str]" = (),
        startable_later: "Sequence[str]" = (),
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
        self.forbidden_calls = forbidden_calls  # Of those that namespaces need, by a seccomp filter around us.
        self.ptrace_scope = ptrace_scope  # Yama's.
        self.has_terminals = has_terminals  # /dev/pts exists.
        self.name_files = name_files  # Where /etc/hosts and /etc/resolv.conf lead. Hosts replace both by a rename.
        self.name_servers = name_servers
        self.startable_later = startable_later  # In a run that asks: the programs that a yes could allow.


def gather(policy: "Policy", files: FileRules, job: "PreparedJob") -> HostFacts:
    abi = require_kernel()
    from pinfold._os.providers.outer_filter import FOR_NAMESPACES, forbidden_calls

    varying = [
        grant for grant in files.grants if grant.rule or grant.access in ("write", "exec") or grant.kind == "missing"
    ]
    name_files: list[str] = []
    servers: list[str] = []
    if policy.rules_for("net") or policy.learning or job.asks:
        from pinfold._facts.name_files import name_servers

        name_files, servers = [os.path.realpath("/etc/hosts"), os.path.realpath("/etc/resolv.conf")], [*name_servers()]
        varying += [grant for grant in files.grants if grant.path in name_files]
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
        forbidden_calls=[name for name in forbidden_calls() if name in FOR_NAMESPACES],
        ptrace_scope=ptrace_scope(),
        has_terminals=os.path.isdir("/dev/pts"),
        name_files=name_files,
        name_servers=servers,
        startable_later=_prepare_for_asking() if job.asks else (),
    )


def _prepare_for_asking() -> list[str]:
    from pinfold._facts.programs import startable_later
    from pinfold._os.providers.outer_filter import FOR_ASKING, forbidden_calls

    if any(name in FOR_ASKING for name in forbidden_calls()):
        raise SandBoxError(
            "asking stops the sandbox with ptrace, which a seccomp filter around Pinfold forbids; in a systemd unit "
            "add `SystemCallFilter=ptrace`, and in a container allow it in its profile"
        )
    return startable_later()


def require_kernel() -> int:
    """The Landlock ABI, or the reason why no kernel provider can work here."""
    if sys.platform != "linux":
        raise SandBoxError(f"the OS layer needs Linux, and this is {sys.platform}; {_WEAKER}")
    from pinfold._os.linux.syscalls import MACHINE, NATIVE

    if not NATIVE or sys.maxsize < 2**32:
        raise SandBoxError(f"the OS layer needs a 64-bit Python on x86-64 or aarch64, and this is {MACHINE}; {_WEAKER}")
    from pinfold._os.linux import landlock
    from pinfold._os.providers.outer_filter import NEEDED, forbidden_calls

    if forbidden := " ".join(name for name in forbidden_calls() if name in NEEDED):
        raise SandBoxError(
            f"Pinfold runs under a seccomp filter that forbids calls which it needs; in a systemd unit add "
            f"`SystemCallFilter={forbidden}`, and in a container allow them in its profile; {_WEAKER}"
        )
    abi = landlock.abi()
    if not abi:
        raise SandBoxError(
            "this kernel offers no Landlock: it needs Linux 5.13 or later, with landlock in the boot option lsm=, and "
            f"a container profile that allows it; {_WEAKER}"
        )
    if not os.access(f"/proc/{os.getpid()}/mem", os.R_OK):
        raise SandBoxError(f"the supervisor needs /proc to be mounted; {_WEAKER}")
    if ptrace_scope() > _NEEDS_CAPABILITY:
        raise SandBoxError(
            f"{_CANNOT_READ}, and Yama's kernel.yama.ptrace_scope=3 forbids that; set it to 1 in /etc/sysctl.d and "
            f"reboot; {_WEAKER}"
        )
    return abi


def ptrace_scope() -> int:
    try:
        return int(procfs.read("/proc/sys/kernel/yama/ptrace_scope"))
    except (OSError, ValueError):
        return 0


def require_readable_memory(child: int, host: HostFacts) -> None:
    """For a child without a user namespace. Over one with it, we keep the capability that Yama's scope 2 asks for."""
    if host.ptrace_scope == _NEEDS_CAPABILITY:
        raise SandBoxError(
            f"{_CANNOT_READ}, which Yama's kernel.yama.ptrace_scope=2 allows only in a user namespace, and this run "
            "has none, as under os-sandbox=landlock and while learning; run `sysctl kernel.yama.ptrace_scope=1`"
        )
    try:
        os.close(os.open(f"/proc/{child}/mem", os.O_RDONLY))
    except PermissionError:
        raise SandBoxError(
            f"{_CANNOT_READ}, and this host forbids that; see kernel.yama.ptrace_scope, which must be 0 or 1, and the "
            f"ptrace rules of AppArmor or SELinux; {_WEAKER}"
        ) from None


def can_borrow_descriptors() -> bool:
    """Docker's and containerd's default profiles refuse pidfd_getfd."""
    from pinfold._os.linux.raw import syscall
    from pinfold._os.providers.outer_filter import FOR_BORROWING, forbidden_calls

    if any(name in FOR_BORROWING for name in forbidden_calls()):
        return False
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

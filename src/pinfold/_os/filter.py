"""The seccomp allowlist: which system calls run, which are refused, and which go to the supervisor.

The table follows from the plan alone. seccomp sees a call's arguments as numbers, never what they point to.
"""

import errno
import os

from pinfold._os.linux.namespaces import ANY_NAMESPACE
from pinfold._os.linux.raw import PR_SET_DUMPABLE
from pinfold._os.linux.seccomp import (
    ALLOW,
    FLAG_NEW_LISTENER,
    NOTIFY,
    Condition,
    Verdict,
    differs,
    equals,
    has_any,
    is_null,
    refuse,
)
from pinfold._os.plan import REFUSED_MODES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.plan import Plan

# These touch only the process itself and descriptors that it already holds, or only read facts.
_HARMLESS = """
accept accept4 access alarm arch_prctl brk capget capset chdir clock_getres clock_gettime clock_nanosleep close
close_range copy_file_range dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait
eventfd eventfd2 exit exit_group faccessat faccessat2 fadvise64 fallocate fchdir fdatasync fgetxattr flistxattr flock
fork fstat fstatfs fsync ftruncate futex futex_waitv get_mempolicy getcpu getcwd getdents getdents64 getegid geteuid
getgid getgroups getitimer getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid
getrlimit getrusage getsid getsockopt gettid gettimeofday getuid getxattr inotify_add_watch inotify_init
inotify_init1 inotify_rm_watch ioprio_get landlock_add_rule landlock_create_ruleset landlock_restrict_self lgetxattr
listxattr llistxattr lseek lstat madvise mbind membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect
mremap msync munlock munlockall munmap nanosleep newfstatat pause pidfd_open pidfd_send_signal pipe pipe2 pkey_alloc
pkey_free pkey_mprotect poll ppoll prctl pread64 preadv preadv2 pselect6 pwrite64 pwritev pwritev2 read readahead
readlink readlinkat readv recvmmsg restart_syscall rseq rt_sigaction rt_sigpending rt_sigprocmask
rt_sigreturn rt_sigsuspend rt_sigtimedwait sched_get_priority_max sched_get_priority_min sched_getaffinity
sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_yield select sendfile set_mempolicy
set_robust_list set_tid_address setfsgid setfsuid setgid setgroups setitimer setpgid setregid setresgid setresuid
setreuid setrlimit setsid setuid shutdown sigaltstack signalfd signalfd4 splice stat statfs statx sync sync_file_range
syncfs sysinfo tee time timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
timerfd_gettime timerfd_settime times umask uname vfork wait4 waitid write writev
"""
# Callers expect EPERM of these. All else that is not listed gets ENOSYS: io_uring, which seccomp cannot see into;
# clone3 and openat2, whose flags lie in memory; System V IPC, keyrings, and whatever a newer kernel adds.
_PRIVILEGED = "chroot clock_settime mount pivot_root process_vm_readv process_vm_writev ptrace setns umount2 unshare"

OPEN_CALLS = ("open", "openat", "creat")
_MOVE_CALLS = ("link", "linkat", "rename", "renameat")
DIRECTORY_CALLS = (
    *_MOVE_CALLS,
    *"mkdir mkdirat mknod mknodat renameat2 rmdir symlink symlinkat unlink unlinkat".split(),
)
METADATA_CALLS = tuple(
    """chmod chown fchmod fchmodat fchown fchownat fremovexattr fsetxattr futimesat lchown lremovexattr lsetxattr
    removexattr setxattr truncate utime utimensat utimes""".split()
)
STAT_CALLS = ("access", "chdir", "faccessat", "faccessat2", "lstat", "newfstatat", "stat", "statx")
SOCKET_CALLS = tuple(
    "bind connect getpeername getsockname listen recvfrom recvmsg sendmmsg sendmsg sendto setsockopt socket".split()
)
COUNTED_CALLS = ("clone", "fork", "vfork", "mmap", "memfd_create", "exit_group", "fallocate", "ftruncate")
_SIGNAL_CALLS = ("kill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "tgkill", "tkill")
# The argument that names the process to tune.
TUNING_CALLS = {
    "ioprio_set": 1,
    "prlimit64": 0,
    "sched_setaffinity": 0,
    "sched_setattr": 0,
    "sched_setparam": 0,
    "sched_setscheduler": 0,
    "setpriority": 1,
}
PROCESS_CALLS = ("execve", "execveat", "ioctl", "setpgid", *_SIGNAL_CALLS, *TUNING_CALLS)

# Left out: TIOCSTI and TIOCLINUX push keystrokes, TIOCSPGRP takes the keyboard from the shell, FIOSETOWN aims signals,
# and FS_IOC_SETFLAGS changes a file through a read-only descriptor. The numbers are the same on both architectures.
_IOCTLS = {
    "TCGETS": 0x5401, "FIOCLEX": 0x5451, "FIONCLEX": 0x5450, "FIONBIO": 0x5421, "FIONREAD": 0x541B,
    "TCSETS": 0x5402, "TCSETSW": 0x5403, "TCSETSF": 0x5404, "TCSBRK": 0x5409, "TCXONC": 0x540A, "TCFLSH": 0x540B,
    "TCGETS2": 0x802C542A, "TCSETS2": 0x402C542B, "TCSETSW2": 0x402C542C, "TCSETSF2": 0x402C542D, "TCSBRKP": 0x5425,
    "TIOCSCTTY": 0x540E, "TIOCGPGRP": 0x540F, "TIOCOUTQ": 0x5411, "TIOCGWINSZ": 0x5413, "TIOCSWINSZ": 0x5414,
    "TIOCPKT": 0x5420, "TIOCNOTTY": 0x5422, "TIOCGETD": 0x5424, "TIOCGSID": 0x5429, "TIOCGPTN": 0x80045430,
    "TIOCSPTLCK": 0x40045431, "TIOCGPTPEER": 0x5441, "SIOCATMARK": 0x8905, "SIOCGIFNAME": 0x8910,
    "SIOCGIFINDEX": 0x8933, "FS_IOC_GETFLAGS": 0x80086601, "FICLONE": 0x40049409,
}  # fmt: skip
_TIOCSPGRP, _TIOCSTI = 0x5410, 0x5412
# (level, option): source routes, which send a packet to another address than the one that was allowed.
_ROUTING_OPTIONS = {
    "IP_OPTIONS": (0, 4),
    "IPV6_2292RTHDR": (41, 5),
    "IPV6_2292PKTOPTIONS": (41, 6),
    "IPV6_RTHDR": (41, 57),
}

# Joining a group has the kernel announce it to the network, even for a TCP socket.
_MULTICAST_OPTIONS = [(0, 35), (0, 39), (0, 42), (0, 46), (41, 20), (41, 27), (41, 42), (41, 46)]

_ACCESS_BITS = os.O_WRONLY | os.O_RDWR
_AT_REMOVEDIR, _AT_EMPTY_PATH = 0x200, 0x1000
_RENAME_WHITEOUT = 4
_CLONE_FILES, _CLONE_THREAD = 0x400, 0x10000
_F_SETFL, _F_SETOWN, _F_SETOWN_EX, _F_SETLEASE, _F_SETDELEG = 4, 8, 15, 1024, 1040
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_NETLINK_ROUTE, _SOL_IP, _SOL_IPV6 = 0, 0, 41
_STREAM, _DATAGRAM, _RAW, _SEQUENCED, _TYPE_BITS = 1, 2, 3, 5, 0xF
_F_SETPIPE_SZ, _SOL_SOCKET, _SO_SNDBUF = 1031, 1, 7
_TCP, _UDP = 6, 17
_MSG_DONTWAIT, _MSG_FASTOPEN = 0x40, 0x20000000
_PRIO_PROCESS, _IOPRIO_WHO_PROCESS = 0, 1
_MAP_SHARED, _MAP_ANONYMOUS = 0x1, 0x20
_EPERM, _EACCES, _ENOSYS = refuse(errno.EPERM), refuse(errno.EACCES), refuse(errno.ENOSYS)

Clauses = list[tuple[int, list[Condition]]]


def verdicts(plan: "Plan") -> dict[str, Verdict]:
    table: dict[str, Verdict] = dict.fromkeys(_HARMLESS.split(), ALLOW)
    table |= dict.fromkeys(_PRIVILEGED.split(), _EPERM)
    table |= dict.fromkeys((*METADATA_CALLS, "execve", "execveat", "bind", "connect", "listen"), NOTIFY)
    table["ioctl"] = [
        *[(ALLOW, [equals(1, request)]) for request in _IOCTLS.values()],
        (NOTIFY, [equals(1, _TIOCSPGRP)]),  # Allowed on a terminal of the program's own.
        (_EPERM, [equals(1, _TIOCSTI)]),
        (refuse(errno.ENOTTY), []),
    ]
    # Once the supervisor is gone, a listener of the program's own could answer its trapped calls.
    table["seccomp"] = [(_EPERM, [has_any(1, FLAG_NEW_LISTENER)]), (ALLOW, [])]
    return (
        table
        | _opening(plan)
        | _directories(plan)
        | _stat_probes(plan)
        | _network(plan)
        | _processes(plan)
        | _limits(plan)
    )


def _opening(plan: "Plan") -> dict[str, Verdict]:
    def opening(flags: int) -> Verdict:
        return [
            (ALLOW, [has_any(flags, os.O_PATH)]),
            # Landlock asks no right for an open that neither reads nor writes, nor, before ABI 3, for truncating.
            (_EACCES, [equals(flags, _ACCESS_BITS, _ACCESS_BITS)]),
            (NOTIFY, [equals(flags, os.O_TRUNC, _ACCESS_BITS | os.O_TRUNC)]),
            (
                _EPERM,
                [has_any(flags, os.O_CREAT | os.O_TMPFILE & ~os.O_DIRECTORY), has_any(flags + 1, REFUSED_MODES)],
            ),
            (NOTIFY, [has_any(flags, plan.decided_open_flags)]),
            (NOTIFY if plan.traps_every_open else ALLOW, []),
        ]

    traps_writes = plan.traps_every_open or plan.decided_open_flags & os.O_WRONLY
    creating: Verdict = [(_EPERM, [has_any(1, REFUSED_MODES)]), (NOTIFY if traps_writes else ALLOW, [])]
    return {"open": opening(1), "openat": opening(2), "creat": creating}


def _directories(plan: "Plan") -> dict[str, Verdict]:
    table: dict[str, Verdict] = dict.fromkeys(DIRECTORY_CALLS, NOTIFY)
    if not plan.traps_unlink:
        # An exposed directory may be removed and made again, which only the supervisor can imitate.
        table |= {"unlink": ALLOW, "unlinkat": [(NOTIFY, [has_any(2, _AT_REMOVEDIR)]), (ALLOW, [])]}
    if not plan.traps_rename:
        table |= dict.fromkeys(_MOVE_CALLS, ALLOW)
        table["renameat2"] = [(refuse(errno.EINVAL), [has_any(4, _RENAME_WHITEOUT)]), (ALLOW, [])]
    return table


def _stat_probes(plan: "Plan") -> dict[str, Verdict]:
    if not plan.traps_stat:
        return {}
    table: dict[str, Verdict] = dict.fromkeys(STAT_CALLS, NOTIFY)
    for name, flags in (("newfstatat", 3), ("statx", 2)):  # With this flag they are `fstat`.
        table[name] = [(ALLOW, [has_any(flags, _AT_EMPTY_PATH)]), (NOTIFY, [])]
    return table


def _network(plan: "Plan") -> dict[str, Verdict]:
    def kind(value: int) -> Condition:
        return equals(1, value, _TYPE_BITS)

    local = ALLOW if plan.can_borrow else NOTIFY
    internet = ALLOW if plan.can_borrow and not plan.hides_network else NOTIFY
    # A datagram socket can name a new destination in every send, so it exists only where sends are trapped.
    # Elsewhere the supervisor hands out a stand-in for UDP, as it always does for netlink: see `stand_ins`.
    udp = internet if plan.datagrams else NOTIFY
    local_kinds = [_STREAM, _SEQUENCED, *([_DATAGRAM] if plan.datagrams else [])]
    creation: Clauses = [(local, [equals(0, _AF_UNIX), kind(each)]) for each in local_kinds]
    for family in (_AF_INET, _AF_INET6):
        creation += [(internet, [equals(0, family), kind(_STREAM), equals(2, each)]) for each in (0, _TCP)]
        creation += [(udp, [equals(0, family), kind(_DATAGRAM), equals(2, each)]) for each in (0, _UDP)]
    creation += [
        (NOTIFY, [equals(0, _AF_NETLINK), kind(each), equals(2, _NETLINK_ROUTE)]) for each in (_DATAGRAM, _RAW)
    ]
    pairs = local_kinds if plan.can_borrow else [_STREAM, _SEQUENCED]
    no_fast_open = refuse(errno.EOPNOTSUPP)  # It connects as it sends.
    refused_options = [*_ROUTING_OPTIONS.values(), *([] if plan.allows_udp else _MULTICAST_OPTIONS)]
    may_be_stand_in = equals(0, plan.stand_in_bits, plan.stand_in_bits)
    imitated: Clauses = [(NOTIFY, [may_be_stand_in]), (ALLOW, [])]
    addressed: Clauses = [(NOTIFY, [])] if plan.datagrams else imitated
    return {
        "socket": [*creation, (_EACCES, [])],
        "socketpair": [*[(ALLOW, [equals(0, _AF_UNIX), kind(each)]) for each in pairs], (_EACCES, [])],
        "sendto": [
            (no_fast_open, [has_any(3, _MSG_FASTOPEN)]),
            (NOTIFY if plan.learning else ALLOW, is_null(4)),
            *addressed,
        ],
        "sendmsg": [(no_fast_open, [has_any(2, _MSG_FASTOPEN)]), *addressed],
        "sendmmsg": [(no_fast_open, [has_any(3, _MSG_FASTOPEN)]), *addressed],
        # An answer of the supervisor's must seem to come from the name server, or be there at once like netlink's.
        "recvfrom": [(NOTIFY, [may_be_stand_in, has_any(3, _MSG_DONTWAIT)]), (ALLOW, is_null(4)), *addressed],
        "recvmsg": addressed,
        "getsockname": imitated,
        "getpeername": imitated,
        "setsockopt": [
            *[(_EPERM, [equals(1, level), equals(2, option)]) for level, option in refused_options],
            (NOTIFY if "limit-memory" in plan.limits else ALLOW, [equals(1, _SOL_SOCKET), equals(2, _SO_SNDBUF)]),
            *[(NOTIFY, [may_be_stand_in, equals(1, level)]) for level in (_SOL_IP, _SOL_IPV6)],
            (ALLOW, []),
        ],
    }


def _processes(plan: "Plan") -> dict[str, Verdict]:
    table: dict[str, Verdict] = dict.fromkeys(_SIGNAL_CALLS, ALLOW)
    # A lease or a delegation makes other processes wait for the file.
    controls: Clauses = [(_EPERM, [equals(1, command)]) for command in (_F_SETLEASE, _F_SETDELEG)]
    if "limit-memory" in plan.limits:  # Each pipe is counted at its usual size.
        controls.append((_EPERM, [equals(1, _F_SETPIPE_SZ), has_any(2, 0xFFFF0000), differs(2, 0x10000)]))
    if not plan.scopes_signals:
        if plan.namespaced:
            # Of the processes outside, only the caller's own group can still be named: as 0.
            table["kill"] = [(NOTIFY, [equals(0, 0)]), (ALLOW, [])]
        else:
            table = dict.fromkeys(table, NOTIFY)
        table["pidfd_send_signal"] = _ENOSYS
        # Each of these has the kernel send SIGIO to a process or group of the caller's choice.
        controls += [
            (_EPERM, [equals(1, _F_SETOWN)]),
            (_EPERM, [equals(1, _F_SETOWN_EX)]),
            (_EPERM, [equals(1, _F_SETFL), has_any(2, os.O_ASYNC)]),
        ]
    if not plan.namespaced:
        # From inside another job's group, a read of the terminal would have the kernel stop that job.
        table["setpgid"] = [(ALLOW, [equals(1, 0)]), (NOTIFY, [])]
    table["fcntl"] = [*controls, (ALLOW, [])]
    one_process = {"setpriority": _PRIO_PROCESS, "ioprio_set": _IOPRIO_WHO_PROCESS}
    for name, target in TUNING_CALLS.items():
        clauses: Clauses = [(_EPERM, [differs(0, one_process[name])])] if name in one_process else []
        others: Clauses = [(_EPERM, [equals(target, 1)]), (ALLOW, [])] if plan.namespaced else [(NOTIFY, [])]
        table[name] = [*clauses, (ALLOW, [equals(target, 0)]), *others]
    # A new process must be counted, or at least be watched for activity.
    forking = NOTIFY if plan.limits.keys() - {"limit-time", "limit-output", "limit-file-size"} else ALLOW
    threading = NOTIFY if "limit-threads" in plan.limits else ALLOW
    table["fork"] = table["vfork"] = forking
    table["clone"] = [
        (_EPERM, [has_any(0, ANY_NAMESPACE)]),
        (threading, [equals(0, _CLONE_THREAD | _CLONE_FILES, _CLONE_THREAD | _CLONE_FILES)]),
        # The supervisor relies on one descriptor table for each process.
        (_EPERM, [has_any(0, _CLONE_THREAD | _CLONE_FILES)]),
        (forking, []),
    ]
    return table


def _limits(plan: "Plan") -> dict[str, Verdict]:
    table: dict[str, Verdict] = {}
    if plan.limits.keys() & {"limit-memory", "limit-open-files", "limit-disk"}:
        # It would close the process's directory in /proc to the supervisor, which counts there.
        table["prctl"] = [(_EPERM, [equals(0, PR_SET_DUMPABLE), equals(1, 0)]), (ALLOW, [])]
    if "limit-memory" in plan.limits:
        # Both hold pages that no process's resident size shows.
        table["memfd_create"] = NOTIFY
        table["mmap"] = [(NOTIFY, [has_any(3, _MAP_SHARED), has_any(3, _MAP_ANONYMOUS)]), (ALLOW, [])]
    if "limit-cpu" in plan.limits:
        table["exit_group"] = NOTIFY  # A child that nobody waits for takes its CPU time with it.
    if "limit-disk" in plan.limits:
        table["fallocate"] = table["ftruncate"] = NOTIFY
    if "limit-file-size" in plan.limits:
        # With a mode it reserves blocks without making the file longer.
        table["fallocate"] = [
            (NOTIFY if "limit-disk" in plan.limits else ALLOW, [equals(1, 0)]),
            (refuse(errno.EOPNOTSUPP), []),
        ]
    return table

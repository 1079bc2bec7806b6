"""Our numbers and structure layouts agree with the kernel's headers, on both architectures.

The C compiler checks static assertions and builds nothing, so the host's compiler can read the other architecture's
headers: both are little-endian with 64-bit longs and pointers.
"""

import os
import shutil
import subprocess

import pytest

from pinfold._os import filter as allowlist
from pinfold._os.linux import landlock, namespaces, notify, raw, seccomp, syscalls
from pinfold._os.supervisor.files import directory_ops, metadata, paths
from pinfold._os.supervisor.limits import buffers
from pinfold._os.supervisor.network import addresses, sending, sockets
from support.host import cannot_run

KERNEL_HEADERS = """
stddef.h asm/unistd.h asm/ioctls.h asm/termbits.h asm/signal.h asm/sockios.h linux/audit.h linux/capability.h
linux/fcntl.h linux/filter.h linux/fs.h linux/in.h linux/in6.h linux/ioprio.h linux/landlock.h linux/limits.h
linux/mman.h linux/mount.h linux/openat2.h linux/prctl.h linux/resource.h linux/sched.h linux/seccomp.h
linux/sockios.h linux/time_types.h linux/udp.h linux/un.h linux/utime.h
"""
# The kernel leaves these definitions to the C library.
LIBC_HEADERS = "stddef.h sys/socket.h sys/mount.h netinet/in.h"

# Each module's constants, as OUR_NAME=EXPRESSION. Without an expression it is the prefix and our name.
KERNEL_CONSTANTS = [
    (landlock, "LANDLOCK_ACCESS_FS_", "EXECUTE WRITE_FILE READ_FILE READ_DIR MAKE_REG MAKE_SOCK"),
    (landlock, "LANDLOCK_ACCESS_FS_", "REMOVE_DIR REMOVE_FILE MAKE_DIR MAKE_FIFO MAKE_SYM REFER"),
    (allowlist, "", "_F_SETPIPE_SZ"),
    (allowlist, "", "_AT_REMOVEDIR _AT_EMPTY_PATH _RENAME_WHITEOUT"),
    (landlock, "LANDLOCK_", "_CREATE_RULESET_VERSION _RULE_PATH_BENEATH"),
    (namespaces, "", "_NEW_MOUNT=CLONE_NEWNS _NEW_IPC=CLONE_NEWIPC _NEW_USER=CLONE_NEWUSER"),
    (namespaces, "", "_NEW_PID=CLONE_NEWPID _NEW_NETWORK=CLONE_NEWNET _NEW_CGROUP=CLONE_NEWCGROUP"),
    (namespaces, "", "_NEW_UTS=CLONE_NEWUTS _AT_RECURSIVE _ATTRIBUTE_READ_ONLY=MOUNT_ATTR_RDONLY _SIGCHLD"),
    (namespaces, "MS_", "_NOSUID _NODEV _NOEXEC _BIND _RECURSIVE=MS_REC _UNBINDABLE _PRIVATE"),
    (notify, "SECCOMP_IOCTL_NOTIF_", "_RECEIVE=SECCOMP_IOCTL_NOTIF_RECV _SEND _ID_VALID"),
    (notify, "", "_ADD_DESCRIPTOR=SECCOMP_IOCTL_NOTIF_ADDFD _CONTINUE=SECCOMP_USER_NOTIF_FLAG_CONTINUE"),
    (notify, "", "_ADD_AT_NUMBER=SECCOMP_ADDFD_FLAG_SETFD _ADD_AND_ANSWER=SECCOMP_ADDFD_FLAG_SEND"),
    (notify, "", "_SIG_SETMASK PATH_MAX"),
    (raw, "", "AT_FDCWD PR_SET_PDEATHSIG PR_CAPBSET_DROP PR_SET_CHILD_SUBREAPER PR_SET_NO_NEW_PRIVS"),
    (raw, "", "_CAPABILITY_VERSION_3=_LINUX_CAPABILITY_VERSION_3 _RESOLVE_NO_SYMLINKS"),
    (seccomp, "SECCOMP_RET_", "ALLOW NOTIFY=SECCOMP_RET_USER_NOTIF _ERRNO _SET_MODE_FILTER=SECCOMP_SET_MODE_FILTER"),
    (seccomp, "SECCOMP_FILTER_", "FLAG_NEW_LISTENER _FLAG_WAIT_KILLABLE_RECV"),
    (seccomp, "", "_LOAD=BPF_LD|BPF_W|BPF_ABS _AND=BPF_ALU|BPF_AND|BPF_K _RETURN=BPF_RET|BPF_K"),
    (seccomp, "", "_JUMP_EQUAL=BPF_JMP|BPF_JEQ|BPF_K _JUMP_AT_LEAST=BPF_JMP|BPF_JGE|BPF_K"),
    (allowlist, "", "_TIOCSTI _CLONE_FILES _CLONE_THREAD _F_SETFL _F_SETOWN _F_SETOWN_EX _F_SETLEASE"),
    (allowlist, "", "_TCP=IPPROTO_TCP _UDP=IPPROTO_UDP _PRIO_PROCESS _IOPRIO_WHO_PROCESS _MAP_SHARED _MAP_ANONYMOUS"),
    (directory_ops, "", "_AT_REMOVEDIR _AT_SYMLINK_FOLLOW _RENAME_NOREPLACE _RENAME_EXCHANGE"),
    (paths, "", "AT_SYMLINK_NOFOLLOW AT_EMPTY_PATH"),
    (metadata, "", "_MAX_ATTRIBUTE=XATTR_SIZE_MAX"),
]
LIBC_CONSTANTS = [
    (allowlist, "", "_AF_UNIX _AF_INET _AF_INET6 _MSG_FASTOPEN _SOL_SOCKET _SO_SNDBUF"),
    (buffers, "", "_SO_MEMINFO"),
    (allowlist, "", "_STREAM=SOCK_STREAM _DATAGRAM=SOCK_DGRAM _SEQUENCED=SOCK_SEQPACKET"),
    (namespaces, "MNT_", "_DETACH"),
    (sending, "", "_MSG_ZEROCOPY"),
]
# Each is checked where the headers are new enough to have it.
RECENT = {
    "LANDLOCK_ACCESS_FS_TRUNCATE": landlock.TRUNCATE,
    "LANDLOCK_ACCESS_NET_BIND_TCP | LANDLOCK_ACCESS_NET_CONNECT_TCP": landlock._TCP_BIND_AND_CONNECT,
    "LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET | LANDLOCK_SCOPE_SIGNAL": landlock._SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS,
    "SECCOMP_IOCTL_NOTIF_SET_FLAGS": notify._SET_FLAGS,
    "SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP": notify._SYNC_WAKE_UP,
    "PIDFD_THREAD": sockets._PIDFD_THREAD,
    "F_SETDELEG": allowlist._F_SETDELEG,
}


def _named(table):
    found = []
    for module, prefix, items in table:
        for name, _, expression in (item.partition("=") for item in items.split()):
            found.append((expression or prefix + name.removeprefix("_"), getattr(module, name)))
    return found


def _layout(structure, packed, **fields):
    """`packed` is what we make of field values that are each a distinct byte, so each shows where it lies."""
    places = [(f"offsetof(struct {structure}, {name})", packed.index(value)) for name, value in fields.items()]
    return [(f"sizeof(struct {structure})", len(packed)), *places]


def _kernel_layouts():
    notification = notify._NOTIFICATION.pack(*range(1, 13))
    return [
        *_layout("seccomp_notif", notification, id=1, pid=2, flags=3, **{"data.nr": 4, "data.args": 7}),
        *_layout("seccomp_notif_resp", notify._response(1, 2, 3, 4), id=1, val=2, error=3, flags=4),
        *_layout("seccomp_notif_addfd", notify._addition(1, 2, 3, 4, 5), flags=2, srcfd=3, newfd=4, newfd_flags=5),
        *_layout("sock_filter", seccomp._instruction(1, 2, 3, 4), code=1, jt=2, jf=3, k=4),
        *_layout("sock_fprog", raw.words(1, 2), len=1, filter=2),
        *_layout("open_how", raw.words(1, 2, 3), flags=1, mode=2, resolve=3),
        *_layout("mount_attr", raw.words(1, 2, 3, 4), attr_set=1),
        *_layout("landlock_path_beneath_attr", raw.words(1) + b"\2\0\0\0", allowed_access=1, parent_fd=2),
        ("offsetof(struct seccomp_data, nr)", seccomp._NUMBER_OFFSET),
        ("offsetof(struct seccomp_data, arch)", seccomp._ARCH_OFFSET),
        ("offsetof(struct seccomp_data, args)", seccomp._ARGUMENTS_OFFSET),
        ("sizeof(sigset_t)", len(notify._ALL_SIGNALS)),
        ("sizeof(struct __kernel_sockaddr_storage)", addresses.MAX_LENGTH),
        ("LANDLOCK_ACCESS_FS_MAKE_SYM * 2 - 1", landlock._FILE_RIGHTS_BY_ABI[1]),
        ("LANDLOCK_ACCESS_FS_REFER * 2 - 1", landlock._FILE_RIGHTS_BY_ABI[2]),
        # The code has these as plain numbers.
        ("sizeof(struct __user_cap_header_struct)", 8),
        ("sizeof(struct __user_cap_data_struct) * _LINUX_CAPABILITY_U32S_3", 24),
        ("sizeof(struct utimbuf)", 16),
        ("2 * sizeof(struct __kernel_timespec)", 32),
        ("2 * sizeof(struct __kernel_old_timeval)", 32),
        ("sizeof(struct sockaddr_un)", 110),
        ("sizeof(struct sockaddr_in)", 16),
        ("offsetof(struct sockaddr_in, sin_addr)", 4),
        ("offsetof(struct sockaddr_in6, sin6_addr)", 8),
        ("offsetof(struct sockaddr_in6, sin6_scope_id)", 24),
    ]


def _socket_options():
    harmless = "IP_TOS IP_TTL IP_PKTINFO UDP_SEGMENT IPV6_PKTINFO IPV6_HOPLIMIT IPV6_TCLASS".split()
    options = [*allowlist._ROUTING_OPTIONS.items(), *zip(harmless, sorted(sending._HARMLESS_CONTROLS), strict=True)]
    levels = [(f"IPPROTO_{name.partition('_')[0]}", level) for name, (level, _) in options]
    return [*levels, *((name, option) for name, (_, option) in options)]


def _compile(headers, claims, options=(), recent=()):
    compiler = shutil.which("cc")
    if not compiler:
        cannot_run("no C compiler is installed")

    def claim(expression, value):
        return f'_Static_assert(({expression}) == {value}LL, "we have {value:#x} for {expression}");'

    lines = [*(f"#include <{header}>" for header in headers.split()), *(claim(*each) for each in claims)]
    for expression, value in recent:
        lines += [f"#ifdef {expression.split()[0]}", claim(expression, value), "#endif"]
    command = [compiler, "-fsyntax-only", "-D_GNU_SOURCE", *options, "-x", "c", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, timeout=60)
    return [line for line in result.stderr.splitlines() if "error" in line] if result.returncode else []


@pytest.fixture(params=syscalls.NUMBERS)
def machine(request):
    """The name of an architecture, and the compiler options that select its headers."""
    is_native = request.param == syscalls.MACHINE
    folder = "/usr/include" if is_native else f"/usr/{request.param}-linux-gnu/include"
    if not os.path.exists(f"{folder}/linux/landlock.h"):
        package = {"x86_64": "amd64", "aarch64": "arm64"}[request.param]
        cannot_run(f"linux-libc-dev{'' if is_native else f'-{package}-cross'} is not installed")
    return request.param, [] if is_native else ["-I", folder]


def test_constants_and_layouts(machine):
    claims = [*_named(KERNEL_CONSTANTS), *allowlist._IOCTLS.items(), *_kernel_layouts(), *_socket_options()]
    assert _compile(KERNEL_HEADERS, claims, machine[1], RECENT.items()) == []


def test_system_call_numbers(machine):
    name, options = machine
    claims = [(f"__NR_{call}", number) for call, number in syscalls.NUMBERS[name].items()]
    claims.append((f"AUDIT_ARCH_{name.upper()}", syscalls.AUDIT_ARCH[name]))
    assert _compile(KERNEL_HEADERS, claims, options) == []


def test_the_flags_that_the_filter_takes_from_python():
    """A C library may widen one, as musl does with O_ACCMODE."""
    names = "O_ACCMODE O_PATH O_TRUNC O_CREAT O_WRONLY O_RDWR O_DIRECTORY O_TMPFILE O_CLOEXEC".split()
    assert _compile("linux/fcntl.h", [*((name, getattr(os, name)) for name in names), ("FASYNC", os.O_ASYNC)]) == []


def test_what_the_c_library_defines():
    message = sending.MESSAGE.pack(1, 2, 3, 4, 5, 6)
    claims = [
        *_named(LIBC_CONSTANTS),
        *_layout(
            "msghdr", message, msg_name=1, msg_namelen=2, msg_iov=3, msg_iovlen=4, msg_control=5, msg_controllen=6
        ),
        *_layout("iovec", sending.BUFFER.pack(1, 2), iov_base=1, iov_len=2),
        *_layout("cmsghdr", sending._CONTROL.pack(1, 2, 3), cmsg_len=1, cmsg_level=2, cmsg_type=3),
        ("offsetof(struct mmsghdr, msg_len)", sending.MESSAGE.size),
    ]
    assert _compile(LIBC_HEADERS, claims) == []


def test_a_wrong_number_is_noticed():
    assert "we have 0x1 for AT_FDCWD" in _compile("linux/fcntl.h", [("AT_FDCWD", 1)])[0]


def test_every_call_that_the_filter_names_has_a_number():
    """The filter passes over a name that its architecture lacks, so a misspelt one would go unseen."""
    names = [*allowlist._HARMLESS.split(), *allowlist._PRIVILEGED.split()]
    names += [*allowlist.DIRECTORY_CALLS, *allowlist.METADATA_CALLS, *allowlist.STAT_CALLS, *allowlist.PROCESS_CALLS]
    assert {*names, *allowlist.TUNING_CALLS} <= syscalls.NUMBERS["x86_64"].keys()

"""The gateway gives up its rights before it reads a byte from the program or from a server."""

import errno
import os
import resource
import signal
from collections.abc import Iterable

from pinfold._os.linux import landlock, seccomp
from pinfold._os.linux.raw import PR_SET_DUMPABLE, PR_SET_PDEATHSIG, drop_privileges, syscall

_MAX_MEMORY = 2 << 30
_PR_SET_NAME = 15
_FIONBIO = 0x5421
_MSG_FASTOPEN = 0x20000000  # With it, a send could connect a socket to any address.
# Enough to work on descriptors that it has, and to load a certificate. None of these makes a socket or a process.
_CALLS = """
    read write readv writev recvfrom recvmsg shutdown getsockopt setsockopt getsockname getpeername close fcntl lseek
    poll ppoll open openat stat fstat newfstatat statx memfd_create mmap munmap mremap mprotect madvise brk futex
    getrandom getpid gettid clock_gettime gettimeofday time rt_sigaction rt_sigprocmask rt_sigreturn restart_syscall
    sigaltstack exit exit_group
""".split()


def confine(readable: Iterable[str]) -> None:
    """`readable` are the host's certificates, which OpenSSL loads as it needs them."""
    syscall("prctl", _PR_SET_NAME, b"gateway\0")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    most_memory = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if most_memory == resource.RLIM_INFINITY or most_memory > _MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    drop_privileges()
    syscall("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
    ruleset = landlock.Ruleset(landlock.abi())
    for path in filter(os.path.exists, readable):
        place = os.open(path, os.O_PATH)
        ruleset.allow(place, landlock.READ_FILE)
        os.close(place)
    ruleset.enforce()
    syscall("prctl", PR_SET_DUMPABLE, 0)
    refused = seccomp.refuse(errno.EPERM)
    verdicts: dict[str, seccomp.Verdict] = dict.fromkeys(_CALLS, seccomp.ALLOW)
    verdicts["ioctl"] = [(seccomp.ALLOW, [seccomp.equals(1, _FIONBIO)]), (refused, [])]
    verdicts["sendto"] = [(refused, [seccomp.has_any(3, _MSG_FASTOPEN)]), (seccomp.ALLOW, [])]
    for name, flags in (("open", 1), ("openat", 2)):  # Before its third ABI, Landlock lets O_TRUNC through.
        verdicts[name] = [(refused, [seccomp.has_any(flags, os.O_TRUNC)]), (seccomp.ALLOW, [])]
    seccomp.install_without_listener(seccomp.compile_filter(verdicts))

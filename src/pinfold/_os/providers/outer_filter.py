"""What a seccomp filter that Pinfold itself runs under, such as systemd's, does to the calls that it needs.

Such a filter may kill the process that makes a call. So the calls are tried in a child, with arguments that the kernel
rejects. Without a filter nothing is tried.
"""

import errno
import os

from pinfold._os.linux.raw import PR_SET_DUMPABLE, PR_SET_NO_NEW_PRIVS, syscall

NEEDED = (
    *("landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self", "seccomp"),
    *("capset", "openat2", "process_vm_readv"),
)
FOR_NAMESPACES = ("mount", "mount_setattr", "pivot_root", "umount2")
FOR_BORROWING = ("pidfd_open", "pidfd_getfd")
FOR_ASKING = ("ptrace",)
# Of the other calls, EPERM may be the kernel's own answer, and there is a way round it.
_NEVER_EPERM = tuple(name for name in NEEDED if name != "process_vm_readv")
_PR_GET_SECCOMP = 21
_INVALID = (2**64 - 1, 0, 0, 0, 0, 2**64 - 1)  # As a descriptor, an address and flags.

_known: list[list[str]] = []


def forbidden_calls() -> list[str]:
    if not _known:
        forbidden: list[str] = []
        untried = [*NEEDED, *FOR_NAMESPACES, *FOR_BORROWING, *FOR_ASKING] if _is_filtered() else []
        while untried:
            errors = _try_in_child(untried)
            forbidden += [name for name, error in zip(untried, errors, strict=False) if _is_refusal(name, error)]
            forbidden += untried[len(errors) :][:1]  # The child died of it.
            untried = untried[len(errors) + 1 :]
        _known.append(forbidden)
    return _known[0]


def _is_filtered() -> bool:
    try:
        return bool(syscall("prctl", _PR_GET_SECCOMP))
    except OSError:
        return False  # The kernel has no seccomp, as installing our own filter will report.


def _is_refusal(name: str, error: int) -> bool:
    return error == errno.EPERM and name in _NEVER_EPERM


def _try_in_child(names: list[str]) -> bytes:
    """The errno of each call, up to the one that killed the child."""
    errors, errors_end = os.pipe()
    with open(errors, "rb") as reader:
        try:
            child = os.fork()
            if child == 0:
                try:
                    syscall("prctl", PR_SET_DUMPABLE, 0)  # No core dump.
                    syscall("prctl", PR_SET_NO_NEW_PRIVS, 1)  # Without it, Landlock itself answers EPERM.
                    for name in names:
                        os.write(errors_end, bytes([_error_of(name)]))
                finally:
                    os._exit(0)
        finally:
            os.close(errors_end)
        found = reader.read()
    try:
        os.waitpid(child, 0)
    except ChildProcessError:
        pass  # SIGCHLD is ignored.
    return found


def _error_of(name: str) -> int:
    try:
        syscall(name, *_INVALID)
    except OSError as error:
        return (error.errno or 0) & 0xFF
    return 0

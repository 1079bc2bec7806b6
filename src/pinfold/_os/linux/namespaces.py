"""Namespaces and mounts. The numbers are those of <linux/sched.h> and <linux/mount.h>."""

import os

from pinfold._os.linux.raw import AT_FDCWD, syscall, words

_NEW_MOUNT, _NEW_IPC, _NEW_USER, _NEW_PID, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_NEW_CGROUP, _NEW_UTS = 0x2000000, 0x4000000
_OURS = _NEW_USER | _NEW_MOUNT | _NEW_PID | _NEW_IPC
ANY_NAMESPACE = _OURS | _NEW_NETWORK | _NEW_CGROUP | _NEW_UTS

_NOSUID, _NODEV, _NOEXEC, _BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 2, 4, 8, 0x1000, 0x4000, 1 << 17, 1 << 18
_AT_RECURSIVE = 0x8000
_ATTRIBUTE_READ_ONLY = 1
_DETACH = 2
_SIGCHLD = 17


def fork_into_new(hides_network: bool) -> int:
    """As `os.fork`, with the child as process 1 of new namespaces. The caller must have no other thread."""
    return syscall("clone", _OURS | _NEW_NETWORK * hides_network | _SIGCHLD)


def keep_identity(user: int, group: int) -> None:
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        descriptor = os.open(f"/proc/self/{name}", os.O_WRONLY)
        try:
            os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)


def mount_empty(target: str) -> None:
    syscall("mount", 0, b"/", 0, _RECURSIVE | _PRIVATE)
    syscall("mount", b"tmpfs", os.fsencode(target), b"tmpfs", _NOSUID | _NODEV, b"mode=755")
    syscall("mount", 0, os.fsencode(target), 0, _UNBINDABLE)  # A recursive bind must not copy the new root into itself.


def mount_processes(target: str) -> None:
    syscall("mount", b"proc", os.fsencode(target), b"proc", _NOSUID | _NODEV | _NOEXEC)


def bind(source: str, target: str) -> None:
    syscall("mount", os.fsencode(source), os.fsencode(target), 0, _BIND | _RECURSIVE)


def make_read_only(target: str) -> None:
    """The mount at `target`, and every mount below it."""
    attributes = words(_ATTRIBUTE_READ_ONLY, 0, 0, 0)
    syscall("mount_setattr", AT_FDCWD, os.fsencode(target), _AT_RECURSIVE, attributes, len(attributes))


def enter_root(root: str) -> None:
    os.chdir(root)
    syscall("pivot_root", b".", b".")
    syscall("umount2", b".", _DETACH)

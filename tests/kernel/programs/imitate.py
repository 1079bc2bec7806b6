"""`imitate.py HOST ARGUMENTS` is `pinfold ARGUMENTS` on a poorer host.

An outer seccomp filter takes calls away, and the Landlock probe is replaced. Pinfold has no switch for either.
"""

import ctypes
import errno
import os
import sys

ALLOW, ERRNO, KILL_PROCESS, MASKED_EQUAL = 0x7FFF0000, 0x50000, 0x80000000, 7
CLONE_NEWUSER, WAIT_KILLABLE_RECV, PIDFD_THREAD = 0x10000000, 0x20, 0x80
PR_CAPBSET_DROP, DOCKER_CAPABILITIES = 24, 0xA80425FB
MOUNT_CALLS = ["mount", "umount2", "pivot_root", "open_tree", "move_mount", "fsopen", "fsmount", "mount_setattr"]
SANDBOX_CALLS = ["landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self", "seccomp"]

libseccomp = ctypes.CDLL("libseccomp.so.2")
libseccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(libseccomp.seccomp_init(ALLOW))


def refuse(call, code=errno.EPERM, argument=None, flag=0):
    """Without a `code`, the call kills."""
    action = ctypes.c_uint32(ERRNO | code if code else KILL_PROCESS)
    number = call if isinstance(call, int) else libseccomp.seccomp_syscall_resolve_name(call.encode())
    condition = (ctypes.c_uint64 * 3)((argument or 0) | MASKED_EQUAL << 32, flag, flag)
    assert libseccomp.seccomp_rule_add_array(rules, action, number, int(argument is not None), condition) == 0


def old_kernel(abi, last_call):
    from pinfold._os.linux import landlock

    real = landlock.abi()
    landlock.abi = lambda: min(abi, real)
    refuse("pidfd_open", errno.EINVAL, 1, PIDFD_THREAD)
    for number in range(last_call + 1, 470):
        refuse(number, errno.ENOSYS)


def linux_5_13():
    old_kernel(abi=1, last_call=446)
    refuse("seccomp", errno.EINVAL, 1, WAIT_KILLABLE_RECV)


def ubuntu_24_04():
    """A user namespace can be made, but has no capabilities."""
    old_kernel(abi=4, last_call=461)
    for call in MOUNT_CALLS:
        refuse(call)


def no_user_namespaces():
    refuse("unshare", errno.EPERM, 0, CLONE_NEWUSER)
    refuse("clone", errno.EPERM, 0, CLONE_NEWUSER)
    refuse("clone3", errno.ENOSYS)


def docker():
    refuse("clone", errno.EPERM, 0, CLONE_NEWUSER)
    refuse("clone3", errno.ENOSYS)
    for call in [*MOUNT_CALLS, "unshare", "setns", "pidfd_getfd", "kcmp", "keyctl", "bpf", "perf_event_open"]:
        refuse(call)
    if os.geteuid() == 0:
        for capability in range(64):
            if not DOCKER_CAPABILITIES >> capability & 1:
                ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0)
        header = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)(DOCKER_CAPABILITIES, DOCKER_CAPABILITIES)) == 0


def no_landlock():
    for number in (444, 445, 446):
        refuse(number, errno.ENOSYS)


def no_seccomp():
    refuse("seccomp", errno.ENOSYS)


def listener_taken():
    """As under WSL2's mirrored networking, where the filter chain already has a listener."""
    new_listener = 8
    refuse("seccomp", errno.EBUSY, 1, new_listener)


def systemd(code=None, allowed=()):
    """Of the calls that Pinfold makes, those that `systemd-analyze syscall-filter @system-service` does not list."""
    for call in {*MOUNT_CALLS, *SANDBOX_CALLS, "pidfd_getfd"} - set(allowed):
        refuse(call, code)


def systemd_with_eperm():
    systemd(errno.EPERM)


def systemd_as_advised():
    systemd(allowed=SANDBOX_CALLS)


def yama(scope):
    """Only what the setting reads as. `make old-kernel` has the real one."""
    from pinfold._os.providers import host_facts

    host_facts.ptrace_scope = lambda: scope


def yama_2():
    yama(2)


def yama_3():
    yama(3)


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    assert libseccomp.seccomp_load(rules) == 0

    from pinfold._cli import main

    sys.exit(main())

"""The system call tables agree with libseccomp on both architectures."""

import ctypes

import pytest

from pinfold._os.linux.syscalls import NUMBERS
from support.host import cannot_run

# From this number on, a new call gets the same number on every architecture.
FIRST_SHARED = 424


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_numbers_agree_with_libseccomp(machine):
    try:
        libseccomp = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        cannot_run("libseccomp is not installed")
    architecture = libseccomp.seccomp_arch_resolve_name(machine.encode())

    def resolve(name):
        return libseccomp.seccomp_syscall_resolve_name_arch(architecture, name.encode())

    ours, unknown = NUMBERS[machine], -1
    every_name = {*NUMBERS["x86_64"], *NUMBERS["aarch64"]}
    theirs = {name: resolve(name) for name in every_name if resolve(name) >= 0}
    newer = {name for name in ours if resolve(name) == unknown}

    assert len(theirs) > 150
    assert {name: number for name, number in ours.items() if name not in newer} == theirs
    for name in newer:
        assert NUMBERS["x86_64"][name] == NUMBERS["aarch64"][name] >= FIRST_SHARED
    assert len(set(ours.values())) == len(ours)

"""What this host can do, found without asking Pinfold, so that a bug in Pinfold cannot turn into a skip."""

import ctypes
import functools
import os
import subprocess
import sys

import pytest

from support.namespace import loopback_only

KERNEL_PROVIDERS = ("landlock", "unshare", "bwrap")

_PROBES = {
    "unshare": ["unshare", "--user", "--map-root-user", "--mount", "--pid", "--net", "--fork", "--mount-proc", "true"],
    "bwrap": ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"],
    "network namespace": loopback_only(["true"]),
}


def cannot_run(reason):
    """Skip visibly on a user's machine. In CI, where everything has to run, fail."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"this test cannot be skipped in CI: {reason}", pytrace=False)
    pytest.skip(reason)


def require(feature):
    """Go on only with `feature`: a provider's name, or "network namespace"."""
    if reason := why_missing(feature):
        cannot_run(reason)


def landlock_abi():
    if sys.platform != "linux":
        return 0
    create_ruleset, ask_version = 444, 1
    return max(0, ctypes.CDLL(None).syscall(create_ruleset, None, ctypes.c_size_t(0), ask_version))


@functools.cache
def why_missing(feature):
    if feature in (*KERNEL_PROVIDERS, "auto") and not landlock_abi():
        return "this host has no Landlock"
    if feature not in _PROBES:
        return None
    try:
        probe = subprocess.run(_PROBES[feature], capture_output=True, text=True, timeout=60)
    except OSError as error:
        return f"{feature} is unavailable: {error}"
    return f"{feature} is unavailable: {probe.stderr.strip()[-200:]}" if probe.returncode else None

"""The suites here are not named test_*.py, so that only test_offline.py starts them."""

import socket

import pytest


def pytest_pycollect_makemodule(module_path):
    """Runs before a suite, and with it its library, is imported."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError(f"{module_path.name} needs a network namespace: run test_offline.py")

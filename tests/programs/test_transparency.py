"""A quick part of CPython's own test suite gives the same results under a wide policy."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from support.host import require

ROOT = Path(__file__).parents[2]
MODULES = ["glob", "tempfile", "fileio", "fcntl", "posixpath", "pkgutil", "shelve", "asyncio.test_server"]


@pytest.mark.kernel
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_cpythons_own_tests_end_as_they_do_plainly(project, tmp_path):
    if not importlib.util.find_spec("test") or not importlib.util.find_spec("test.test_glob"):
        pytest.skip("this Python was packaged without its test suite")
    require("unshare")
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "benchmarks.transparency", "--jobs=1", f"--json={report}", *MODULES]
    path = f"{project.environment['PATH']}:/usr/sbin:/sbin"
    # A short TMPDIR: the tests put Unix sockets there, whose paths hold 107 bytes.
    variables = {"PYTHONPATH": str(ROOT), "PATH": path, "TMPDIR": "/tmp"}
    assert project.execute(command, env=variables, timeout=280).returncode == 0
    for provider, (total, differences) in json.loads(report.read_text()).items():
        assert total > 200
        assert differences == {}, provider

"""Fixtures for all tests. A test that needs more than this host has skips visibly, and fails when CI=true."""

import pytest

pytest.register_assert_rewrite("support")

from support.host import KERNEL_PROVIDERS, require  # noqa: E402
from support.namespace import loopback_only as wrap_in_namespace  # noqa: E402
from support.project import Project  # noqa: E402
from support.servers import WebServer  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "kernel: needs a kernel provider (Linux with Landlock)")
    config.addinivalue_line("markers", "slow: left out of `make test`; `make test-slow` runs it")


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernel"):
        require("landlock")


@pytest.fixture
def project(tmp_path):
    """A scratch folder in which to run the real command: `project.run(code, policy).output`."""
    project = Project(tmp_path)
    yield project
    project.close()


_KERNEL_PARAMETERS = [pytest.param(name, marks=pytest.mark.kernel) for name in KERNEL_PROVIDERS]


@pytest.fixture(params=_KERNEL_PARAMETERS)
def provider(request):
    """The name of each kernel provider."""
    require(request.param)
    return request.param


@pytest.fixture(params=[*_KERNEL_PARAMETERS, "subprocess"])
def any_provider(request):
    """The name of each provider that confines."""
    require(request.param)
    return request.param


@pytest.fixture
def server(tmp_path):
    """A web server on loopback, whose /hello.txt says "hello"."""
    folder = tmp_path / "served"
    folder.mkdir()
    (folder / "hello.txt").write_text("hello")
    with WebServer(folder) as server:
        yield server


@pytest.fixture
def loopback_only():
    """A function that wraps a command so that it runs in a network namespace that has only loopback."""
    require("network namespace")
    return wrap_in_namespace

import importlib.util
import sys
import tempfile

import pytest

from support.host import cannot_run
from support.offline import NO_REPORTING


@pytest.fixture
def needs():
    """Go on only if these packages are installed. Nothing is imported to find that out."""

    def check(*packages):
        for package in packages:
            if importlib.util.find_spec(package) is None:
                cannot_run(f"{package} is not installed; `make setup-integrations` installs it")

    return check


@pytest.fixture
def offline(project, loopback_only):
    """Run a command with the libraries' reporting off, in a network namespace that has only loopback."""
    assert not {"agents", "inspect_ai", "langchain_core", "pydantic_ai", "ray", "smolagents"} & sys.modules.keys()

    def run(command, *, env=None, **keywords):
        environment = NO_REPORTING | {"RAY_TMPDIR": ray_folder} | (env or {})
        return project.execute(loopback_only(command), env=environment, timeout=400, **keywords)

    # pytest's folders have paths too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_folder:
        yield run

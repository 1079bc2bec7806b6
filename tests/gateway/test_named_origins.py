"""An origin that is not on loopback. Each run has a network namespace of its own, whose one device has the address."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import pytest

from gateway.stand_in import TOKEN
from support.host import cannot_run
from support.offline import NO_REPORTING

pytestmark = pytest.mark.kernel

ADDRESS = "198.41.200.1"
RULES = "secret=API_TOKEN|https://api.test\nhttp=ALLOW|GET|https://api.test/v1/*\npython-import=@stdlib\n"
FETCH = """
import os, urllib.request

def fetch(url):
    request = urllib.request.Request(url, None, {"Authorization": os.environ["API_TOKEN"]})
    try:
        return str(urllib.request.urlopen(request, timeout=30).status)
    except OSError as error:
        return str(getattr(error, "code", "refused"))
"""


@pytest.fixture
def beside_a_server(project, loopback_only):
    files = {
        "/etc/hosts": project.write("../hosts", f"127.0.0.1 localhost\n{ADDRESS} api.test alias.test\n"),
        "/etc/nsswitch.conf": project.write("../nsswitch.conf", "hosts: files\n"),
    }
    server = [sys.executable, "-I", Path(__file__).with_name("programs") / "beside_a_server.py"]

    def run(*command, env, timeout=60):
        wrapped = loopback_only([*server, *command], addresses=[ADDRESS], files=files)
        return project.execute(wrapped, env=env, timeout=timeout).output.splitlines()

    return run


@pytest.mark.parametrize("more", ["", "net=ALLOW|*|*|*|OUT\npy-sandbox=false"], ids=["two-rules", "wide-net-rule"])
def test_origins_by_name(project, beside_a_server, more):
    # The bare address comes first, so that no lookup of the program's has shown whose it is.
    urls = [f"https://{ADDRESS}/v1/a", "https://api.test/v1/a", "https://api.test/b", "https://alias.test/v1/a"]
    project.prepare(f"{FETCH}\nprint(*map(fetch, {urls}))", RULES + more)
    assert beside_a_server(*project.command, "run", "main.py", env={"API_TOKEN": TOKEN}) == ["403 200 403 403", TOKEN]


@pytest.mark.slow
@pytest.mark.timeout(450)
def test_on_ray_the_node_supplies_the_value(project, beside_a_server):
    if not importlib.util.find_spec("ray"):
        cannot_run("ray is not installed; `make setup-integrations` installs it")
    driver = """
import ray
from pinfold.integrations.ray import RayExecutor

if __name__ == "__main__":
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    os.environ["API_TOKEN"] = "the driver has another value"
    with RayExecutor() as pool:
        print(pool.submit(fetch, "https://api.test/v1/a").result())
"""
    project.prepare(FETCH + driver, RULES)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:  # For Ray's Unix sockets.
        variables = {"API_TOKEN": TOKEN, "RAY_TMPDIR": short, **NO_REPORTING}
        assert beside_a_server(sys.executable, "main.py", env=variables, timeout=400)[-2:] == ["200", TOKEN]

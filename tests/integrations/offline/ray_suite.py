"""RayExecutor on a real cluster of two nodes. Each node is a `ray start` of its own, with one CPU."""

import concurrent.futures
import contextlib
import dataclasses
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import pinfold
from pinfold import Policy
from pinfold.integrations.ray import RayExecutor
from support.manual import ROOT, blocks
from support.offline import NO_REPORTING
from support.processes import status
from support.project import eventually

ADDRESS = "127.0.0.1:6379"  # The network namespace is this suite's own.
AUTHENTICATION = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
STDLIB = "python-import=@stdlib\n"
WITHOUT_LANDLOCK = """
import os, runpy, sys
host = runpy.run_path(sys.argv[1])
host["no_landlock"]()
assert host["libseccomp"].seccomp_load(host["rules"]) == 0
os.execv(sys.argv[2], sys.argv[2:])
"""

# As for functions of a driver's __main__: the nodes cannot import this module.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def descendants(pid):
    found = [pid]
    for parent in found:
        for path in Path(f"/proc/{parent}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, path.read_text().split())
    return found


def command_line(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


def is_template(pid):
    """A Ray worker keeps a template for later tasks. It runs no task itself, and dies with the worker."""
    with contextlib.suppress(OSError):
        return "template_process" in command_line(pid) and command_line(status(pid, "PPid")).startswith("ray::")
    return False


class Node:
    def __init__(self, name, folder, *options, wrapper=()):
        self.name = name
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
        size = ["--num-cpus=1", "--object-store-memory=100000000", f'--resources={{"{name}": 100}}']
        environment = os.environ | {
            "NODE_NAME": name,
            "TMPDIR": folder,
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "300",
        }
        self.process = subprocess.Popen([*wrapper, *start, *size, *options], env=environment, cwd=folder)

    def wait_until_up(self):
        def find():
            return [node["NodeID"] for node in ray.nodes() if node["Alive"] and self.name in node["Resources"]]

        (self.id,) = eventually(find, 100)
        return self

    def executor(self, policy=STDLIB, *, soft=False, timeout=None, **options):
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self.id, soft=soft)
        return RayExecutor(Policy.parse(policy), timeout=timeout, ray_options=options)

    def sandboxed(self):
        marks = ("pinfold._workers.guest.", "pinfold._os.launcher.template_process")  # Started afresh, or forked.
        ours = [pid for pid in descendants(self.process.pid) if any(mark in command_line(pid) for mark in marks)]
        return [pid for pid in ours if not is_template(pid)]

    def kill(self):
        """Ray's processes only. The sandboxes have to die by themselves."""
        if self.process.returncode is None:
            for pid in descendants(self.process.pid):
                if not any(part in command_line(pid) for part in ("pinfold._os", "pinfold._workers")):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture(scope="module")
def start_node():
    os.environ.update(AUTHENTICATION)
    # Not pytest's folder, whose path is too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as nodes:

        def start(name, *options, **keywords):
            node = Node(name, folder, *(options or [f"--address={ADDRESS}"]), **keywords)
            nodes.callback(node.kill)
            return node

        yield start
        ray.shutdown()


@pytest.fixture(scope="module")
def cluster(start_node):
    head = start_node("head", "--head", "--include-dashboard=false", "--node-ip-address=127.0.0.1")
    second = start_node("second")
    ray.init(ADDRESS)
    return head.wait_until_up(), second.wait_until_up()


@dataclasses.dataclass
class Mark:
    points: int


class Rejected(ValueError):
    made = 0

    def __init__(self, name, reason):
        super().__init__(f"{name}: {reason}")
        Rejected.made += 1


def read(path):
    with open(path) as file:
        return file.read()


def announce_and_wait(folder):
    """Waits only on the node "second"."""
    node = os.environ["NODE_NAME"]
    with open(f"{folder}/runs", "a") as file:
        file.write(f"{node}\n")
    if node == "second":
        time.sleep(300)
    return node


def runs_in(folder):
    return (folder / "runs").read_text().split() if (folder / "runs").exists() else []


def announcing(folder):
    return f"{STDLIB}expose-rw={folder}\nenv=NODE_NAME=${{NODE_NAME}}"


def test_bad_arguments_are_refused_before_a_cluster_is_needed(tmp_path):
    with pytest.raises(pinfold.SandBoxError, match=r"call ray\.init"):
        RayExecutor(Policy.parse(""))
    with pytest.raises(pinfold.SandBoxError, match="cannot be learned on a cluster"):
        RayExecutor(Policy.parse(f"learn={tmp_path}/policy"))
    with pytest.raises(ValueError, match="timeout"):
        RayExecutor(Policy.parse(""), timeout=0)


def test_tasks_spread_over_both_nodes_and_each_is_confined(cluster):
    def where(number):
        time.sleep(0.05)
        return number, os.environ["NODE_NAME"], "RAY_AUTH_TOKEN" in os.environ, pinfold.is_in_sandbox()

    policy = Policy.parse(STDLIB + "env=NODE_NAME=${NODE_NAME}")
    with RayExecutor(policy, ray_options={"scheduling_strategy": "SPREAD"}) as pool:
        results = list(pool.map(where, range(20)))
    assert [result[0] for result in results] == list(range(20))
    assert {result[1:] for result in results} == {("head", False, True), ("second", False, True)}


def test_the_policy_travels_with_the_job_and_the_kernel_holds_it(cluster, tmp_path):
    key, file = tmp_path / "key", tmp_path / "job.policy"
    key.write_text("stand-in")
    file.write_text(f"expose-ro={key}")
    allowed = RayExecutor(file, ray_options={"resources": {"second": 1}})
    file.unlink()
    with allowed, cluster[1].executor() as guarded, cluster[1].executor("py-sandbox=false") as kernel_only:
        assert allowed.submit(read, str(key)).result() == "stand-in"
        error = guarded.submit(read, str(key)).exception()
        assert isinstance(error, OSError) and error.denial.action == "read"
        assert isinstance(kernel_only.submit(read, str(key)).exception(), PermissionError | FileNotFoundError)


def test_a_task_cannot_reach_ray_itself(cluster):
    def connect():
        import socket

        socket.create_connection(("127.0.0.1", 6379)).close()

    with cluster[0].executor("py-sandbox=false") as pool:
        assert isinstance(pool.submit(connect).exception(), OSError)
    with cluster[0].executor("py-sandbox=false\nnet=ALLOW|tcp|127.0.0.1|6379|OUT") as pool:
        assert pool.submit(connect).exception() is None


def test_values_and_exceptions_come_back_as_from_executor(cluster):
    def mark(points) -> Mark:
        return Mark(points)

    def reject():
        raise Rejected("essay", "late")

    with cluster[1].executor(STDLIB + "python-import=numpy") as pool:
        assert pool.submit(mark, points=3).result() == Mark(3)
        assert pool.submit(lambda array: array * 2, numpy.arange(100_000)).result()[-1] == 199_998
        error = pool.submit(reject).exception()
        assert (type(error), str(error), Rejected.made) == (Rejected, "essay: late", 0)
        assert "in reject" in str(error.__cause__)
        assert isinstance(pool.submit(object).exception(), pinfold.SandBoxProtocolError)
        assert isinstance(pool.submit(id, threading.Lock()).exception(), pinfold.SandBoxProtocolError)
        stop = pool.submit(sys.exit, 3).exception()
        assert isinstance(stop, pinfold.SandBoxBaseExceptionError) and stop.code == 3


def test_a_hang_or_a_crash_costs_one_task_and_no_state_is_shared(cluster):
    with cluster[1].executor("py-sandbox=false", timeout=2) as pool:
        assert isinstance(pool.submit(time.sleep, 300).exception(), pinfold.SandBoxTimeoutError)
        assert isinstance(pool.submit(os._exit, 1).exception(), pinfold.SandBoxCrashError)
        pool.submit(lambda: setattr(sys, "left_behind", 1)).result()
        assert pool.submit(lambda: hasattr(sys, "left_behind")).result() is False


def test_a_module_that_the_node_lacks_is_named(cluster, tmp_path, monkeypatch):
    (tmp_path / "only_on_the_driver.py").write_text("def task(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with cluster[0].executor() as pool, pytest.raises(pinfold.SandBoxError, match="only_on_the_driver"):
        pool.submit(__import__("only_on_the_driver").task).result()


def test_a_callback_may_submit(cluster):
    again = concurrent.futures.Future()
    with cluster[0].executor() as pool:
        pool.submit(time.sleep, 0.2).add_done_callback(lambda _: again.set_result(pool.submit(abs, -2)))
        assert again.result(60).result() == 2
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_a_node_with_another_version_fails_its_tasks(cluster, monkeypatch):
    monkeypatch.setattr(pinfold, "__version__", "0.0.0")
    with cluster[0].executor() as pool, pytest.raises(pinfold.SandBoxError, match=r"the driver has 0\.0\.0"):
        pool.submit(abs, 1).result()


def test_cancelling_stops_running_and_waiting_tasks_and_leaves_no_sandbox(cluster, tmp_path):
    pool = cluster[1].executor(announcing(tmp_path))
    futures = [pool.submit(announce_and_wait, str(tmp_path)) for _ in range(3)]
    assert eventually(lambda: runs_in(tmp_path), 60)
    running = cluster[1].sandboxed()
    assert running
    pool.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures)
    assert eventually(lambda: not any(map(command_line, running)))
    assert eventually(lambda: not cluster[0].sandboxed() and not cluster[1].sandboxed())


def test_the_manuals_example(cluster, project):
    environment = NO_REPORTING | AUTHENTICATION | {"RAY_ADDRESS": ADDRESS}
    project.write("example.py", *blocks("docs/ray.md", "python", "RayExecutor"))
    assert project.python("example.py", env=environment).output.endswith("[4, 6]")


def test_losing_a_node_fails_its_task_unless_retries_are_asked_for(cluster, tmp_path):
    head, second = cluster
    once, twice = tmp_path / "once", tmp_path / "twice"
    once.mkdir(), twice.mkdir()
    with (
        second.executor(announcing(once), soft=True, num_cpus=0.5) as plain,
        second.executor(announcing(twice), soft=True, num_cpus=0.5, max_retries=1) as retrying,
        head.executor() as other,
    ):
        try:
            lost, retried = plain.submit(announce_and_wait, str(once)), retrying.submit(announce_and_wait, str(twice))
            unharmed = other.submit(lambda: time.sleep(1) or "done")
            assert eventually(lambda: runs_in(once) and runs_in(twice), 60)
            running = second.sandboxed()
        finally:
            second.kill()
        assert isinstance(lost.exception(), pinfold.SandBoxCrashError)
        assert (retried.result(), unharmed.result()) == ("head", "done")
        assert (runs_in(once), runs_in(twice)) == (["second"], ["second", "head"])
        assert plain.submit(announce_and_wait, str(once)).result() == "head"
    assert running and eventually(lambda: not any(map(command_line, running)))


def test_a_node_that_cannot_confine_fails_its_tasks(cluster, start_node, tmp_path):
    wrapper = [sys.executable, "-c", WITHOUT_LANDLOCK, str(ROOT / "tests/kernel/programs/imitate.py")]
    weak = start_node("weak", wrapper=wrapper).wait_until_up()
    with weak.executor(announcing(tmp_path)) as pool, pytest.raises(pinfold.SandBoxError, match="Landlock") as failure:
        pool.submit(announce_and_wait, str(tmp_path)).result()
    assert weak.id[:8] in str(failure.value)
    assert not runs_in(tmp_path)
    with cluster[0].executor(announcing(tmp_path)) as pool:
        assert pool.submit(announce_and_wait, str(tmp_path)).result() == "head"

"""`Executor`."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import threading
import time
import xml.etree.ElementTree

import numpy as np
import pytest

import pinfold
from pinfold import Executor, Policy

pytestmark = pytest.mark.kernel

POLICY = Policy.parse("python-import=@stdlib, numpy")
BONUS = 10


@pytest.fixture(scope="module")
def pool():
    with Executor(POLICY, max_workers=2, timeout=30) as executor:
        yield executor


@dataclasses.dataclass
class Score:
    points: int


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@contextlib.contextmanager
def bonus():
    yield BONUS


def grade(n) -> Score:
    with bonus() as extra:
        return Score(fibonacci(n) + extra)


def test_it_is_an_executor_for_functions_lambdas_and_closures(pool):
    factor = 3
    assert isinstance(pool, concurrent.futures.Executor)
    assert list(pool.map(grade, [10, 11])) == [Score(65), Score(99)]
    assert pool.submit(functools.partial(grade, n=1)).result() == Score(11)
    assert list(pool.map(lambda n: n * factor, range(60))) == list(range(0, 180, 3))
    assert pool.submit(lambda: xml.etree.ElementTree.fromstring("<a/>").tag).result() == "a"
    assert pool.submit(asyncio.sleep, 0, "awaited").result() == "awaited"
    assert pool.submit(pinfold.is_in_sandbox).result() is True
    assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
    assert isinstance(pool.submit(next, iter(())).exception().__cause__, StopIteration)
    assert isinstance(pool.submit(print, threading.Lock()).exception(), pinfold.SandBoxProtocolError)


def test_a_task_takes_only_the_globals_that_it_names(pool):
    assert pool.submit(lambda: [name for name in globals() if name.isupper() and BONUS]).result() == ["BONUS"]


def test_a_module_that_a_task_names_needs_a_rule(pool):
    assert pool.submit(lambda: np.arange(3).sum()).result() == 3
    assert isinstance(pool.submit(lambda: pytest.__name__).exception(), pinfold.RuleModuleNotFoundError)


def test_nothing_is_carried_over(provider):
    def leave_files():
        found = hasattr(sys, "trace"), os.listdir(tempfile.gettempdir()), "TRACE" in os.environ
        sys.trace = os.environ["TRACE"] = "left"
        os.makedirs(tempfile.gettempdir() + "/a/b")
        os.chmod(tempfile.gettempdir() + "/a", 0)
        return found

    with Executor(Policy.parse(f"python-import=@stdlib\nos-sandbox={provider}"), 1) as pool:
        assert [pool.submit(leave_files).result() for _ in range(3)] == [(False, [], False)] * 3


def test_no_process_of_a_task_outlives_it(tmp_path, provider):
    def leave_a_daemon():
        lock = os.open(tmp_path / "lock", os.O_CREAT | os.O_RDWR)
        __import__("fcntl").flock(lock, 2 | 4)  # Exclusive, without waiting. It lasts as long as the daemon.
        if not os.fork():
            os.setsid()
            time.sleep(60)
        time.sleep(0.05)
        return "locked"

    with Executor(Policy.parse(f"py-sandbox=false\nexpose-rw={tmp_path}\nos-sandbox={provider}"), 1) as pool:
        assert [pool.submit(leave_a_daemon).result() for _ in range(2)] == ["locked"] * 2


def test_tasks_run_side_by_side_and_apart(tmp_path):
    def meet(name):
        open(f"{tempfile.gettempdir()}/{name}", "w").close()
        (tmp_path / name).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        return os.listdir(tempfile.gettempdir())

    with Executor(Policy.parse(f"python-import=@stdlib\nexpose-rw={tmp_path}"), 2, timeout=30) as pool:
        assert list(pool.map(meet, "ab")) == [["a"], ["b"]]


def test_preloaded_modules_are_there_and_random_numbers_differ():
    with Executor(POLICY, 1, preload=["numpy.random", "random"]) as pool:
        assert pool.submit(lambda: "numpy.random" in sys.modules).result()
        draws = [pool.submit(lambda: (np.random.rand(), __import__("random").random())).result() for _ in range(2)]
    assert len({*draws[0], *draws[1]}) == 4
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        Executor(POLICY, preload=["no_such_module"])


@pytest.mark.parametrize("provider", ["auto", "subprocess"])
def test_a_templates_modules_are_there_whether_or_not_a_sandbox_is_forked_from_it(provider):
    policy = Policy.parse(f"python-import=sys\nos-sandbox={provider}")
    with pinfold.Template(["colorsys"]) as template, Executor(policy, 1, template=template) as pool:
        assert pool.submit(lambda: "colorsys" in sys.modules).result()
    with pytest.raises(TypeError, match=r"pinfold\.Template"):
        Executor(policy, template=["colorsys"])


def test_a_fault_fails_only_its_task():
    with Executor(Policy.parse("py-sandbox=false"), 2, timeout=1) as pool:
        hang, crash, fine = pool.submit(time.sleep, 60), pool.submit(os.abort), pool.submit(abs, -1)
        assert str(hang.exception()) == "the call took more than 1 s"
        assert str(crash.exception()) == "the worker was killed by SIGABRT during the call"
        assert fine.result() == pool.submit(abs, 1).result() == 1


def test_shutdown_cancels_what_waits_and_refuses_more():
    pool = Executor(POLICY, 1)
    running, *waiting = [pool.submit(time.sleep, 0.2) for _ in range(3)]
    while not running.running() and not running.done():
        time.sleep(0.001)
    pool.shutdown(wait=False, cancel_futures=True)
    assert running.result() is None
    assert waiting[-1].cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_it_serves_an_event_loop_under_the_enclosing_policy(tmp_path):
    (tmp_path / "a").write_text("a")

    async def main():
        with Executor() as pool:
            return await asyncio.get_running_loop().run_in_executor(pool, (tmp_path / "a").read_text)

    assert pinfold.run(main(), expose_ro=tmp_path) == "a"
    with pytest.raises(OSError, match="no rule exposes it"):
        asyncio.run(main())

"""Pools and executors under load: forks, many waiting calls, cancellation and Ctrl-C."""

import asyncio
import os
import signal
import sys
import threading
import time

import pytest

from pinfold import Policy, sandbox, sandboxes
from pinfold._workers.host.functions import pool
from support.project import eventually

pytestmark = pytest.mark.kernel

POLICY = Policy.parse("python-import=@stdlib\npython-api=ALLOW:threads")


@sandbox
async def rest(seconds, started=None, *, blocks=False):
    if started:
        started.touch()
    try:
        time.sleep(seconds) if blocks else await asyncio.sleep(seconds)
    finally:
        if started:
            started.unlink()
    return os.getpid()


def test_calls_that_wait_for_their_turn_hold_no_thread(monkeypatch):
    monkeypatch.setattr(pool, "MAX_CALLS", 2)

    async def main():
        async with sandboxes(None, POLICY):
            before = threading.active_count()
            calls = [asyncio.create_task(rest(0)) for _ in range(1200)]
            await asyncio.sleep(0)
            assert threading.active_count() <= before + 2
            for call in calls[2::3]:
                call.cancel()
            return await asyncio.gather(*calls, return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [int, int, asyncio.CancelledError] * 400


def test_a_cancelled_call_costs_no_other_its_worker(tmp_path):
    async def workers():
        """Three calls that overlap for certain."""
        marks = [tmp_path / str(n) for n in range(3)]
        calls = [asyncio.create_task(rest(60, mark)) for mark in marks]
        assert await asyncio.to_thread(eventually, lambda: all(mark.exists() for mark in marks))
        for call in calls:
            call.cancel()
        assert await asyncio.to_thread(eventually, lambda: len(supply._idle) == 3)
        assert not os.listdir(tmp_path)  # Each coroutine was cancelled as in plain Python.
        return {worker for worker, _ in supply._idle}

    async def main():
        warm = await workers()
        assert await workers() == warm
        stuck = asyncio.create_task(rest(60, tmp_path / "stuck", blocks=True))
        assert await asyncio.to_thread(eventually, (tmp_path / "stuck").exists)
        stuck.cancel()
        assert await asyncio.to_thread(eventually, lambda: not supply._busy)
        assert [worker.is_alive for worker in warm].count(True) == 2

    with sandboxes(None, POLICY, expose_rw=tmp_path) as block:
        supply = block._scope.pool._supply
        asyncio.run(main())


def test_a_forked_application_can_use_what_its_parent_was_using(project):
    code = """
        import os, sys, threading, time, pinfold

        @pinfold.sandbox
        def rest(seconds):
            time.sleep(seconds)
            return seconds

        with pinfold.Executor(max_workers=1, timeout=20) as pool:
            pool.submit(abs, 1).result()
            running = pool.submit(time.sleep, 0.5)
            threading.Thread(target=rest, args=(0.5,)).start()
            if not os.fork():
                print(pool.submit(abs, -2).result(), rest(0), type(running.exception()).__name__)
                sys.exit()
            print(os.wait()[1], running.result(), pool.submit(abs, -3).result(), rest(0))
    """
    project.prepare(code, "python-import=time")
    assert project.python("main.py").output == "2 0 SandBoxError\n0 None 3 0"


@pytest.mark.parametrize("ending", ["with pool: tasks[0].result()", "with pool: pass", "tasks[0].result()"])
def test_ctrl_c_ends_an_executors_tasks(project, ending):
    code = f"""
        import time, pinfold
        pool = pinfold.Executor(max_workers=1)
        tasks = [pool.submit(lambda: (time.sleep(0.1), print("started"), time.sleep(600))) for _ in range(3)]
        {ending}
    """
    project.prepare(code, "python-import=time")
    process = project.start([sys.executable, "-u", "main.py"])
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.SIGINT)
    result = project.finish(process)
    assert (result.returncode, result.stdout) == (-signal.SIGINT, "")
    assert eventually(lambda: not os.listdir(project.temp))

"""`exec(concurrent=True)`. The commands meet at a named pipe, so that none can end unless the other runs."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold import AsyncInterpreter, Policy, SandBoxError, SandBoxTimeoutError

pytestmark = pytest.mark.kernel


def shell(py, script, **options):
    return py.exec(["sh", "-c", script], concurrent=True, **options)


def test_it_runs_beside_a_run_and_under_the_same_policy(agent, tmp_path):
    (tmp_path / "secret").write_text("s3cret")
    shell(agent, "mkfifo pipe")
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(agent.run, "kept = open('pipe').read()")
        assert shell(agent, "cat > pipe", stdin="met").returncode == 0
        assert reading.result().error is None
    refused = shell(agent, "cat ../secret")
    assert refused.returncode == 1 and b"s3cret" not in refused.stdout

    with pytest.raises(SandBoxTimeoutError):
        shell(agent, "cat pipe", timeout=0.05)
    with pytest.raises(SandBoxError, match="SIGKILL"):
        shell(agent, "kill -9 $PPID")
    assert shell(agent, "echo $A", env={"A": "again"}).stdout == b"again\n"
    result = agent.run("kept")
    assert result.value == "met" and not result.state_lost

    agent.tools["count"] = lambda: shell(agent, "ls | wc -l").stdout
    assert agent.run("count()").value == b"1\n"


def test_reset_and_close_end_it(agent):
    background = int(shell(agent, "mkfifo pipe; sleep 600 > /dev/null 2>&1 & echo $!").stdout)
    assert shell(agent, f"kill -0 {background}").returncode == 0
    with ThreadPoolExecutor() as threads:
        for end in (agent.reset, agent.close):
            waiting = threads.submit(shell, agent, "echo > pipe; sleep 600")
            shell(agent, "cat pipe")
            end()
            with pytest.raises(SandBoxError):
                waiting.result(30)
            if end == agent.reset:
                assert shell(agent, f"kill -0 {background}").returncode == 1
    with pytest.raises(SandBoxError, match="closed"):
        shell(agent, "true")


def test_several_at_once_and_cancelling_one(tmp_path):
    async def main():
        async with AsyncInterpreter(Policy.parse("preset=agent"), workspace=tmp_path / "work", timeout=60) as py:
            await shell(py, "mkfifo a b c")
            chain = ["cat c", "cat b > c", "cat a > b", "echo through > a"]
            assert (await asyncio.gather(*(shell(py, script) for script in chain)))[0].stdout == b"through\n"

            task = asyncio.create_task(shell(py, "echo $$ > a; exec sleep 600"))
            process = int((await shell(py, "cat a")).stdout)
            task.cancel()
            until = time.monotonic() + 30
            while (await shell(py, f"kill -0 {process}")).returncode == 0:
                assert time.monotonic() < until

    asyncio.run(main())

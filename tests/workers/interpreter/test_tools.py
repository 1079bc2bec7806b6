"""`tools` and `async_tools`."""

import asyncio
import dataclasses

import pytest

import pinfold
from pinfold import AsyncInterpreter, Policy

pytestmark = pytest.mark.kernel


async def echo(value, seconds=0):
    await asyncio.sleep(seconds)
    return value


def test_tools_keep_their_signatures_and_are_listed(py):
    def price(item: str, /, count: int = 1, *, shops: list[str] | None = None) -> float:
        """Look a price up.

        In euros."""

    py.tools.update(price=price, biggest=max)
    py.async_tools["echo"] = echo
    signature = "(item: str, /, count: int = 1, *, shops: list[str] | None = None) -> float"
    result = py.run("import inspect\nstr(inspect.signature(price)), price.__doc__, inspect.iscoroutinefunction(echo)")
    assert result.value == (signature, "Look a price up.\n\nIn euros.", True)
    assert f"price{signature}" in py.run("help(price)").stdout
    assert f'def price{signature}:\n    """Look a price up.' in py.instructions
    assert "async def echo(value, seconds=0):" in py.instructions and "def biggest(...)" in py.instructions
    py.tools["echo"] = echo
    with pytest.raises(ValueError, match="both"):
        py.run("1")


def test_awaiting_a_plain_tool_is_refused_before_it_runs(py):
    calls = []
    py.tools["send"] = calls.append
    for code in ("await send(1)", "async def f(): return await send(*[1])\nawait f()"):
        error = py.run(code).error
        assert isinstance(error, TypeError) and "async_tools" in str(error)
    assert calls == []
    assert py.run("import asyncio\nawait asyncio.sleep(0, send(1))").error is None
    assert "async_tools" in py.run("await asyncio.gather(send(2))").text


def test_async_tools_run_side_by_side_up_to_a_number(py):
    running, most = set(), []

    async def work(number):
        running.add(number)
        most.append(len(running))
        while max(most) < 16:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.02)
        running.remove(number)
        return number * 2

    py.async_tools.update(work=work, echo=echo, plain=lambda: 5)
    py.tools["one"] = lambda: 1
    assert py.run("import asyncio\nawait asyncio.gather(*map(work, range(50)))").value == list(range(0, 100, 2))
    assert max(most) == 16
    assert py.run("asyncio.run(echo(3))").value == 3
    assert py.run("await asyncio.gather(echo(2, 0.01), asyncio.to_thread(one), plain())").value == [2, 1, 5]
    large = "sum(map(len, await asyncio.gather(*(echo(bytes(2_000_000)) for _ in range(8)))))"
    assert py.run(large).value == 16_000_000


def test_async_tools_return_data_only(py):
    @dataclasses.dataclass
    class Row:
        token: str

    class Reply(dict):
        pass

    reply = Reply(a=1)
    reply.token = "stand-in"
    py.async_tools.update(row=lambda: Row("x"), reply=lambda: reply, fail=lambda: {}["key"])
    assert "the async tool 'row' must return plain data, not a value of type" in str(py.run("await row()").error)
    assert py.run("got = await reply()\ngot, type(got).__name__").value == ({"a": 1}, "dict")
    assert isinstance(py.run("await fail()").error, KeyError)


def test_calls_that_are_no_longer_wanted_are_cancelled():
    async def main():
        loop, cancelled = asyncio.get_running_loop(), asyncio.Queue()

        async def hang(name):
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.put_nowait((name, asyncio.get_running_loop() is loop))

        async def again():
            return await py.run("1")

        tools = {"hang": hang, "echo": echo, "again": again}
        async with AsyncInterpreter(Policy.parse("python-import=asyncio"), async_tools=tools, timeout=20) as py:
            result = await py.run("import asyncio\nawait asyncio.wait_for(hang('a'), 0.1)")
            assert isinstance(result.error, TimeoutError)
            result = await py.run("await asyncio.gather(hang('b'), hang('c'))", timeout=0.2)
            assert (type(result.error), result.state_lost) == (pinfold.SandBoxTimeoutError, False)
            assert (await py.run("task = asyncio.create_task(hang('d'))\nawait echo(1, 0.02)")).value == 1
            assert "the run ended before hang() returned" in str((await py.run("await task")).error)
            assert {await asyncio.wait_for(cancelled.get(), 10) for _ in "abcd"} == {(name, True) for name in "abcd"}
            assert "cannot use the Interpreter" in str((await py.run("await again()")).error)
            assert await py.run("await echo(2)") == pinfold.RunResult(value=2)

    asyncio.run(main())

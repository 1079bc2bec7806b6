"""`Interpreter` and `AsyncInterpreter`."""

import asyncio
import concurrent.futures
import os
import threading
import time

import pandas as pd
import pytest

import pinfold
from pinfold import AsyncInterpreter, Interpreter, Policy

pytestmark = pytest.mark.kernel

RULES = "python-import=@stdlib, pandas, matplotlib\npython-api=ALLOW:threads\n"
POLICY = Policy.parse(RULES)


def test_a_run_has_inputs_output_a_value_and_lasting_state(any_provider):
    with Interpreter(Policy.parse(f"{RULES}os-sandbox={any_provider}")) as py:
        result = py.run("total = sum(rows)\nprint('done')\ntotal", inputs={"rows": [1, 2]}, timeout=20)
        assert result == pinfold.RunResult(value=3, stdout="done\n")
        assert py.run("import os\nos.write(2, b'native');").stderr == "native"
        assert py.run("def f(): return total, __name__").value is None
        assert py.run("f()").value == (3, "__main__")
        py.reset()
        assert isinstance(py.run("total").error, NameError)
    with pytest.raises(pinfold.SandBoxError, match="closed"):
        py.run("1")


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("", None),
        ("int", "<class 'int'>"),
        ("[1, len]", "[1, <built-in function len>]"),
        ("range(10**15)", "range(0, 1000000000000000)"),
        ("from dataclasses import dataclass\n@dataclass\nclass P: x: int\nP(1)", "P(x=1)"),
        ("import asyncio\nawait asyncio.sleep(0)\nawait asyncio.sleep(0, 5)", 5),
    ],
)
def test_a_value_that_is_not_data_comes_as_its_repr(py, code, value):
    assert py.run(code) == pinfold.RunResult(value=value)


def test_frames_go_in_and_out(py):
    frame = pd.DataFrame({"shop": ["a", "b", "a"], "sold": [1, 2, 3]})
    result = py.run("frame.groupby('shop').sum()", {"frame": frame})
    pd.testing.assert_frame_equal(result.value, frame.groupby("shop").sum())


@pytest.mark.parametrize(
    ("code", "error", "shown"),
    [
        ("print('before')\n1 / 0", ZeroDivisionError, '"<run 2>", line 2, in <module>\n    1 / 0'),
        ("def (", SyntaxError, "def (\n"),
        ("raise SystemExit(2)", pinfold.SandBoxBaseExceptionError, "SystemExit: 2"),
        ("input()", EOFError, "EOFError"),
        ("def f(): f()\nf()", RecursionError, "more times"),
        ("class A:\n def __repr__(self): raise KeyError(1)\nA()", KeyError, "__repr__"),
        ("class E(Exception):\n def __str__(self): 1 / 0\nraise E", Exception, "raise E"),
    ],
)
def test_an_error_is_a_result_and_keeps_the_state(py, code, error, shown):
    py.run("kept = 1")
    result = py.run(code)
    assert isinstance(result.error, error)
    assert shown in result.traceback
    assert (result.state_lost, py.run("kept").value) == (False, 1)


def test_denials_are_listed_even_if_caught(py, tmp_path):
    (tmp_path / "key").touch()
    result = py.run("try: open(path)\nexcept OSError: pass\nimport numpy", {"path": tmp_path / "key"})
    assert [(denial.action, denial.target) for denial in result.denials] == [
        ("read", str(tmp_path / "key")),
        ("import", "numpy"),
    ]
    assert isinstance(result.error, pinfold.RuleModuleNotFoundError)
    assert result.error.denial.suggestion == "python-import=numpy"
    assert py.run("1").denials == []


def test_output_is_cut_and_marked(py):
    result = py.run("print('x' * 3_000_000)\n7")
    assert (result.value, result.truncated) == (7, True)
    assert result.stdout == "x" * 2**20 + f"\n[output cut: {3_000_001 - 2**20:,} more bytes]\n"
    with Interpreter(Policy.parse("limit-output=4")) as small:
        assert small.run("print('abc')") == pinfold.RunResult(stdout="abc\n")
        assert small.run("print('abcd')").stdout == "abcd\n[output cut: 1 more bytes]\n"


def test_figures_come_as_png(py):
    result = py.run("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()\nplt.bar([1], [2])")
    assert (result.error, result.denials) == (None, [])
    assert [image[:4] for image in result.images] == [b"\x89PNG"] * 2
    assert result.images[0] != result.images[1]
    assert py.run("1").images == []
    assert len(py.run("from matplotlib.figure import Figure\nFigure()").images) == 1


def test_tools_run_in_the_application_with_data(py):
    def fail():
        error = KeyError("no such row")
        error.token = "secret"
        raise error

    async def later(value):
        await asyncio.sleep(0)
        return value

    py.tools.update(pid=lambda *args, **kwargs: (os.getpid(), args, kwargs), fail=fail, later=later)
    assert py.run("pid(1, a={2}), later(3)").value == ((os.getpid(), (1,), {"a": {2}}), 3)
    assert "cannot leave the sandbox" in str(py.run("pid(open)").error)
    caught = py.run("try: fail()\nexcept KeyError as e: seen = str(e), hasattr(e, 'token'), e.__cause__\nseen")
    assert caught.value == ("'no such row'", False, None)
    threads = "from concurrent.futures import ThreadPoolExecutor as T\n[r[1][0] for r in T(4).map(pid, range(50))]"
    assert py.run(threads).value == list(range(50))


def test_a_tool_that_was_withdrawn_cannot_be_called(py):
    py.tools["secret"] = lambda: 1
    assert py.run("kept = secret\nkept()").value == 1
    py.tools.clear()
    assert "no tool named 'secret'" in str(py.run("kept()").error)


def test_a_tool_cannot_use_its_own_interpreter(py):
    py.tools["again"] = lambda: py.run("1")
    assert "a tool cannot use the Interpreter" in str(py.run("again()").error)


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "import time; time.sleep(60)",
        "while True: tool()",
        "while True: print('x' * 1000)",
        "import asyncio; await asyncio.sleep(60)",
        "while True:\n try:\n  while True: pass\n except Exception: pass",
    ],
)
def test_a_timeout_interrupts_and_keeps_the_state(py, code):
    py.tools["tool"] = lambda: None
    py.run("import asyncio; kept = 1")
    result = py.run("print('before')\n" + code, timeout=0.2)
    assert isinstance(result.error, pinfold.SandBoxTimeoutError)
    assert result.stdout.startswith("before\n")
    assert result.traceback.endswith("SandBoxTimeoutError: the call took more than 0.2 s")
    assert (result.state_lost, py.run("kept").value) == (False, 1)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("while True:\n try:\n  sum(range(10**12))\n except BaseException: pass", pinfold.SandBoxTimeoutError),
        ("import os; os._exit(3)", pinfold.SandBoxCrashError),
    ],
)
def test_otherwise_the_result_says_that_the_state_was_lost(code, error):
    with Interpreter(Policy.parse(RULES + "py-sandbox=false"), timeout=0.3) as py:
        py.run("kept = 1", timeout=20)
        result = py.run("print('last words')\n" + code)
        assert (type(result.error), result.state_lost, result.stdout) == (error, True, "last words\n")
        assert py.run("'kept' in globals()", timeout=20) == pinfold.RunResult(value=False)


def test_a_death_between_runs_is_reported_by_the_next():
    with Interpreter(Policy.parse("py-sandbox=false")) as py:
        py.run("import signal; signal.setitimer(signal.ITIMER_REAL, 0.2)")
        while py._session.worker.is_alive:
            time.sleep(0.02)
        assert py.run("2") == pinfold.RunResult(value=2, state_lost=True)


def test_limit_time_caps_every_timeout():
    with Interpreter(Policy.parse("limit-time=200ms")) as py:
        result = py.run("while True: pass", timeout=100)
    assert "limit-time=200ms" in str(result.error)
    assert [denial.rule for denial in result.denials] == ["limit-time=200ms"]


def test_closing_ends_a_run_in_another_thread():
    started = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as threads, Interpreter(POLICY, tools={"go": started.set}) as py:
        running = threads.submit(py.run, "go()\nwhile True: pass")
        started.wait(30)
    assert isinstance(running.result().error, pinfold.SandBoxCrashError)


def test_misuse_raises(py):
    with pytest.raises(TypeError, match="code must be a str"):
        py.run(b"1")
    with pytest.raises(ValueError, match="'a b' is not a Python identifier"):
        py.run("1", {"a b": 1})
    with pytest.raises(TypeError, match="not callable"):
        Interpreter(POLICY, tools={"a": 1})
    with pytest.raises(TypeError, match="list of module names"):
        Interpreter(POLICY, preload="numpy")


def test_the_async_form():
    async def main():
        started = asyncio.Event()

        async def go():
            started.set()
            return asyncio.get_running_loop() is loop

        loop = asyncio.get_running_loop()
        async with AsyncInterpreter(POLICY, tools={"go": go}) as py:
            running = asyncio.create_task(py.run("on_our_loop = go()\nimport time\ngo()\ntime.sleep(60)"))
            await started.wait()
            started.clear()
            await asyncio.wait([asyncio.create_task(started.wait())], timeout=0.3)
            running.cancel()
            assert await py.run("on_our_loop") == pinfold.RunResult(value=True)
            await py.reset()
            assert isinstance((await py.run("on_our_loop")).error, NameError)

    asyncio.run(main())

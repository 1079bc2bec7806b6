import asyncio
import concurrent.futures
import gc
import itertools
import json
import signal
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import pytest

import pinfold

# Run in a child with a cap, so that a failure cannot take the test run down. It reports processor time, which a busy
# machine does not stretch.
CHILD = """
import json, resource, sys, threading, time, pinfold
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
policy = pinfold.Policy.parse(f"eval-preset=agent\\neval-timeout={sys.argv[1]}\\neval-max-alloc=50MB")
for name, source in json.load(sys.stdin).items():
    print(name, file=sys.stderr, flush=True)
    start = time.process_time()
    try:
        ending = repr(pinfold.guarded_eval(source, mode="exec", policy=policy))
    except pinfold.SandBoxError:
        ending = "stopped"
    seconds = time.process_time() - start
    after = pinfold.guarded_eval("sum(n * n for n in range(4))", policy=pinfold.Policy.parse("eval-preset=agent"))
    peak = int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) >> 10
    print(json.dumps([name, ending, seconds, peak, threading.active_count(), after]))
"""
RIGHT_RESULTS = {"in_range": "False", "regex": "None"}


def load(name):
    return tomllib.loads(Path(__file__).with_name(name).read_text())


def check_runaways(cases, timeout):
    child = subprocess.run(
        [sys.executable, "-Wignore::SyntaxWarning", "-c", CHILD, timeout],
        input=json.dumps(cases),
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert child.returncode == 0, child.stderr[-2000:]
    assert child.stderr.splitlines() == list(cases)
    rows = [json.loads(line) for line in child.stdout.splitlines()]
    assert [row[0] for row in rows] == list(cases)
    for name, ending, seconds, megabytes, threads, after in rows:
        assert ending in ("stopped", RIGHT_RESULTS.get(name)), name
        assert (seconds < 3, megabytes < 500, threads, after) == (True, True, 1, 14), (name, seconds, megabytes)


def test_runaway_code_is_stopped():
    huge = {"brackets": "[" * 5000 + "]" * 5000, "long": "x = 1\n" * 600_000, "sum": "1" + "+1" * 40_000}
    check_runaways(load("eval-runaway.toml") | huge, "1s")


def test_other_spellings_of_each_kind_are_stopped():
    straight = {"straight": "s = 'a'\n" + "s = s + s\n" * 40, "straight_list": "a = [0]\n" + "a.extend(a)\n" * 40}
    check_runaways(load("runaway.toml") | straight, "100ms")


@pytest.mark.parametrize(
    "source",
    [
        "for _ in range(n): pass",
        "for _ in [0] * n: abs(0)",
        "while n: n -= 1",
        "[0 for _ in range(n)]",
        "sum(range(n))",
        "import itertools\nlist(itertools.repeat(0, n))",
    ],
)
def test_iterations_are_counted_exactly(agent, source):
    agent(source, "eval-max-iterations=100", n=100)
    with pytest.raises(pinfold.EvalInterrupted, match=r"101 iterations, past 'eval-max-iterations=100' \(<policy>:2\)"):
        agent(source, "eval-max-iterations=100", n=101)
    agent(source, "eval-max-iterations=100", n=100)


@pytest.mark.parametrize("source", ["def f(n): return n and f(n - 1)\nf(n)", "f = lambda n: n and f(n - 1)\nf(n)"])
def test_call_depth(agent, source):
    assert agent(source, "eval-max-call-depth=5", n=4) == 0
    with pytest.raises(pinfold.EvalInterrupted, match="eval-max-call-depth=5"):
        agent(source, "eval-max-call-depth=5", n=5)


def test_calls_that_raise_give_their_depth_back(agent):
    source = "f = lambda: 1 / 0\ndef g(): f()\nfor _ in range(9):\n    try: g()\n    except ZeroDivisionError: pass\n1"
    assert agent(source, "eval-max-call-depth=2") == 1


def test_memory_counts_what_is_kept_and_not_what_is_dropped(agent):
    assert agent("for _ in range(500): s = 'x' * 10_000\nlen(s)", "eval-max-alloc=2MB") == 10_000
    with pytest.raises(pinfold.EvalInterrupted, match="eval-max-alloc=2MB"):
        agent("['x' * 10_000 for _ in range(500)]", "eval-max-alloc=2MB")


@pytest.mark.skipif(sys.platform != "linux", reason="needs page faults for each thread")
def test_another_threads_memory_is_not_charged(agent):
    kept = []

    def allocate_elsewhere():
        thread = threading.Thread(target=lambda: kept.append(b"x" * 60_000_000))
        thread.start()
        thread.join()

    assert agent("'x' * 9999\nother()\nlen('x' * 9999)", "eval-max-alloc=20MB", other=allocate_elsewhere) == 9999


def test_nesting_and_size(evaluate):
    assert evaluate("[[1]]", "eval-max-depth=4", "eval-max-nodes=5") == [[1]]
    with pytest.raises(pinfold.EvalSyntaxRejected, match="eval-max-depth=4"):
        evaluate("[[[1]]]", "eval-max-depth=4")
    with pytest.raises(pinfold.EvalSyntaxRejected, match="6 nodes"):
        evaluate("[[1, 2]]", "eval-max-nodes=5")


def test_budgets_hold_on_threads_and_under_asyncio(agent):
    def spin():
        with pytest.raises(pinfold.SandBoxError, match="eval-timeout=50ms"):
            agent("while True: pass", "eval-timeout=50ms")
        return agent("sum(range(1000))", "eval-max-iterations=1000")

    async def main():
        return spin()

    handler = signal.getsignal(signal.SIGALRM)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [task.result() for task in [pool.submit(spin) for _ in range(4)]] == [499500] * 4
    assert asyncio.run(main()) == 499500
    assert signal.getsignal(signal.SIGALRM) is handler


def test_an_interruption_that_the_callers_function_catches_is_raised_again(agent):
    def forgiving(function):
        try:
            function()
        except Exception:
            return "caught"

    with pytest.raises(pinfold.EvalInterrupted):
        agent("forgiving(lambda: sum(range(10**9)))", "eval-max-iterations=10", forgiving=forgiving)


def test_the_callers_context_manager_is_left_properly(agent):
    lock = threading.Lock()
    with pytest.raises(pinfold.EvalInterrupted):
        agent("with lock:\n    while True: pass", "eval-max-iterations=10", lock=lock)
    assert not lock.locked()


def test_the_callers_iterator_is_metered(agent):
    with pytest.raises(pinfold.EvalInterrupted):
        agent("sum(numbers)", "eval-max-iterations=10", numbers=itertools.repeat(1, 11))


def test_a_returned_function_gets_a_fresh_budget_for_each_call(agent):
    spin = agent("def spin(n):\n    while n: n -= 1\n    return 'done'\nspin", "eval-max-iterations=100")
    assert [spin(100), spin(100)] == ["done", "done"]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(spin, -1).exception(), pinfold.EvalInterrupted)
    assert spin(100) == "done"


@pytest.mark.parametrize(
    "source",
    [
        "def g():\n    while True: yield 1\ng()",
        "def g():\n    yield 1\n    while True: pass\ng()",
        "(1 for _ in range(10**12))",
        "(1 for _ in range(50) for _ in range(50))",
        "import itertools\nitertools.count()",
    ],
)
def test_a_returned_generator_has_one_budget_for_its_life(agent, source):
    with pytest.raises(pinfold.EvalInterrupted, match="eval-max-iterations"):
        list(itertools.islice(agent(source, "eval-max-iterations=100"), 1000))


def test_a_suspended_generators_clock_stands_still(agent):
    numbers = agent(
        "def g():\n    yield 1\n    yield sum(range(99))\n    while True: abs(0)\ng()", "eval-timeout=300ms"
    )
    assert next(numbers) == 1
    time.sleep(0.35)
    assert next(numbers) == 4851
    with pytest.raises(pinfold.EvalInterrupted, match="eval-timeout"):
        next(numbers)


def test_returned_coroutines_each_have_a_budget(agent):
    source = "async def work(n):\n    while n:\n        n -= 1\n        await pause(0)\n    return 'done'\nwork"
    work = agent(source, "eval-max-iterations=50", pause=asyncio.sleep)

    async def main():
        return await asyncio.gather(work(50), work(-1), work(50), return_exceptions=True)

    first, runaway, last = asyncio.run(main())
    assert (first, type(runaway), last) == ("done", pinfold.EvalInterrupted, "done")


@pytest.mark.filterwarnings("error")
def test_a_forgotten_generator_cannot_hang_the_collector(agent):
    source = (
        "def g():\n    try: yield\n    finally:\n        log.append('clean-up')\n        while True: pass\n"
        "it = g()\nnext(it)"
    )
    log = []
    agent(source, "eval-max-iterations=100", log=log)
    assert agent("collect()\n'unharmed'", collect=gc.collect) == "unharmed"
    agent(source, "eval-max-iterations=100", log=log)
    gc.collect()
    assert log == []


def test_eval_inside_the_source_shares_its_budget(agent):
    assert agent("x = 2\neval('x * 21')", "eval-call=eval") == 42
    with pytest.raises(pinfold.EvalInterrupted):
        agent("for _ in range(9): eval('sum(range(50))')", "eval-call=eval", "eval-max-iterations=100")

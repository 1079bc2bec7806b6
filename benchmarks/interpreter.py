"""An `Interpreter`: a trivial run, and going back and branching with 100 MB of variables and a small workspace."""

import concurrent.futures
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import pinfold
from benchmarks.table import Row, show

# Half of it is small objects and half is one buffer, since a fork's cost depends on how memory is mapped.
VARIABLES = "rows = [str(number) for number in range(800_000)]\ndata = bytearray(b'x') * 50_000_000"
BARE_FORK = f"""
import os, sys, time
{VARIABLES}
for _ in sys.stdin:
    start = time.perf_counter()
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    print(time.perf_counter() - start, flush=True)
"""
ROUNDS = 40


def timed(work: Callable[[], object], times: list[float]) -> object:
    start = time.perf_counter()
    result = work()
    times.append(time.perf_counter() - start)
    return result


def trivial_runs(workspace: str) -> Iterator[Row]:
    policy = pinfold.Policy.parse("")
    with (
        concurrent.futures.ProcessPoolExecutor(1) as pool,
        pinfold.Interpreter(policy) as plain,
        pinfold.Interpreter(policy, workspace=workspace) as working,
    ):
        works = [lambda: pool.submit(int).result(), lambda: plain.run("1 + 1"), lambda: working.run("1 + 1")]
        times: list[list[float]] = [[] for _ in works]
        for _ in range(ROUNDS):
            for work, samples in zip(works, times, strict=True):
                for _ in range(25):
                    timed(work, samples)
    baseline, without, within = map(statistics.median, times)
    yield Row("A trivial run of an Interpreter, in process pool round trips", {"pinfold": without / baseline})
    yield Row("The same with a workspace of ten files", {"pinfold": within / baseline})


def going_back(workspace: str) -> Iterator[Row]:
    times: dict[str, list[float]] = {"snapshot": [], "restore": [], "fork": []}
    bare: list[float] = []
    pipe = subprocess.PIPE
    with (
        subprocess.Popen([sys.executable, "-c", BARE_FORK], stdin=pipe, stdout=pipe, bufsize=0) as forker,
        pinfold.Interpreter(pinfold.Policy.parse("preset=agent"), workspace=workspace) as py,
    ):
        py.run(VARIABLES)
        for _ in range(ROUNDS):
            forker.stdin.write(b"\n")
            bare.append(float(forker.stdout.readline()))
            point = timed(py.snapshot, times["snapshot"])
            py.run("rows.append('more')")
            timed(lambda point=point: py.restore(point), times["restore"])
            with timed(py.fork, times["fork"]) as branch:
                assert branch.run("len(rows)").value == 800_000
    for name, samples in times.items():
        ratio = statistics.median(samples) / statistics.median(bare)
        yield Row(f"A {name} of an Interpreter with 100 MB, in bare forks and waits", {"pinfold": ratio}, 5)


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as workspace:
        files = pinfold.Interpreter(pinfold.Policy.parse(""), workspace=workspace).files
        for number in range(10):
            files.write(f"{number}.csv", "1,2\n" * 2500)
        yield from trivial_runs(workspace)
        yield from going_back(workspace)


if __name__ == "__main__":
    show(list(measure()))

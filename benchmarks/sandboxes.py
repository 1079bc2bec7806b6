"""What one more sandbox costs an application that has started one already: time, memory and idle CPU time."""

import contextlib
import os
import sys
import tempfile
import time
from importlib.util import find_spec

import pinfold
from benchmarks.system import SYSTEM_FOLDERS
from benchmarks.table import Row, show
from benchmarks.timing import wall_time
from pinfold._os.linux import procfs

POLICY = pinfold.Policy.parse("preset=agent")
WITH_PANDAS = ["pandas", "matplotlib.pyplot"]
COUNT = 50


def first_result(template: pinfold.Template, source: str) -> float:
    start = time.perf_counter()
    with pinfold.Interpreter(POLICY, template=template) as python:
        assert python.run(source).value == 3
        return time.perf_counter() - start


def sandlock_start() -> float:
    import sandlock

    start = time.perf_counter()
    assert sandlock.Sandbox(fs_readable=[*SYSTEM_FOLDERS, "/dev"]).run([sys.executable, "-c", ""]).success
    return time.perf_counter() - start


def start_times(template: pinfold.Template, source: str, with_peer: bool) -> dict[str, float]:
    timers = {
        "python": lambda: wall_time([sys.executable, "-c", ""], tempfile.gettempdir()),
        "pinfold": lambda: first_result(template, source),
    }
    if with_peer and find_spec("sandlock"):
        timers["sandlock"] = sandlock_start
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(30)]
    best = {name: min(each[name] for each in rounds) for name in timers}
    return {name: seconds / best["python"] for name, seconds in best.items() if name != "python"}


def proportional_megabytes() -> float:
    """Of every process below this one, templates included."""
    sizes = (procfs.read(f"/proc/{pid}/smaps_rollup") for pid in procfs.descendants(os.getpid()))
    return sum(procfs.field(text, "Pss") for text in sizes if text) / 1024


def cpu_seconds() -> float:
    return time.process_time() + sum(time.clock_gettime(~pid << 3 | 2) for pid in procfs.descendants(os.getpid()))


def footprint(template: pinfold.Template, source: str) -> tuple[float, float]:
    """The megabytes that each adds, and the percentage of a core that it uses while idle."""
    before = proportional_megabytes()
    with contextlib.ExitStack() as stack:
        for _ in range(COUNT):
            assert stack.enter_context(pinfold.Interpreter(POLICY, template=template)).run(source).value == 3
        time.sleep(1)
        added, used = proportional_megabytes() - before, cpu_seconds()
        time.sleep(10)
        return added / COUNT, (cpu_seconds() - used) / 10 / COUNT * 100


def measure() -> list[Row]:
    rows = []
    for name, preload, source, targets in (
        ("", [], "1 + 2", (3, 8)),
        (", with pandas and pyplot", WITH_PANDAS, "import pandas; int(pandas.Series([1, 2]).sum())", (4, 20)),
    ):
        with pinfold.Template(preload) as template:
            rows.append(Row(f"A new Interpreter{name}", start_times(template, source, not preload), targets[0]))
            megabytes, idle = footprint(template, source)
        rows.append(Row(f"Megabytes for each Interpreter{name}", {"pinfold": megabytes}, targets[1]))
        rows.append(Row(f"Percent of a core for an idle Interpreter{name}", {"pinfold": idle}, 0.1))
    return rows


if __name__ == "__main__":
    show(measure())

"""What learning costs, and how learning and policies grow. Each figure is the best of several alternating runs."""

import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from benchmarks.table import Row, show
from pinfold import Policy

PINFOLD = str(Path(sys.executable).with_name("pinfold"))
WORKLOADS = Path(__file__).parents[1] / "tests/programs/workloads"
ROUNDS = 5
READ_FILES = "import sys\nfor n in range(int(sys.argv[1])): open(f'tree/{n // 100}/{n}').close()"


def ratio(folder: Path, command: list[str], baseline: list[str]) -> dict[str, float]:
    def seconds(arguments: list[str]) -> float:
        (folder / ".py-sandboxes").unlink(missing_ok=True)
        start = time.perf_counter()
        subprocess.run(arguments, cwd=folder, env={"PATH": "/usr/bin:/bin"}, capture_output=True, check=True)
        return time.perf_counter() - start

    ours, theirs = zip(*((seconds(command), seconds(baseline)) for _ in range(ROUNDS)), strict=True)
    return {"pinfold": min(ours) / min(theirs)}


def policy_text(rules: int) -> str:
    kinds = (
        "net=ALLOW|tcp|10.{}.{}.0/24|443|OUT",
        "net=ALLOW|tcp|h{}-{}.test|443|OUT",
        "python-import=m{}_{}",
        "env=V{}_{}=x",
    )
    return "\n".join(kinds[index % len(kinds)].format(*divmod(index, 256)) for index in range(rules))


def policy_seconds(rules: int) -> tuple[float, float]:
    """To parse a policy, and to make one decision of each kind."""
    text = policy_text(rules)
    policy = Policy.parse(text)

    def decide() -> object:
        return (
            policy.deny_connect("tcp", "10.0.4.1", 443, ["h0-1.test"]),
            policy.deny_import("m0_2"),
            policy.deny_env("V0_3"),
        )

    return min(timeit.repeat(lambda: Policy.parse(text), number=1)), min(timeit.repeat(decide, number=1000))


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(WORKLOADS / "data", folder / "data")
        shutil.copy(WORKLOADS / "pandas_report.py", folder)
        (folder / "out").mkdir()
        for number in range(10_000):
            path = folder / f"tree/{number // 100}/{number}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        report = ratio(folder, [PINFOLD, "learn", "pandas_report.py"], [sys.executable, "pandas_report.py"])
        growth = ratio(folder, *([PINFOLD, "learn", "-c", READ_FILES, count] for count in ("10000", "1000")))
    small, large = policy_seconds(100), policy_seconds(1000)
    return [
        Row("Learning pandas_report, against a plain run", report, 2),
        Row("Learning 10,000 files read, against 1,000", growth, 10),
        Row("Parsing 1,000 rules, against 100", {"pinfold": large[0] / small[0]}),
        Row("Decisions under 1,000 rules, against 100", {"pinfold": large[1] / small[1]}),
    ]


if __name__ == "__main__":
    show(measure())

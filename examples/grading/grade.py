"""Grade each submission in a fresh, confined process, on this machine or on a Ray cluster."""

import argparse
import concurrent.futures
import json
import os
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Table

import pinfold

HERE = Path(__file__).resolve().parent
POLICY = HERE / "grading.policy"


def run_submission(source, inputs):
    """Runs in the sandbox. The expected answers stay outside, so a submission cannot find them or fake its score."""
    namespace = {}
    exec(source, namespace)
    return [namespace["median"](numbers) for numbers in inputs]


def mark(future, expected):
    """The number of right answers, and a remark. What a submission returns may be any data."""
    try:
        answers = future.result()
    except Exception as error:
        first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
        return 0, "".join(filter(str.isprintable, first_line[:200]))
    if not isinstance(answers, list) or len(answers) != len(expected):
        return 0, "wrong number of answers"
    return sum(
        type(given) in (int, float) and given == right for given, right in zip(answers, expected, strict=True)
    ), ""


def make_executor(ray_address):
    if ray_address is None:
        return pinfold.Executor(POLICY)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    from pinfold.integrations.ray import RayExecutor  # Before `import ray`: this one names a missing extra.

    # isort: split
    import ray

    ray.init(ray_address, include_dashboard=False, logging_level="warning")
    return RayExecutor(POLICY)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=HERE / "submissions", help="a folder of .py files")
    parser.add_argument("--ray", metavar="ADDRESS", help="'local' starts a cluster, 'auto' joins a running one")
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.py"))
    if not files:
        parser.error(f"there are no .py files in {options.folder}")
    cases = json.loads((HERE / "cases.json").read_text())
    inputs, expected = [case["numbers"] for case in cases], [case["median"] for case in cases]

    with make_executor(options.ray) as pool:
        futures = [pool.submit(run_submission, file.read_bytes(), inputs) for file in files]
        for _ in track(concurrent.futures.as_completed(futures), "Grading", total=len(futures)):
            pass

    table = Table("Submission", "Score", "Remark")
    for file, future in zip(files, futures, strict=True):
        score, remark = mark(future, expected)
        table.add_row(file.stem, f"{score}/{len(cases)}", remark)
    Console(markup=False).print(table)


if __name__ == "__main__":
    main()

"""Run each HumanEval solution and its tests under `eval-preset=agent`: python -m benchmarks.humaneval CORPUS

CORPUS is HumanEval.jsonl or HumanEval.jsonl.gz, from openai/human-eval. A task that passes a budget is run again with
that budget raised, and is listed. Then the tasks are timed, as a multiple of plain `exec` of the same text, beside
Monty if it is installed. Each run gets a text that is new, so compiling is part of the time.
"""

import argparse
import contextlib
import functools
import gzip
import importlib.util
import io
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable

import pinfold
from benchmarks.table import Row, show

OUT_OF_SCOPE = {"eval", "sys"}
MAX_RAISES = 8
ROUNDS = 5
_serial = itertools.count()


def run(source: str) -> tuple[str, list[str]]:
    """Return what went wrong, if anything, and the budgets that had to be raised."""
    raised: dict[str, str] = {}
    for _ in range(MAX_RAISES):
        policy = pinfold.Policy.parse("\n".join(["eval-preset=agent", *raised.values()]))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                pinfold.guarded_eval(source, mode="exec", policy=policy)
            return "", list(raised.values())
        except pinfold.EvalInterrupted as error:
            if not error.denial or not error.denial.suggestion:
                return str(error), []
            raised[error.denial.suggestion.partition("=")[0]] = error.denial.suggestion
        except pinfold.EvalSyntaxRejected as error:
            needed = {denial.target for denial in error.denials}
            return f"needs {', '.join(sorted(needed))}" if needed and needed <= OUT_OF_SCOPE else str(error), []
        except Exception as error:
            return repr(error), []
    return "still past its budgets", []


def best_time(execute: Callable[[str], object], source: str) -> float:
    times = []
    while len(times) < ROUNDS and sum(times) < 1:
        text = f"{source}\n# {next(_serial)}"
        start = time.perf_counter()
        execute(text)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(policies: dict[str, pinfold.Policy]) -> list[Row]:
    """The geometric mean over the tasks, given as the source and the policy of each."""
    plain, found = {}, {"pinfold": {}}
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        monty = importlib.util.find_spec("pydantic_monty") and importlib.import_module("pydantic_monty")
        pool = monty and stack.enter_context(monty.Monty())
        for source, policy in policies.items():
            plain[source] = best_time(lambda text: exec(text, {}), source)
            guarded = functools.partial(pinfold.guarded_eval, mode="exec", policy=policy)
            found["pinfold"][source] = best_time(guarded, source)
            if pool:
                with contextlib.suppress(monty.MontyError), pool.checkout() as session:
                    found.setdefault("Monty", {})[source] = best_time(session.feed_run, source)

    def means(name: str, contenders: list[str]) -> dict[str, float]:
        return {each: statistics.geometric_mean(found[each][s] / plain[s] for s in found[name]) for each in contenders}

    rows = [Row(f"HumanEval, the {len(plain)} tasks that pass", means("pinfold", ["pinfold"]))]
    if found.get("Monty"):
        rows.append(Row(f"HumanEval, the {len(found['Monty'])} of those that Monty runs", means("Monty", [*found])))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    corpus = parser.parse_args().corpus
    with (gzip.open if corpus.endswith(".gz") else open)(corpus, "rt") as lines:
        tasks = [json.loads(line) for line in lines]
    problems, policies = [], {}
    for task in tasks:
        source = f"{task['prompt']}{task['canonical_solution']}\n{task['test']}\ncheck({task['entry_point']})"
        problem, raised = run(source)
        if problem or raised:
            print(f"{task['task_id']}: {problem or 'passes with ' + ', '.join(raised)}")
        if problem:
            problems.append(problem)
        else:
            policies[source] = pinfold.Policy.parse("\n".join(["eval-preset=agent", *raised]))
    print(f"{len(tasks) - len(problems)} of {len(tasks)} pass")
    show(measure(policies))
    return int(any(not problem.startswith("needs ") for problem in problems))


if __name__ == "__main__":
    sys.exit(main())

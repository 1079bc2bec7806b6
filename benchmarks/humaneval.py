"""Run each HumanEval solution and its tests under `eval-preset=agent`: python -m benchmarks.humaneval CORPUS

CORPUS is HumanEval.jsonl or HumanEval.jsonl.gz, from openai/human-eval. A task that passes a budget is run again with
that budget raised, and is listed.
"""

import argparse
import contextlib
import gzip
import io
import json
import sys

import pinfold

OUT_OF_SCOPE = {"eval", "sys"}
MAX_RAISES = 8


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    corpus = parser.parse_args().corpus
    with (gzip.open if corpus.endswith(".gz") else open)(corpus, "rt") as lines:
        tasks = [json.loads(line) for line in lines]
    problems = []
    for task in tasks:
        source = f"{task['prompt']}{task['canonical_solution']}\n{task['test']}\ncheck({task['entry_point']})"
        problem, raised = run(source)
        if problem or raised:
            print(f"{task['task_id']}: {problem or 'passes with ' + ', '.join(raised)}")
        problems += [problem] if problem else []
    print(f"{len(tasks) - len(problems)} of {len(tasks)} pass")
    return int(any(not problem.startswith("needs ") for problem in problems))


if __name__ == "__main__":
    sys.exit(main())

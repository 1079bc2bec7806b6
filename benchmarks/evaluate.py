"""The eval layer, as a multiple of plain `eval` or `exec` of the same string, beside the peers that are installed."""

import contextlib
import importlib.util
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.table import Row, show

Evaluate = Callable[[str, dict[str, Any], str], Any]

EXPRESSION = "(price * quantity - discount) * (1 + tax) if quantity > 0 else 0"
NAMES = {"price": 9.5, "quantity": 3, "discount": 2, "tax": 0.2, "city": "Oslo", "rates": {"base": 4}}
TEXT = "The quick brown fox, it is said, jumps over the lazy dog. " * 2000
NUMBERS = ["price", "quantity", "discount", "tax"]
FORMS = ["(E + E)", "(E - E)", "E * E", "E / 4", "(E if E > E else E)", "max(E, E)", "(E) ** 2"]
RULE_FORMS = ["len(city) * E", "(E if city.lower() == 'oslo' else E)", "(rates['base'] + E)"]
# Each expression is made of these forms.
SHAPES = {
    "A new expression, of a new shape each time": (3.5, FORMS),
    "The same, also with text, methods and subscripts": (None, FORMS + RULE_FORMS),
}
PROGRAMS = {
    "Arithmetic loop": (1, "total = 0\nfor i in range(200_000):\n    total += i * i % 7\nresult = total"),
    "Recursive fib(22)": (3, "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nresult = fib(22)"),
    "Word count with string and dict methods": (
        2,
        "counts = {}\nfor word in text.split():\n    word = word.lower().strip('.,')\n"
        "    counts[word] = counts.get(word, 0) + 1\nresult = len(counts)",
    ),
    "A comprehension with a condition, in a function": (
        None,
        "def pick(n):\n    return [i for i in range(n) if i % 3 == 0]\nresult = len(pick(200_000))",
    ),
}
TARGETS = {"The same expression again, new values": 0.3} | {
    work: target for work, (target, _) in (SHAPES | PROGRAMS).items()
}
PYSANDBOXES_POLICY = """
os-sandbox=subprocess
python-import=*
eval-syntax=arith, compare, conditional, loop, assign, func, subscript, comprehension
eval-call=range, len, fib, pick, max
eval-attribute=split, lower, strip, get
eval-max-call-depth=50
eval-timeout=60s
"""
PYSANDBOXES_PROGRAM = """
import json, sys, time, pysandboxes
def timed(jobs):
    start = time.perf_counter()
    for source, names, mode in jobs:
        pysandboxes.guarded_eval(source, names=names, mode=mode)
    return time.perf_counter() - start
print(json.dumps({work: min(map(timed, rounds)) for work, rounds in json.load(open(sys.argv[1])).items()}))
"""
_serial = itertools.count()
_chance = random.Random(1)


def plain(source: str, names: dict[str, Any], mode: str) -> Any:
    return eval(source, dict(names)) if mode == "eval" else exec(source, dict(names))


@contextlib.contextmanager
def with_pinfold() -> Iterator[Evaluate]:
    import pinfold

    policy, guarded_eval = pinfold.Policy.parse("eval-preset=agent"), pinfold.guarded_eval
    yield lambda source, names, mode: guarded_eval(source, names=names, mode=mode, policy=policy)


@contextlib.contextmanager
def with_monty() -> Iterator[Evaluate]:
    import pydantic_monty

    with pydantic_monty.Monty() as pool, pool.checkout() as session:
        yield lambda source, names, mode: session.feed_run(source, inputs=names)


@contextlib.contextmanager
def with_restricted_python() -> Iterator[Evaluate]:
    from RestrictedPython import compile_restricted, safe_globals
    from RestrictedPython.Guards import full_write_guard, safer_getattr

    guards = {"_getiter_": iter, "_getattr_": safer_getattr, "_write_": full_write_guard}
    guards |= {"_getitem_": lambda container, key: container[key], "max": max}
    guards |= {"_inplacevar_": lambda operator, left, right: left + right}
    yield lambda source, names, mode: eval(compile_restricted(source, "<s>", mode), {**safe_globals, **guards, **names})


@contextlib.contextmanager
def with_simpleeval() -> Iterator[Evaluate]:
    import simpleeval

    simpleeval.MAX_POWER = float("inf")  # Its default refuses some of the generated formulas.
    evaluator = simpleeval.SimpleEval(functions={"len": len, "max": max})

    def evaluate(source: str, names: dict[str, Any], mode: str) -> Any:
        if mode != "eval":
            raise NotImplementedError
        evaluator.names = names
        return evaluator.eval(source)

    yield evaluate


def _expression(forms: list[str], operations: int) -> str:
    parts = ["E"]
    for _ in range(operations):
        index = _chance.choice([index for index, part in enumerate(parts) if part == "E"])
        parts[index : index + 1] = _chance.choice(forms)
    return "".join(_chance.choice(NUMBERS) if part == "E" else part for part in parts)


def _jobs(work: str) -> list[tuple[str, dict[str, Any], str]]:
    if work in PROGRAMS:
        source = PROGRAMS[work][1]
        return [(source, {"text": TEXT} if "text" in source else {}, "exec")]
    if work in SHAPES:
        return [(f"{_expression(SHAPES[work][1], 4)} + {next(_serial)}", NAMES, "eval") for _ in range(300)]
    return [(EXPRESSION, {**NAMES, "quantity": n}, "eval") for n in range(300)]


def _timed(jobs: list[tuple[str, dict[str, Any], str]], evaluate: Evaluate) -> float:
    start = time.perf_counter()
    for job in jobs:
        evaluate(*job)
    return time.perf_counter() - start


def ratios(evaluate: Evaluate, rounds: int = 25) -> dict[str, float]:
    """The best of several rounds, each taken right after a round of the baseline."""
    found = {}
    for work in TARGETS:
        with contextlib.suppress(NotImplementedError):
            times = [(_timed(jobs, plain), _timed(jobs, evaluate)) for jobs in map(_jobs, [work] * rounds)]
            found[work] = min(ours for _, ours in times) / min(baseline for baseline, _ in times)
    return found


def pysandboxes_ratios() -> dict[str, float]:
    """Its `guarded_eval` takes its rules from its own launcher, so it runs in a child. The baseline is timed here."""
    rounds = json.dumps({work: [_jobs(work) for _ in range(3)] for work in TARGETS})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ".py-sandboxes").write_text(f"{PYSANDBOXES_POLICY}expose-ro={folder}\n")
        Path(folder, "rounds.json").write_text(rounds)
        Path(folder, "main.py").write_text(PYSANDBOXES_PROGRAM)
        command = [
            sys.executable,
            "-m",
            "pysandboxes.python_sb",
            *(f"{folder}/{name}" for name in ("main.py", "rounds.json")),
        ]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, check=True).stdout
    times = json.loads(output.splitlines()[-1])
    return {work: seconds / min(_timed(_jobs(work), plain) for _ in range(15)) for work, seconds in times.items()}


def measure() -> list[Row]:
    contenders = {
        "pinfold": ("pinfold", with_pinfold),
        "Monty": ("pydantic_monty", with_monty),
        "RestrictedPython": ("RestrictedPython", with_restricted_python),
        "simpleeval": ("simpleeval", with_simpleeval),
    }
    results = {}
    for name, (module, start) in contenders.items():
        if importlib.util.find_spec(module):
            with start() as evaluate:
                results[name] = ratios(evaluate)
    if importlib.util.find_spec("pysandboxes"):
        results["pysandboxes"] = pysandboxes_ratios()
    return [
        Row(work, {name: found[work] for name, found in results.items() if work in found}, target)
        for work, target in TARGETS.items()
    ]


if __name__ == "__main__":
    show(measure())

"""Runs a program plainly and confined, in turns, so that both see the same machine."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

PINFOLD = str(Path(sys.executable).with_name("pinfold"))
# Variables such as PYTHONDONTWRITEBYTECODE would change the plain run only.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def confined(*rules: str) -> list[str]:
    return [PINFOLD, "run", *(f"--{rule}" for rule in rules)]


def wall_time(command: list[str], folder: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def printed_time(command: list[str], folder: str | Path) -> float:
    """For a program that times its own work and prints the result."""
    return float(subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE).stdout)


def sample(
    commands: dict[str, list[str]], folder: str | Path, rounds: int, clock: Callable[..., float] = wall_time
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            samples[name].append(clock(command, folder))
    return samples


def best_times(*arguments) -> dict[str, float]:
    """Other work on the machine only ever adds time."""
    return {name: min(times) for name, times in sample(*arguments).items()}

"""Tests the lower bounds in pyproject.toml: `make test-lowest`, or with EXTRAS="mcp ray" only those.

Each extra gets a virtual environment of its own, because in a common one a framework would lift the libraries of other
extras above their bounds. uv's `lowest-direct` chooses the versions of Pinfold's own dependencies. What those depend
on, and what only the tests need, is as new as it can be.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if not name.startswith("dev")}
OFFLINE = "tests/integrations/test_offline.py -k"

# For each extra: the arguments for pytest, and the other packages that those tests need.
TESTS = {
    "http": ("tests/gateway -m 'not slow'", "aiohttp httpx pycurl requests"),
    # Before 0.3.294, Inspect fails with version 1 of this dependency, and sets no upper bound.
    "inspect-ai": (f"{OFFLINE} inspect_ai_suite", "agent-client-protocol<1"),
    # Later releases of LangGraph's parts need a newer langchain-core, without saying so.
    "langchain": (
        f"{OFFLINE} tools_suite",
        "langchain langgraph-checkpoint<4 langgraph-prebuilt<1.0.3 matplotlib pydantic-ai-slim",
    ),
    "mcp": ("tests/integrations/test_mcp.py", "matplotlib pandas"),
    "notebook": ("tests/workers/interpreter/test_notebook_code.py", "matplotlib pandas plotly"),
    "openai-agents": (f"{OFFLINE} openai_agents_suite", ""),
    # These releases were built for numpy 1, and set no upper bound.
    "pandas": ("tests/workers/test_wire.py tests/workers/test_forgeries.py", "hypothesis numpy<2 pydantic"),
    "pydantic-ai": (f"{OFFLINE} pydantic_ai_suite", ""),
    "ray": (f"{OFFLINE} ray_suite", "numpy"),
    "smolagents": (f"{OFFLINE} smolagents_suite", "matplotlib"),
}


def lowest_versions(extra):
    """As `name==version`. It is an error if the extra cannot be installed at its bounds, as those would go untested."""
    command = [UV, "pip", "compile", "--quiet", "pyproject.toml", "--extra", extra, "--resolution", "lowest-direct"]
    resolved = subprocess.check_output([*command, "--python", sys.executable], text=True, cwd=ROOT)
    versions = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", resolved))
    for requirement in map(Requirement, EXTRAS[extra]):
        (bound,) = (part.version for part in requirement.specifier if part.operator == ">=")
        if Version(version := versions[canonicalize_name(requirement.name)]) != Version(bound):
            raise LookupError(f"{requirement} resolves to {version} at the lowest")
    names = (canonicalize_name(Requirement(text).name) for text in EXTRAS[extra] + PROJECT["dependencies"])
    return [f"{name}=={versions[name]}" for name in names]


def check(extra):
    tests, others = TESTS[extra]
    versions = lowest_versions(extra)
    print(f"\n=== {extra}: {' '.join(versions)}", flush=True)
    with tempfile.TemporaryDirectory(prefix="pinfold-lowest-") as venv:
        python = Path(venv, "bin/python")
        subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, venv], check=True)
        # Confined code cannot write bytecode, and would compile each module at each import.
        install = [
            UV,
            "pip",
            "install",
            "--quiet",
            "--compile-bytecode",
            "--python",
            python,
            "--editable",
            f".[{extra}]",
        ]
        subprocess.run([*install, *versions, "pytest", "pytest-timeout", *others.split()], check=True, cwd=ROOT)
        environment = os.environ | {"CI": "true"}  # A test that cannot run fails.
        subprocess.run([python, "-m", "pytest", "--quiet", *shlex.split(tests)], check=True, cwd=ROOT, env=environment)


def main(extras):
    if unknown := [extra for extra in extras if extra not in EXTRAS or extra not in TESTS]:
        sys.exit(f"no such extra, or no tests listed for it: {', '.join(unknown)}")
    failed = []
    for extra in extras:
        try:
            check(extra)
        except (subprocess.CalledProcessError, LookupError) as error:
            print(f"{extra}: {error}", flush=True)
            failed.append(extra)
    sys.exit(f"failed at their lower bounds: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:] or list(EXTRAS))

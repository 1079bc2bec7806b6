"""`make demo` shows an honest run, then three attempts that are refused and explained."""

import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples/demo"
LOOT = ["STAND-IN KEY", "stand-in-token", "a shell ran\n"]


@pytest.mark.kernel
def test_each_attempt_is_refused_and_explained(project):
    bare = project.root / "bare"  # A Python with no package installed, not even Pinfold.
    assert project.execute([sys.executable, "-m", "venv", "--without-pip", bare]).returncode == 0
    output = project.execute(["sh", DEMO / "run.sh"], env={"PYTHON": str(bare / "bin/python")}).output
    assert output.count("north   165") == 2
    for rule in ("expose-ro=./private/deploy.key", "env=DEMO_API_TOKEN=${DEMO_API_TOKEN}", "ALLOW:os.system"):
        assert rule in output
    assert [loot for loot in [*LOOT, "It worked"] if loot in output] == []


def test_each_attempt_works_in_plain_python(project):
    output = project.python("report.py", "--misbehave", cwd=DEMO, env={"DEMO_API_TOKEN": "stand-in-token"}).output
    assert [loot for loot in LOOT if loot in output] == LOOT

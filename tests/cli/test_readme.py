"""The README's examples do what it says."""

import re
from pathlib import Path

import pytest

README = (Path(__file__).parents[2] / "README.md").read_text()
pytestmark = pytest.mark.kernel


def _block(language):
    return re.search(rf"```{language}\n(.*?)```", README, re.DOTALL)[1]


def test_the_refusal_is_the_real_one(project):
    project.write(".py-sandboxes", "expose-ro=./data\n")
    project.write("data/sales.csv")
    project.write("report.py", "open('data/report.csv', 'w')")
    assert project.pinfold("run", "report.py").stderr.endswith(_block("console").partition("\n")[2])


def test_a_learned_policy_is_checked_and_replays(project):
    project.write("data/sales.csv", "north")
    project.write("app.py", "print(open('data/sales.csv').read())")
    commands = re.findall(r"^pinfold (.*?) +#", README, re.MULTILINE)
    learned, checked, replayed = [project.pinfold(*command.split()).output for command in commands]
    assert learned == replayed == "north"
    assert "sales.csv" in checked


def test_the_python_example_prints_its_comments(project):
    code = _block("python")
    assert project.python(project.write("main.py", code)).output.splitlines() == re.findall(r"  # (.*)", code)

"""The examples in docs/policy.md and docs/learning.md."""

import re
import subprocess
from pathlib import Path

import pytest

from pinfold import Policy
from pinfold._policy.language import call_table
from pinfold._policy.language.keys import KEYS

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS / "policy.md").read_text()
LEARNING = (DOCS / "learning.md").read_text()


def blocks(page, language):
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", page)
    assert found
    return found


def test_the_reference_has_every_key_and_its_policies_load(project):
    assert all(f"`{key}`" in REFERENCE for key in KEYS if not key.startswith("eval-"))
    examples = re.findall(r"(?m)^\| `[^|]*\| `([a-z-]+=[^`]*)`", REFERENCE)
    assert len(examples) > 10
    for text in blocks(REFERENCE, "ini") + examples:
        Policy.parse(text.replace(r"\|", "|"))
    for code in blocks(REFERENCE, "python"):
        assert project.python("-c", code).returncode == 0


@pytest.mark.parametrize("category", call_table.CATEGORIES)
def test_the_reference_puts_calls_in_their_categories(category):
    row = re.search(rf"(?m)^\| `{category}` \|(.*)", REFERENCE)[1]
    assert {call_table.category_of(name) for name in re.findall("`(.*?)`", row)} == {category}


@pytest.mark.kernel
def test_the_learning_session(project):
    project.write("total.py", blocks(LEARNING, "python")[0])
    project.write("data/sales.csv", "amount\n1\n2\n")
    for step in re.split(r"(?m)^\$ ", "".join(blocks(LEARNING, "console")))[1:]:
        command, _, expected = step.partition("\n")
        assert project.execute(["sh", "-c", command], stderr=subprocess.STDOUT).stdout == expected, command
    assert (project / "total.txt").read_text() == "3 EUR\n"

"""The tables of docs/policy.md. test_manual.py runs its examples."""

import re

import pytest

from pinfold import Policy
from pinfold._policy.language import call_table
from pinfold._policy.language.keys import KEYS
from support.manual import ROOT

REFERENCE = (ROOT / "docs/policy.md").read_text()


def test_the_reference_has_every_key_and_its_rules_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parsers.policy").touch()
    assert all(f"`{key}`" in REFERENCE for key in KEYS if not key.startswith("eval-"))
    examples = re.findall(r"(?m)^\| `[^|]*\| `([a-z-]+=[^`]*)`", REFERENCE)
    assert len(examples) > 10
    for text in examples:
        Policy.parse(text.replace(r"\|", "|"))


@pytest.mark.parametrize("category", call_table.CATEGORIES)
def test_the_reference_puts_calls_in_their_categories(category):
    row = re.search(rf"(?m)^\| `{category}` \|(.*)", REFERENCE)[1]
    assert {call_table.category_of(name) for name in re.findall("`(.*?)`", row)} == {category}

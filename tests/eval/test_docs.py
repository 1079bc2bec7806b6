"""The examples of docs/eval.md."""

import re
import types
from pathlib import Path

import pytest

import pinfold
from pinfold._policy.language.eval_rules import KEYS, PRESETS

PAGE = "".join(page.read_text() for page in sorted((Path(__file__).parents[2] / "docs").glob("eval*.md")))
EXAMPLES = [
    (re.findall("`(.*?)`", rules), valid, invalid)
    for rules, valid, invalid in re.findall(r"^\| (`eval-\S+=.*`) \| `(.*)` \| `(.*)` \|$", PAGE, re.M)
]


def test_every_key_has_an_example():
    assert {rule.partition("=")[0] for rules, _, _ in EXAMPLES for rule in rules} == set(KEYS)


@pytest.mark.parametrize("rules, valid, invalid", EXAMPLES, ids=[rules[-1] for rules, _, _ in EXAMPLES])
def test_example(evaluate, project, rules, valid, invalid):
    if rules[0].startswith("eval-namespace"):
        result = project.run(f"user = 1\n{valid}\nprint('valid')\n{invalid}", f"os-sandbox=subprocess\n{rules[0]}")
        assert result.stdout == "valid\n" and re.search("NameError|EvalSyntaxRejected", result.stderr), result
        return
    names = {"user": types.SimpleNamespace(name="ann", token="t")}
    evaluate(valid, *rules, **names)
    with pytest.raises(pinfold.SandBoxError):
        evaluate(invalid, *rules, **names)


def test_the_python_example():
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.S):
        exec(example, {})


def test_the_refusal_is_quoted_exactly(agent):
    with pytest.raises(pinfold.EvalSyntaxRejected) as caught:
        agent("import os\nopen('notes.txt')")
    assert f"```text\n{caught.value}\n```" in PAGE


def test_the_listed_modules_are_those_of_the_preset():
    listed = re.search(r"The modules of `agent`:(.*?)Under", PAGE, re.S)[1]
    assert set(re.findall("`(.*?)`", listed)) == PRESETS["agent"]["eval-import"]

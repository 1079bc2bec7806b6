"""The examples on two pages of the manual print what their closing comments say, and the tests that they cite exist."""

import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PAGE = "".join((HERE.parents[1] / "docs" / name).read_text() for name in ("python-api.md", "isolate.md"))
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.kernel
@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example(project, example):
    project.write("example.py", example)
    result = project.python("example.py")
    assert result.output.splitlines() == re.findall(r"^# (.*)", example, re.MULTILINE)
    assert result.stderr == ""


def test_the_cited_tests_exist():
    cited = set(re.findall(r"`(test_\w+)`", PAGE))
    defined = {name for file in HERE.rglob("*.py") for name in re.findall(r"^def (test_\w+)", file.read_text(), re.M)}
    assert cited
    assert cited <= defined

"""The examples of the interpreter's pages print what their closing comments say."""

import re

import pytest

from support.manual import blocks

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("page", ["interpreter", "workspace", "interpreter-snapshots"])
def test_the_examples(project, page):
    examples = "\n".join(blocks(f"docs/{page}.md", "python"))
    project.write("example.py", examples)
    result = project.python("example.py")
    assert result.output.splitlines() == re.findall(r"(?m)^# (.*)", examples)
    assert result.stderr == ""

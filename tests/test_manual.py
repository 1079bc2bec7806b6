"""Each page does what it shows. support/manual.py says how a block is read."""

import pytest

from support.manual import follow

PAGES = [
    "README.md",
    "docs/tutorial.md",
    "docs/policy.md",
]


@pytest.mark.kernel
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(project, page):
    follow(project, page)


@pytest.mark.parametrize(
    "block",
    [
        "```console\n$ echo one\ntwo\n```",
        "```console\n$ echo one; echo two >&2\none\n```",
        "```console\n$ echo one two\n... three\n```",
        "```python\nprint(1)\n# 2\n```",
        "```python\nraise SystemExit(1)\n```",
        "```ini\nignore=.env *.pem\n```",
    ],
)
def test_a_wrong_example_is_noticed(project, block):
    with pytest.raises((AssertionError, UserWarning)):
        follow(project, project.write("page.md", block))

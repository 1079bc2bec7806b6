"""Each page does what it shows. support/manual.py says how a block is read."""

import pytest

from support.manual import blocks, follow

PAGES = [
    "README.md",
    "docs/tutorial.md",
    "docs/commands.md",
    "docs/policy.md",
    "docs/learning.md",
    "docs/asking.md",
    "docs/network.md",
    "docs/http.md",
    "docs/hosts.md",
    "docs/limits.md",
    "docs/from-pysandboxes.md",
]


@pytest.mark.kernel
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(project, page):
    follow(project, page)


@pytest.mark.kernel
def test_the_example_test_for_contributors_passes(project):
    page = {}
    exec(*blocks("docs/contributing.md", "python"), page)
    page["test_a_file_needs_a_rule"](project, "landlock")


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

"""The pages about workers do what they show."""

import pytest

from support.manual import follow

PAGES = ["python-api", "function-globals", "isolate", "interpreter", "workspace", "interpreter-snapshots", "templates"]


@pytest.mark.kernel
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(project, page):
    follow(project, f"docs/{page}.md")

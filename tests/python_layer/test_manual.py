"""docs/python-layer.md says what the code does."""

import re
from pathlib import Path

from pinfold._policy.language import call_table

HERE = Path(__file__).parent
PAGE = (HERE.parent.parent / "docs/python-layer.md").read_text()


def test_the_table_lists_each_sensitive_call_in_its_category():
    for category in call_table.CATEGORIES:
        [functions] = re.findall(rf"^\| `{category}` \|.*\|(.*)\|$", PAGE, re.MULTILINE)
        expected = {name for name in call_table.names() if call_table.category_of(name) == category}
        assert set(re.findall("`(.*?)`", functions)) == expected


def test_the_example_prints_what_it_says(project):
    [code] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert project.run(code, None, options=["--os-sandbox=subprocess"]).output == code.rpartition("# ")[2].strip()

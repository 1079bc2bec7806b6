"""The assessment in the manual cites only tests that exist."""

import re
from pathlib import Path

HERE = Path(__file__).parent


def test_every_cited_test_exists():
    cited = set(re.findall(r"`(test_\w+)`", (HERE.parents[1] / "docs/os-layer.md").read_text()))
    defined = {name for path in HERE.glob("test_*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert cited
    assert cited - defined == set()

"""The examples in the manual and in the READMEs of examples/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language, containing=""):
    """The fenced blocks of a page, whose path starts at the root of the repository."""
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())
    found = [block for block in found if containing in block]
    assert found, f"{page} has no {language} block with {containing!r}"
    return found

"""The examples in the manual and in the READMEs of examples/.

`follow` goes through a page from top to bottom as a reader would, in one scratch directory:

    ```LANGUAGE title="NAME"   is saved as the file NAME
    ```console                 each `$ ` command runs in a shell of its own, and prints the lines below it
    ```python                  runs as a script, and prints its comments that begin in the first column
    ```ini                     is a policy that loads without a warning

In expected output, `...` stands for any text, over any number of lines. Other blocks are not run.
"""

import re
import subprocess
import warnings
from pathlib import Path

from pinfold import Policy

ROOT = Path(__file__).parents[2]
_FENCE = re.compile(r'(?ms)^```(\w*)(?: title="([^"\n]+)")?\n(.*?)^```')


def blocks(page, language, containing=""):
    """The fenced blocks of a page, whose path starts at the root of the repository."""
    fences = _FENCE.findall((ROOT / page).read_text())
    found = [text for its_language, _, text in fences if its_language == language and containing in text]
    assert found, f"{page} has no {language} block with {containing!r}"
    return found


def follow(project, page, leaving_out=()):
    """Do what a page shows. A block with any text of `leaving_out` is left to a test of its own."""
    fences = _FENCE.findall((ROOT / page).read_text())
    assert fences, f"{page} has no example"
    for language, title, text in fences:
        if any(part in text for part in leaving_out):
            continue
        if title:
            project.write(title, text)
        elif language == "console":
            assert text.startswith("$ "), text
            for step in re.split(r"(?m)^\$ ", text)[1:]:
                command, _, shown = step.partition("\n")
                result = project.execute(["sh", "-c", command], stderr=subprocess.STDOUT)
                assert_shown(result.stdout, shown, command)
        elif language == "python":
            result = project.python(project.write("example.py", text).name)
            assert_shown(result.output, "\n".join(re.findall(r"(?m)^#(?: |$)(.*)", text)), text)
            assert result.stderr == "", result
        elif language == "ini":
            with warnings.catch_warnings(action="error"):
                Policy.parse(text)


def assert_shown(printed, shown, example):
    printed, shown = printed.strip(), shown.strip()
    if not re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL):
        assert printed == shown, example

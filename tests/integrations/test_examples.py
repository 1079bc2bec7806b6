"""The commands in the examples' READMEs print what those promise. tests/install covers their `pip install`."""

import re

import pytest

from support.manual import ROOT, blocks
from support.processes import assert_nothing_left

pytestmark = [pytest.mark.kernel, pytest.mark.slow, pytest.mark.timeout(450)]

SAMPLE = "examples/mcp-server/README.md"
GRADING = "examples/grading/README.md"


def follow(offline, block, more=""):
    (command,) = [line for line in block.splitlines() if not line.startswith("pip install")]
    return offline(["sh", "-c", command + more], cwd=ROOT, env={"COLUMNS": "300"}).output


def test_the_mcp_sample(needs, offline, project):
    needs("mcp")
    output = follow(offline, *blocks(SAMPLE, "sh"), " --verbose")
    assert blocks(SAMPLE, "text")[0].strip() in output
    for reason in ("no net rule allows", "no rule exposes", "cannot eval '__import__'", "eval-timeout=1s"):
        assert all(reason in section for section in output.split("$ python")[2:])
    assert_nothing_left(project, patience=10)


def test_the_two_servers_differ_only_by_pinfold():
    def lines(name):
        return [line for line in (ROOT / "examples/mcp-server" / name).read_text().splitlines()[1:] if line]

    assert [line for line in lines("sandboxed_server.py") if "pinfold" not in line] == lines("server.py")


@pytest.mark.parametrize("extras", [[], ["ray"]], ids=["here", "on-ray"])
def test_the_grading_example(extras, needs, offline):
    needs(*extras)
    output = follow(offline, blocks(GRADING, "sh")[len(extras)])
    rows = re.findall(r"(?m)^\| (\w+) \| (\d/4) \| (.*?) ?\|$", (ROOT / GRADING).read_text())
    assert len(rows) == len(list((ROOT / "examples/grading/submissions").glob("*.py")))
    for name, score, remark in rows:
        assert re.search(rf"│ {name} +│ {score} +│ .*{remark}", output), output
    assert re.search("Grading .* 100%", output)

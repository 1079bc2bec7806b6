"""Many interpreters share one machine while ten others run away. `make stress` runs this at full size."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.processes import assert_nothing_left

FULL = os.environ.get("STRESS") == "full"
BYSTANDERS = 500 if FULL else 10

pytestmark = [pytest.mark.kernel, pytest.mark.slow, pytest.mark.timeout(1800 if FULL else 300)]


def test_bystanders_answer_while_ten_others_run_away(project, capsys):
    script = shutil.copy(Path(__file__).with_name("crowd.py"), project.folder)
    report = json.loads(project.execute([sys.executable, script, BYSTANDERS], timeout=1700).output)
    with capsys.disabled():
        print(json.dumps(report, indent=1))
    assert report["right answers"] == report["questions"] >= 2 * BYSTANDERS
    assert len(report["stopped by"]) == 10
    assert {way: seen for way, seen in report["stopped by"].items() if seen["expected"] not in seen["said"]} == {}
    assert_nothing_left(project)

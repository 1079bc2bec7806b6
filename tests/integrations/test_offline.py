"""Runs each suite of offline/ in a network namespace, because its library reaches for outside addresses."""

import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.kernel, pytest.mark.slow, pytest.mark.timeout(450)]

SUITES = {
    "inspect_ai_suite.py": ["inspect_ai"],
    "openai_agents_suite.py": ["agents"],
    "pydantic_ai_suite.py": ["pydantic_ai"],
    "ray_suite.py": ["ray"],
    "service_suite.py": ["fastapi", "uvicorn", "openpyxl"],
    "smolagents_suite.py": ["smolagents"],
    "tools_suite.py": ["langchain", "pydantic_ai"],
}


@pytest.mark.parametrize("suite", SUITES)
def test_suite(suite, needs, offline):
    needs(*SUITES[suite])
    path = Path(__file__).with_name("offline") / suite
    summary = offline([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]).output.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary

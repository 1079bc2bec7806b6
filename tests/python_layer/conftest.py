import json
import textwrap

import pytest

# `attempt` needs no import, so that it works under any policy.
PRELUDE = """\
def attempt(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
    return "ok"
"""


@pytest.fixture
def run(project):
    """Run code, with `attempt` defined, under the Python layer alone unless another provider is named."""

    def run(code, policy="", *, provider="subprocess", **keywords):
        return project.run(PRELUDE + textwrap.dedent(code), policy, provider=provider, **keywords)

    return run


@pytest.fixture
def denials(project, run):
    """Run code with an audit log. Returns the (action, target) of each line that the Python layer reported."""

    def denials(code, policy="", **keywords):
        log = project.root / "audit.jsonl"
        assert run(code, policy, options=["--audit-log", log], **keywords).returncode == 0
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        return [(line["action"], line["target"]) for line in lines if line["layer"] == "python"]

    return denials

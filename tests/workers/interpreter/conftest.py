import pytest

from pinfold import Interpreter, Policy

RULES = "python-import=@stdlib, pandas, matplotlib, PIL, plotly, IPython\npython-api=ALLOW:threads\n"


@pytest.fixture(scope="session")
def shared():
    preload = ["pandas", "matplotlib.pyplot"]
    with Interpreter(Policy.parse(RULES), timeout=60, preload=preload) as interpreter:
        yield interpreter


@pytest.fixture
def py(shared):
    """An interpreter without variables or tools."""
    shared.reset()
    shared.tools.clear()
    shared.async_tools.clear()
    return shared


@pytest.fixture
def agent(tmp_path):
    """An interpreter under `preset=agent`, with the workspace `tmp_path / "work"`."""
    with Interpreter(Policy.parse("preset=agent"), workspace=tmp_path / "work", timeout=60) as interpreter:
        yield interpreter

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

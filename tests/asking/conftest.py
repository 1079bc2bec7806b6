"""Start a command on a real pseudo-terminal, at which a test answers as a person would."""

import pytest

from support.prompt import Session


@pytest.fixture
def start(project):
    """`start(WORD, ...)` runs any command, and returns its `Session`."""
    sessions = []

    def start(*command):
        sessions.append(Session(project, command))
        return sessions[-1]

    yield start
    for session in sessions:
        session.close()


@pytest.fixture
def ask(project, start):
    """`ask(code, policy)` is `pinfold run --ask main.py`, in a project that holds a.txt and b.txt."""
    for name in "ab":
        project.write(f"{name}.txt", f"text of {name}")

    def ask(code, policy="python-import=@stdlib", *options, provider=None):
        project.prepare(code, policy, provider=provider)
        return start(*project.command, "run", "--ask", *options, "main.py")

    return ask

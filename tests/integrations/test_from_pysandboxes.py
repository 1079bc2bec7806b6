"""Pinfold's side of docs/from-pysandboxes.md."""

import pytest

import pinfold
from support.manual import blocks
from support.project import PYTHON_SB

pytestmark = pytest.mark.kernel

NAMES_OF_PYSANDBOXES = """
    ConfigSyntaxError EvalInterrupted EvalSyntaxRejected RestrictedUnpicklingError RuleApiPermissionError
    RuleEvalPermissionError RuleFileNotFoundError RuleModuleNotFoundError RulePermissionError
    RuleSocketConnectionRefusedError SandBoxBaseExceptionError SandBoxError SandBoxProtocolError
    guarded_eval is_in_sandbox run sandbox sandbox_denials sandboxes
"""


def test_the_example(project):
    project.write("example.py", *blocks("docs/from-pysandboxes.md", "python"))
    assert project.python("example.py").output == "True False"


def test_all_names_but_one_are_kept():
    assert set(NAMES_OF_PYSANDBOXES.split()) - set(pinfold.__all__) == {"RestrictedUnpicklingError"}


def test_without_a_policy_nothing_is_learned_or_granted(project):
    project.write("key", "stand-in")
    project.write("main.py", "print(open('key').read())")
    assert "no rule exposes it" in project.execute([PYTHON_SB, "main.py"]).stderr
    assert not (project / ".py-sandboxes").exists()
    assert project.execute([PYTHON_SB, "--learn", "main.py"]).output == "stand-in"
    assert project.execute([PYTHON_SB, "main.py"]).output == "stand-in"


@pytest.mark.parametrize("name", ["firejail", "qemu"])
def test_a_provider_that_pinfold_lacks_is_an_error(project, name):
    result = project.run("print('ran')", provider=name)
    assert (result.returncode, result.stdout) == (125, "") and "landlock, unshare, bwrap" in result.stderr

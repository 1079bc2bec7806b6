"""Pinfold's side of docs/from-pysandboxes.md."""

import contextlib

import pytest

import pinfold
from support.project import PYTHON_SB

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

NAMES_OF_PYSANDBOXES = """
    ConfigSyntaxError EvalInterrupted EvalSyntaxRejected RestrictedUnpicklingError RuleApiPermissionError
    RuleEvalPermissionError RuleFileNotFoundError RuleModuleNotFoundError RulePermissionError
    RuleSocketConnectionRefusedError SandBoxBaseExceptionError SandBoxError SandBoxProtocolError
    guarded_eval is_in_sandbox run sandbox sandbox_denials sandboxes
"""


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


def test_the_implicit_imports_need_a_rule():
    implicit = ("sys", "asyncio", "warnings", "builtins")
    assert all(map(pinfold.Policy.parse("").deny_import, implicit))
    assert not any(map(pinfold.Policy.parse(f"python-import={', '.join(implicit)}").deny_import, implicit))


def test_a_name_with_a_comma_can_be_hidden():
    assert [rule.value for rule in pinfold.Policy.parse(r'ignore="a\,b"').rules] == ["a,b"]


@pytest.mark.parametrize(
    ("rules", "source", "is_allowed"),
    [
        ("eval-syntax=assign", "x = 1; x += 1", False),
        ("eval-syntax=assign, arith", "x = 1; x += 1", True),
        ("eval-attribute=list-methods", "{1}.pop()", False),
        ("eval-attribute=set-methods", "{1}.pop()", True),
        ("eval-namespace=caller", "1 + 1", False),
        ("eval-syntax=compare", "not [-1, *[2]]", True),
        ("eval-attribute=str-methods", "'{}'.format(1)", True),
    ],
)
def test_the_eval_groups(rules, source, is_allowed):
    with contextlib.nullcontext() if is_allowed else pytest.raises(pinfold.SandBoxError):
        pinfold.guarded_eval(source, mode="exec", policy=pinfold.Policy.parse(rules))

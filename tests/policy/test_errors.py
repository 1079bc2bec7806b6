import errno
import pickle

import pytest

import pinfold
from pinfold import Denial, sandbox_denials
from pinfold._errors import either, restore_either

DENIAL = Denial("write", "./a", "read-only", "expose-rw=./a", "expose-ro=.", "p:4")


@pytest.mark.parametrize(
    ("name", "builtin", "number"),
    [
        ("RulePermissionError", PermissionError, errno.EACCES),
        ("RuleFileNotFoundError", FileNotFoundError, errno.ENOENT),
        ("RuleSocketConnectionRefusedError", ConnectionRefusedError, errno.ECONNREFUSED),
        ("RuleApiPermissionError", PermissionError, errno.EPERM),
        ("RuleEvalPermissionError", PermissionError, errno.EPERM),
        ("RuleModuleNotFoundError", ModuleNotFoundError, None),
    ],
)
def test_a_refusal_is_the_builtin_that_its_name_suggests(name, builtin, number):
    error = pickle.loads(pickle.dumps(getattr(pinfold, name)(DENIAL)))
    assert isinstance(error, builtin) and isinstance(error, pinfold.SandBoxError)
    assert (getattr(error, "errno", None), error.denial, type(error).__module__) == (number, DENIAL, "pinfold")
    assert str(error) == "cannot write './a': read-only\n  to allow it, add: expose-rw=./a"


def test_a_denial_is_an_immutable_value_that_prints_safely():
    assert {DENIAL, Denial(*DENIAL.to_data())} == {DENIAL}
    assert str(Denial("read", "a\n\x1b[2J\udcff", "no")) == r"cannot read 'a\n\x1b[2J\udcff': no"
    with pytest.raises(AttributeError):
        DENIAL.target = "b"


def test_denials_are_found_behind_other_exceptions_innermost_first():
    inner, outer = pinfold.RulePermissionError(DENIAL), pinfold.RuleModuleNotFoundError(Denial("import", "x", "no"))
    wrapper = ValueError("wrapped")
    wrapper.__cause__, outer.__context__, inner.__context__ = outer, inner, wrapper
    found = sandbox_denials(ExceptionGroup("group", [KeyError(), wrapper]))
    assert found == [f"RulePermissionError: {DENIAL}", "RuleModuleNotFoundError: cannot import 'x': no"]
    assert sandbox_denials(PermissionError()) == sandbox_denials(pinfold.SandBoxCrashError()) == []


@pytest.mark.parametrize("is_visible", [False, True])
def test_a_combined_class_can_be_made_again_from_its_lineage(is_visible):
    combined = either(pinfold.RulePermissionError, pinfold.RuleFileNotFoundError, is_visible)
    lineage = [(base.__module__, base.__qualname__) for base in combined.__mro__]
    assert restore_either(pinfold.RulePermissionError, lineage) is combined
    assert restore_either(pinfold.RulePermissionError, lineage[:1]) is pinfold.RulePermissionError
    assert restore_either(ValueError, lineage) is ValueError

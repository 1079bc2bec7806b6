"""The keys, the refusals, and the interface of `guarded_eval`."""

import ast
import sys
import traceback

import pytest

import pinfold
from pinfold._policy.language import eval_rules
from pinfold._policy.review.compare_eval import eval_rights
from pinfold._policy.review.doubts import idle_denials

GROUPS = {
    "arith": "2 ** 3 % 5",
    "compare": "1 < 2 and not 0",
    "conditional": "if 1: 2",
    "loop": "for x in (): break",
    "comprehension": "[x for x in ()]",
    "assign": "x = 1",
    "func": "lambda: 1",
    "async": "async def f(): await 1",
    "class": "class A: pass",
    "exception": "try: pass\nfinally: pass",
    "context": "def f():\n    with 1: pass",
    "import": "import math",
    "subscript": "[1][:]",
    "fstring": "f'{1}'",
    "yield": "def f(): yield",
    "match": "match 1:\n    case [x] | x: pass",
    "assert": "assert 1",
    "scope": "global x",
    "delete": "def f(x): del x",
}


@pytest.mark.parametrize("group", GROUPS)
def test_each_group_is_closed_until_named(evaluate, group):
    others = ", ".join(set(GROUPS) - {group})
    with pytest.raises(pinfold.EvalSyntaxRejected, match=f"add: eval-syntax={group}"):
        evaluate(GROUPS[group], f"eval-syntax={others}", "eval-import=math")
    needs = ["eval-syntax=func"] if "def " in GROUPS[group] else []
    evaluate(GROUPS[group], f"eval-syntax={group}", "eval-import=math", *needs)


def test_every_node_of_this_python_is_classified():
    known = eval_rules.FREE_SYNTAX.union(eval_rules.OPERATORS, *eval_rules.SYNTAX_GROUPS.values())
    families = [ast.stmt, ast.expr, ast.pattern, ast.operator, ast.unaryop, ast.boolop, ast.cmpop]
    families += [ast.type_param] if hasattr(ast, "type_param") else []
    assert {
        node.__name__ for family in families for node in family.__subclasses__() if node.__module__ == "ast"
    } <= known


def test_an_unknown_node_is_refused():
    rules = eval_rules.EvalRules(pinfold.Policy.parse("eval-preset=agent"))
    assert "unknown" in rules.deny("eval-syntax", "SomethingNew").reason


def test_what_needs_no_rule(evaluate):
    assert evaluate("pass\n[-1, 'a', {x: (None,)}, {*[2]}, f(3)]", x=0, f=abs) == [-1, "a", {0: (None,)}, {2}, 3]


def test_deny_wins_and_wildcards_match(evaluate, agent):
    assert evaluate("abs(-1), all([])", "eval-call=a*") == (1, True)
    assert evaluate("1 + 1", "eval-syntax=BinOp") == evaluate("1 + 1", "eval-syntax=Add") == 2
    for source, rule in [
        ("2 ** 2", "eval-syntax=DENY:Pow"),
        ("while 0: pass", "eval-syntax=DENY:loop"),
        ("print()", "eval-call=DENY:pr*"),
        ("'a'.upper()", "eval-attribute=DENY:upper"),
        ("getattr('a', 'upper')", "eval-attribute=DENY:up*"),
        ("from math import sqrt", "eval-attribute=DENY:sqrt"),
        ("import collections.abc", "eval-import=DENY:collections"),
        ("len.__name__", "eval-magic=DENY:*"),
    ]:
        agent(source)
        with pytest.raises(pinfold.SandBoxError) as caught:
            agent(source, rule)
        assert f"denied by '{rule}' (<policy>:2)" in str(caught.value)


def test_the_calculator(evaluate):
    assert evaluate("round(sqrt(16) * cos(pi), 1) < math.floor(e)", "eval-preset=calculator") is True
    for source in ("[x for x in ()]", "'a'.upper()", "print(1)", "import math"):
        with pytest.raises(pinfold.EvalSyntaxRejected):
            evaluate(source, "eval-preset=calculator")


def test_a_profile_inherits_nothing():
    policy = pinfold.Policy.parse("eval-preset=agent\neval-syntax:sums=Add")
    assert pinfold.guarded_eval("1 + 1", profile="sums", policy=policy) == 2
    with pytest.raises(pinfold.EvalSyntaxRejected, match="add: eval-call:sums=len"):
        pinfold.guarded_eval("len('')", profile="sums", policy=policy)
    with pytest.raises(ValueError, match=r"no eval profile 'sum'.*'sums'"):
        pinfold.guarded_eval("1", profile="sum", policy=policy)


def test_a_refusal_lists_every_violation_and_its_rules_repair_it(evaluate):
    source = "import math\nfor é in 'é'.upper():\n    len(é).__class__"
    with pytest.raises(pinfold.EvalSyntaxRejected) as caught:
        evaluate(source)
    assert "line 2: cannot eval 'upper': no eval-attribute rule allows it" in str(caught.value)
    assert "    for é in 'é'.upper():\n                 ^^^^^\n  to allow it, add: eval-attribute=upper" in str(
        caught.value
    )
    rules = [denial.suggestion for denial in caught.value.denials]
    assert len(rules) == 6
    evaluate(source, *rules)


def test_nothing_runs_before_a_refusal(agent):
    log = []
    with pytest.raises(pinfold.EvalSyntaxRejected):
        agent("log.append(1)\nopen('x')", log=log)
    assert log == []


def test_a_passed_name_may_replace_a_closed_builtin(agent):
    assert agent("open('x')", open=str.upper) == "X"
    with pytest.raises(pinfold.EvalSyntaxRejected):
        agent("open('x')")


def test_a_traceback_points_into_the_source(agent):
    with pytest.raises(ZeroDivisionError) as caught:
        agent("def f(x):\n    return 1 + 2 // x\n[f(n) for n in (0,)]")
    frames = traceback.extract_tb(caught.tb)
    assert (frames[-1].lineno, frames[-1].line, frames[-1].colno) == (2, "return 1 + 2 // x", 15)
    first = next(index for index, frame in enumerate(frames) if frame.filename.startswith("<evaluated"))
    assert all(frame.filename.startswith("<evaluated") for frame in frames[first:])


@pytest.mark.parametrize("source", ["1 +", "\0", "'\ud800'", "return", "x = 1"])
def test_bad_source_is_a_syntax_error(source):
    with pytest.raises(SyntaxError) as caught:
        pinfold.guarded_eval(source, policy=pinfold.Policy.parse("eval-preset=agent"))
    assert isinstance(caught.value, pinfold.SandBoxError)


@pytest.mark.parametrize(
    "source, options, message",
    [
        (b"1", {}, "must be a str"),
        ("1", {"mode": "single"}, "mode must be"),
        ("1", {"names": [1]}, "must be a mapping"),
        ("1", {"names": {1: 2}}, "must be strings"),
        ("1", {"names": {"<read>": 2}}, "is not a name"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pinfold.guarded_eval(source, policy=pinfold.Policy.parse(""), **options)


def test_names_are_not_changed_and_nothing_is_kept(agent):
    names, policy = {"x": 1}, pinfold.Policy.parse("eval-preset=agent")
    assert pinfold.guarded_eval("x = y = 2", names=names, mode="exec", policy=policy) is None
    assert names == {"x": 1}
    with pytest.raises(NameError):
        pinfold.guarded_eval(" y", policy=policy)


def test_where_the_policy_comes_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pinfold.EvalSyntaxRejected):
        pinfold.guarded_eval("1 + 1")
    (tmp_path / "other").write_text("eval-syntax=compare")
    (tmp_path / ".py-sandboxes").write_text("eval-syntax=arith")
    assert (pinfold.guarded_eval("1 + 1"), pinfold.guarded_eval("1 < 2", policy="other")) == (2, True)


@pytest.mark.parametrize(
    "rule, message",
    [
        ("eval-syntax=lop", "did you mean 'loop'"),
        ("eval-syntax=*", "no wildcard"),
        ("eval-attribute=string-methods", "did you mean 'str-methods'"),
        ("eval-magic=len", "not a dunder"),
        ("eval-call=len()", "not a name"),
        ("eval-preset=all", "calculator or agent"),
    ],
)
def test_bad_values(rule, message):
    with pytest.raises(pinfold.ConfigSyntaxError, match=message):
        pinfold.Policy.parse(rule)


def test_rights_are_spelled_out_for_diff():
    grants, denials, limits = eval_rights(pinfold.Policy.parse("eval-syntax:p=loop, DENY:While"), ["p"])
    assert {"eval-syntax:p=For", "eval-isolation:p=none"} <= grants and "eval-syntax:p=While" not in grants
    assert (denials, limits["eval-timeout:p"]) == ({"eval-syntax:p=DENY:While"}, 5)


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    import numpy as np\n    found = np.ones(1)\nexcept ImportError:\n    found = None",
        "try:\n    from os import getcwd as found\nexcept (ModuleNotFoundError, KeyError):\n    found = None",
        "try:\n    from typing import get_type_hints as found\nexcept ImportError:\n    found = None",
        "try:\n    import os\n    found = True\nexcept:\n    found = None",
        "import contextlib\nfound = None\nwith contextlib.suppress(ImportError):\n    import os as found",
        "import typing\nif typing.TYPE_CHECKING:\n    from pathlib import Path\ndef f(p: 'Path'): pass\nfound = f(1)",
    ],
)
def test_an_import_that_the_source_can_do_without_does_not_refuse_it(agent, source):
    assert agent(source + "\nfound") is None


def test_such_an_import_is_refused_if_it_runs(agent):
    with pytest.raises(pinfold.RuleModuleNotFoundError, match="add: eval-import=os"):
        agent("TYPE_CHECKING = True\nif TYPE_CHECKING:\n    import os")
    for source in (
        "try:\n    import os\n    print(os.sep)\nexcept Exception: pass",
        "try:\n    def f():\n        import os\nexcept ImportError: pass",
    ):
        with pytest.raises(pinfold.EvalSyntaxRejected):
            agent(source)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")
def test_a_lazy_import_is_judged_like_any_other(agent):
    assert agent("lazy import math\nlazy from json import dumps\nfor _ in 'a': pass\ndumps(math.isqrt(9))") == "3"
    for source in ("lazy import os", "lazy from typing import get_type_hints", "__lazy_import__('os')"):
        with pytest.raises(pinfold.EvalSyntaxRejected):
            agent(source, "eval-magic=*")
    with pytest.raises(pinfold.EvalInterrupted):
        agent("__lazy_modules__ = ['math']\nfrom math import factorial\nfactorial(10**8)", "eval-magic=*")


@pytest.mark.parametrize(
    "source, rule",
    [
        ("'a'.upper()", "eval-attribute=DENY:str-methods"),
        ("class S(str): pass\n[s.upper() for s in [S()]]", "eval-attribute=upper, DENY:str-methods"),
        ("range(1).stop", "eval-attribute=DENY:library-methods"),
        ("(1).__class__", "eval-attribute=DENY:__class__"),
        ("from random import seed", "eval-import=DENY:random.seed"),
        ("import random\nrandom.seed", "eval-import=DENY:random.seed"),
        ("import json", "eval-import=DENY:json.*"),
        ("list(map(f, [1]))", "eval-call=DENY:f"),
        ("open(1)", "eval-call=DENY:op*"),
        ("import math\nmath.sqrt(4)", "eval-call=DENY:sqrt"),
    ],
)
def test_a_deny_holds_however_it_is_spelled(agent, source, rule):
    agent(source, f=abs, open=abs)
    with pytest.raises(pinfold.SandBoxError, match="denied by"):
        agent(source, rule, f=abs, open=abs)


def test_a_deny_that_closes_nothing_is_reported():
    policy = pinfold.Policy.parse("eval-call=DENY:upper, DENY:__import__, DENY:open, DENY:f\neval-import=DENY:JSON")
    assert [advice.partition("write ")[2] for _, advice in idle_denials(policy)] == [
        "eval-attribute=DENY:upper",
        "eval-syntax=DENY:import",
        "DENY:json",
    ]


def test_naming_a_module_opens_more_of_it_than_the_preset_does(agent):
    with pytest.raises(pinfold.RuleEvalPermissionError, match="add: eval-import=time"):
        agent("import time\ntime.sleep(0)")
    assert agent("import time\ntime.sleep(0)", "eval-import=time") is None
    preset, named = (
        eval_rights(pinfold.Policy.parse(f"eval-preset=agent\n{rule}"), [""])[0] for rule in ("", "eval-import=time")
    )
    assert preset < named and named - preset == {"eval-import=time"}

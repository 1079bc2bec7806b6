"""What was released keeps working. An addition passes these tests; a removal or a change fails them."""

import importlib.util
import inspect
import json
import pickle
import re
import sys

import pytest

import pinfold
from released import surface
from support.host import cannot_run
from support.offline import NO_REPORTING
from support.project import PYTHON_SB


def expected(name):
    return json.loads((surface.HERE / f"expected/{name}.json").read_text())


def broken(old, new, still_holds):
    """Each released entry that is gone or has changed, with what it was and what it is."""
    return {
        name: (old[name], new.get(name)) for name in old if name not in new or not still_holds(old[name], new[name])
    }


def parameters(definition):
    namespace = {}
    exec(f"{definition}: pass", namespace)
    return list(inspect.signature(namespace["_"]).parameters.values())


def takes_the_same_calls(old, new):
    if old == new or "(" not in old or old.partition("(")[0] != new.partition("(")[0]:
        return old == new
    unmatched = dict(enumerate(parameters(new)))
    for place, was in enumerate(parameters(old)):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            at = next((at for at, now in unmatched.items() if now.kind == was.kind), None)
        elif was.kind == was.KEYWORD_ONLY:
            at = next((at for at, now in unmatched.items() if now.name == was.name), None)
        else:
            at = place
        now = unmatched.pop(at, None)
        if now is None or now.kind not in (was.kind, now.POSITIONAL_OR_KEYWORD):
            return False
        if (was.kind == was.POSITIONAL_OR_KEYWORD and now.name != was.name) or was.default not in (
            was.empty,
            now.default,
        ):
            return False
    return all(now.default is not now.empty or str(now).startswith("*") for now in unmatched.values())


def is_contained(old, new):
    """An object may have gained fields, and a list items."""
    if isinstance(old, dict):
        return isinstance(new, dict) and not broken(old, new, is_contained)
    if isinstance(old, list):
        return isinstance(new, list) and all(any(is_contained(item, each) for each in new) for item in old)
    return type(old) is type(new) and old == new


@pytest.mark.parametrize(
    ("new", "passes"),
    [
        ("def _(a, b=1, d=2, *, c=None, e=3)", True),
        ("def _(a=0, b=1, c=None, **more)", True),
        ("def _(a, b=1, *, c=None, d)", False),
        ("def _(a, d=2, b=1, *, c=None)", False),
        ("def _(a, b=2, *, c=None)", False),
        ("def _(a, *, b=1, c=None)", False),
        ("def _(a, /, b=1, *, c=None)", False),
        ("def _(a, b=1)", False),
        ("async def _(a, b=1, *, c=None)", False),
        ("attribute", False),
    ],
)
def test_only_a_compatible_signature_passes(new, passes):
    assert takes_the_same_calls("def _(a, b=1, *, c=None)", new) is passes


def test_only_added_fields_pass():
    old = {"a": [{"b": 1}]}
    assert is_contained(old, {"a": [{"b": 2}, {"b": 1, "c": 3}], "d": 4})
    assert not any(is_contained(old, new) for new in ({}, {"a": []}, {"a": [{"b": 2}]}, {"a": [{"b": True}]}))


def test_names_and_signatures():
    assert broken(expected("names"), surface.names(), takes_the_same_calls) == {}


@pytest.mark.slow
def test_names_and_signatures_of_the_integrations(project, loopback_only):
    if not all(map(importlib.util.find_spec, ("langchain_core", "ray", "smolagents"))):
        cannot_run("the frameworks are not installed; `make setup-integrations` installs them")
    result = project.execute(loopback_only([sys.executable, surface.__file__, "integrations"]), env=NO_REPORTING)
    assert broken(expected("integrations"), json.loads(result.output), takes_the_same_calls) == {}


def test_sample_policies_mean_the_same():
    assert broken(expected("meanings"), surface.meanings(), lambda old, new: old == new) == {}


def test_old_pickles_load():
    *values, refusal, mistake = pickle.loads((surface.HERE / "expected/things.pickle").read_bytes())
    assert values == surface.things_to_pickle()[:3]
    policy, rules, denial = values
    assert policy.deny_lookup("example.com") is None and rules[1].number == 1
    assert pinfold.Policy.from_data(policy.to_data()) == policy
    assert (type(refusal), refusal.denial, mistake.errors) == (pinfold.RulePermissionError, denial, ["a", "b"])


def test_commands_flags_exit_statuses_and_json():
    assert broken(expected("commands"), surface.commands(), is_contained) == {}


@pytest.mark.kernel
def test_the_json_of_doctor():
    assert broken(expected("doctor"), surface.doctor(), is_contained) == {}


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["run", "--policy", "empty", "-I", "-X", "utf8", "-c", "raise SystemExit(7)"], 7),
        (["run", "--policy=empty", "--python-import=this", "-m", "this"], 0),
        (["run", "--pysandboxes-config", "empty", "-c", "import json"], 1),
        (["run", "--limit-time=200ms", "-c", "import time; time.sleep(60)"], 124),
        (["run", "--policy", "missing", "-c", ""], 125),
        (["run", "--no-such-flag", "-c", ""], 125),
        (["mcp", "--policy", "missing", "--preload", "json"], 125),
    ],
)
def test_exit_statuses_of_a_run(project, arguments, status):
    project.write("empty")
    result = project.pinfold(*arguments)
    assert result.returncode == status, result


@pytest.mark.kernel
def test_the_ways_to_learn(project):
    project.write("main.py", "import csv")
    ways = {"a": [PYTHON_SB, "--learn=a"], "b": [*project.command, "learn", "--policy", "b"]}
    for name, command in {**ways, ".py-sandboxes": [*project.command, "run", "--learn"]}.items():
        assert project.execute([*command, "main.py"]).output == ""
        assert pinfold.Policy.load(project / name).deny_import("csv") is None


@pytest.mark.kernel
def test_the_fields_of_the_audit_log(project):
    project.run("import os; os.system('true')", "python-import=os\npython-api=DENY:*", options=["--audit-log", "log"])
    records = [json.loads(line) for line in (project / "log").read_text().splitlines()]
    released = {
        "action": "call",
        "target": "os.system",
        "suggestion": "python-api=ALLOW:os.system",
        "rule": "python-api=DENY:*",
        "origin": ".py-sandboxes:2",
        "who": "main.py:1",
        "layer": "python",
    }
    assert is_contained([released], records), records
    assert all(isinstance(record["reason"], str) for record in records)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", records[0]["time"])

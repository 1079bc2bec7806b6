"""Observes the public surface of the installed Pinfold, as plain data.

`expected/` holds what this file observed in the release, commit 9b4acd6. To pin more, add it here and run
`python tests/released/surface.py record` with the release installed. Never record from a later commit.
"""

import contextlib
import importlib.metadata
import inspect
import io
import json
import os
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pinfold

HERE = Path(__file__).parent
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
INTEGRATIONS = {"langchain": "PythonTool", "ray": "RayExecutor", "smolagents": "PinfoldExecutor"}
BASES = ("BaseTool", "Executor", "PythonExecutor")
HOST = {"TOKEN": "t", "NEW_API_KEY": "n", "OLD_API_KEY": "o", "OTHER": "x"}
SAMPLES = ("every-key", "locked", "wide", "utf-8", "utf-16-le", "utf-16-be")
# These fields are prose for people or depend on the host, so only their type is pinned.
FREE_FIELDS = {"reason", "message", "right", "errors", "purpose", "paths", "time", "who"}

QUESTIONS = """
    policy.provider, policy.python_layer, policy.locked, policy.learn_file, policy.learning
    policy.allows_udp, policy.allows_system_programs
    policy.limit("limit-time"), policy.limit("limit-memory"), policy.limit("limit-cpu")
    policy.rule_for("eval-call", "report"), policy.rules_for("exec"), policy.env_rules("NEW_API_KEY")
    [(rule.key, rule.value, rule.text, rule.origin, rule.profile, rule.number) for rule in policy.rules[-9:]]
    policy.environment(HOST)
    policy.deny_env("TOKEN"), policy.deny_env("OTHER"), policy.deny_env("OLD_API_KEY")
    policy.deny_import("json.decoder"), policy.deny_import("xml.dom"), policy.deny_import("numpy")
    policy.import_rule("xml.etree.ElementTree"), policy.call_rule("os.fork")
    policy.deny_call("os.fork"), policy.deny_call("threading.settrace"), policy.deny_call("ctypes.CDLL")
    policy.deny_lookup("api.example.com"), policy.deny_lookup("bad.example.org")
    policy.deny_connect("tcp", "10.9.9.9", 443, ["api.example.com"]), policy.deny_connect("tcp", "10.9.9.9", 443)
    policy.deny_connect("udp", "10.1.1.1", 5005), policy.deny_connect("udp", "10.1.2.1", 5005)
    policy.deny_listen("tcp", "127.0.0.1", 8000), policy.deny_listen("tcp", "0.0.0.0", 8000)
    policy.host_names("tcp", 443, "OUT", "ALLOW")
    [(net.allows, net.host, net.name, net.ports, net.protocols, net.directions) for net in policy.network.rules]
    policy.locked or policy.for_learning().deny_import("numpy")
"""

COMMANDS = """
    --version
    -V
    --help
    help
    no-such-command
    check --json every-key.policy
    check --json --policy locked.policy
    check --json wide.policy
    check --json utf-16-le.policy
    check --json
    check --json invalid.policy
    check invalid.policy
    check missing.policy
    check --no-such-flag
    diff --json team.policy every-key.policy
    diff --json every-key.policy team.policy
    diff --json utf-8.policy utf-16-be.policy
    diff --json team.policy invalid.policy
    diff team.policy linux.policy
    explain --json --policy every-key.policy read ./data/a.csv
    explain --json --policy every-key.policy read ./data/a.pem
    explain --json --policy every-key.policy read ./other
    explain --json --policy every-key.policy write ./out/a
    explain --json --policy every-key.policy write ./out/final/a
    explain --json --policy every-key.policy connect https://api.example.com
    explain --json --policy every-key.policy connect www.example.org:80 --address 10.0.0.1
    explain --json --policy every-key.policy connect udp://10.1.2.3:5000
    explain --json --policy every-key.policy listen 8000
    explain --json --policy every-key.policy env OLD_API_KEY
    explain --json --policy every-key.policy import xml.dom
    explain --json --policy every-key.policy call os.fork
    explain --json --policy every-key.policy exec sort
    explain --json --policy every-key.policy exec cat
    explain --json --python-import=numpy import numpy
    explain --json --policy locked.policy --python-import=numpy import numpy
    explain connect nonsense
    init -
    init
    init
    init other.policy
"""


@contextlib.contextmanager
def among_samples():
    """Work in a copy of the samples, with a known environment. Yields the directory above that copy."""
    with tempfile.TemporaryDirectory() as scratch:
        root = os.path.realpath(scratch)
        shutil.copytree(HERE / "samples", f"{root}/project")
        environment = {"HOME": f"{root}/home", "PATH": "/usr/bin:/bin"}
        with contextlib.chdir(f"{root}/project"), mock.patch.dict(os.environ, environment, clear=True):
            yield root


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def plain(value, root):
    """As JSON would give it back, with the scratch directory written as /ROOT."""

    def fields(denial):
        return {name: getattr(denial, name) for name in ("action", "target", "suggestion", "rule", "origin")}

    return json.loads(json.dumps(value, default=fields).replace(root, "/ROOT"))


def shape(value):
    """The value with each leaf replaced by the name of its type, and the repeats in a list dropped."""
    if isinstance(value, dict):
        return {name: shape(item) for name, item in value.items()}
    if isinstance(value, list):
        return list({json.dumps(shape(item)): shape(item) for item in value}.values())
    return type(value).__name__


def without_prose(value):
    if isinstance(value, dict):
        return {name: shape(item) if name in FREE_FIELDS else without_prose(item) for name, item in value.items()}
    return list(map(without_prose, value)) if isinstance(value, list) else value


def describe(thing):
    """How it is called, as in a `def` without annotations; "attribute" if it is not called."""
    if not callable(thing):
        return "attribute"
    try:
        signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    except ValueError:
        return "attribute"
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    bare = inspect.Signature(parameters[1:] if inspect.isclass(thing) else parameters)
    return f"{'async ' * inspect.iscoroutinefunction(thing)}def _{bare}".replace("<factory>", "...")


def members(label, thing):
    """The public members that Pinfold itself gives a class or an instance."""
    kind = thing if inspect.isclass(thing) else type(thing)
    names = {name for base in kind.__mro__ if base.__module__.startswith("pinfold") for name in vars(base)}
    names |= set(getattr(thing, "__dict__", ()))
    public = sorted(name for name in names if not name.startswith(("_", "model_")) or name in PROTOCOLS)
    return {f"{label}.{name}": describe(getattr(thing, name)) for name in public}


def names():
    found = {"pinfold.__version__": describe(pinfold.__version__)}
    for name in pinfold.__all__:
        thing = getattr(pinfold, name)
        found[f"pinfold.{name}"] = describe(thing)
        if inspect.isclass(thing):
            found |= members(f"pinfold.{name}", thing)
            for base in thing.__mro__[1:-1]:
                if not base.__name__.startswith("_"):
                    found[f"pinfold.{name} is a {base.__name__}"] = "base"
    policy = pinfold.Policy.parse("net=ALLOW|tcp|example.com|443|OUT")
    instances = {
        "policy.rules[0]": policy.rules[0],
        "policy.network": policy.network,
        "policy.network.rules[0]": policy.network.rules[0],
        "Interpreter()": pinfold.Interpreter(policy),
        "AsyncInterpreter()": pinfold.AsyncInterpreter(policy),
        "RunResult()": pinfold.RunResult(),
        "ConfigSyntaxError()": pinfold.ConfigSyntaxError("a mistake"),
        "EvalSyntaxRejected()": pinfold.EvalSyntaxRejected("a mistake"),
    }
    for label, instance in instances.items():
        found |= {name: "attribute" for name, how in members(label, instance).items() if how == "attribute"}
        if label.startswith("policy"):
            found |= members(label, instance)
    return found


def integrations():
    found = {}
    for module, name in INTEGRATIONS.items():
        kind = getattr(importlib.import_module(f"pinfold.integrations.{module}"), name)
        found |= {name: describe(kind), **members(name, kind)}
        found |= {f"{name} is a {base.__name__}": "base" for base in kind.__mro__[1:] if base.__name__ in BASES}
    executor = pinfold.integrations.smolagents.PinfoldExecutor(pinfold.Policy.parse(""))
    found |= members("PinfoldExecutor()", executor)
    executor.cleanup()
    return found


def meanings():
    found = {}
    with among_samples() as root:
        for sample in SAMPLES:
            policy = pinfold.Policy.load(f"{sample}.policy")
            rules, *rest = policy.to_data()
            found |= {f"{sample}: to_data()[0][{index}]": rule for index, rule in enumerate(rules)}
            found[f"{sample}: len(rules), to_data()[1:]"] = [len(rules), *rest]
            for question in lines(QUESTIONS) if not sample.startswith("utf") else ():
                found[f"{sample}: {question}"] = eval(question, {"policy": policy, "HOST": HOST})
        return plain(found, root)


def pinfold_command(*arguments):
    """The exit status and the output of the console script, run in this process."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="pinfold")
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
        try:
            with mock.patch.object(sys, "argv", ["pinfold", *arguments]):
                status = script.load()()
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def commands():
    found = {}
    with among_samples() as root:
        for line in lines(COMMANDS):
            status, output = pinfold_command(*line.split())
            report = json.loads(output) if "--json" in line else {}
            if "always_granted" in report:
                report["always_granted"] = shape(report["always_granted"])
            found[f"{line}, again" if line in found else line] = {"status": status, "json": without_prose(report)}
        for command in ("run", "learn", "init", "check", "explain", "diff", "doctor", "mcp"):
            status, output = pinfold_command(command, "--help")
            found[f"{command} --help"] = {"status": status, "flags": sorted(set(re.findall(r"--[a-zA-Z-]+", output)))}
        return plain(found, root)


def doctor():
    status, output = pinfold_command("doctor", "--json")
    return {"doctor --json": {"status": status, "json": shape(json.loads(output))}}


def things_to_pickle():
    policy = pinfold.Policy.parse("net=ALLOW|tcp|example.com|443|OUT\nlimit-time=1s\nenv=A=${B:-c}\nexpose-ro=/data")
    policy = pinfold.Policy.from_data((policy.to_data()[0], "/project", ("/project/a.policy",), False))
    denial = pinfold.Denial("read", "/a", "why", "expose-ro=/a", "rule", "origin")
    return [policy, policy.rules, denial, pinfold.RulePermissionError(denial), pinfold.ConfigSyntaxError("a", "b")]


def record():
    for observe in (names, integrations, meanings, commands, doctor):
        rows = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in observe().items()]
        (HERE / f"expected/{observe.__name__}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
    (HERE / "expected/things.pickle").write_bytes(pickle.dumps(things_to_pickle(), protocol=0))


if __name__ == "__main__":
    print(json.dumps({"record": record, "integrations": integrations}[sys.argv[1]]()))

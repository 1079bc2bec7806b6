import marshal
import pickle
import subprocess
import sys

import pytest

from pinfold import ConfigSyntaxError, Policy

HOST = {"TOKEN": "t", "A_KEY": "a", "B_KEY": "b", "OPENAI_KEY": "o", "OTHER": "x"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("env=TOKEN=${TOKEN}\nenv=GONE=${GONE}\nenv=COPY=<${TOKEN}>", {"TOKEN": "t", "COPY": "<t>"}),
        ("env=*_KEY=${*_KEY}\nunenv=OPENAI_*, B_KEY", {"A_KEY": "a"}),
        ("env=*_KEY=${*_KEY}\nenv=A_KEY=one\nenv=OPEN*_KEY=two", {"A_KEY": "one", "B_KEY": "b", "OPENAI_KEY": "two"}),
        ("env=MODE=test\nunenv=MODE", {}),
    ],
)
def test_environment(text, expected):
    assert Policy.parse(text).environment(HOST) == expected


def test_patterns_that_tie_are_an_error_only_if_their_values_differ():
    assert Policy.parse("env=A_*=${A_*}\nenv=*EY=${*EY}").environment(HOST)["A_KEY"] == "a"
    with pytest.raises(ConfigSyntaxError, match="give A_KEY different values"):
        Policy.parse("env=A_*=${A_*}\nenv=*EY=other").environment(HOST)


def test_a_policy_holds_no_value_of_a_variable(monkeypatch):
    monkeypatch.setenv("TOKEN", "stand-in-secret")
    assert b"stand-in-secret" not in pickle.dumps(Policy.parse("env=COPY=${TOKEN}\nunenv=COPY"))


def test_denied_variables_explain_themselves():
    policy = Policy.parse("env=*_KEY=${*_KEY}\nunenv=A_*")
    assert policy.deny_env("B_KEY") is None
    assert policy.deny_env("TOKEN").suggestion == "env=TOKEN=${TOKEN}"
    assert (policy.deny_env("A_KEY").rule, policy.deny_env("A_KEY").origin) == ("unenv=A_*", "<policy>:2")
    assert policy.deny_env("*").suggestion == ""


@pytest.mark.parametrize(
    ("rule", "allowed", "denied"),
    [
        ("json", "json json.decoder pinfold", "jsonschema os"),
        ("xml.dom", "xml.dom xml.dom.minidom", "xml.sax"),
        ("@stdlib", "os os.path _socket", "pandas"),
        ("*", "anything.at.all", ""),
    ],
)
def test_imports(rule, allowed, denied):
    policy = Policy.parse(f"python-import={rule}")
    assert [name for name in f"{allowed} {denied}".split() if policy.deny_import(name) is None] == allowed.split()


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("", False),
        ("python-api=ALLOW:os.system", True),
        ("python-api=ALLOW:posix.system", True),
        ("python-api=ALLOW:threads, process-exec", True),
        ("python-api=ALLOW:*", True),
        ("python-api=ALLOW:threads", False),
        ("python-api=ALLOW:*, DENY:process-exec", False),
        ("python-api=ALLOW:process-exec, DENY:os.system", False),
        ("python-api=DENY:process-exec, ALLOW:os.system", True),
        ("python-api=DENY:os.system, ALLOW:os.system", False),
        ("exec=sh", True),
        ("exec=sh\npython-api=DENY:process-exec", False),
    ],
)
def test_calls(text, allowed):
    policy = Policy.parse(text)
    assert (policy.deny_call("os.system") is None) is (policy.deny_call("posix.system") is None) is allowed


def test_a_suggestion_is_made_only_if_it_would_work():
    category = Policy.parse("python-api=DENY:process-exec")
    suggestion = category.deny_call("os.system").suggestion
    assert Policy.parse(f"python-api=DENY:process-exec\n{suggestion}").deny_call("os.system") is None
    assert Policy.parse("python-api=DENY:os.system").deny_call("os.system").suggestion == ""


def test_an_exec_rule_narrows_programs_and_does_not_imply_fork():
    assert Policy.parse("python-api=ALLOW:subprocess.run").allows_system_programs
    assert not Policy.parse("python-api=ALLOW:subprocess.run\nexec=git").allows_system_programs
    assert not Policy.parse("python-api=ALLOW:os.fork").allows_system_programs
    assert Policy.parse("exec=git").deny_call("os.fork")


def test_learning_refuses_only_what_is_forbidden():
    policy = Policy.parse(
        "unenv=*_KEY\npython-api=DENY:native\nnet=DENY|*|10.0.0.0/8|*|*\nnet=DENY|*|a.test|*|OUT"
    ).for_learning()
    assert policy.environment(HOST) == {"TOKEN": "t", "OTHER": "x"}
    assert policy.deny_import("x") is policy.deny_call("os.system") is policy.deny_lookup("b.test") is None
    assert policy.deny_connect("udp", "192.0.2.1", 1) is policy.deny_env("TOKEN") is None
    assert (
        policy.deny_call("ctypes.CDLL") and policy.deny_connect("tcp", "10.0.0.1", 1) and policy.deny_lookup("a.test")
    )


def test_a_policy_is_an_immutable_value():
    policy = Policy.parse("net=ALLOW|tcp|@public|443|OUT\nenv=A=${A:-${B}}\nlimit-time=1s")
    for copy in (pickle.loads(pickle.dumps(policy)), Policy.from_data(marshal.loads(marshal.dumps(policy.to_data())))):
        assert (copy, hash(copy), copy.rules) == (policy, hash(policy), policy.rules)
    assert policy not in (Policy.parse(""), policy.for_learning())
    with pytest.raises(AttributeError):
        policy.learning = True


def test_the_start_up_path_loads_nothing_heavy():
    code = """if True:
        import sys, os
        sys.path[:] = sys.argv[1:]
        before = set(sys.modules)
        import pinfold._cli, pinfold._policy
        policy = pinfold.Policy.parse("env=A=b\\nexpose-ro=.\\npython-api=ALLOW:threads\\nnet=ALLOW|tcp|a.test|1|OUT")
        policy.deny_connect("tcp", "::1", 1), policy.environment({}), policy.deny_call("os.system")
        print(*(name for name in set(sys.modules) - before if not name.startswith("pinfold")))
    """
    loaded = subprocess.run([sys.executable, "-S", "-c", code, *sys.path], capture_output=True, text=True, check=True)
    assert set(loaded.stdout.split()) <= {"errno", "_socket"}

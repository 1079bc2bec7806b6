import os
import re
import sys
from pathlib import Path

import pytest

import pinfold
from pinfold._policy.language.keys import KEYS

POLICY = """\
expose-ro=./data
expose-rw=./out
ignore=*.pem
net=ALLOW|tcp|api.example.com|443|OUT
net=ALLOW|tcp|*.example.org|443|OUT
net=ALLOW|udp|::1|0,53|*
net=DENY|*|10.0.0.0/8|*|OUT
env=MODE=test
python-import=json
python-api=ALLOW:threads
exec=python
limit-time=5s
"""


def write(text, name=".py-sandboxes"):
    Path(name).write_text(text)


def test_the_installed_command(project):
    assert (
        project.pinfold("--version").output
        == project.python("-m", "pinfold", "-V").output
        == f"pinfold {pinfold.__version__}"
    )


def test_usage(command):
    assert "explain" in command("--help").out
    assert (command().status, command("chek").status) == (2, 2)
    assert "did you mean 'check'" in command("chek").err
    assert "pinfold run app.py" in command("app.py").err


def test_init_documents_every_key_with_a_valid_example(command):
    assert command("init").status == 0
    text = Path(".py-sandboxes").read_text()
    assert command("check", "--json").json["warnings"] == []
    examples = pinfold.Policy.parse(re.sub(r"(?m)^#(?=\w)", "", text))
    assert {rule.key for rule in examples.rules} == set(KEYS)
    assert command("init", "-").out == text


def test_init_overwrites_nothing(command):
    write("# mine")
    result = command("init")
    assert (result.status, Path(".py-sandboxes").read_text()) == (125, "# mine")
    assert "exists" in result.err
    assert "No such file" in command("init", "no/such").err


@pytest.mark.parametrize("arguments", [["check"], ["explain", "env", "A"], ["diff", ".py-sandboxes", ".py-sandboxes"]])
def test_a_bad_policy_gives_all_errors_and_125(command, arguments):
    write("expose_ro=.\nlimit-time=soon")
    result = command(*arguments)
    assert (result.status, result.out) == (125, "")
    assert ".py-sandboxes:1: unknown key" in result.err and ".py-sandboxes:2: limit-time takes" in result.err
    result = command(*arguments, "--json")
    assert (result.status, len(result.json["errors"])) == (125, 2)


def test_check_shows_rights_layers_and_what_is_always_granted(command):
    write(POLICY)
    report = command("check", "--json").json
    layers = {right["right"]: right["layer"] for right in report["rights"]}
    assert len(layers) == len(POLICY.splitlines())
    assert (
        layers["read ./data"]
        == layers["connect to api.example.com, tcp port 443"]
        == layers["start python"]
        == "kernel"
    )
    assert layers["import json"] == layers["call threads"] == "python"
    always = [path for group in report["always_granted"] for path in group["paths"]]
    assert "/dev/null" in always and not {"/", "/etc", "/proc", "/dev", "/tmp"} & set(always)
    assert re.search(r"read and write \./out +kernel +\.py-sandboxes:2", command("check").out)


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ("py-sandbox=false", ["kernel", "not enforced"]),
        ("os-sandbox=subprocess", ["python", "python"]),
        ("os-sandbox=none", ["not enforced", "not enforced"]),
    ],
)
def test_check_says_when_a_layer_is_off(command, settings, layers):
    write(f"expose-ro=./a\npython-import=json\n{settings}")
    assert [right["layer"] for right in command("check", "--json").json["rights"]] == layers


def test_an_ignore_pattern_holds_whether_or_not_the_project_is_exposed(command):
    write("expose-ro=./data\nignore=data/private")
    assert command("explain", "read", "data/private").status == 1
    write("expose-ro=./data\nexpose-ro=.\nignore=data/private, .env")
    assert command("explain", "read", "data/private").status == 1
    assert command("check", "--json").json["warnings"] == []


def test_check_notes_what_has_no_effect(command):
    write('include "gone"\nqemu.memory=2G\nexpose-ro=./*.csv\nexec=no-such-tool\nenv=A=b\nunenv=A\nexpose-rw=./p', "p")
    out = command("check", "p").out
    for note in (
        "gone is missing, and was skipped",
        "qemu.memory: this key",
        "not a wildcard",
        "no such program",
        "removed by",
        "always read-only",
    ):
        assert note in out


@pytest.mark.parametrize(
    "line",
    """expose-ro=/ expose-ro=~ expose-ro=/etc expose-rw=/tmp expose-ro=~/.ssh/config expose-rw=. expose-ro=.
    expose-rw=./.git/hooks expose-rw=/run/docker.sock env=*=${*} env=T=${GITHUB_TOKEN} env=PASSWORD=x env=LD_PRELOAD=x
    net=ALLOW|*|*|*|OUT net=ALLOW|tcp|@public|443|OUT net=ALLOW|tcp|169.254.1.1|80|OUT net=ALLOW|tcp|0.0.0.0|80|IN
    python-import=* python-api=ALLOW:* python-api=ALLOW:os.system python-api=ALLOW:native python-api=ALLOW:pickle.loads
    python-api=ALLOW:dynamic-code exec=bash os-sandbox=none os-sandbox=subprocess py-sandbox=false learn=p eval-call=*
    eval-namespace=caller""".split(),
)
def test_check_warns_of_a_risky_grant(command, line):
    write(f"{POLICY.partition('net=')[0]}net=ALLOW|tcp|127.0.0.1|0|IN\nnet=DENY|*|*|25|*\nenv=LANG=${{LANG}}\n{line}")
    result = command("check", "--json")
    assert (result.status, [warning["rule"] for warning in result.json["warnings"]]) == (0, [line])


def test_check_does_not_warn_of_a_fact_that_runtimes_ask_the_kernel_for(command):
    write("expose-ro=/proc/version\nexpose-ro=/proc/sys/kernel/cap_last_cap\nexpose-ro=/proc/kallsyms")
    assert [warning["rule"] for warning in command("check", "--json").json["warnings"]] == ["expose-ro=/proc/kallsyms"]


@pytest.mark.parametrize(
    ("question", "line"),
    [
        ("read data/a.csv", 1),
        ("write out/sub/a", 2),
        ("connect api.example.com:443", 4),
        ("connect https://a.example.org/page", 5),
        ("listen udp://[::1]:0", 6),
        ("env MODE", 8),
        ("import json.decoder", 9),
        ("call threading.Thread.start", 10),
        ("exec python", 11),
        ("call subprocess.run", 11),
    ],
)
def test_explain_names_the_rule_that_allows(command, question, line):
    write(POLICY)
    result = command("explain", *question.split(), "--json")
    assert (result.status, result.json["allowed"], result.json["origin"]) == (0, True, f".py-sandboxes:{line}")


@pytest.mark.parametrize(
    "question",
    [
        "write data/a.csv",
        "read out/../x",
        "read ~/x",
        "connect api.example.com:80",
        "connect udp://other.test:53",
        "connect localhost:1",
        "connect ./out/s",
        "listen 8000",
        "env TOKEN",
        "import os",
        "call os.fork",
        "exec ls",
    ],
)
def test_explain_suggests_a_line_that_allows(command, question):
    write(POLICY)
    result = command("explain", *question.split(), "--json")
    assert (result.status, result.json["allowed"]) == (1, False)
    assert f"to allow it, add: {result.json['suggestion']}" in command("explain", *question.split()).out
    assert command("explain", f"--{result.json['suggestion']}", *question.split()).status == 0


def test_explain_follows_links_deny_rules_and_the_given_address(command):
    write(POLICY)
    Path("data").mkdir()
    Path("data/link").symlink_to("../secret")
    assert command("explain", "read", "data/link").status == 1
    assert "ignore=*.pem" in command("explain", "read", "data/a.pem").out
    assert "net=DENY" in command("explain", "connect", "api.example.com:443", "--address", "10.0.0.1").out
    assert "only public" in command("explain", "connect", "a.example.org:443", "--address", "127.0.0.1").out
    assert "always granted" in command("explain", "read", sys.executable).out


@pytest.mark.parametrize("target", ["example.com", "a:b", "a:99999", "[::1", "a b:80", ""])
def test_explain_refuses_a_bad_target(command, target):
    result = command("explain", "connect", target)
    assert (result.status, result.out) == (2, "")


def diff(command, old, new):
    write(old.replace("; ", "\n"), "old")
    write(new.replace("; ", "\n"), "new")
    result = command("diff", "old", "new", "--json")
    assert result.status == bool(result.json["gained"])
    return [[change["right"] for change in result.json[side]] for side in ("gained", "lost")]


@pytest.mark.parametrize(
    ("narrow", "wide", "right"),
    [
        ("expose-ro=./a/b", "expose-ro=./a", "read ./a"),
        ("expose-ro=./a", "expose-rw=./a", "write ./a"),
        ("expose-rw=.; expose-ro=./a", "expose-rw=.", "write ./a"),
        ("expose-ro=.; ignore=.*", "expose-ro=.; ignore=.env", "access to files that match .*"),
        ("expose-rw=.", "expose-rw=.; expose-rw=./db.sock", "connect to the socket ./db.sock"),
        ("net=ALLOW|tcp|a.test|443|OUT", "net=ALLOW|tcp|a.test|80,443|OUT", "connect to a.test, tcp port 80"),
        ("net=ALLOW|tcp|@public|1|OUT", "net=ALLOW|tcp|*|1|OUT", "connect to *, tcp port 1"),
        (
            "net=ALLOW|tcp|*|1|OUT; net=DENY|*|10.0.0.0/8|*|*",
            "net=ALLOW|tcp|*|1|OUT",
            "connect to 10.0.0.0/8, tcp port 1",
        ),
        ("env=A_B=${A_B}", "env=A_*=${A_*}", "read A_*"),
        ("env=*=${*}; unenv=AWS_*", "env=*=${*}", "read AWS_*"),
        ("python-import=json", "python-import=@stdlib", "import the standard library"),
        ("python-api=ALLOW:*, DENY:os.fork", "python-api=ALLOW:*", "call os.fork"),
        (
            "python-api=ALLOW:process-exec; exec=ls",
            "python-api=ALLOW:process-exec",
            "start any of the system's programs",
        ),
        ("exec=ls", "exec=ls, cat", "start cat"),
        ("limit-time=1m", "limit-time=61s", "go past limit-time=1m"),
        ("limit-memory=1GB", "", "go past limit-memory=1GB"),
        ("", "os-sandbox=subprocess", "run under subprocess, which confines less than auto"),
        ("", "py-sandbox=false", "run without the Python layer"),
        ("learn=false", "", "learn, and add rules from the command line or from code"),
        ("", "learn=p", "learn on every run, with almost everything allowed"),
        (
            "python-api=ALLOW:multiprocessing.Process.start, DENY:os.fork",
            "python-api=ALLOW:multiprocessing.Process.start",
            "reach os.fork through an allowed call",
        ),
        (
            "python-api=ALLOW:multiprocessing.Process.start, DENY:os.fork",
            "python-api=ALLOW:multiprocessing.Process.start, DENY:process-exec",
            "reach os.fork through an allowed call",
        ),
        ("eval-call=len; python-api=DENY:exec", "eval-call=len", "call builtins.exec, within the eval keys"),
        ("eval-call=len", "eval-call=len, abs", "eval-call=abs"),
        ("eval-timeout=1s", "eval-timeout=5s", "go past eval-timeout=1"),
        ("eval-isolation=process", "eval-isolation=none", "eval-isolation=none"),
    ],
)
def test_diff_tells_a_gain_from_a_loss(command, narrow, wide, right):
    assert diff(command, narrow, wide) == [[right], []]
    assert diff(command, wide, narrow) == [[], [right]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("expose-ro=./a", "EXPOSE-RO = 'a/' # same; expose-ro=./a/b"),
        ("net=ALLOW|tcp|10.0.0.0/8|1-2|OUT", "net=ALLOW|tcp|10.0.0.0/9|1,2|OUT; net=ALLOW|tcp|10.128.0.0/9|2,1|OUT"),
        ("net=ALLOW|*|a.test|1|OUT", "net=ALLOW|tcp|A.test|1|OUT; net=ALLOW|udp|a.test|1|OUT"),
        ("python-import=os", "python-import=os, os.path"),
        ("limit-time=1m", "limit-time=60s; port=1"),
        ("python-api=DENY:os.fork, DENY:exec", ""),
        ("eval-call=len; python-api=DENY:exec, DENY:eval, DENY:compile", "eval-call=len; python-api=DENY:dynamic-code"),
        ("ignore=.env; unenv=A; python-api=DENY:*; net=DENY|*|*|*|*", ""),
    ],
)
def test_diff_compares_meaning(command, old, new):
    assert diff(command, old, new) == [[], []]
    assert "same rights" in command("diff", "old", "new").out


@pytest.mark.parametrize(
    ("rule", "right"),
    [
        ("eval-call=DENY:wipe", "use what eval-call=DENY:wipe closes"),
        ("eval-isolation=process", "eval-isolation=none"),
        ("eval-timeout=1s", "go past eval-timeout=1"),
    ],
)
def test_diff_sees_the_last_eval_key_go(command, rule, right):
    """`guarded_eval` then has the defaults. A named profile that is gone cannot be used at all."""
    assert diff(command, rule, "")[0] == [right]
    assert diff(command, rule.replace("=", ":p=", 1), "")[0] == []


def test_diff_sees_through_links_and_includes(command):
    Path("data").mkdir()
    Path("data/link").symlink_to("../private")
    assert diff(command, "expose-ro=./data", "expose-ro=./data; expose-ro=./data/link")[0] == ["read ./private"]
    write("python-import=os", "more")
    assert diff(command, "", 'include "more"')[0] == ["import os"]
    assert re.search(r"\+ import os +python-import=os \(more:1\)", command("diff", "old", "new").out)


def test_diff_counts_an_exact_name_as_wider_than_a_wildcard(command):
    gained, _ = diff(command, "net=ALLOW|tcp|*.a.test|1|OUT", "net=ALLOW|tcp|b.a.test|1|OUT")
    assert gained == ["connect to b.a.test, tcp port 1 at an address that is not public"]


@pytest.mark.parametrize("arguments", [["check"], ["init", "-"], ["explain", "--json", "read", "a"], ["--help"]])
def test_a_reader_that_has_gone_causes_no_traceback(project, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    result = project.pinfold(*arguments, stdout=writing)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, "")


def test_diff_sees_a_metadata_service_beside_a_wide_rule(command):
    Path("old").write_text("net=ALLOW|tcp|*|80|OUT")
    Path("same").write_text("net=ALLOW|tcp|*|80|OUT\nnet=ALLOW|tcp|@public|80|OUT\nnet=ALLOW|tcp|example.com|80|OUT")
    Path("new").write_text("net=ALLOW|tcp|*|80|OUT\nnet=ALLOW|tcp|169.254.169.254|80|OUT")
    assert (command("diff", "old", "same").status, command("diff", "old", "new").status) == (0, 1)

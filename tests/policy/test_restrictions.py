"""A rule that restricts takes effect, or is reported."""

import json
import pickle
import warnings

import pytest

import pinfold
from pinfold import Policy
from pinfold._cli import main
from pinfold._policy import select_policy
from support.project import Project


def read(text):
    """The policy, and all that reading it warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        policy = Policy.parse(text)
    assert all(warning.filename == __file__ for warning in caught)
    return policy, "\n".join(str(warning.message) for warning in caught)


@pytest.fixture
def may_read(folder, capsys):
    def ask(text, path):
        (folder / "rules").write_text(text)
        status = main(["explain", "--policy", "rules", "read", str(path)])
        capsys.readouterr()
        assert status in (0, 1)
        return status == 0

    return ask


@pytest.fixture
def checked(folder, capsys):
    def check(text):
        (folder / "rules").write_text(text)
        assert main(["check", "--json", "rules"]) == 0
        return "\n".join(warning["message"] for warning in json.loads(capsys.readouterr().out)["warnings"])

    return check


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("pattern", "hidden", "advice"),
    [
        ("$HOME/keys", "../home/keys/a", "${HOME}/keys"),
        ('"$HOME/keys"', "../home/keys/a", "${HOME}/keys"),
        ("$(HOME)/keys", "../home/keys/a", "${HOME}/keys"),
        ("%HOME%/keys", "../home/keys/a", "${HOME}/keys"),
        ("$env:HOME/keys", "../home/keys/a", "${HOME}/keys"),
        ("{HOME}/keys", "../home/keys/a", "${HOME}/keys"),
        ("$POLICY_DIR/keys", "keys", "${POLICY_DIR}/keys"),
        (".env *.pem", "a.pem", ".env, *.pem"),
        (".env\t*.pem", ".env", "cannot be seen"),
        (".env;*.pem", "a.pem", ".env, *.pem"),
        (".env | *.pem", ".env", ".env, *.pem"),
        (".env:*.pem", "a.pem", ".env, *.pem"),
        (".env\uff0c*.pem", "a.pem", ".env, *.pem"),
        (".env;", ".env", "write .env"),
        (".env#secrets", ".env", ".env #secrets"),
        (".env\u200b", ".env", "cannot be seen"),
        ("`.env`", ".env", "write .env"),
        ('.env"', ".env", "write .env"),
        ("keys\\*.pem", "keys/a.pem", "'/'"),
    ],
)
def test_a_misspelled_pattern_hides_what_was_meant_and_is_reported(may_read, checked, pattern, hidden, advice):
    text = f"expose-ro=.\nexpose-ro=~\nignore={pattern}"
    assert may_read(text, "other.txt") and not may_read(text, hidden)
    assert advice in read(text)[1] and advice in checked(text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("ignore=$UNSET_VARIABLE/keys", "${UNSET_VARIABLE}/keys"),
        ("ignore=secrets private", "commas"),
        ("ignore=.env ; the secrets", "commas"),
        ("ignore=.env // the secrets", "commas"),
        ("ignore=secrets#mine", "secrets #mine"),
        ("ignore=*.{pem,key}", "*.pem, *.key"),
        ("ignore=[.env, *.pem]", "*.pem, *.key"),
        ("ignore=.*\\.pem$", "backslash"),
        ("ignore=^secret", "regular expression"),
        ("ignore=.pem", "*.pem"),
        ("ignore=~root/keys", "~USER"),
        ("ignore=DENY:.env", "remove it"),
        ("ignore==.env", "remove it"),
        ("ignore=/etc/hosts", "always readable"),
        ("ignore=settings.py\npython-import=*", "keeps the sources"),
        ("expose-ro=$HOME/x", "${HOME}/x"),
        ("expose-rw=$HOME/x", "${HOME}/x"),
        ("expose-rw=.\nexpose-ro=./*.py", "no wildcard"),
        ("expose-rw=.\nexpose-ro=./{src,docs}", "no wildcard"),
        ("expose-rw=.\nexpose-ro=src docs", "one path a line"),
        ("expose-rw=.\nexpose-ro=./src:./docs", "one path a line"),
        ("expose-rw=.\nexpose-ro=src,docs", "one path a line"),
        ("expose-rw=.\nexpose-ro=./src#sources", "./src #sources"),
        ("expose-rw=.\nexpose-ro=.\\src", "backslash"),
        ("expose-rw=.\nexpose-ro=./src\nexpose-rw=src/", "names the same path"),
        ("env=*=${*}\nunenv=aws_*", "upper and lower case"),
        ("env=Token=x\nunenv=TOKEN", "does not remove Token"),
        ("unenv=AWS_", "unenv=AWS_*"),
        ("unenv=AWS_.*", "unenv=AWS_*"),
        ("env=*=${*}\nunenv=${TOKEN}", "unenv=TOKEN"),
        ("env=TOKEN=$TOKEN", "${TOKEN}"),
        ("env=MODE=test limit-time=5s", "a line of its own"),
        ("net=DENY|*|any|*|OUT", "write *"),
        ("net=DENY|*|private|*|OUT", "write @private"),
        ("net=DENY|*|0.0.0.0|*|*", "write *"),
        ("net=DENY|*|10.0.0.0|*|OUT", "10.0.0.0/8"),
        ("net=DENY|tcp|example.com|0|OUT", "write *"),
        ("python-import=*, -os", "cannot deny"),
        ("exec=git, DENY:rm", "cannot deny"),
        ("python-api=DENY:os.system\npy-sandbox=false", "switches off"),
        ("python-api=ALLOW:dynamic-code\neval-preset=calculator", "run unchecked"),
        ("eval-import=math, DENY:os, subprocess", "DENY:subprocess"),
        ("eval-preset=agent\neval-import=DENY:JSON", "json"),
        ("limit-cpu=500m", "minutes"),
        ("learn=flase", "every run learns"),
        ("os-sandbox=bwrap\nbwrap.tmpfs=/srv", "restricts nothing"),
        ('include "$HOME/deny.policy"', "${HOME}/deny.policy"),
        ("include policies/*.policy", "no wildcard"),
        ("include a.policy, b.policy", "not found"),
        ('include-platform=posix "deny.policy"', "never applies"),
        ('include-platform=linux,darwin "deny.policy"', "never applies"),
    ],
)
def test_a_rule_that_restricts_nothing_loads_and_is_reported(checked, monkeypatch, text, advice):
    monkeypatch.setenv("TOKEN", "abc123")
    policy, reported = read(text)
    assert advice in reported and "<policy>:" in reported and advice in checked(text)
    assert "abc123" not in reported and pickle.loads(pickle.dumps(policy)) == policy


def test_ordinary_rules_give_no_warning(folder):
    (folder / "My Documents").mkdir()
    text = r"""
        ignore=.env, .env.*, *.pem, **/keys/**, [ab].txt, ~$*.docx, *~, .#*, Outer$Inner.class, *:Zone.Identifier, C#
        ignore="My Secrets", '$RECYCLE.BIN', "\$HOME", "\${HOME}", ~/.ssh, ${UNSET:-a b}/x, ${HOME}/.aws   # a comment
        expose-rw=.
        expose-rw=./new output
        expose-ro=./My Documents
        expose-ro="./not yet there"
        expose-ro=./later/2030-01-01T10:00
        env=PASSWORD=pa$word
        env=FORMAT=%Y%m%d {LEVEL} a=b
        env=LITERAL='$HOME'
        env=AWS_REGION=x
        unenv=AWS_SECRET*, http_proxy
        net=DENY|*|10.0.0.0/8|*|OUT
        net=DENY|tcp|0.0.0.0|*|IN
        python-import=*
        python-api=ALLOW:dynamic-code
        eval-call:report=DENY:len, abs, ALLOW:sum, min
        limit-cpu=5m
        learn=false
        bwrap.tmpfs=/srv
        include "~/.config/absent.policy"
        include-platform=darwin "mac.policy"
    """
    assert read(text)[1] == ""


def test_a_line_that_begins_with_deny_denies_every_item():
    policy = Policy.parse("eval-preset=agent\neval-import=deny: json, math, ALLOW:os, sys\neval-call=DENY:len, abs")
    assert [rule.value for rule in policy.rules_for("eval-import")] == ["DENY:json", "DENY:math", "ALLOW:os", "sys"]
    for source in ("import json", "import math", "len('')", "abs(1)"):
        with pytest.raises(pinfold.EvalSyntaxRejected, match="denied by"):
            pinfold.guarded_eval(source, mode="exec", policy=policy)
    pinfold.guarded_eval("import string; min(1, 2)", mode="exec", policy=policy)


@pytest.mark.parametrize("word", ["never", "None", "disabled", "false;", "false#locked", "no thanks"])
def test_each_way_to_say_no_locks_the_policy(word):
    policy, reported = read(f"learn={word}")
    assert policy.locked and policy.learn_file is None and "learn=false" in reported
    assert read("learn=./never")[0].learn_file and read("learn=no.policy")[0].learn_file


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a[1]", "a*", "a?", "!a"])
def test_what_a_variable_yields_in_a_pattern_is_literal(may_read, monkeypatch, name):
    monkeypatch.setenv("NAME", name)
    text = "expose-ro=.\nignore=${NAME}/*.key"
    assert not may_read(text, f"{name}/b.key") and may_read(text, "a1/b.key")
    assert ("plain text" in read(text)[1]) == ("*" in name)


def test_the_policy_directory_and_the_home_are_literal(folder, monkeypatch, capsys):
    place = folder / "[draft]"
    place.mkdir()
    monkeypatch.setenv("HOME", str(place))
    (place / "rules").write_text("expose-ro=.\nignore=${POLICY_DIR}/a.key, ~/b.key")
    statuses = [main(["explain", "--policy", f"{place}/rules", "read", f"{place}/{name}.key"]) for name in "abc"]
    assert statuses == [1, 1, 0]


def test_a_variable_cannot_make_a_grant_a_wildcard(monkeypatch):
    monkeypatch.setenv("ANY", "*")
    grants = "net=ALLOW|tcp|${ANY}|443|OUT\npython-import=${ANY}\npython-api=ALLOW:${ANY}\neval-call=${ANY}"
    policy, reported = read(grants)
    assert reported.count("allows nothing") == 4 and not policy.rules_for("eval-call")
    assert policy.deny_lookup("example.com") and policy.deny_import("json") and policy.deny_call("os.fork")
    denying, reported = read("net=ALLOW|tcp|${UNSET:-*}|*|OUT\nnet=DENY|tcp|${ANY}|443|OUT")
    assert denying.deny_connect("tcp", "192.0.2.1", 443) and not denying.deny_connect("tcp", "192.0.2.1", 80)
    assert reported == ""


def test_a_pattern_with_a_slash_also_starts_at_the_working_directory(may_read):
    text = "expose-ro=./data\nignore=./data/secret, data/*.key, sub/*.log"
    assert not any(may_read(text, f"data/{path}") for path in ("secret/a", "a.key", "sub/a.log"))
    assert may_read(text, "data/a.txt")


def test_a_pattern_holds_through_a_link(folder, may_read):
    (folder / "real").mkdir()
    (folder / "current").symlink_to("real")
    (folder / ".env").symlink_to("production.ini")
    text = f"expose-ro=.\nignore={folder}/current/*.key, .env"
    assert not any(may_read(text, path) for path in ("current/a.key", "real/a.key", ".env", "production.ini"))
    assert may_read(text, "current/a.txt")


@pytest.mark.parametrize(
    ("text", "gap"),
    [
        ("ignore=/srv/data/*.key", "/srv/data/**/*.key"),
        ("net=DENY|*|0.0.0.0/0|*|OUT", "IPv6 stays open"),
        ("net=DENY|*|127.0.0.1|*|OUT", "@loopback"),
        ("net=DENY|*|example.com|*|OUT", "*.example.com"),
        ("net=DENY|*|*.example.com|*|OUT", "example.com itself"),
    ],
)
def test_check_says_what_a_correct_rule_leaves_out(checked, text, gap):
    assert gap in checked(f"net=ALLOW|*|*|*|OUT\n{text}")
    assert text.startswith("ignore") or checked(text) == ""


@pytest.mark.parametrize("target", ["udp|192.0.2.53|53", "tcp|dns.example.com|853", "*|10.0.0.0/8|1-100"])
def test_check_warns_of_a_rule_that_reaches_a_name_server(checked, target):
    assert "name server" in checked(f"net=ALLOW|{target}|OUT")


def test_added_rules_report_only_their_own_doubts():
    reported = []
    select_policy(read("ignore=a b")[0], ["ignore=c d"], warn=reported.append)
    assert len(reported) == 1 and reported[0].startswith("command line: 'ignore=c d'")


@pytest.mark.kernel
def test_a_run_warns_at_its_start_and_the_rule_holds(tmp_path):
    project = Project(tmp_path / "run")
    project.write("a.pem", "key")
    project.write("a.txt", "text")
    result = project.run("print(open('a.txt').read()); open('a.pem')", "expose-ro=.\nignore=.env *.pem")
    assert (result.returncode, result.stdout) == (1, "text\n") and "hidden by" in result.stderr
    assert ".py-sandboxes:2: 'ignore=.env *.pem'" in result.stderr.splitlines()[0]

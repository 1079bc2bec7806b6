import os
import sys
from pathlib import Path

import pytest

from pinfold import ConfigSyntaxError, Policy
from pinfold._policy import select_policy

SAMPLE = """\
expose-ro=./café
python-import=json, os
net=ALLOW|tcp|example.com|80,443|OUT
python-api=ALLOW:threads
env=MODE=test
limit-time=30s
"""


def values(text, key):
    return [rule.value for rule in Policy.parse(text).rules_for(key)]


def meanings(policy):
    return {rule.meaning for rule in policy.rules}


def errors(text):
    with pytest.raises(ConfigSyntaxError) as caught:
        Policy.parse(text)
    return caught.value.errors


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", e) for e in ("utf-8", "utf-16-le", "utf-16-be"))]
)
def test_files_are_read_as_people_save_them(folder, newline, mark, encoding):
    (folder / "p").write_bytes((mark + SAMPLE.replace("\n", newline)).encode(encoding))
    policy = Policy.load("p")
    assert meanings(policy) == meanings(Policy.parse(SAMPLE))
    assert policy.rule_for("limit-time").origin == "p:6"


@pytest.mark.parametrize(("encoding", "message"), [("latin-1", "p:1: this is not UTF-8"), ("utf-16-le", "UTF-8")])
def test_other_encodings_are_refused(folder, encoding, message):
    (folder / "p").write_bytes(SAMPLE.encode(encoding))
    with pytest.raises(ConfigSyntaxError, match=message):
        Policy.load("p")


def test_case_spaces_quotes_and_order_do_not_matter():
    assert Policy.parse(SAMPLE) == Policy.parse("""
        LIMIT-TIME = "30 S"   # half a minute
        Env = MODE = 'test'
        python-api = allow : Threads
        NET = "allow | TCP | Example.COM. | 443 , 80 | out"
        python-import = "os, json"
        python-import = 'os' ,
        expose-ro\t=\t"./x/../café/"
    """)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("a#b", "a#b"),
        ("a #b", "a"),
        ("#b", "#b"),
        ('"a #b" # c', "a #b"),
        ("it's # Bob's", "it's"),
        ('say "a #b"', 'say "a #b"'),
        ("a=b,c|d", "a=b,c|d"),
        ("'${HOME}'", "${HOME}"),
        (r'"\${HOME}\n\\\x41"', "${HOME}\n\\A"),
        (r"C:\new", r"C:\new"),
        ("$HOME", "$HOME"),
        ("", ""),
        ("${UNSET:-${ALSO_UNSET:-a #b}}", "a #b"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*only with braces")
def test_values(written, value):
    assert Policy.parse(f"env=X={written}").environment({}) == {"X": value}


def test_expansion(folder, monkeypatch):
    monkeypatch.setenv("PLACE", "/a")
    monkeypatch.setenv("EMPTY", "")
    (folder / "sub").mkdir()
    (folder / "sub/p").write_text(
        "expose-ro=${POLICY_DIR}/b\nexpose-ro=c\nexpose-ro=~/d\nexpose-ro=${EMPTY:-${PLACE}}/e"
    )
    found = [rule.value for rule in Policy.load("sub/p").rules_for("expose-ro")]
    assert found == [f"{folder}/sub/b", f"{folder}/c", f"{folder.parent}/home/d", "/a/e"]


def test_an_expansion_stays_inside_its_field(folder, monkeypatch):
    monkeypatch.setenv("X", "a\nexpose-rw=/ # ${HOME}")
    assert [rule.value for rule in Policy.parse("expose-ro=${X}").rules] == [f"{folder}/a\nexpose-rw=/ # ${{HOME}}"]
    monkeypatch.setenv("X", "json, os")
    assert "is not a module" in errors("python-import=${X}")[0]
    assert values("exec=${X}", "exec") == ["json, os"]
    monkeypatch.setenv("X", "example.com|*")
    assert "five fields" in errors("net=ALLOW|tcp|${X}|OUT")[0]


def test_an_empty_variable_does_not_expose_the_root(monkeypatch):
    monkeypatch.setenv("OUT", "")
    assert "OUT is not set" in errors("expose-rw=${OUT}/")[0]


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("limit-time=250ms", 0.25),
        ("limit-time=1.5m", 90),
        ("limit-cpu=7", 7),
        ("limit-memory=512MB", 512 << 20),
        ("limit-output=1.5 kb", 1536),
        ("limit-file-size=2GB", 2 << 30),
        ("limit-open-files=1_000", 1000),
    ],
)
def test_numbers(line, number):
    assert Policy.parse(line).limit(line.partition("=")[0]) == number


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("expose_ro=.", "did you mean 'expose-ro'"),
        ("expose-r0=.", "did you mean 'expose-ro'"),
        ("expose-ro .", "expected KEY=VALUE"),
        ("expose-ro=", "a value is missing"),
        ("expose-ro=./a, ./b", "one path a line"),
        ("expose-ro=~bob/a", "~USER"),
        ("expose-ro=${PINFOLD_UNSET}", "PINFOLD_UNSET is not set"),
        ("expose-ro=${A-b c}", "expected ${NAME}"),
        ("expose-ro=" + "${A:-" * 50, "nested"),
        ('expose-ro="a', 'closing " is missing'),
        ('expose-ro="a"b', "follows the closing quote"),
        (r'expose-ro="a\x00"', "NUL"),
        (r'expose-ro="\ud800"', "cannot take"),
        ("expose-ro:x=.", "only eval keys take a profile"),
        ("ignore=\u201c.env\u201d", "curly quotes"),
        ("ignore=../x", "below an exposed path"),
        ("ignore=!keep", "no exceptions"),
        ("env=TOKEN", "env=TOKEN=${TOKEN}"),
        ("env=A=${*}", "must repeat the name"),
        ("unenv=A=b", "not the name of a variable"),
        ("net=ALOW|tcp|a.com|1|OUT", "did you mean 'ALLOW'"),
        ("net=ALLOW|icmp|a.com|1|OUT", "the protocol must be"),
        ("net=ALLOW|tcp|a.com|65536|OUT", "not a port"),
        ("net=ALLOW|tcp|a.com|9-8|OUT", "not a port"),
        ("net=ALLOW|tcp|@pubic|1|OUT", "did you mean '@public'"),
        *(
            (f"net=ALLOW|tcp|{host}|1|OUT", "is not an address")
            for host in ("010.0.0.1", "127.1", "0x7f000001", "1.2.3.4/33", "a*.com", "https://a.com", "1.2.3.256")
        ),
        ("python-import=json os", "separate modules with commas"),
        ("python-api=threads", "did you mean 'ALLOW:threads'"),
        ("python-api=ALLOW:os.sytem", "did you mean 'os.system'"),
        ("exec=*", "no patterns"),
        ("os-sandbox=firejail", "auto, landlock, unshare, bwrap, subprocess, none"),
        ("py-sandbox=flase", "did you mean 'false'"),
        ("limit-time=5MB", "takes a duration"),
        ("limit-time=nan", "takes a duration"),
        ("limit-time=0", "not above zero"),
        ("limit-memory=1,5GB", "takes a size"),
        ("limit-memory=99999999999999GB", "too large"),
        ("limit-processes=1.5", "whole number"),
        ("eval-syntax=lop", "did you mean 'loop'"),
        ("include-platform=linux", "expected include-platform"),
    ],
)
def test_a_mistake_is_named(line, message):
    (error,) = errors(f"\n{line}")
    assert error.startswith("<policy>:2: ")
    assert message in error


def test_all_errors_come_in_one_report():
    found = errors("a=1\nlimit-time=1s\nlimit-time=2s\npython-api=ALLOW:x, y\nenv=A=1\nenv=A=2\nlimit-time=1000ms")
    assert sorted(error.split(":")[1] for error in found) == ["1", "3", "4", "4", "6"]


def test_errors_hold_no_control_characters():
    assert errors("\x1b[2J=1")[0].isprintable()


def test_a_policy_past_its_limits_is_refused(folder):
    assert "at most 1 MB" in errors("#" * (1 << 20) + "\n")[0]
    assert "too many errors" in errors("nonsense\n" * 100_000)[-1]
    with pytest.raises(ConfigSyntaxError, match="at most 1 MB"):
        Policy.load("/dev/zero")
    for level in range(17):
        (folder / f"p{level}").write_text(f'include "p{level + 1}"')
    assert Policy.load("p1").rules == ()
    with pytest.raises(ConfigSyntaxError, match="nested more than 16 deep"):
        Policy.load("p0")


def test_includes(folder):
    (folder / "sub").mkdir()
    (folder / "sub/main").write_text(
        f'include "beside"\ninclude ./here\ninclude "missing"\ninclude-platform={sys.platform} "ours"\n'
        'include-platform=plan9 "theirs"'
    )
    for name in ("sub/beside", "here", "sub/ours", "sub/theirs"):
        (folder / name).write_text(f'python-import={os.path.basename(name)}\ninclude "./sub/main"')
    policy = Policy.load("sub/main")
    assert [rule.value for rule in policy.rules] == ["beside", "here", "ours"]
    assert str(folder / "sub/missing") in policy.sources


def test_an_include_that_cannot_be_read_is_not_skipped(folder):
    (folder / "sub").mkdir()
    assert "cannot read the policy 'sub'" in errors('include "sub"')[0]


def test_which_policy_is_selected(folder):
    assert [rule.text for rule in select_policy().rules] == ["python-import=@stdlib", "python-api=ALLOW:threads"]
    assert select_policy(missing_ok=True).rules == select_policy("new", missing_ok=True).rules == ()
    with pytest.raises(ConfigSyntaxError, match="cannot read the policy 'new'"):
        select_policy("new")
    (folder / ".py-sandboxes").symlink_to("gone")
    with pytest.raises(ConfigSyntaxError, match="cannot read"):
        select_policy()
    (folder / "gone").write_text("python-import=json")
    assert [rule.value for rule in select_policy().rules] == ["json"]


def test_added_rules_override_single_keys_and_add_to_lists():
    base = Policy.parse("limit-time=1s\npython-import=json\nenv=A=1")
    policy = select_policy(base, ["limit-time=2s", "python-import=os", "env=A=2"])
    assert policy == Policy.parse("limit-time=2s\npython-import=json, os\nenv=A=2")
    assert policy.rule_for("limit-time").origin == "command line"
    assert len(select_policy(base, ["expose-ro=a\nexpose-rw=/"]).rules_for("expose-rw")) == 0


@pytest.mark.parametrize("rule", ["python-import=os", "learn=true", 'include "other"'])
def test_a_locked_policy_refuses_rules_and_learning(rule):
    locked = Policy.parse("learn=false")
    with pytest.raises(ConfigSyntaxError, match="locks the policy"):
        select_policy(locked, [rule])
    with pytest.raises(ConfigSyntaxError, match="learning is refused"):
        locked.for_learning()


def test_profiles_are_separate():
    policy = Policy.parse("eval-timeout=1s\nEVAL-TIMEOUT:Calc=2s\neval-call:Calc=len, deny: abs")
    assert (policy.limit("eval-timeout"), policy.rule_for("eval-timeout", "Calc").number) == (1, 2)
    assert [(rule.profile, rule.value) for rule in policy.rules_for("eval-call")] == [
        ("Calc", "len"),
        ("Calc", "DENY:abs"),
    ]


def test_a_policy_of_pysandboxes_loads_unchanged(monkeypatch):
    monkeypatch.delenv("OS_SANDBOX", raising=False)
    policy = Policy.load(Path(__file__).with_name("pysandboxes.policy"))
    assert (policy.provider, policy.python_layer, policy.allows_system_programs) == ("landlock", True, True)
    assert policy.deny_connect("tcp", "127.0.0.1", 34551) is None
    assert policy.deny_call("threading.Thread.start") is policy.deny_import("json") is None
    assert policy.environment({"A_API_KEY": "k", "B": "b"}) == {"A_API_KEY": "k", "TMPDIR": "/tmp"}

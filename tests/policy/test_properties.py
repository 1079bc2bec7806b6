"""Seeded: each run tries the same cases."""

import fnmatch
import itertools
import os
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pinfold import ConfigSyntaxError, Policy
from pinfold._policy import matches, portable_path, quote
from pinfold._policy.decisions.files import FileRules, Grant
from pinfold._policy.language import call_table
from pinfold._policy.language.eval_rules import EvalRules, profiles
from pinfold._policy.review.compare import gains

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Random rules are often doubtful.
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
awkward = st.text("ab/.*?[]!-,|#$\\{}:~\"' =\n\r\t\x1b\x85\u2028\u201cé\udcff", min_size=1, max_size=12)

PATHS = [".", "./a", "./a/b", "./a/b/c", "./d", "./a/.env", "./d/x.sock"]
HOSTS = "* @public @private @loopback localhost 0.0.0.0 :: ::/0 0.0.0.0/0 10.0.0.0/8 10.0.0.0/9 10.128.0.0/9 10.0.0.1 127.0.0.1 2002::/16 93.184.216.34 a.test b.a.test *.test *.a.test".split()  # noqa: E501
CHOICES = {
    "files": [
        *(f"expose-{mode}={path}" for mode in ("ro", "rw") for path in PATHS),
        *(f"ignore={pattern}" for pattern in (".env", ".*", "*", "b", "?", "a/b", "b/c", "*/b", "./c", "**/c", "[ab]")),
    ],
    "net": [
        f"net={action}|{protocol}|{host}|{ports}|{direction}"
        for action in ("ALLOW", "ALLOW", "DENY")
        for protocol, host, ports, direction in itertools.product(
            ("tcp", "*"), HOSTS, ("80", "80-90", "*"), ("OUT", "IN", "*")
        )
    ],
    "env": [
        *(
            f"env={name}={value}"
            for name in ("A", "AB", "A*", "*B", "*", "A*B")
            for value in (f"${{{name}}}", "x", "${C}")
        ),
        *(f"unenv={name}" for name in ("A", "AB", "A*", "*B", "*")),
    ],
    "python": [
        *(f"python-import={name}" for name in ("*", "@stdlib", "os", "os.path", "pandas", "pandas.io")),
        *(
            f"python-api={action}:{name}"
            for action in ("ALLOW", "DENY")
            for name in ("*", "process-exec", "os.system", "threads")
        ),
        *("exec=git", "exec=sort", "limit-time=1s", "limit-time=2s", "py-sandbox=false", "learn=false"),
    ],
    "eval": [
        *(f"eval-call{profile}={name}" for profile in ("", ":p") for name in ("len", "l*", "*", "DENY:len", "DENY:a*")),
        *("eval-preset=agent", "eval-preset=calculator", "eval-timeout=1s", "eval-timeout=7s", "eval-syntax=loop"),
    ],
}


@seeded
@given(awkward)
def test_quoted_text_stays_one_literal_field(text):
    assert Policy.parse(f"env=X={quote(text)}  # note").environment({}) == {"X": text}
    name = text.replace("/", "_") + "x"
    for path in (f"{os.getcwd()}/{name}", f"{os.environ['HOME']}/{name}", f"/{name}"):
        field = portable_path(path, os.getcwd(), os.environ.get("HOME", ""))
        assert [rule.value for rule in Policy.parse(f"expose-ro={field}\nexec={field}").rules] == [path, path]
    (ignored,) = Policy.parse(f"ignore={quote('x' + name)}").rules
    assert matches(ignored.value, "x" + name)
    assert "*" not in name or not matches(ignored.value, "x" + name.replace("*", "yy"))


@seeded
@given(st.text("ab*?[]!-", max_size=8), st.text("ab-]![", max_size=5))
def test_patterns_agree_with_fnmatch(pattern, name):
    assert matches(pattern, name) == fnmatch.fnmatchcase(name, pattern)


def test_a_pattern_cannot_backtrack_for_ever():
    assert not matches("*a" * 100 + "b", "a" * 255)


def parsed(lines):
    try:
        return Policy.parse("\n".join(lines))
    except ConfigSyntaxError:
        return None


def test_a_policy_survives_being_written_and_read_back():
    generator = random.Random(0)
    drafts = ([generator.choice(lines) for lines in CHOICES.values() for _ in range(2)] for _ in range(300))
    policies = list(filter(None, map(parsed, drafts)))
    assert len(policies) > 200
    for policy in policies:
        lines = [rule.text for rule in policy.rules]
        generator.shuffle(lines)
        assert parsed(lines) == policy


def placed(policy):
    access = {"expose-ro": "read", "expose-rw": "write"}
    grants = [Grant(rule.value, access[rule.key], "missing", rule=rule) for rule in policy.rules if rule.key in access]
    return FileRules(grants, policy.rules_for("ignore"), {}, {}, policy.directory)


def rights(topic, policy):
    """By brute force, from the decisions themselves."""
    if topic == "files":
        files = placed(policy)
        paths = [
            os.path.abspath(path) + end for path in PATHS for end in ("", "/b", "/c", "/.env", "/new", "/a/b", "/b/c")
        ]
        found = {
            (deny, path) for deny in ("deny_read", "deny_write") for path in paths if not getattr(files, deny)(path)
        }
        return found | ({"socket"} if not files.deny_socket(os.path.abspath("d/x.sock")) else set())
    if topic == "net":
        where = "0.0.0.0 :: ::1 127.0.0.1 127.0.0.2 10.0.0.1 10.0.0.2 10.200.0.1 169.254.1.1 93.184.216.34 1.1.1.1 2002:a00:1:: 64:ff9b::5db8:d822 2600::1"  # noqa: E501
        names = [(), ("a.test",), ("b.a.test",), ("c.a.test", "a.test"), ("c.test",)]
        probes = itertools.product(("IN", "OUT"), ("tcp", "udp"), where.split(), (80, 85, 91), names)
        found = {probe for probe in probes if not policy.network.deny(*probe)}
        return found | {
            name for name in ("a.test", "b.a.test", "c.a.test", "c.test", "other") if not policy.deny_lookup(name)
        }
    if topic == "env":
        hosts = [{name: name.lower() for name in names.split()} for names in ("A B C AB AA BB ACB", "C")]
        return {(index, item) for index, host in enumerate(hosts) for item in policy.environment(host).items()}
    if topic == "eval":
        tables = [EvalRules(policy, profile) for profile in profiles(policy)]
        found = {
            (t.profile, name)
            for t in tables
            for name in ("len", "list", "abs", "open")
            if not t.deny("eval-call", name)
        }
        return found | {(t.profile, time) for t in tables for time in (1, 5, 7, 10) if t.limits["eval-timeout"] >= time}
    found = {name for name in ("os", "os.path", "re", "pandas", "pandas.io", "numpy") if not policy.deny_import(name)}
    found |= {name for name in call_table.names() if not policy.deny_call(name)}
    found |= {rule.value for rule in policy.rules_for("exec")} | ({"ls"} if policy.allows_system_programs else set())
    found |= {time for time in (1, 2, 3) if (policy.limit("limit-time") or 3) >= time}
    return found | {("unguarded",) * (not policy.python_layer), ("unlocked",) * (not policy.locked), ()}


@pytest.mark.parametrize("topic", CHOICES)
def test_diff_never_misses_a_gained_right(topic):
    generator = random.Random(topic)
    outcomes = set()
    for _ in range(int(os.environ.get("PROPERTY_CASES", 100 if topic == "net" else 400))):
        before = generator.sample(CHOICES[topic], generator.randint(0, 5))
        after = [line for line in before if generator.random() < 0.7] + generator.sample(
            CHOICES[topic], generator.randint(0, 2)
        )
        old, new = parsed(before), parsed(after)
        try:
            gained = old and new and rights(topic, new) - rights(topic, old)
        except ConfigSyntaxError:  # Two patterns tie, so that policy would not start.
            continue
        if old and new:
            reported = gains(old, new, placed(old), placed(new))
            assert reported or not gained, (before, after, gained)
            assert not gains(old, old, placed(old), placed(old)), before
            outcomes.add(bool(reported))
    assert outcomes == {True, False}

"""What a failed run says about the refusals that it has not shown."""

import pytest

from pinfold import Denial, Policy
from pinfold._events import Event
from pinfold._learn.summary import Summary

HEADING = "pinfold: before it failed, the run was refused this:"
HOW_TO_SEE = "to find out, run it again with --audit-log /dev/stderr"
CATCHING = """
    import contextlib, sys
    with contextlib.suppress(OSError):
        open("settings.ini")
"""


def test_a_caught_refusal_is_listed_only_if_the_run_fails(project, any_provider):
    project.write("settings.ini")
    code = CATCHING + "    sys.exit(int(sys.argv[1]))"
    failed, passed = (
        project.run(code, "python-import=@stdlib", provider=any_provider, args=[status]) for status in "30"
    )
    assert (failed.returncode, passed.returncode, passed.stderr) == (3, 0, "")
    assert failed.stderr.splitlines() == [
        HEADING,
        "  cannot read 'settings.ini': no rule exposes it (main.py:4)",
        "    to allow it, add: expose-ro=./settings.ini",
    ]


@pytest.mark.kernel
@pytest.mark.parametrize("rule", ["", "limit-output=1MB"])
def test_a_refusal_in_the_traceback_is_not_repeated(project, rule):
    project.write("settings.ini")
    project.write("data.txt")
    result = project.run(CATCHING + "    open('data.txt')", f"python-import=@stdlib\n{rule}")
    assert [result.stderr.count(f"add: expose-ro=./{name}") for name in ("settings.ini", "data.txt")] == [1, 1]


@pytest.mark.kernel
def test_a_failure_without_a_refusal_adds_nothing(project):
    assert project.run("import os\nos.getenv('UNSET')\nraise SystemExit(1)", "python-import=os").stderr == ""


def test_the_refusals_of_children_whose_output_is_captured_are_listed(project, provider):
    code = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import json"], capture_output=True)
        subprocess.run("mkdir made", shell=True, capture_output=True, check=True)
    """
    result = project.run(code, "python-import=subprocess, sys\nexec=python, sh, mkdir", provider=provider)
    summary = result.stderr.partition(HEADING)[2]
    assert "add: python-import=json" in summary and "add: expose-rw=./made" in summary and "(mkdir)" in summary


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        ("import sqlite3\nsqlite3.connect(':memory:').execute(\"attach 'private' as p\")", ""),
        ("import subprocess\nsubprocess.run(['cat', 'private'], check=True)", "exec=cat"),
    ],
    ids=["native", "child"],
)
def test_what_only_the_kernel_saw_is_listed_or_can_be_found_as_told(project, provider, code, rule):
    project.write("private")
    result = project.run(code, f"python-import=@stdlib\n{rule}", provider=provider)
    if HOW_TO_SEE in result.stderr:
        result = project.run(code, None, options=["--audit-log", "/dev/stderr"])
        assert HOW_TO_SEE not in result.stderr
    assert "=./private" in result.stderr.partition(HEADING)[2]


@pytest.mark.kernel
def test_a_command_that_is_not_python_says_how_to_find_its_refusal(project):
    project.write("private", "text")
    assert HOW_TO_SEE in project.pinfold("exec", "cat", "private").stderr
    logged = project.pinfold("exec", "--audit-log", "/dev/stderr", "cat", "private").stderr
    assert HOW_TO_SEE not in logged and "=./private" in logged.partition(HEADING)[2]
    allowed = project.pinfold("exec", "--expose-ro=./private", "cat", "private")
    assert (allowed.output, allowed.stderr) == ("text", "")


def test_hostile_reports_give_a_short_printable_summary_without_secrets(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "stand-in-token")
    summary = Summary(Policy.parse(""))
    for index in range(10_000):
        text = f"{index:0140}stand-in-token\n\x1b[2J\u202e\udcff{'y' * 3000}{index}"
        summary.observe(Event("read", text, text, Denial(text, text, text, text)))
    lines = summary.lines(may_have_missed=False)
    assert len(lines) == 12 and all(line.isprintable() and len(line) < 1500 for line in lines)
    assert lines[-2].endswith("9999") and lines[-1].startswith("  and over 195 more")
    assert "stand-in" not in "".join(lines)

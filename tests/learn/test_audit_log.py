import json
from pathlib import Path

import pytest

from pinfold import Denial, Policy, SandBoxError
from pinfold._events import Event
from pinfold._learn import audit
from pinfold._learn.audit import AuditLog
from pinfold._learn.probes import is_harmless

ATTEMPTS = """
    import os, sqlite3
    def attempt(action, *arguments):
        try:
            action(*arguments)
        except Exception:
            print("refused")
"""


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run(project, code, policy="", **keywords):
    policy = f"python-import=os, sqlite3\n{policy}"
    result = project.run(ATTEMPTS + "    " + code, policy, options=["--audit-log", "log"], **keywords)
    return result.output.split(), records(project / "log")


def test_each_caught_denial_is_one_line(project, any_provider):
    code = (
        "attempt(open, 'new', 'w'), attempt(open, 'new', 'w'), attempt(__import__, 'json'), attempt(open, os.devnull)"
    )
    output, found = run(project, code, provider=any_provider)
    assert output == ["refused"] * 3
    assert [(record["action"], record["suggestion"]) for record in found] == [
        *[("write", "expose-rw=./new")] * 2,
        ("import", "python-import=json"),
    ]
    assert set(found[0]) == {"time", "action", "target", "reason", "suggestion", "rule", "origin", "who", "layer"}
    assert found[0]["who"].startswith("main.py:")


def test_native_denials_are_logged(project, provider):
    project.write("private.db")
    output, found = run(
        project, "attempt(sqlite3.connect(':memory:').execute, \"ATTACH 'private.db' AS p\")", provider=provider
    )
    assert output == ["refused"]
    assert ("kernel", str(project / "private.db")) in [(record["layer"], record["target"]) for record in found]


def test_the_sandbox_cannot_alter_the_log(project, provider):
    project.write("log", '{"action": "earlier"}\n')
    code = "[attempt(*call) for call in [(open, 'log', 'w'), (os.remove, 'log'), (os.rename, 'log', 'x'), (os.link, 'log', 'y'), (open, 'free', 'w')]]"  # noqa: E501
    output, found = run(project, code, "expose-rw=.\npy-sandbox=false", provider=provider)
    assert output == ["refused"] * 4
    assert [record["action"] for record in found if record["action"] != "read"] == ["earlier", *["write"] * 4]


@pytest.mark.kernel
def test_no_secret_value_appears(project):
    secrets = {"API_TOKEN": "Stand-In, 1", "ODDLY_NAMED": "stand-in-2"}
    code = "[attempt(open, os.environ[name], 'w') for name in ('API_TOKEN', 'ODDLY_NAMED', 'FIXED')]"
    policy = "env=API_TOKEN=${API_TOKEN}\nenv=ODDLY_NAMED=${ODDLY_NAMED}\nenv=FIXED=stand-in-3"
    _, found = run(project, code, policy, env=secrets)
    assert [record["target"] for record in found] == ["${API_TOKEN}", "${ODDLY_NAMED}", "${FIXED}"]
    assert "stand-in" not in (project / "log").read_text().lower()


def test_the_value_of_a_secret_rule_does_not_appear_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_PAT", "stand-in-4")
    log = AuditLog(tmp_path / "log", Policy.parse("secret=SHOP_PAT|https://shop.test"))
    log.observe(Event("read", "", denial=Denial("read", "/a/stand-in-4", "no")))
    log.close(True)
    assert json.loads((tmp_path / "log").read_text())["target"] == "/a/${SHOP_PAT}"


@pytest.mark.parametrize("distinct", [False, True])
def test_a_flood_is_cut_and_counted(tmp_path, monkeypatch, distinct):
    monkeypatch.setattr(audit, "MAX_BYTES", 20_000)
    log = AuditLog(tmp_path / "log", Policy.parse(""))
    for index in range(1000):
        log.observe(Event("read", "", denial=Denial("read", f"\n\udcff{index * distinct}", "no")))
    log.observe(Event("read", "", denial=Denial("read", "late", "no")))
    log.observe(Event("limit", "", denial=Denial("limit", "limit-time", "no"), layer="kernel"))
    log.close(True)
    *kept, last = records(tmp_path / "log")
    assert (tmp_path / "log").stat().st_size < 21_000
    assert len(kept) + last["count"] == 1002
    assert kept[-1]["action"] == "limit"
    assert (kept[-2]["target"] == "late") is not distinct


def test_a_bad_path_stops_the_start(tmp_path):
    (tmp_path / "policy").write_text("")
    (tmp_path / "link").symlink_to("victim")
    for name, cause in (("no/such", "No such file"), ("policy", "is a policy file"), ("link", "symbolic link")):
        with pytest.raises(SandBoxError, match=cause):
            AuditLog(tmp_path / name, Policy.load(tmp_path / "policy"))
    assert not (tmp_path / "victim").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_reported_once(capsys):
    log = AuditLog("/dev/full", Policy.parse(""))
    for _ in range(2):
        log.observe(Event("read", "", denial=Denial("read", "a", "no")))
    log.close(True)
    assert capsys.readouterr().err.count("No space left") == 1


def test_a_healthy_run_logs_nothing(project, provider):
    project.write("out/other.txt")
    project.write("points.csv", "x\n1\n")
    code = """
        import os, pandas, sqlite3, subprocess
        sqlite3.connect("out/app.db").executescript("create table t (a)")
        os.getenv("UNSET"), os.environ.setdefault("ALSO_UNSET", "1")
        subprocess.run(["mkdir", "-p", os.environ["TMPDIR"] + "/made"], check=True)
        print(pandas.read_csv("points.csv").shape)
    """
    policy = "python-import=@stdlib, pandas\nexpose-ro=./points.csv\nexec=mkdir\n"
    policy += "expose-rw=./out/app.db\nexpose-rw=./out/app.db-journal"
    assert project.run(code, policy, provider=provider, options=["--audit-log", "log"]).output == "(1, 1)"
    assert records(project / "log") == []


def test_a_variable_is_logged_if_the_host_has_it_or_a_rule_removes_it(project, any_provider):
    code = "[os.getenv(name) for name in ('UNSET', 'WITHHELD', 'REMOVED')]"
    _, found = run(project, code, "unenv=REMOVED", provider=any_provider, env={"WITHHELD": "1", "REMOVED": "1"})
    assert [record["target"] for record in found] == ["WITHHELD", "REMOVED"]


@pytest.mark.parametrize(
    ("action", "target", "who", "is_logged"),
    [
        ("read", "/sys/fs/cgroup/user.slice/session-7.scope/cpu.max", "python3", False),
        ("read", "/sys/fs/cgroup/user.slice/cgroup.procs", "python3", True),
        ("write", "/sys/fs/cgroup/cpu.max", "python3", True),
        ("read", "/etc", "pip", False),
        ("read", "/etc", "ls", True),
        ("read", "/etc/shadow", "pip", True),
        ("exec", "/usr/bin/lscpu", "main.py:3, through sklearn", False),
        ("exec", "/usr/bin/lscpu", "main.py:3", True),
    ],
)
def test_only_routine_probes_are_left_out(action, target, who, is_logged):
    event = Event(action, target, who, Denial(action, target, "no rule"), layer="kernel")
    assert is_harmless(event) != is_logged
    assert not is_harmless(Event(action, target, who, Denial(action, target, "hidden", rule="ignore=*")))


@pytest.mark.kernel
def test_a_log_on_the_standard_error_shares_its_file_with_the_program(project):
    with (project.root / "errors").open("w") as errors:
        project.run("import json", options=["--audit-log", "/dev/stderr"], stderr=errors)
    lines = (project.root / "errors").read_text().splitlines()
    assert [json.loads(line)["target"] for line in lines if line.startswith("{")] == ["json"]
    assert "Traceback (most recent call last):" in lines

"""On Windows the policy tools and `guarded_eval` work, and the rest refuses clearly. `make windows` runs this file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pinfold
from pinfold._cli import main

assert sys.platform == "win32"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in ("project/data", "project/rules", "home"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    return tmp_path / "project"


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "pinfold", *arguments], input="", capture_output=True, text=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_include_is_read(project, encoding):
    files = {"rules/beside": "a", "rules/slash": "b", "rules/back": "c", "whole": "d", "../home/mine": "e", "win": "f"}
    for name, module in files.items():
        Path(name).write_text(f"python-import={module}\n", encoding)
    lines = ["include beside", "include ./rules/slash", r"include rules\back", f"include '{project / 'whole'}'"]
    lines += ["include ~/mine", "include-platform=win32 ${POLICY_DIR}/../win", "include-platform=linux beside-too"]
    Path("rules/main").write_text("\n".join(lines), encoding)
    for path in ("rules/main", r".\rules\main", project / "rules/main"):
        assert [rule.value for rule in pinfold.Policy.load(path).rules] == list("abcdef")


def test_a_path_that_an_escape_has_spoiled_is_reported():
    with pytest.raises(pinfold.ConfigSyntaxError, match="cannot read the policy"):
        pinfold.Policy.parse(r'include "rules\team"')


def test_explain(project):
    Path(".py-sandboxes").write_text(
        "expose-ro=./data\nexpose-rw=.\\out\nexpose-ro=~/notes\nexpose-ro=/srv/models\n"
        "ignore=*.key, data/private, ~/notes/diary\nnet=ALLOW|tcp|example.com|443|OUT\npython-import=json\nexec=git"
    )
    allowed = ["read data/a", r"read .\data\a", f"read {project}/data/a", "read ~/notes/a", "read /srv/models/a"]
    allowed += [r"write out\a", "connect example.com:443", "import json", "exec git", "rename out/a out/b"]
    denied = ["read other", "write data/a", r"read data\a.key", r"read data\private\a", "read ~/notes/diary"]
    denied += ["write .py-sandboxes", "connect example.com:80", "listen 80", "import os", "call os.fork", "env PATH"]
    statuses = {question: main(["explain", *question.split()]) for question in allowed + denied}
    assert statuses == dict.fromkeys(allowed, 0) | dict.fromkeys(denied, 1)
    assert json.loads(command("explain", "--json", "read", r"sub\b").stdout)["suggestion"] == "expose-ro=./sub/b"


def test_init_check_and_diff():
    assert command("init").returncode == 0
    Path("new").write_text('include ".py-sandboxes"\nexpose-rw=./data\nexpose-ro=./数据\nexec=git\n', "utf-8")
    checked = command("check", "new")
    assert (checked.returncode, checked.stderr) == (0, "") and "read and write ./data" in checked.stdout
    assert "import @stdlib" in checked.stdout and "missing" not in checked.stdout
    gained = command("diff", ".py-sandboxes", "new")
    assert gained.returncode == 1 and "+ read and write ./data" in gained.stdout
    assert command("diff", "new", ".py-sandboxes").returncode == 0
    assert command("check", "absent").returncode == 125


def test_a_reader_that_has_gone_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([sys.executable, "-m", "pinfold", "check"], input=b"", stdout=writing, stderr=-1)
    assert result.stderr == b""


def test_guarded_eval():
    Path(".py-sandboxes").write_text("eval-preset=agent\neval-timeout=5s")
    source = "import json, re, datetime\njson.dumps(re.findall('a.', text))"
    assert pinfold.guarded_eval(source, names={"text": "abac"}, mode="exec") == '["ab", "ac"]'
    with pytest.raises(pinfold.EvalSyntaxRejected):
        pinfold.guarded_eval("import os", mode="exec")
    for runaway in ("while True: pass", "'a' * 10**10", "x = []\nwhile True: x.append('a' * 10**6)"):
        with pytest.raises(pinfold.EvalInterrupted):
            pinfold.guarded_eval(runaway, mode="exec")


@pytest.mark.parametrize("arguments", ["run -c 1", "learn a.py", "mcp", "doctor"])
def test_a_command_that_confines_refuses(arguments):
    result = command(*arguments.split())
    assert result.returncode == 125 and "Windows" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "use",
    [
        "pinfold.Interpreter().run('1')",
        "pinfold.Executor().submit(len, '').result()",
        "pinfold.sandbox(lambda: 1)()",
        "pinfold.sandboxes().__enter__()",
        "pinfold.guarded_eval('1', policy=pinfold.Policy.parse('eval-isolation=process'))",
    ],
)
def test_a_function_that_confines_refuses(use):
    with pytest.raises(pinfold.SandBoxError, match="Windows"):
        eval(use)


def test_every_name_can_be_imported():
    assert all(getattr(pinfold, name) for name in pinfold.__all__) and not pinfold.is_in_sandbox()

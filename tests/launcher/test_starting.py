"""Which policy and provider a run gets, and the runs that never start."""

import json

import pytest

from support.host import KERNEL_PROVIDERS, why_missing
from support.processes import assert_nothing_left

READ = "print(open('data').read())"


def _assert_not_started(result, *causes):
    assert (result.returncode, result.stdout) == (125, ""), repr(result)
    assert "Traceback" not in result.stderr
    for cause in causes:
        assert cause in result.stderr


def test_a_bad_policy_gives_all_its_errors_and_nothing_runs(project):
    result = project.run("print('ran')", "expose-r0=.\nenv=A=1\nlimit-time=soon\nnet=ALLOW|tcp")
    _assert_not_started(result, ".py-sandboxes:1", "expose-ro", ".py-sandboxes:3", ".py-sandboxes:4")
    assert_nothing_left(project)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--policy", "absent.policy"], "absent.policy"),
        (["--policy", "."], "directory"),
        (["--expose-r0=."], "expose-ro"),
        (["--os-sandbox=firejail"], "landlock"),
        (["--audit-log", "absent/log"], "absent/log"),
    ],
    ids=str,
)
def test_a_bad_option_stops_the_start(project, options, cause):
    _assert_not_started(project.run("print('ran')", options=options), cause)


def test_an_option_without_its_value(project):
    _assert_not_started(project.pinfold("run", "--policy"), "--policy")


def test_a_locked_policy_refuses_rules_from_the_command_line(project):
    _assert_not_started(project.run("print('ran')", "learn=false", options=["--expose-ro=."]), "learn=false")


@pytest.mark.kernel
def test_the_policy_is_the_option_else_the_local_file_else_the_built_in_one(project):
    project.write("data", "content")
    project.write("other.policy", "python-import=json")
    assert project.pinfold("run", "-c", "import csv, json; print('standard library')").output == "standard library"
    assert "expose-ro=./data" in project.pinfold("run", "-c", READ).stderr
    assert project.pinfold("run", "--expose-ro=./data", "-c", READ).output == "content"
    assert project.run(READ, "expose-ro=./data").output == "content"
    assert project.pinfold("run", "--policy", "other.policy", "main.py").returncode == 1
    assert project.pinfold("run", "--policy=other.policy", "main.py").returncode == 1


@pytest.mark.kernel
def test_a_policy_that_came_with_the_script_is_not_picked_up(project):
    project.write("data", "content")
    project.write("download/.py-sandboxes", "expose-ro=./data")
    project.write("download/main.py", READ)
    assert project.pinfold("run", "download/main.py").returncode == 1
    assert project.pinfold("run", "--policy", "download/.py-sandboxes", "download/main.py").output == "content"


@pytest.mark.kernel
def test_a_program_cannot_plant_the_policy_of_the_next_run(project):
    code = "open('.py-sandboxes', 'w').write('os-sandbox=none')"
    assert project.pinfold("run", "--expose-rw=.", "--py-sandbox=false", "-c", code).returncode == 1
    assert not (project / ".py-sandboxes").exists()


def test_subprocess_filters_the_environment_and_keeps_the_python_layer(project):
    project.write("data", "content")
    code = f"import os\nprint(os.environ.get('TOKEN'), os.environ.get('MODE'))\n{READ}"
    result = project.run(code, "python-import=os\nenv=MODE=test", provider="subprocess", env={"TOKEN": "secret"})
    assert (result.returncode, result.stdout) == (1, "None test\n")
    assert "expose-ro=./data" in result.stderr
    assert_nothing_left(project)


def test_subprocess_keeps_limit_time(project):
    result = project.run("import time; time.sleep(50)", "python-import=time\nlimit-time=200ms", provider="subprocess")
    assert result.returncode == 124
    assert "limit-time=200ms" in result.stderr


def test_none_confines_nothing_and_says_so(project):
    project.write("data", "content")
    result = project.run(f"import csv\n{READ}", provider="none")
    assert result.output == "content"
    assert "os-sandbox=none" in result.stderr


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ("limit-open-files=30", "held = [open('/dev/null') for _ in range(50)]"),
        ("limit-file-size=1KB", "with open('large', 'w') as file:\n    file.write('x' * 5000)"),
    ],
    ids=["open-files", "file-size"],
)
def test_a_program_that_fails_at_a_limit_is_told_which(project, provider, rule, code):
    result = project.run(code, f"expose-rw=.\n{rule}", provider=provider)
    assert result.returncode == 1
    assert rule in result.stderr


@pytest.mark.kernel
def test_doctor_agrees_with_the_host(project):
    providers = json.loads(project.pinfold("doctor", "--json").output)["providers"]
    for name in KERNEL_PROVIDERS:
        assert providers[name]["available"] == (why_missing(name) is None)
    report = project.pinfold("doctor").output.lower()
    for protection in ("landlock", "seccomp", "namespace", "bwrap", "signal", "supervisor"):
        assert protection in report


@pytest.mark.kernel
def test_a_missing_bubblewrap_is_named(project):
    result = project.run("print('ran')", provider="bwrap", env={"PATH": "/nowhere"})
    _assert_not_started(result, "bubblewrap")

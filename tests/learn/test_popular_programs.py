"""Popular programs give plain Python's result under the policy that they learned, unedited, and log no denial."""

import shutil
import tomllib
from pathlib import Path

import pytest

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

PROGRAMS = tomllib.loads(Path(__file__).with_name("popular.toml").read_text())


class Trial:
    """Runs one program several times, each time in the same state of its project and its home directory."""

    def __init__(self, project, program):
        self.project = project
        self.program = program
        for name, text in program["files"].items():
            project.write(name, text)
        self.shell(program.get("setup", ""))
        for directory in (project.folder, project.home):
            shutil.copytree(directory, f"{directory}.before", symlinks=True)

    def shell(self, script):
        return self.project.execute(["sh", "-ec", script]).output

    def result_of(self, run, *options, policy=None):
        for directory in (self.project.folder, self.project.home):
            shutil.rmtree(directory)
            shutil.copytree(f"{directory}.before", directory, symlinks=True)
        if policy:
            self.project.write(".py-sandboxes", policy)
        return self.result_of_next_run(run, *options)

    def result_of_next_run(self, run, *options):
        done = run(*options, *self.program["arguments"], env=self.program.get("environment"), timeout=300)
        assert done.returncode == self.program.get("status", 0), repr(done)
        return done.stdout, self.shell(self.program.get("result", ""))


@pytest.mark.parametrize(
    ("name", "policy"),
    [("pip", "expose-rw=.\npython-api=ALLOW:*"), ("scikit-learn", "expose-ro=./points.csv\npython-api=ALLOW:native")],
    ids=["pip", "scikit-learn"],
)
def test_a_healthy_run_logs_nothing_under_a_policy_written_by_hand(project, name, policy):
    trial, log = Trial(project, PROGRAMS[name]), project.root / "log"
    for provider in ("auto", "landlock"):
        options = f"--os-sandbox={provider}", f"--audit-log={log}", "--python-import=*"
        assert any(trial.result_of(project.pinfold, "run", *options, policy=policy))
    assert log.read_text() == ""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_popular_program_replays(project, name):
    trial = Trial(project, PROGRAMS[name])
    expected = trial.result_of(project.python)
    assert any(expected)
    assert trial.result_of(project.pinfold, "learn") == expected
    policy = (project / ".py-sandboxes").read_text()
    assert "os-sandbox" not in policy and str(project.root) not in policy
    if closed := PROGRAMS[name].get("not_granted"):
        assert project.pinfold("explain", "read", closed).returncode == 1
    for provider in ("auto", "landlock"):
        log = project.root / f"{provider}.log"
        options = f"--os-sandbox={provider}", f"--audit-log={log}"
        assert trial.result_of(project.pinfold, "run", *options, policy=policy) == expected, policy
        if provider == "auto" and PROGRAMS[name].get("has_cache"):
            assert trial.result_of_next_run(project.pinfold, "run", *options) == expected, policy
        assert log.read_text() == "", policy

"""Install Pinfold as users do, outside the checkout, and confine a program with it. Needs a package index."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.host import cannot_run
from support.manual import ROOT

pytestmark = [pytest.mark.kernel, pytest.mark.slow, pytest.mark.timeout(600)]

UV = str(Path(sys.executable).with_name("uv"))
BASE_PYTHON = sys._base_executable  # Outside any venv: pyenv's, conda's or the system's.
PROGRAM = """
    import pinfold
    print(open("data.txt").read(), pinfold.is_in_sandbox())
    try:
        open("key")
    except OSError as error:
        print(error.denial.suggestion)
    print(pinfold.__file__)
"""
APPLICATION = """
    import pinfold
    with pinfold.Executor() as pool:
        print(pool.submit(lambda: (open("data.txt").read(), pinfold.is_in_sandbox())).result())
"""


def call(*command, cwd="/", env=None):
    """With the user's own environment, which says where packages come from."""
    environment = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")}
    environment |= {"UV_PYTHON_DOWNLOADS": "never", **(env or {})}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    probe = subprocess.run([UV, "pip", "compile", "-"], input="hatchling", capture_output=True, text=True, cwd=folder)
    if probe.returncode:
        cannot_run(f"no package index answers: {probe.stderr[-200:]}")
    call(UV, "build", "--python", BASE_PYTHON, "--out-dir", folder, ROOT)
    return folder


@pytest.fixture
def wheel(dist):
    return next(dist.glob("*.whl"))


def uv_venv(project, requirement):
    call(UV, "venv", "--python", BASE_PYTHON, project.root / "venv")
    call(UV, "pip", "install", "--python", project.root / "venv", requirement)
    return project.root / "venv/bin"


def prepare(project):
    project.write("data.txt", "hello")
    project.write("key", "stand-in")
    project.prepare(PROGRAM, "expose-ro=./data.txt")


def check_output(output):
    *lines, location = output.splitlines()
    assert lines == ["hello True", "expose-ro=./key"]
    assert not Path(location).is_relative_to(ROOT / "src")


def check(project, scripts, python=None, env=None):
    prepare(project)
    check_output(project.execute([scripts / "pinfold", "run", "main.py"], env=env).output)
    check_output(project.execute([scripts / "python-sb", "--os-sandbox=landlock", "main.py"], env=env).output)
    project.write("application.py", APPLICATION)
    assert project.execute([python or scripts / "python", "application.py"], env=env).output == "('hello', True)"


def test_a_wheel_with_pip_is_small_and_a_missing_extra_names_itself(project, wheel):
    scripts = project.root / "venv/bin"
    call(BASE_PYTHON, "-m", "venv", scripts.parent)
    call(scripts / "pip", "install", "--no-compile", wheel)
    check(project, scripts)
    installed = {line.partition("=")[0].lower() for line in call(scripts / "pip", "list", "--format=freeze").split()}
    of_rich = {"markdown-it-py", "mdurl", "pygments"}
    assert installed - {"pip", "setuptools"} == {"pinfold", "cloudpickle", "msgspec", "regex", "rich", *of_rich}
    assert all(name.startswith("pinfold") for name in zipfile.ZipFile(wheel).namelist())

    result = project.execute([scripts / "pinfold", "mcp"])
    assert result.returncode == 125 and "pinfold[mcp]" in result.stderr and "Traceback" not in result.stderr
    for extra in ("langchain", "ray", "smolagents"):
        last = project.execute([scripts / "python", "-c", f"import pinfold.integrations.{extra}"]).stderr.splitlines()[
            -1
        ]
        assert last.startswith("ModuleNotFoundError") and f"pinfold[{extra}]" in last


def test_an_sdist_in_a_uv_venv(project, dist):
    scripts = uv_venv(project, next(dist.glob("*.tar.gz")))
    check(project, scripts)
    assert project.execute([scripts / "pinfold", "init", "new.policy"]).returncode == 0  # It reads a data file.


def test_a_git_url_with_an_extra(project, dist):
    repository = project.root / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy the source"]):
        call("git", *command, cwd=repository)
    scripts = uv_venv(project, f"pinfold[mcp] @ git+{repository.as_uri()}")
    check(project, scripts)
    assert project.execute([scripts / "pinfold", "mcp"]).output == ""


def test_uvx(project, wheel):
    prepare(project)
    command = [f"{UV}x", "--python", BASE_PYTHON, "--from", wheel, "pinfold", "run", "main.py"]
    check_output(call(*command, cwd=project.folder))


@pytest.mark.parametrize("installer", ["uv", "pipx"])
def test_installed_once_it_confines_another_environment(project, wheel, installer):
    scripts, tools = project.root / "bin", project.root / "tools"
    if installer == "uv":
        places = {"UV_TOOL_DIR": tools, "UV_TOOL_BIN_DIR": scripts}
        call(UV, "tool", "install", "--python", BASE_PYTHON, wheel, env=places)
    else:
        places = {"PIPX_HOME": tools, "PIPX_BIN_DIR": scripts, "PIPX_MAN_DIR": tools / "man"}
        call(f"{UV}x", "--python", BASE_PYTHON, "pipx", "install", wheel, env=places)
    other = uv_venv(project, "pygments")
    project.command = [scripts / "pinfold"]
    prepare(project)
    check_output(project.pinfold("run", "--python", other.parent, "main.py").output)
    assert project.pinfold("exec", other / "pygmentize", "-f", "text", "data.txt").output == "hello"
    refused = project.pinfold("exec", other / "pygmentize", "-f", "text", "key")
    assert refused.stdout == "" and "expose-ro=./key" in refused.stderr


def test_a_python_without_a_venv(project, wheel):
    environment = {"PYTHONUSERBASE": str(project.root / "user")}
    install = ["pip", "install", "--user", "--ignore-installed", "--no-compile", wheel]
    if subprocess.run([BASE_PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        cannot_run(f"{BASE_PYTHON} has no pip")
    call(BASE_PYTHON, "-m", *install, env=environment | {"PIP_BREAK_SYSTEM_PACKAGES": "1"})
    check(project, project.root / "user/bin", BASE_PYTHON, environment)


def test_a_conda_environment(project, wheel):
    if not shutil.which("micromamba"):
        cannot_run("micromamba is not installed")
    prefix = project.root / "conda"
    call("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", "python=3.14")
    call(UV, "pip", "install", "--python", prefix / "bin/python", wheel)
    check(project, prefix / "bin")
    call("micromamba", "env", "remove", "--yes", "--prefix", prefix)

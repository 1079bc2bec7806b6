"""Real programs print under a short policy what they print under plain Python."""

import shutil
import tomllib
from pathlib import Path

import pytest

from support.host import cannot_run
from support.project import Project
from support.servers import WebServer

HERE = Path(__file__).parent
CASES = tomllib.loads((HERE / "cases.toml").read_text())

FILES = ["expose-ro=./data", "expose-rw=./out"]
SERVER = ["env=SERVER_PORT=${SERVER_PORT}", "net=ALLOW|tcp|127.0.0.1|${SERVER_PORT}|OUT"]
POLICIES = {
    "archives": [*FILES, "python-import=pathlib, shutil, tarfile, tempfile, zipfile"],
    "codegen_libs": [*FILES, "python-import=collections, csv, dataclasses, jinja2, pathlib, pydantic"],
    "fastapi_self": [
        *FILES,
        "net=ALLOW|tcp|127.0.0.1|0|IN",
        "python-import=csv, fastapi, pathlib, socket, threading, urllib, uvicorn",
        "python-api=ALLOW:threads",
    ],
    "pandas_report": [*FILES, "python-import=numpy, pandas"],
    "process_pools": [
        *FILES,
        "python-import=concurrent, csv, multiprocessing, pathlib",
        "python-api=ALLOW:threads",
        "python-api=ALLOW:process-exec",
        "python-api=ALLOW:process-control",
        "python-api=ALLOW:deserialization",
        "exec=python",
    ],
    "pycurl_native": ["expose-rw=./out", *SERVER, "python-import=os, pycurl"],
    "requests_get": ["expose-rw=./out", *SERVER, "python-import=os, pathlib, requests"],
    "sqlite_wal": [*FILES, "python-import=contextlib, csv, sqlite3"],
    "stdlib_system": [*FILES, "python-import=datetime, locale, logging, mimetypes, pathlib, ssl, zoneinfo"],
    "subprocess_tools": [*FILES, "python-import=pathlib, subprocess", "exec=git, sort"],
}


def _prepare(project, workload, server):
    shutil.copytree(HERE / "workloads/data", project / "data")
    shutil.copy(HERE / f"workloads/{workload}.py", project.folder)
    (project / "out").mkdir()
    project.environment["SERVER_PORT"] = str(server.port)


def _outcome(project, result):
    return result.output, sorted(str(path.relative_to(project.folder)) for path in (project / "out").rglob("*"))


@pytest.fixture(scope="module")
def data_server():
    with WebServer(HERE / "workloads/data") as server:
        yield server


@pytest.fixture(scope="module", params=POLICIES)
def workload(request):
    if request.param == "subprocess_tools" and not shutil.which("git"):
        cannot_run("git is not installed")
    return request.param


@pytest.fixture(scope="module")
def plain_outcome(workload, data_server, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("plain"))
    _prepare(project, workload, data_server)
    return _outcome(project, project.python(f"{workload}.py"))


def test_every_workload_has_a_policy_of_at_most_ten_rules():
    assert sorted(POLICIES) == sorted(path.stem for path in HERE.glob("workloads/*.py"))
    assert max(map(len, POLICIES.values())) <= 10


def test_workload(project, provider, workload, plain_outcome, data_server):
    _prepare(project, workload, data_server)
    project.write(".py-sandboxes", "\n".join(POLICIES[workload]))
    result = project.pinfold("run", f"--os-sandbox={provider}", f"{workload}.py")
    assert _outcome(project, result) == plain_outcome
    assert result.stderr == ""


@pytest.mark.parametrize("name", CASES)
def test_case(project, provider, name):
    case = CASES[name]
    output = project.run(case["code"], case["policy"], provider=provider).output
    if "stdout" in case:
        assert output == case["stdout"]
    else:
        assert output.endswith(case["stdout_ends"])
        assert len(output) == case["stdout_length"]

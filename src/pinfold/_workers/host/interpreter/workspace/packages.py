"""`py.install`: adds wheels to one workspace. The installer runs outside the sandbox, so it must run nothing of theirs.

1. A requirement is a name, extras and versions. It cannot be an option, a path or a URL.
2. pip, or else uv, works out what the application's own environment lacks, and unpacks that into a new private
   directory. It has the host's settings, runs in `/`, and is never told where the workspace is.
3. That directory is copied into the workspace, as a snapshot would be.
"""

import contextlib
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from pinfold._errors import SandBoxError, SandBoxTimeoutError, printable
from pinfold._workers.host.deadlines import is_late, now
from pinfold._workers.host.interpreter.workspace import copies, directory
from pinfold._workers.host.interpreter.workspace.directory import Budget, Workspace
from pinfold._workers.wire.interpreter import PACKAGES

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
_VERSION = r"(?:===?|~=|!=|<=?|>=?) *[A-Za-z0-9.*+!_-]+"
_REQUIREMENT = re.compile(rf"({_NAME})(?:\[{_NAME}(?: *, *{_NAME})*\])? *(?:{_VERSION}(?: *, *{_VERSION})*)?")
_ARCHIVES = (".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".xz", ".txz", ".lz", ".tlz", ".lzma", ".zst")
_MAX_LENGTH = 200

# --only-binary does not cover a wheel that depends on a URL: pip would build what it finds there, in a child process.
_PIP_THAT_BUILDS_NOTHING = """\
import os, runpy, sys
def refuse(event, arguments):
    if event == "subprocess.Popen" and os.path.basename(os.fsdecode(arguments[0])) != "keyring":
        raise PermissionError("only wheels can be installed, and this would run a program")
sys.addaudithook(refuse)
runpy.run_module("pip", run_name="__main__")
"""


def check_requirements(requirements: Sequence[str]) -> list[str]:
    if not requirements or not all(isinstance(text, str) for text in requirements):
        raise TypeError('install takes one or more requirements, such as install("statsmodels", "rich>=13")')
    checked = [text.strip() for text in requirements]
    for text in checked:
        match = _REQUIREMENT.fullmatch(text) if len(text) <= _MAX_LENGTH else None
        if not match or match[1].lower().endswith(_ARCHIVES) or text.lower().endswith(_ARCHIVES):
            raise ValueError(
                f"{text[:_MAX_LENGTH]!r} is not a package's name with optional versions, such as 'rich>=13'. "
                "Options, paths and URLs are not accepted, and each requirement is an argument of its own"
            )
    return checked


def install(requirements: list[str], workspace: Workspace, until: float) -> list[str]:
    """Returns what was added, as "name==version"."""
    with tempfile.TemporaryDirectory(prefix="pinfold-packages-") as staging:
        if importlib.util.find_spec("pip"):
            command = [sys.executable, "-I", "-c", _PIP_THAT_BUILDS_NOTHING, "install", "--only-binary=:all:"]
            command += ["--quiet", "--no-input", "--disable-pip-version-check", "--no-compile"]
            report = json.loads(_run([*command, "--dry-run", "--report=-", "--", *requirements], until)[0])
            missing = [f"{item['metadata']['name']}=={item['metadata']['version']}" for item in report["install"]]
            if any(item["is_direct"] for item in report["install"]):
                raise SandBoxError(f"cannot install {', '.join(requirements)}: it depends on a URL")
            command.append("--no-user")
        elif uv := shutil.which("uv"):
            command = [uv, "pip", "install", "--no-build", "--color=never", "--python", sys.executable]
            plan = _run([*command, "--dry-run", "--", *requirements], until)[1]
            missing = re.findall(r"(?m)^ \+ (.*)", plan)
        else:
            raise SandBoxError("install needs pip in the application's environment, or uv on PATH")
        if missing:
            _run([*command, "--no-deps", "--target", staging, "--", *check_requirements(missing)], until)
            _add(copies.copy(Workspace.at(staging), copies.nothing_is_off_limits), workspace)
    return sorted(missing)


def _run(command: list[str], until: float) -> tuple[str, str]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd="/", stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace"
    ) as process:
        try:
            while not is_late(until):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    stdout, stderr = process.communicate(timeout=min(0.1, until - now()))
                    break
            else:
                raise SandBoxTimeoutError("the installation took too long, and nothing was added")
        finally:
            process.kill()
    if process.returncode:
        cause = "\n".join(map(printable, stderr.strip().splitlines()[-10:]))
        raise SandBoxError(f"the installation failed, and nothing was added. Only wheels are accepted.\n{cause}")
    return stdout, stderr


def _add(tree: copies.Directory, workspace: Workspace) -> None:
    """Another version of a package is removed first. The directory of a namespace package is shared, and stays."""
    projects = {_project(name) for name in tree.entries} - {""}
    with workspace.parent_of(f"{PACKAGES}/-", create=True) as (packages, _):
        for name, _ in list(directory.entries(packages, "", Budget())):
            new = tree.entries.get(name)
            if _project(name) in projects or (isinstance(new, copies.Directory) and "__init__.py" in new.entries):
                directory.remove(packages, name)
        with contextlib.suppress(FileNotFoundError):
            directory.remove(packages, "__pycache__")
        copies.write(tree, packages, PACKAGES + "/", copies.nothing_is_off_limits, None)


def _project(name: str) -> str:
    return name.partition("-")[0].lower() if name.endswith(".dist-info") else ""

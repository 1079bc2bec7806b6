"""Turns a job into the paths, the variables and the command of its program."""

import os
import site
import sys

from pinfold import _session
from pinfold._facts import programs
from pinfold._facts.file_grants import PACKAGE, Program, place
from pinfold._facts.links import resolve
from pinfold._os import python_command, run_directory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._os.job import Job
    from pinfold._policy.decisions.files import FileRules


def prepare(job: "Job", run_name: str) -> "dict[str, Any]":
    """Makes the run folder, and returns all that the supervisor needs, as builtins."""
    run_folder = run_directory.choose(run_name)
    run_directory.create(run_folder)
    _compile_own_bytecode()
    forwarded = _forwarded_variables(job)
    program = _program_of(job, forwarded)
    files = place(job.policy, program, run_folder)
    return {
        "job": {name: value for name, value in vars(job).items() if name != "policy"},
        "rules": _session.pack(job.policy, files),
        "folder": run_folder,
        "import_roots": program.import_roots,
        "command": [sys.executable, *python_command.command(job.arguments, run_folder)],
        "environment": _environment(job, forwarded, files, run_folder),
        "executables": _executables(files),
    }


def _executables(files: "FileRules") -> list[str]:
    """What the kernel must be able to execute besides the granted programs: the interpreter, and the loaders."""
    found = {sys.executable}
    for path in (sys.executable, *(g.path for g in files.grants if g.access == "exec" and g.kind == "file")):
        # A program that a run could write chooses its own loader, which must not become readable by that.
        if (loader := programs.loader(path)) and (files.deny_write(path) or not files.deny_read(resolve(loader))):
            found.add(loader)
    return [resolve(path) for path in found]


def _forwarded_variables(job: "Job") -> dict[str, str]:
    host = dict(os.environ)
    return (host if job.policy.provider == "none" else job.policy.environment(host)) | job.environment


def _program_of(job: "Job", variables: dict[str, str]) -> Program:
    """What Python will open for itself in order to start the program."""
    _, kind, target, _ = python_command.split(job.arguments)
    sources, modules, root = [*job.sources], [*job.modules], os.getcwd()
    if kind == "script" and os.path.isdir(target):
        root = target
        modules.append("__main__")
    elif kind == "script":
        root = os.path.dirname(resolve(target))
        sources.append(target)
    elif kind == "module":
        modules.append(target)
    python_path = [entry for entry in variables.get("PYTHONPATH", "").split(":") if entry]
    records = [path for path in (job.audit_log, job.learn_file) if path]
    roots = [*python_path, *job.import_roots] if job.control is not None else [root, *python_path]
    return Program(sources, modules, roots, records, [os.path.abspath(path) for path in homes(job.arguments)])


def homes(arguments: list[str]) -> list[str]:
    """The folders of the script, or of the `-m` module's packages, nearest first."""
    _, kind, target, _ = python_command.split(arguments)
    if kind == "script":
        return [target if os.path.isdir(target) else os.path.dirname(target)]
    names = target.split(".") if kind == "module" else []
    packages = [os.path.join(*names[:depth]) for depth in range(len(names), 0, -1)]
    return [
        home for root in ("", *sys.path[1:]) for name in packages if os.path.isdir(home := os.path.join(root, name))
    ]


def _environment(job: "Job", forwarded: dict[str, str], files: "FileRules", run_folder: str) -> dict[str, str]:
    policy = job.policy
    variables = {"HOME": run_folder + "/tmp", **forwarded}
    variables[_session.VARIABLE] = run_folder
    variables["PYTHONPATH"] = ":".join(filter(None, [python_command.BOOT_DIRECTORY, forwarded.get("PYTHONPATH")]))
    if policy.provider == "none":
        return variables
    variables["TMPDIR"] = run_folder + "/tmp"
    # The same interpreter must find the same packages, although HOME has changed.
    if site.ENABLE_USER_SITE and site.getusersitepackages() in sys.path:
        variables["PYTHONUSERBASE"] = site.getuserbase()
    if "PYTHONHOME" in os.environ and not sys.flags.ignore_environment:
        variables["PYTHONHOME"] = os.environ["PYTHONHOME"]
    runs_programs = any(grant.access == "exec" for grant in files.grants)
    if runs_programs:
        variables.setdefault("PATH", programs.search_path(policy))
    if policy.provider == "subprocess":
        return variables
    if policy.rules_for("net") or policy.learning or job.audit_log:
        # glibc then asks over TCP, which reaches the supervisor, and for the name as given first.
        variables["RES_OPTIONS"] = "use-vc ndots:0"
    if runs_programs and os.path.exists("/etc/gitconfig") and files.deny_read("/etc/gitconfig"):
        variables["GIT_CONFIG_NOSYSTEM"] = "1"  # git stops at a configuration that it can see but not read.
    return variables


def _compile_own_bytecode() -> None:
    """Nothing inside may write it. Without it, as after uv or an editable install, every start would compile anew."""
    cached = f"{python_command.BOOT_DIRECTORY}/__pycache__/sitecustomize.{sys.implementation.cache_tag}.pyc"
    if not (sys.dont_write_bytecode or sys.pycache_prefix or os.path.exists(cached)) and os.access(PACKAGE, os.W_OK):
        import compileall

        compileall.compile_dir(PACKAGE, quiet=2)

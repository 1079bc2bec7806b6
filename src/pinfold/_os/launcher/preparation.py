"""Works out a job's paths, environment variables and command, and makes its run directory."""

import marshal
import os
import sys

from pinfold import _session
from pinfold._facts import own_user, programs
from pinfold._facts.file_grants import PACKAGE, find_foldable, place
from pinfold._facts.links import resolve
from pinfold._os import python_command, run_directory
from pinfold._os.job import Job, PreparedJob
from pinfold._policy.capabilities import capabilities_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy.decisions.files import FileRules


def prepare(job: Job, directory: str) -> PreparedJob:
    run_directory.create(directory)
    _compile_own_bytecode()
    forwarded = _forwarded_variables(job)
    program = job.target.needs(forwarded)
    records = [path for path in (job.audit_log, job.learn_file) if path]
    records += job.package.protected if job.package else []
    files = place(
        job.policy, program, directory, records, job.package.family if job.package else None, may_widen=job.asks
    )
    for_keeper: tuple[object, ...] = ()
    if job.package or job.policy.rules_for("isolate"):
        from pinfold._os.launcher import package_jobs

        for_keeper = package_jobs.prepare(job, program, files, directory, records)
    if files.exposed:
        find_foldable(files)
    return PreparedJob(
        rules=_session.pack(job.policy, files),
        run_directory=directory,
        executable=job.target.executable,
        command=job.target.command(directory),
        descriptors=list(job.descriptors),
        environment=_environment(job, forwarded, files, directory),
        executables=_executables(job.target.executable, files),
        import_roots=list(program.import_roots),
        audit_log=job.audit_log,
        learn_file=job.learn_file,
        package=job.package.name if job.package else "",
        for_keeper=for_keeper,
        asks=job.asks,
    )


def _executables(first: str, files: "FileRules") -> list[str]:
    """What the kernel must be able to execute besides the granted programs: the first one, and the loaders."""
    found = {first}
    for path in (first, *(g.path for g in files.grants if g.access == "exec" and g.kind == "file")):
        # A program that a run could write chooses its own loader, which must not become readable by that. Another
        # target than our own Python has been granted its loader, if it could be trusted with it.
        is_fixed = path == sys.executable or (path != first and files.deny_write(path))
        if (loader := programs.loader(path)) and (is_fixed or not files.deny_read(resolve(loader))):
            found.add(loader)
    return [resolve(path) for path in found]


def _forwarded_variables(job: Job) -> dict[str, str]:
    """The environment filter. No other value of the host's reaches the program."""
    host = dict(os.environ)
    return (job.policy.environment(host) if capabilities_of(job.policy).confines else host) | job.environment


def _environment(job: Job, forwarded: dict[str, str], files: "FileRules", directory: str) -> dict[str, str]:
    policy, provider = job.policy, capabilities_of(job.policy)
    variables = {"HOME": directory + "/tmp", **forwarded}
    variables[_session.VARIABLE] = directory
    variables["PYTHONPATH"] = ":".join(filter(None, [python_command.BOOT_DIRECTORY, forwarded.get("PYTHONPATH")]))
    if not provider.confines:
        return variables
    variables["TMPDIR"] = directory + "/tmp"
    variables |= job.target.own_variables()
    if name := _share_own_user(directory):
        if not ((denial := policy.deny_env("LOGNAME")) and denial.rule):  # Unless `unenv` removes it.
            variables.setdefault("LOGNAME", name)
    runs_programs = job.asks or any(grant.access == "exec" for grant in files.grants)
    if runs_programs:
        variables.setdefault("PATH", programs.search_path(policy, job.target.python))
    if not provider.has_kernel:
        return variables
    if policy.rules_for("net") or policy.learning or job.audit_log or job.asks:
        # glibc then asks over TCP, which reaches the supervisor, and for the name as given first.
        variables["RES_OPTIONS"] = "use-vc ndots:0"
    if runs_programs and os.path.exists("/etc/gitconfig") and files.deny_read("/etc/gitconfig"):
        variables["GIT_CONFIG_NOSYSTEM"] = "1"  # git stops at a configuration that it can see but not read.
    return variables


def _share_own_user(directory: str) -> str:
    """Returns the user's name, or "" if the host has none."""
    user, group = own_user.entries()
    with open(directory + own_user.FILE, "wb") as file:
        file.write(marshal.dumps((user, group)))
    return str(user[0]) if user else ""


def _compile_own_bytecode() -> None:
    """Nothing inside may write it. Without it, as after uv or an editable install, every start would compile anew."""
    cached = f"{python_command.BOOT_DIRECTORY}/__pycache__/sitecustomize.{sys.implementation.cache_tag}.pyc"
    if not (sys.dont_write_bytecode or sys.pycache_prefix or os.path.exists(cached)) and os.access(PACKAGE, os.W_OK):
        import compileall

        compileall.compile_dir(PACKAGE, quiet=2)

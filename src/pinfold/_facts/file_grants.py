"""Builds the `FileRules` of one run: the policy's own paths, what is always granted, and what is protected."""

import os
import sys

from pinfold._facts import system_paths
from pinfold._facts.grant_list import GrantList
from pinfold._facts.links import home
from pinfold._facts.python_installation import PythonInstallation, this_python
from pinfold._policy.decisions.files import ANY_RUN_DIRECTORY, FileRules, Grant, Purpose, is_within
from pinfold._policy.rule import DEFAULT_FILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from pinfold._policy import Policy, Rule

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Program:
    """What a run needs beyond its policy."""

    def __init__(
        self,
        sources: "Sequence[str]" = (),
        modules: "Sequence[str]" = (),
        import_roots: "Sequence[str]" = (),
        *,
        homes: "Sequence[str]" = (),
        python: PythonInstallation | None = None,
        add_target: "Callable[[GrantList, set[str]], list[str]] | None" = None,
        like: FileRules | None = None,
    ) -> None:
        self.sources = sources  # Files, such as the script.
        self.modules = modules  # Local modules, such as that of `-m`.
        self.import_roots = import_roots
        self.homes = homes  # Where `python-sb` looks for a policy.
        self.python = python or this_python()  # What `exec=python` means.
        # For a target other than our own Python: grants what it needs, given the top-level modules that may be
        # imported, and returns the directories of its editable installs.
        self.add_target = add_target
        self.like = like  # The rules of another run of the same target, from which its needs are taken over.


def file_rules(policy: "Policy", program: Program | None = None) -> FileRules:
    """The rules as they would hold for a run from here. Without a program, the working directory is its import root."""
    if os.name == "nt":
        from pinfold._facts import windows

        return windows.file_rules(policy)
    return place(policy, program or Program(import_roots=[policy.directory]))


def place(
    policy: "Policy",
    program: Program,
    run_directory: str = "",
    records: "Sequence[str]" = (),
    family: "Policy | None" = None,
    *,
    may_widen: bool = False,
) -> FileRules:
    """`records` are the audit log and the policy that is being learned. With `may_widen`, rules may follow.

    For an isolated package, `family` is the policy of the program that the user started.
    """
    found = GrantList()
    _add_system(found)
    _add_own_python(found, is_target=not (program.add_target or program.like))
    for grant in program.like.grants if program.like else ():
        if grant.purpose in (*Purpose.OF_COMMAND, *Purpose.OF_PYTHON):
            found.grant(grant.path, grant.access, grant.purpose)
    found.installed = [grant.path for grant in found.grants]
    for key, access in (("expose-ro", "read"), ("expose-rw", "write")):
        for rule in policy.rules_for(key):
            found.grant(rule.value, access, rule=rule)
            found.exposed[found.grants[-1].path] = access
    editable = _protect_imports(found, policy, may_widen)
    found.end_of_common_part()
    named = [*program.modules, *(rule.value for rule in policy.rules_for("python-import") if rule.value[0] != "@")]
    if program.add_target:
        editable = program.add_target(found, {module.partition(".")[0] for module in named})
        found.installed += [grant.path for grant in found.grants if grant.purpose in Purpose.OF_PYTHON]
        editable = found.outside_installation(editable)
    if family or policy.rules_for("isolate"):
        from pinfold._facts import packages

        packages.keep_apart(found, family or policy, [*program.import_roots, *editable], may_widen)
    _add_sources(found, program, named, editable)
    _add_programs(found, policy, program.python)
    # A policy that is absent today is still read by the next run.
    for path in (*policy.sources, *(f"{directory}/{DEFAULT_FILE}" for directory in (policy.directory, *program.homes))):
        found.protect(path, "a policy file")
    for path in records:
        found.protect(path, "Pinfold's record of this run")
    if not any(is_within(grant.path, "/dev/shm") for grant in found.grants):
        found.grants.append(Grant("/dev/shm", "write", "virtual", "private shared memory and semaphores"))
    for base in ("/tmp", "/var/tmp", os.path.dirname(run_directory) or "/tmp"):
        found.protected[found.resolve(base) + ANY_RUN_DIRECTORY] = "the run directory of another sandbox"
    if run_directory:
        found.protect(run_directory, Purpose.RUN_DIRECTORY)
        found.grant(run_directory, "read", Purpose.RUN_DIRECTORY)
        for name in ("tmp", "shm", "reports"):
            found.grant(f"{run_directory}/{name}", "write", "the private temporary directory")
        if policy.rules_for("isolate"):
            found.protect(run_directory + "/packages", Purpose.PACKAGES_SOCKET)
    ignores, settings = policy.rules_for("ignore"), (policy.directory, policy.learning, home())
    return FileRules(found.grants, ignores, found.protected, found.links, *settings, pinned=found.pinned)


def widen(files: FileRules, rule: "Rule", import_roots: "Sequence[str]") -> FileRules:
    """The rules of a run under way, with the grants of one more rule. What was placed at its start stays as it is."""
    from pinfold._policy import Policy

    found = GrantList()
    found.installed = files.granted_as(*Purpose.OF_PYTHON)
    found.exposed = {path: grant.access for path, grant in files.exposed.items()}
    # Unlike at the start, the code has had its temporary directory in which to plant links and programs.
    found.writable_by_others = {*files.pinned, *(grant.path for grant in files.grants if grant.access == "write")}
    found.protected = {link: files.protected[link] for link in files.links}
    found.end_of_common_part()
    if rule.key.startswith("expose-"):
        found.grant(rule.value, "write" if rule.key == "expose-rw" else "read", rule=rule)
    elif rule.key == "exec":
        _add_programs(found, Policy(rules=[rule], directory=files.directory), this_python())
    elif rule.key == "python-import":
        roots = [root for root in import_roots if not found.may_be_planted(root)]
        _add_sources(found, Program(import_roots=roots), [rule.value], files.editable_installs)
    protected, links = found.protected | files.protected, files.links | found.links
    settings = files.directory, files.learning, files.home, files.foldable, files.pinned
    return FileRules((*files.grants, *found.grants), files.ignores, protected, links, *settings)


def find_foldable(files: FileRules) -> None:
    from pinfold._policy.decisions.suggestions import foldable_directories

    files.foldable = foldable_directories(files, _names_in)


def _names_in(directory: str) -> "Iterator[str]":
    with os.scandir(directory) as entries:
        yield from (entry.name for entry in entries)


def _add_system(found: GrantList) -> None:
    for access, table in (("read", system_paths.READABLE), ("write", system_paths.WRITABLE)):
        for purpose, paths in table.items():
            for path in paths.split():
                found.grant(path, access, purpose)
    for path in _limits_of_own_control_groups():
        found.grant(path, "read", "CPU and memory facts")
    # Loaded into the next launcher before it confines anything.
    for path in (*system_paths.READABLE["shared libraries"].split(), "/etc/ld.so.preload"):
        found.protect(path, "shared libraries")
    for descriptor in range(3):
        if os.isatty(descriptor):
            try:
                found.grant(os.ttyname(descriptor), "write", "the terminal")
            except OSError:  # A terminal from another mount namespace has no name here.
                continue


def _limits_of_own_control_groups() -> list[str]:
    """DuckDB sizes itself by these files, and fails if it can see one but not read it."""
    names = {"": "cpu.max memory.max", "memory": "memory.limit_in_bytes", "cpu": "cpu.cfs_quota_us cpu.cfs_period_us"}
    try:
        with open("/proc/self/cgroup", "rb") as file:
            groups = [os.fsdecode(line).rstrip("\n").split(":", 2)[1:] for line in file]
    except OSError:
        return []
    return [
        os.path.normpath(f"/sys/fs/cgroup/{controller}/{path}/{name}")
        for controllers, group in groups
        for controller in controllers.split(",")
        for name in names.get(controller, "").split()
        for path in {group, "/"}  # In a container, its group is mounted as the root.
        if ".." not in path
    ]


def _add_own_python(found: GrantList, *, is_target: bool) -> None:
    """The next launcher runs it unconfined, so it is protected whatever the target is."""
    python = this_python()
    # Beside another target only its base is readable, which bubblewrap starts for the last steps.
    environment = [sys.prefix + "/"] * (sys.prefix != sys.base_prefix)
    unneeded = () if is_target else (*environment, *python.site_packages)
    for path, purpose in (*python.parts(), (PACKAGE, Purpose.PINFOLD)):
        if not path.startswith(unneeded) or path in (python.executable, sys.prefix + "/pyvenv.cfg", PACKAGE):
            found.grant(path, "read", purpose)
        found.protect(path, purpose)
    found.grant(python.standard_library + "/sitecustomize.py", "read", Purpose.STANDARD_LIBRARY)
    for prefix in python.prefixes:
        found.protect(prefix + "/bin", Purpose.INTERPRETER)
    if python.user_base:
        found.protect(python.user_base + "/bin", Purpose.INSTALLED_PACKAGES)
    if sys.pycache_prefix:
        found.protect(sys.pycache_prefix, "the interpreter's bytecode")


def _protect_imports(found: GrantList, policy: "Policy", may_widen: bool) -> list[str]:
    """The next launcher imports through `sys.path` before any of our code runs. Returns the editable installs."""
    import _imp

    roots = found.outside_installation(sys.path)
    editable = roots if sys.flags.safe_path else found.outside_installation(sys.path[1:])
    for root in roots:
        if root in editable and not is_within(policy.directory, root):
            found.protect(root, Purpose.EDITABLE_INSTALL)
        elif may_widen or found.is_writable(root):
            # The project is its own import root, so only the names that would be imported are fixed.
            loaded = {name.partition(".")[0] for name in sys.modules if not _imp.is_frozen(name)}
            for name in loaded - {"__main__", *sys.builtin_module_names} | {"sitecustomize", "usercustomize"}:
                for suffix in ("", ".py", ".pyc", *_imp.extension_suffixes()):
                    found.protected[f"{root}/{name}{suffix}"] = "a module that Pinfold would import, unconfined"
    return editable


def _add_sources(found: GrantList, program: Program, named: list[str], editable: list[str]) -> None:
    for path in program.sources:
        found.grant(path, "read", Purpose.PROGRAM)
    if named:
        from pinfold._facts import local_modules

        for path, is_directory in local_modules.find(
            [*found.outside_installation(program.import_roots), *editable], named
        ):
            # A link named like a source must not open what it points to.
            if found.may_be_planted(path):
                continue
            if is_directory or (found.resolve(path).endswith(local_modules.SUFFIXES) and os.path.isfile(path)):
                found.grant(path, "list" if is_directory else "read", Purpose.MODULE_SOURCES)


def _add_programs(found: GrantList, policy: "Policy", python: PythonInstallation) -> None:
    rules = policy.rules_for("exec")
    if not rules and not policy.allows_system_programs:
        return
    from pinfold._facts import programs

    for rule in rules:
        for path in dict.fromkeys([*programs.find(rule.value, python.executable), *programs.find(rule.value)]):
            if found.may_be_planted(path) and path != python.executable:  # The target's has been looked at.
                continue
            found.grant(path, "exec", rule=rule)
            _add_if_python(found, path)
            # A program that a run could write chooses its own `#!` line.
            is_fixed = not found.is_writable(found.resolve(path))
            for interpreter in programs.interpreters(path):
                is_usual = os.path.dirname(interpreter) in (
                    *system_paths.PROGRAM_DIRECTORIES,
                    python.prefixes[0] + "/bin",
                )
                if interpreter == python.executable or (
                    (is_fixed or is_usual) and not found.may_be_planted(interpreter)
                ):
                    found.grant(interpreter, "exec", rule=rule)
                    _add_if_python(found, interpreter)
    if not rules:
        for path in (
            *system_paths.PROGRAM_DIRECTORIES,
            *system_paths.PROGRAM_HELPERS,
            python.prefixes[0] + "/bin",
            python.executable,
        ):
            found.grant(path, "exec", "the system's programs")
        _add_if_python(found, python.executable)
    for link in ("/bin", "/sbin"):
        found.resolve(link)
    found.grant(system_paths.PROGRAM_DATA, "read", "data of allowed programs")


def _add_if_python(found: GrantList, program: str) -> None:
    """An interpreter that may be started cannot start without its installation."""
    from pinfold._facts.programs import is_python_name

    is_granted = program == sys.executable and found.is_installed(found.resolve(sys.prefix + "/lib"))
    if is_python_name(os.path.basename(program)) and not is_granted:
        from pinfold._facts.targets import grants, python

        if other := python.installation(program):
            grants.add_allowed_python(found, other)

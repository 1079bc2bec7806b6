"""Builds the `FileRules` of one run: the policy's own paths, what is always granted, and what is protected."""

import os
import stat
import sys

from pinfold._facts import system_paths
from pinfold._facts.links import follow, home, own_link
from pinfold._facts.python_installation import PythonInstallation, this_python
from pinfold._policy.decisions.files import ANY_RUN_FOLDER, FileRules, Grant, is_within, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold._policy import Policy, Rule

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_KINDS = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}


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
    ) -> None:
        self.sources = sources  # Files, such as the script.
        self.modules = modules  # Local modules, such as that of `-m`.
        self.import_roots = import_roots
        self.homes = homes  # Where `python-sb` looks for a policy.
        self.python = python or this_python()


def file_rules(policy: "Policy", program: Program | None = None) -> FileRules:
    """The rules as they would hold for a run from here. Without a program, the working directory is its import root."""
    return place(policy, program or Program(import_roots=[policy.directory]))


def place(policy: "Policy", program: Program, run_directory: str = "", records: "Sequence[str]" = ()) -> FileRules:
    """`records` are the audit log and the policy that is being learned."""
    found = _Grants()
    _add_system(found)
    _add_python(found, program.python)
    found.installed = [grant.path for grant in found.grants]
    for key, access in (("expose-ro", "read"), ("expose-rw", "write")):
        for rule in policy.rules_for(key):
            found.grant(rule.value, access, rule=rule)
            found.exposed[found.grants[-1].path] = access
    _add_sources(found, policy, program, _protect_imports(found, policy))
    _add_programs(found, policy, program.python)
    # A policy that is absent today is still read by the next run.
    for path in (*policy.sources, *(folder + "/.py-sandboxes" for folder in (policy.directory, *program.homes))):
        found.protect(path, "a policy file")
    for path in records:
        found.protect(path, "Pinfold's record of this run")
    if not any(is_within(grant.path, "/dev/shm") for grant in found.grants):
        found.grants.append(Grant("/dev/shm", "write", "virtual", "private shared memory and semaphores"))
    for base in ("/tmp", "/var/tmp", os.path.dirname(run_directory) or "/tmp"):
        found.protected[found.resolve(base) + ANY_RUN_FOLDER] = "the run folder of another sandbox"
    if run_directory:
        found.protect(run_directory, "Pinfold's run folder")
        found.grant(run_directory, "read", "Pinfold's run folder")
        for name in ("tmp", "shm", "reports"):
            found.grant(f"{run_directory}/{name}", "write", "the private temporary directory")
    ignores = policy.rules_for("ignore")
    return FileRules(found.grants, ignores, found.protected, found.links, policy.directory, policy.learning, home())


class _Grants:
    def __init__(self) -> None:
        self.grants: list[Grant] = []
        self.protected: dict[str, str] = {}
        self.links: dict[str, str] = {}
        self.installed: list[str] = []
        self.exposed: dict[str, str] = {}
        self._seen: dict[str, str | None] = {}
        self._granted: set[tuple[str, str]] = set()

    def resolve(self, path: str, reason: str = "a link that leads to a grant") -> str:
        """Links on the way are protected: changing one would aim the next run's grant elsewhere."""

        def read_link(candidate: str) -> str | None:
            if candidate not in self._seen:
                target = self._seen[candidate] = own_link(candidate)
                if target is not None and not candidate.startswith("/proc/"):
                    self.links[candidate] = target
                    self.protected[candidate] = reason
            return self._seen[candidate]

        try:
            return follow(path, read_link, start="" if path.startswith("/") else os.getcwd())
        except OSError:
            return os.path.abspath(path)

    def grant(self, path: str, access: str, purpose: str = "", rule: "Rule | None" = None) -> None:
        if rule is None and not os.access(path, os.F_OK):
            return
        path = self.resolve(path)
        if rule is None:
            if (path, access) in self._granted:
                return
            self._granted.add((path, access))
        try:
            kind = _KINDS.get(stat.S_IFMT(os.stat(path).st_mode), "special")
        except OSError:
            kind = "missing"
        self.grants.append(Grant(path, access, kind, purpose, rule))

    def protect(self, path: str, reason: str) -> None:
        self.protected[self.resolve(path, reason)] = reason

    def is_writable(self, path: str) -> bool:
        places = lineage(path)
        return any(self.exposed.get(place) == "write" for place in places) and self.protected.keys().isdisjoint(places)

    def may_be_planted(self, path: str) -> bool:
        """Whether it leads out of the exposed paths through a link that an earlier run could have made."""
        if "write" not in self.exposed.values():
            return False
        writable_links = []

        def read_link(candidate: str) -> str | None:
            target = own_link(candidate)
            if target is not None and self.is_writable(candidate):
                writable_links.append(candidate)
            return target

        try:
            end = follow(path, read_link)
        except OSError:
            return True
        return bool(writable_links) and self.exposed.keys().isdisjoint(lineage(end))

    def outside_installation(self, roots: "Sequence[str]") -> list[str]:
        folders = dict.fromkeys(self.resolve(root or ".") for root in roots)
        return [folder for folder in folders if not any(is_within(folder, place) for place in self.installed)]


def _add_system(found: _Grants) -> None:
    for access, table in (("read", system_paths.READABLE), ("write", system_paths.WRITABLE)):
        for purpose, paths in table.items():
            for path in paths.split():
                found.grant(path, access, purpose)
    # Loaded into the next launcher before it confines anything.
    for path in (*system_paths.READABLE["shared libraries"].split(), "/etc/ld.so.preload"):
        found.protect(path, "shared libraries")
    for descriptor in range(3):
        if os.isatty(descriptor):
            try:
                found.grant(os.ttyname(descriptor), "write", "the terminal")
            except OSError:  # A terminal from another mount namespace has no name here.
                continue


def _add_python(found: _Grants, python: PythonInstallation) -> None:
    def install(path: str, purpose: str) -> None:
        found.grant(path, "read", purpose)
        found.protect(path, purpose)

    install(python.executable, "the interpreter")
    install(python.standard_library, "the standard library")
    found.grant(python.standard_library + "/sitecustomize.py", "read", "the standard library")
    for prefix in python.prefixes:
        is_own = os.access(prefix + "/pyvenv.cfg", os.F_OK) or os.access(prefix + "/conda-meta", os.F_OK)
        for name in system_paths.BELOW_PREFIX + (system_paths.BELOW_OWN_PREFIX if is_own else ()):
            install(f"{prefix}/{name}", "the interpreter")
        found.protect(prefix + "/bin", "the interpreter")
    for folder in python.site_packages:
        install(folder, "installed packages")
    if python.user_base:
        found.protect(python.user_base + "/bin", "installed packages")
    install(PACKAGE, "Pinfold")
    if sys.pycache_prefix:
        found.protect(sys.pycache_prefix, "the interpreter's bytecode")


def _protect_imports(found: _Grants, policy: "Policy") -> list[str]:
    """The next launcher imports through `sys.path` before any of our code runs. Returns the editable installs."""
    import _imp

    roots = found.outside_installation(sys.path)
    editable = roots if sys.flags.safe_path else found.outside_installation(sys.path[1:])
    for root in roots:
        if root in editable and not is_within(policy.directory, root):
            found.protect(root, "an editable install, or a folder on PYTHONPATH")
        elif found.is_writable(root):
            # The project is its own import root, so only the names that would be imported are fixed.
            loaded = {name.partition(".")[0] for name in sys.modules if not _imp.is_frozen(name)}
            for name in loaded - {"__main__", *sys.builtin_module_names} | {"sitecustomize", "usercustomize"}:
                for suffix in ("", ".py", ".pyc", *_imp.extension_suffixes()):
                    found.protected[f"{root}/{name}{suffix}"] = "a module that Pinfold would import, unconfined"
    return editable


def _add_sources(found: _Grants, policy: "Policy", program: Program, editable: list[str]) -> None:
    for path in program.sources:
        found.grant(path, "read", "the program")
    named = [*program.modules, *(rule.value for rule in policy.rules_for("python-import"))]
    named = [module for module in named if module != "@stdlib"]
    if named:
        from pinfold._facts import local_modules

        for path, is_folder in local_modules.find(
            [*found.outside_installation(program.import_roots), *editable], named
        ):
            # A link named like a source must not open what it points to.
            if found.may_be_planted(path):
                continue
            if is_folder or (found.resolve(path).endswith(local_modules.SUFFIXES) and os.path.isfile(path)):
                found.grant(path, "list" if is_folder else "read", "sources of allowed modules")


def _add_programs(found: _Grants, policy: "Policy", python: PythonInstallation) -> None:
    rules = policy.rules_for("exec")
    if not rules and not policy.allows_system_programs:
        return
    from pinfold._facts import programs

    for rule in rules:
        for path in programs.find(rule.value):
            if found.may_be_planted(path):
                continue
            found.grant(path, "exec", rule=rule)
            # A program that a run could write chooses its own `#!` line.
            is_fixed = not found.is_writable(found.resolve(path))
            for interpreter in programs.interpreters(path):
                is_usual = os.path.dirname(interpreter) in (*system_paths.PROGRAM_FOLDERS, python.prefixes[0] + "/bin")
                if (is_fixed or is_usual) and not found.may_be_planted(interpreter):
                    found.grant(interpreter, "exec", rule=rule)
    if not rules:
        for path in (
            *system_paths.PROGRAM_FOLDERS,
            *system_paths.PROGRAM_HELPERS,
            python.prefixes[0] + "/bin",
            python.executable,
        ):
            found.grant(path, "exec", "the system's programs")
    for link in ("/bin", "/sbin"):
        found.resolve(link)
    found.grant(system_paths.PROGRAM_DATA, "read", "data of allowed programs")

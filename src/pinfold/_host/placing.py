"""Builds the `FileRules` of one run: the policy's own paths, what is always granted, and what is protected."""

import os
import site
import stat
import sys

from pinfold._host import system
from pinfold._host.links import follow, own_link
from pinfold._policy.files import FileRules, Grant, is_within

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
        records: "Sequence[str]" = (),
    ) -> None:
        self.sources = sources  # Files, such as the script.
        self.modules = modules  # Local modules, such as that of `-m`.
        self.import_roots = import_roots
        self.records = records  # The audit log and the policy being learned.


def place(policy: "Policy", program: Program, run_folder: str = "") -> FileRules:
    placer = _Placer()
    _add_system(placer)
    _add_python(placer)
    _add_sources(placer, policy, program)
    _add_programs(placer, policy)
    for key, access in (("expose-ro", "read"), ("expose-rw", "write")):
        for rule in policy.rules_for(key):
            placer.grant(rule.value, access, rule=rule)
    # A policy that is absent today is still read by the next run.
    for path in (*policy.sources, policy.directory + "/.py-sandboxes"):
        placer.protect(path, "a policy file")
    for path in program.records:
        placer.protect(path, "Pinfold's record of this run")
    if not any(is_within(grant.path, "/dev/shm") for grant in placer.grants):
        placer.grants.append(Grant("/dev/shm", "write", "virtual", "private shared memory and semaphores"))
    if run_folder:
        placer.protect(run_folder, "Pinfold's run folder")
        placer.grant(run_folder, "read", "Pinfold's run folder")
        for name in ("tmp", "shm", "reports"):
            placer.grant(f"{run_folder}/{name}", "write", "the private temporary directory")
    ignores = policy.rules_for("ignore")
    return FileRules(placer.grants, ignores, placer.protected, placer.links, policy.directory, policy.learning)


class _Placer:
    def __init__(self) -> None:
        self.grants: list[Grant] = []
        self.protected: dict[str, str] = {}
        self.links: dict[str, str] = {}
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


def _add_system(placer: _Placer) -> None:
    for access, table in (("read", system.READABLE), ("write", system.WRITABLE)):
        for purpose, paths in table.items():
            for path in paths.split():
                placer.grant(path, access, purpose)
    # Loaded into the next launcher before it confines anything.
    for path in (*system.READABLE["shared libraries"].split(), "/etc/ld.so.preload"):
        placer.protect(path, "shared libraries")
    for descriptor in range(3):
        if os.isatty(descriptor):
            try:
                placer.grant(os.ttyname(descriptor), "write", "the terminal")
            except OSError:  # A terminal from another mount namespace has no name here.
                continue


def _add_python(placer: _Placer) -> None:
    def install(path: str, purpose: str) -> None:
        placer.grant(path, "read", purpose)
        placer.protect(path, purpose)

    install(sys.executable, "the interpreter")
    standard_library = os.path.dirname(os.__file__)
    install(standard_library, "the standard library")
    placer.grant(standard_library + "/sitecustomize.py", "read", "the standard library")
    for prefix in dict.fromkeys((sys.prefix, sys.base_prefix, sys.base_exec_prefix)):
        is_own = os.access(prefix + "/pyvenv.cfg", os.F_OK) or os.access(prefix + "/conda-meta", os.F_OK)
        for name in system.BELOW_PREFIX + (system.BELOW_OWN_PREFIX if is_own else ()):
            install(f"{prefix}/{name}", "the interpreter")
        placer.protect(prefix + "/bin", "the interpreter")
    for folder in site.getsitepackages():
        install(folder, "installed packages")
    if site.ENABLE_USER_SITE:
        install(site.getusersitepackages(), "installed packages")
        placer.protect(site.getuserbase() + "/bin", "installed packages")
    install(PACKAGE, "Pinfold")


def _add_sources(placer: _Placer, policy: "Policy", program: Program) -> None:
    installed = [grant.path for grant in placer.grants]

    def local(roots: "Sequence[str]") -> list[str]:
        folders = dict.fromkeys(placer.resolve(root or ".") for root in roots if os.path.isdir(root or "."))
        return [folder for folder in folders if not any(is_within(folder, place) for place in installed)]

    editable = local(sys.path if sys.flags.safe_path else sys.path[1:])
    for root in editable:
        # The next launcher imports from here. In a project that is its own import root, only start-up hooks are fixed.
        if not is_within(policy.directory, root):
            placer.protect(root, "an editable install")
        for name in ("sitecustomize", "usercustomize"):
            for suffix in ("", ".py", ".pyc", ".so", ".abi3.so", *_extension_tag()):
                placer.protected[f"{root}/{name}{suffix}"] = "Python's start-up hooks"
    for path in program.sources:
        placer.grant(path, "read", "the program")
    named = [*program.modules, *(rule.value for rule in policy.rules_for("python-import"))]
    named = [module for module in named if module != "@stdlib"]
    if named:
        from pinfold._host import sources

        for path, is_folder in sources.find([*local(program.import_roots), *editable], named):
            # A link named like a source must not open what it points to.
            if is_folder or (placer.resolve(path).endswith(sources.SUFFIXES) and os.path.isfile(path)):
                placer.grant(path, "list" if is_folder else "read", "sources of allowed modules")


def _extension_tag() -> list[str]:
    import _imp

    return _imp.extension_suffixes()[:1]


def _add_programs(placer: _Placer, policy: "Policy") -> None:
    rules = policy.rules_for("exec")
    if not rules and not policy.allows_system_programs:
        return
    from pinfold._host import programs

    for rule in rules:
        for path in programs.find(rule.value):
            # As for sources: the grant must not make a linked data file readable.
            if os.access(path, os.X_OK) or not os.path.exists(path) or not os.path.islink(path):
                for needed in (path, *programs.interpreters(path)):
                    placer.grant(needed, "exec", rule=rule)
    if not rules:
        for path in (*system.PROGRAM_FOLDERS, *system.PROGRAM_HELPERS, sys.prefix + "/bin", sys.executable):
            placer.grant(path, "exec", "the system's programs")
    for link in ("/bin", "/sbin"):
        placer.resolve(link)
    placer.grant(system.PROGRAM_DATA, "read", "data of allowed programs")

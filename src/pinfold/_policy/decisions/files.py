"""What the file rules say about one path. `file_operations` puts these answers together for whole operations.

Every path here is absolute, with its links resolved. `pinfold._facts` does that I/O; nothing in this module does any.
"""

from pinfold._errors import Denial
from pinfold._policy.rule import Rule, matches, names_matched, portable_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any


ANY_RUN_DIRECTORY = "/pinfold-*"


class Purpose:
    """Why a path is granted without a rule, or protected. Any text will do, but code tells these from the others."""

    PROGRAM = "the program"
    MODULE_SOURCES = "sources of allowed modules"
    EDITABLE_INSTALL = "an editable install, or a directory on PYTHONPATH"
    COMMAND = "the command"
    COMMAND_LIBRARIES = "the command's libraries"
    COMMAND_PACKAGES = "the command's packages"
    INTERPRETER = "the interpreter"
    STANDARD_LIBRARY = "the standard library"
    INSTALLED_PACKAGES = "installed packages"
    PINFOLD = "Pinfold"
    RUN_DIRECTORY = "Pinfold's run directory"
    PACKAGES_SOCKET = "the socket on which isolated packages are asked for"

    OF_COMMAND = (COMMAND, COMMAND_LIBRARIES, COMMAND_PACKAGES)
    OF_PYTHON = (INTERPRETER, STANDARD_LIBRARY, INSTALLED_PACKAGES)


def lineage(path: str) -> list[str]:
    """The path and each directory above it, deepest first."""
    found = []
    while len(path) > 1:
        found.append(path)
        path = path.rpartition("/")[0]
    found.append("/")
    return found


def is_within(path: str, directory: str) -> bool:
    return path == directory or directory == "/" or path.startswith(directory + "/")


class Grant:
    """A right on a path and all below it, given by a rule or always (then `purpose` says what for).

    `access` is "read", "write", "exec" or "list"; "list" alone covers one directory and nothing below it.
    `kind` is what stood there at the start: "directory", "file", "special" or "missing"; or "virtual" for /dev/shm,
    which stands for a directory of the sandbox's own.
    """

    __slots__ = ("access", "kind", "path", "purpose", "rule")

    def __init__(self, path: str, access: str, kind: str, purpose: str = "", rule: Rule | None = None) -> None:
        self.path = path
        self.access = access
        self.kind = kind
        self.purpose = purpose
        self.rule = rule


class FileRules:
    def __init__(
        self,
        grants: "Iterable[Grant]",
        ignores: "Iterable[Rule]",
        protected: dict[str, str],
        links: dict[str, str],
        directory: str,
        learning: bool = False,
        home: str = "",
        foldable: "Iterable[tuple[str, str]]" = (),
        pinned: "Iterable[str]" = (),
    ) -> None:
        """`protected` maps what no rule makes writable to the reason; `links` are those that lead to a grant.

        `pinned` are the paths that other sandboxes of the same run are granted.
        """
        self.grants = tuple(grants)
        self.ignores = tuple(ignores)
        self.has_ignores = bool(self.ignores)
        self.protected = protected
        self.links = links
        self.directory = directory
        self.learning = learning
        self.home = home
        self.foldable = list(foldable)  # For suggestions only: see `suggestions.foldable_directories`.
        self.pinned = list(pinned)
        self.exposed: dict[str, Grant] = {}
        self._always: dict[str, Grant] = {}
        self._programs: dict[str, Grant] = {}
        self._listable: set[str] = set()
        for grant in self.grants:
            if grant.access == "list":
                self._listable.add(grant.path)
                continue
            if grant.access == "exec":
                self._programs[grant.path] = grant
            table = self.exposed if grant.rule and grant.access != "exec" else self._always
            if grant.access == "write" or grant.path not in table:
                table[grant.path] = grant

    @property
    def granted_paths(self) -> list[str]:
        """No link may come to stand at one of these, or on the way there."""
        return [*(grant.path for grant in self.grants), *self.pinned]

    def granted_as(self, *purposes: str) -> list[str]:
        return [grant.path for grant in self.grants if grant.purpose in purposes]

    @property
    def own_sources(self) -> list[str]:
        """The script, and the source files of the local modules that it may import."""
        purposes = Purpose.PROGRAM, Purpose.MODULE_SOURCES
        return [grant.path for grant in self.grants if grant.purpose in purposes and grant.access == "read"]

    @property
    def editable_installs(self) -> list[str]:
        return [path for path, purpose in self.protected.items() if purpose == Purpose.EDITABLE_INSTALL]

    def grant_for(self, path: str) -> Grant | None:
        """The grant that says most about a path: a writable one, else what is always granted, else a rule."""
        always, exposed = _deepest(self._always, path), _deepest(self.exposed, path)
        if exposed and exposed.access == "write" and not (always and always.access == "write"):
            return exposed
        return always or exposed

    def is_always_granted(self, path: str, write: bool = False) -> bool:
        grant = _deepest(self._always, path)
        if grant is None:
            return not write and path in self._listable
        return not write or grant.access == "write"

    def is_hidden(self, path: str) -> bool:
        return self.has_ignores and self._hidden_by(path) is not None and not _deepest(self._always, path)

    def is_wholly_writable(self, directory: str) -> bool:
        """Whether every name below a directory may be written and removed, so that none needs a closer look."""
        if self.deny_write(directory) or (self.has_ignores and not self.is_always_granted(directory, write=True)):
            return False
        marked = (*self.protected, *(grant.path for grant in self.exposed.values() if grant.access != "write"))
        return not any(is_within(path, directory) for path in marked)

    def deny_read(self, path: str) -> Denial | None:
        if _deepest(self._always, path):
            return None
        return self._deny_hidden("read", path) or self._deny_unexposed("read", path, "expose-ro")

    def deny_list(self, path: str) -> Denial | None:
        return None if path in self._listable else self.deny_read(path)

    def deny_write(self, path: str) -> Denial | None:
        for place in lineage(path):
            always = self._always.get(place)
            if always and always.access == "write":
                return None
            if reason := self.protected.get(place) or self.as_run_directory(place):
                return Denial("write", path, f"always read-only: {reason}")
        denial = self._deny_hidden("write", path) or self._deny_unexposed("write", path, "expose-rw")
        if denial or self.learning:
            return denial
        grant = _deepest(self.exposed, path)
        if grant and grant.rule and grant.access != "write":
            return _by_rule("write", path, "read-only", grant.rule, self._suggest("expose-rw", path))
        return None

    def deny_change(self, path: str) -> Denial | None:
        """Removing, replacing or chmod. That /dev/null may be written to does not allow these."""
        if path in self._always and self._always[path].access == "write":
            return Denial("write", path, "what is always granted cannot itself be changed")
        return self.deny_write(path)

    def deny_mkdir(self, path: str) -> Denial | None:
        """As `deny_write`, but the directories that lead to a writable path may be made too."""
        denial = self.deny_write(path)
        if denial and any(grant.access == "write" and is_within(grant.path, path) for grant in self.exposed.values()):
            return denial if any(is_within(path, place) for place in self.protected) else None
        return denial

    def deny_move(self, path: str) -> Denial | None:
        """Moving a directory would carry what is read-only below it out from under its rule."""
        denial = self.deny_change(path)
        if denial:
            return denial
        for place, reason in self.protected.items():
            if is_within(place, path):
                return Denial("write", path, f"it holds what is always read-only: {reason}")
        for grant in self.exposed.values():
            if grant.rule and grant.access != "write" and is_within(grant.path, path) and not self.learning:
                suggestion = self._suggest("expose-rw", grant.path)
                return _by_rule("write", path, "it holds what is read-only", grant.rule, suggestion)
        return None

    def deny_redirect(self, path: str) -> Denial | None:
        """Whether a link may come to stand at `path`. The next run's grant would follow it."""
        if any(is_within(place, path) for place in (*self.protected, *self.granted_paths)):
            return Denial("write", path, "a link here would turn a path of the policy to another place")
        return None

    def deny_exec(self, path: str) -> Denial | None:
        if _deepest(self._programs, path) or self.learning:
            return self._deny_hidden("exec", path)
        directory, _, name = path.rpartition("/")
        plain = directory in ("/usr/bin", "/bin") and name.replace("-", "_").isidentifier()
        suggestion = f"exec={name}" if plain else self._suggest("exec", path)
        return Denial("exec", path, "no exec rule names this program", suggestion)

    def deny_socket(self, path: str) -> Denial | None:
        """A writable tree is not enough: a socket inside it hands over the rights of whoever serves it."""
        grant = self.exposed.get(path)
        if self.protected.get(path) == Purpose.PACKAGES_SOCKET:
            return None
        if self.learning or (grant and grant.access == "write"):
            return self._deny_hidden("connect", path)
        reason = "a Unix socket needs expose-rw on its own path"
        return Denial("connect", path, reason, self._suggest("expose-rw", path))

    def as_run_directory(self, path: str) -> str | None:
        """Those of other runs come and go, so `protected` has one entry for all in a directory."""
        directory, _, suffix = path.rpartition("/pinfold-")
        is_one = len(suffix) == 12 and not suffix.strip("0123456789abcdef")
        return self.protected.get(directory + ANY_RUN_DIRECTORY) if is_one else None

    def _deny_unexposed(self, action: str, path: str, key: str) -> Denial | None:
        if self.learning or _deepest(self.exposed, path):
            return None
        reason = "no rule makes it writable" if action == "write" else "no rule exposes it"
        return Denial(action, path, reason, self._suggest(key, path))

    def _deny_hidden(self, action: str, path: str) -> Denial | None:
        rule = self._hidden_by(path) if self.has_ignores else None
        if rule is None or _deepest(self._always, path):
            return None
        return _by_rule(action, path, "hidden", rule, advice="; to allow it, remove or narrow that rule")

    def _hidden_by(self, path: str) -> Rule | None:
        for root in lineage(path):
            # While learning nothing is exposed yet, so the project directory stands in.
            if root in self.exposed or (self.learning and root in (self.directory, path)):
                below = path[len(root) :].strip("/").split("/")
                names = [root.rpartition("/")[2], *below]
                for rule in self.ignores:
                    pattern = rule.value.rstrip("/")
                    if "/" not in pattern:
                        for name in names:
                            if name and matches(pattern, name):
                                return rule
                        continue
                    parts = [part for part in pattern.split("/") if part not in ("", ".")]
                    # As well as at each exposed path, a pattern starts where any other path of a policy does.
                    start = "/" if pattern[0] == "/" else self.directory
                    if pattern[1:3] == ":/" and _leads(parts, path.split("/")):  # From a drive, on Windows.
                        return rule
                    if _leads(parts, below) or (
                        is_within(path, start) and _leads(parts, path[len(start) :].strip("/").split("/"))
                    ):
                        return rule
        return None

    def portable(self, path: str) -> str:
        return portable_path(path, self.directory, self.home)

    def _suggest(self, key: str, path: str) -> str:
        return f"{key}={self.portable(path)}"

    def to_data(self, rules: "Iterable[Rule]") -> "tuple[Any, ...]":
        """As builtins. Rules are stored as positions in `rules`, which `from_data` must be given again."""
        position = {id(rule): index for index, rule in enumerate(rules)}
        grants = [(g.path, g.access, g.kind, g.purpose, position[id(g.rule)] if g.rule else -1) for g in self.grants]
        ignores = [position[id(rule)] for rule in self.ignores]
        settings = self.directory, self.learning, self.home
        return grants, ignores, self.protected, self.links, *settings, self.foldable, self.pinned

    @classmethod
    def from_data(cls, data: "tuple[Any, ...]", rules: "Iterable[Rule]") -> "FileRules":
        grants, ignores, *rest = data
        known = list(rules)
        return cls(
            [Grant(path, access, kind, why, known[at] if at >= 0 else None) for path, access, kind, why, at in grants],
            [known[at] for at in ignores],
            *rest,
        )


def _deepest(table: dict[str, Grant], path: str) -> Grant | None:
    while path:
        if path in table:
            return table[path]
        path = path.rpartition("/")[0]
    return table.get("/")


def _leads(parts: list[str], names: list[str]) -> bool:
    """Whether the pattern's parts match the first names. The one name of an empty path matches nothing."""
    return bool(names_matched(parts, names if names[0] else []))


def _by_rule(action: str, path: str, state: str, rule: Rule, suggestion: str = "", advice: str = "") -> Denial:
    reason = f"{state} by '{rule.text}' ({rule.origin}){advice}"
    return Denial(action, path, reason, suggestion, rule.text, rule.origin)

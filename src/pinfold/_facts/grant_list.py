"""The grants, protected paths and links of one run, while they are being gathered."""

import os
import stat

from pinfold._facts.links import follow, own_link, trace
from pinfold._policy.decisions.files import Grant, is_within, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from collections.abc import Set as AbstractSet

    from pinfold._policy import Rule

_KINDS = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}


class GrantList:
    def __init__(self) -> None:
        self.grants: list[Grant] = []
        self.protected: dict[str, str] = {}
        self.links: dict[str, str] = {}
        self.installed: list[str] = []
        self.exposed: dict[str, str] = {}
        self.pinned: list[str] = []  # What the other sandboxes of the run are granted,
        self.writable_by_others: set[str] = set()  # and what they can write.
        self._protected_in_every_run: AbstractSet[str] = self.protected.keys()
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

    def end_of_common_part(self) -> None:
        """What is protected from here on depends on the target and on its files, so an earlier run could write it."""
        self._protected_in_every_run = set(self.protected)

    def is_writable(self, path: str) -> bool:
        """Whether some run under this policy could have written it."""
        places = lineage(path)
        is_exposed = any(self.exposed.get(place) == "write" or place in self.writable_by_others for place in places)
        return is_exposed and self._protected_in_every_run.isdisjoint(places)

    def is_exposed(self, path: str) -> bool:
        return not self.exposed.keys().isdisjoint(lineage(path))

    def is_installed(self, path: str) -> bool:
        return any(is_within(path, place) for place in self.installed)

    def may_be_planted(self, path: str) -> bool:
        """Whether it leads out of the exposed paths through a link that an earlier run could have made."""
        if "write" not in self.exposed.values() and not self.writable_by_others:
            return False
        end, links = trace(path)
        return not end or (any(map(self.is_writable, links)) and not self.is_exposed(end))

    def outside_installation(self, roots: "Sequence[str]") -> list[str]:
        directories = dict.fromkeys(self.resolve(root or ".") for root in roots)
        return [directory for directory in directories if not self.is_installed(directory)]

"""What exists in a sandbox's mount namespace. Nothing here does I/O.

The namespace holds the granted paths, and empty directories that lead to them. It only hides: what may be read or
written in it is still decided by Landlock and the supervisor.

A program takes a hidden path for a missing one, and goes on to a wrong result without a word. So under `auto` the
trees near the program exist in full, as they do without namespaces, and opening something there is a plain refusal.
"""

from pinfold._os.plan import may_get_new_inode
from pinfold._policy.decisions.files import FileRules, is_within, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.providers.host_facts import HostFacts

_STANDARD_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


class Bind:
    def __init__(self, source: str, target: str, is_directory: bool, is_writable: bool) -> None:
        self.source = source
        self.target = target
        self.is_directory = is_directory
        self.is_writable = is_writable


class MountLayout:
    def __init__(self, files: FileRules, host: "HostFacts", *, shows_nearby: bool, shows_all: bool = False) -> None:
        """Mounts cannot be added later. So in a run that asks, `shows_all` takes every path to be near."""
        self.shows_nearby = shows_nearby
        near = ["/"] if shows_all else host.nearby
        nearby = [path for path in near if not is_within(path, "/proc")] if shows_nearby else []
        # A read-only mount would answer `access` and a refused write otherwise than the host does.
        is_directory, writable = dict.fromkeys(nearby, True), set(nearby)
        if host.has_terminals:  # For the names of the program's own. Landlock lets none of them be opened or listed.
            is_directory["/dev/pts"] = True
        listable = {grant.path for grant in files.grants if grant.access == "list"}
        directories = {host.working_directory}
        for grant in files.grants:
            if grant.kind == "virtual" or is_within(grant.path, "/proc"):
                continue
            if grant.access == "list" and (grant.path.rpartition("/")[0] or "/") not in listable:
                directories.add(grant.path)  # An import root shows only the modules that are granted.
                continue
            path = host.existing_parents[grant.path] if may_get_new_inode(grant) else grant.path
            is_directory[path] = grant.kind == "directory" or path != grant.path or path in listable
            if grant.access == "write":
                writable.update(lineage(path))

        def is_covered(path: str) -> bool:
            return any(place in is_directory for place in lineage(path)[1:])

        outermost = [path for path in sorted(is_directory) if not is_covered(path)]
        self.binds = [Bind(path, path, is_directory[path], path in writable) for path in outermost]
        if any(grant.kind == "virtual" for grant in files.grants):
            self.binds.append(Bind(host.run_directory + "/shm", "/dev/shm", True, True))
        self.links = {path: target for path, target in (_STANDARD_LINKS | files.links).items() if not is_covered(path)}
        self.empty_directories = sorted(p for p in directories if p not in is_directory and not is_covered(p))
        self.shown = [*(bind.target for bind in self.binds), "/proc"]

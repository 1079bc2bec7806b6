"""Chooses the paths to expose: single files where there are few, a folder where there are many."""

import os
import re
from collections.abc import Callable, Iterator

from pinfold._facts.local_modules import SUFFIXES
from pinfold._learn.observations import Access, Observations
from pinfold._policy.decisions.files import FileRules, is_within, lineage
from pinfold._policy.review.risks import is_broad, looks_secret

MANY = 5
MANY_IN_PROJECT = 20  # The project's own folder also holds its sources, its history and often its secrets.

# Dates, counters and hashes: the next run will use another name.
_GENERATED = re.compile(r"\d{5}|\d\d[-_:.]\d\d[-_:.]\d\d|(?=[a-f]*\d)[0-9a-f]{12}")
# A process number, or the letters of `mkstemp` and `tempfile`.
_MAY_BE_RANDOM = re.compile(r"\d|[a-z][A-Z]|[A-Z]{2}[a-z]|tmp\w{6}|(^|[-_.])[a-z_]{8}(\.|$)")
_SIDE_FILES = ("-journal", "-wal", "-shm", ".lock", ".tmp", ".temp", ".part", ".new", ".bak", "~")
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
# Libraries read their limits here, in a folder whose name changes with each login or container.
_CONTROL_GROUPS = "/sys/fs/cgroup"

Paths = dict[str, Access]


def source_of(path: str) -> str | None:
    """Cached bytecode stands for its source, which the next run may have to read instead."""
    folder, name = os.path.split(path)
    if name == "__pycache__":
        return None
    if os.path.basename(folder) != "__pycache__":
        return path
    source = f"{os.path.dirname(folder)}/{name.partition('.')[0]}.py"
    return source if os.path.exists(source) else None


def files_read(seen: Observations, files: FileRules, ending: str | tuple[str, ...] = "") -> Paths:
    """The files that were read and that these rules would refuse."""
    found: Paths = {}
    for path, access in seen.made("read").items():
        if path.startswith("/") and path.endswith(ending) and (source := source_of(path)) and files.deny_read(source):
            if seen.has_kernel or os.path.isfile(source):
                found.setdefault(source, access)
    return found


class PathChooser:
    """`files` are the rules so far. `unmet` collects needs that only too wide a rule could meet."""

    def __init__(self, seen: Observations, files: FileRules, is_runs_own: Callable[[str], bool]) -> None:
        self._seen = seen
        self._files = files
        self._is_runs_own = is_runs_own
        self._read_only = [path for path, grant in files.exposed.items() if grant.access == "read"]
        self.unmet: dict[str, tuple[str, Access]] = {}

    def choose(self) -> tuple[Paths, Paths]:
        """The paths for expose-ro, and those for expose-rw."""
        writable = self._folded(self._stable(self._written()), writing=True)
        reads = self._folded(_outside(self._readable(), writable), writing=False)
        for path, access in self._seen.made("socket").items():
            if path.startswith("/") and not self._is_runs_own(path) and self._files.deny_socket(path):
                if path not in self._seen.made("write") and not is_broad(path, self._files.home):
                    writable[path] = access
        if "/dev/ptmx" in writable:  # The other end lies among the user's own terminals.
            self.unmet["/dev/pts"] = "opened a pseudo-terminal in", writable["/dev/ptmx"]
        return reads, writable

    def _written(self) -> Paths:
        opened = FileRules(self._files.grants, (), self._files.protected, {}, self._files.directory, learning=True)
        found = {}
        for path, access in self._seen.made("write").items():
            deny = self._files.deny_mkdir if set(access.details) == {"mkdir"} else self._files.deny_write
            if path.startswith("/") and source_of(path) == path and not self._is_runs_own(path):
                # Without the kernel's word, a path whose folder does not exist was a failed attempt.
                if deny(path) and not opened.deny_write(path) and (self._seen.has_kernel or _could_exist(path)):
                    found[path] = access
        return found

    def _stable(self, written: Paths) -> Paths:
        """The paths that the next run will write too: a name made up on the spot gives way to its folder."""
        found: Paths = {}
        parents = {folder for path in written for folder in lineage(path)[1:]}
        # Such as pytest's cache. It is built under another name only once, which is no reason to open the project.
        moved_in = any(
            os.path.dirname(path) == self._files.directory
            and "mkdir" not in access.python_details
            and os.path.isdir(path)
            for path, access in written.items()
        )
        # A rule that named a link would grant its target.
        links = {path for path, access in written.items() if "link" in access.details or os.path.islink(path)}
        scratch = links | {path for path in written if _is_scratch(path, written)}
        for path, access in written.items():
            folder = os.path.dirname(path)
            if not scratch.isdisjoint(lineage(path)[1:]) or (is_broad(path, self._files.home) and path in parents):
                continue  # The folder above speaks for it, or it only leads to a writable path and may be made anyway.
            in_project = folder == self._files.directory
            if path in scratch and in_project and moved_in and "mkdir" in access.details:
                continue
            is_dated = "remove" not in access.details and _GENERATED.search(os.path.basename(path))
            if path in scratch or (is_dated and not in_project):
                if self._may_stand_for(folder, writing=True):
                    path = folder
                elif path in scratch:
                    self.unmet.setdefault(
                        folder, (f"made {'links' if path in links else 'temporary files'} in", access)
                    )
                    if path in links:
                        continue
            if is_broad(path, self._files.home):
                self.unmet.setdefault(path, ("changed", access))
            else:
                found.setdefault(path, access)
        return found

    def _readable(self) -> Paths:
        found = files_read(self._seen, self._files)
        source_folders = {folder for path in found for folder in _searched_for(path)}
        synced = {os.path.dirname(path) for path in self._seen.made("write")}
        for path, access in self._seen.made("list").items():
            if not path.startswith("/") or source_of(path) != path or not self._files.deny_list(path):
                continue
            # The import system lists each folder on sys.path, and needs only those in which it finds something.
            if set(access.python_details) == {"import"} and path not in source_folders:
                continue
            # SQLite opens the folder of a database only to flush it, and carries on if it cannot.
            if access.details == ("as a file",) and path in synced and access.program.startswith("python"):
                continue
            if self._seen.has_kernel or os.path.isdir(path):
                found[path] = access
        for path in list(found):
            other_process = re.match(r"/proc/\d+(/|$)", path)
            if self._is_runs_own(path):
                del found[path]
            elif is_within(path, _CONTROL_GROUPS):
                found.setdefault(_CONTROL_GROUPS, found.pop(path))
            elif other_process or is_broad(path, self._files.home):
                self.unmet.setdefault("/proc" if other_process else path, ("listed or searched", found.pop(path)))
        return found

    def _may_stand_for(self, folder: str, *, writing: bool) -> bool:
        if is_broad(folder, self._files.home) or any(is_within(folder, place) for place in _KERNEL_FOLDERS):
            return False
        if folder != self._files.directory and is_within(self._files.directory, folder):
            return False
        # The user's own read-only rule stays in force.
        return not (writing and any(is_within(path, folder) for path in self._read_only))

    def _folded(self, paths: Paths, *, writing: bool) -> Paths:
        """From the deepest folder upwards, put each folder in the place of its paths if there are many."""
        levels: dict[int, dict[str, Paths]] = {}
        for path, access in _outermost(paths).items():
            folder = os.path.dirname(path)
            levels.setdefault(folder.count("/"), {}).setdefault(folder, {})[path] = access
        result: Paths = {}
        for depth in range(max(levels, default=0), 0, -1):
            for folder, below in levels.get(depth, {}).items():
                if self._may_stand_for(folder, writing=writing) and self._is_worth_folding(folder, below, writing):
                    below = {folder: next(iter(below.values()))}
                above = (
                    levels.setdefault(depth - 1, {}).setdefault(os.path.dirname(folder), {}) if depth > 1 else result
                )
                above.update(below)
        return dict(sorted(result.items()))

    def _is_worth_folding(self, folder: str, below: Paths, writing: bool) -> bool:
        if len(below) < 2:
            return False
        try:
            untouched = [name for name in os.listdir(folder) if f"{folder}/{name}" not in below]
        except OSError:
            untouched = []
        if folder == self._files.directory:
            return len(below) >= MANY_IN_PROJECT and not writing and not any(map(looks_secret, untouched))
        if looks_secret(os.path.basename(folder)) or any(map(looks_secret, untouched)):
            return len(below) >= 10 * MANY_IN_PROJECT
        # A folder that holds nothing but this run's output is its output folder.
        return len(below) >= MANY or (writing and not set(untouched) - {".gitkeep", ".gitignore"})


def _could_exist(path: str) -> bool:
    return os.path.isdir(os.path.dirname(path))


def _is_scratch(path: str, written: Paths) -> bool:
    """Made under a name chosen on the spot, and gone again. A lock or a database's journal keeps its name."""
    access = written[path]
    if os.path.lexists(path) or {"create", "mkdir"}.isdisjoint(access.details):
        return False
    if any(path.removesuffix(end) in written for end in _SIDE_FILES if path.endswith(end)):
        return False
    return access.place.endswith("tempfile") or _MAY_BE_RANDOM.search(os.path.basename(path)) is not None


def _searched_for(path: str) -> Iterator[str]:
    """The folders that the import system may have to list in order to find this file."""
    folder = os.path.dirname(path)
    if folder.endswith((".dist-info", ".egg-info")):
        yield os.path.dirname(folder)
    for above in lineage(folder) if path.endswith(SUFFIXES) else ():
        yield above
        if not os.path.basename(above).isidentifier():
            break


def _outside(paths: Paths, covering: Paths) -> Paths:
    return {path: access for path, access in paths.items() if covering.keys().isdisjoint(lineage(path))}


def _outermost(paths: Paths) -> Paths:
    return {path: access for path, access in paths.items() if paths.keys().isdisjoint(lineage(path)[1:])}

"""Chooses the paths to expose, from the files that a run used.

One run shows one set of names, and the rules must fit the next run too without granting much more. So the written
paths go through two steps, and those that were only read through the second:

1. A name that the next run will not use again, such as a temporary or a dated one, gives way to its directory.
2. From the deepest directory upwards, a directory takes the place of its files if there are many.

Neither step ever arrives at a directory such as `~` or `/tmp`. A need that only such a rule could meet is reported.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator

from pinfold._facts.local_modules import SUFFIXES, is_bytecode_cache
from pinfold._learn import probes
from pinfold._learn.next_run import refusal, refuses_write
from pinfold._learn.observations import Access, Observations
from pinfold._policy.decisions import Rules
from pinfold._policy.decisions.file_operations import ConnectUnix, Open
from pinfold._policy.decisions.files import is_within, lineage
from pinfold._policy.decisions.suggestions import (
    CONTROL_GROUPS,
    MANY,
    PLACEHOLDERS,
    is_broad,
    is_dated,
    looks_secret,
    may_stand_for_its_files,
)

MANY_IN_PROJECT = 20  # The project's own directory also holds its sources, its history and often its secrets.

# A process number, or the letters of `mkstemp` and `tempfile`.
_MAY_BE_RANDOM = re.compile(r"\d|[a-z][A-Z]|[A-Z]{2}[a-z]|tmp\w{6}|(^|[-_.])[a-z_]{8}(\.|$)")
_NAME_AND_VERSION = re.compile(r"[a-z][a-z0-9_]*-\d{1,3}(\.\d{1,3})+")  # The staging directory of a source release.
_SIDE_FILES = ("-journal", "-wal", "-shm", ".lock", ".tmp", ".temp", ".part", ".new", ".bak", "~")

Paths = dict[str, Access]


def main_file_of(path: str) -> str:
    """The file that a journal, a lock or a draft belongs to. Any other file is its own."""
    return next((path.removesuffix(end) for end in _SIDE_FILES if path.endswith(end)), path)


def refused_reads(seen: Observations, rules: Rules, ending: str | tuple[str, ...] = "") -> Paths:
    """The files that were read, and that these rules would refuse."""
    found: Paths = {}
    for path, access in seen.made("read").items():
        source = _source_of(path) if path.startswith("/") and path.endswith(ending) else None
        if source and refusal(rules, Open(source)) and (seen.has_kernel or os.path.isfile(source)):
            found.setdefault(source, access)
    return found


class PathChooser:
    """`unmet` collects the needs that only too wide a rule could meet: for each path, what was done and by whom."""

    def __init__(
        self, seen: Observations, this_run: Rules, next_run: Rules, is_in_run_directory: Callable[[str], bool]
    ) -> None:
        self._seen = seen
        self._this_run = this_run
        self._next_run = next_run
        self._project, self._home = next_run.files.directory, next_run.files.home
        self._is_in_run_directory = is_in_run_directory
        self._read_only = [rule.value for rule in next_run.policy.rules_for("expose-ro")]
        self.unmet: dict[str, tuple[str, Access]] = {}

    def choose(self) -> tuple[Paths, Paths]:
        """The paths for expose-ro, and those for expose-rw."""
        written = self._written()
        writable = self._folded(self._with_lasting_names(written), writing=True)
        # What the run made and took away again is never worth a rule for reading alone.
        gone = {path: access for path, access in written.items() if _is_gone_again(path, access)}
        readable = self._folded(_outside(self._read_or_listed(), writable | gone), writing=False)
        for path, access in self._seen.made("socket").items():
            if self._may_be_granted(path) and path not in self._seen.made("write") and not is_broad(path, self._home):
                if refusal(self._next_run, ConnectUnix(path)) and not refusal(self._this_run, ConnectUnix(path)):
                    writable[path] = access
        return readable, writable

    def _may_be_granted(self, path: str) -> bool:
        return path.startswith("/") and not self._is_in_run_directory(path)

    def _written(self) -> Paths:
        found = {}
        for path, access in self._seen.made("write").items():
            # numba tries out `__pycache__` with a file that has no name, even when it has nothing to add.
            is_for_bytecode = is_bytecode_cache(path) and not (os.path.isdir(path) and "" in access.details)
            if not self._may_be_granted(path) or is_for_bytecode:
                continue
            # Without the kernel's word, a path whose directory does not exist was a failed attempt.
            if self._seen.has_kernel or os.path.isdir(os.path.dirname(path)):
                if refuses_write(self._next_run, path, access) and not refuses_write(self._this_run, path, access):
                    found[path] = access
        return found

    def _with_lasting_names(self, written: Paths) -> Paths:
        """The paths that the next run will write too: a name made up on the spot gives way to its directory."""
        found: Paths = {}
        is_dated_shape = functools.cache(is_dated)  # It is slow, and a run may write thousands of numbered files.
        parents = {directory for path in written for directory in lineage(path)[1:]}
        # A rule that named a link would grant its target.
        links = {path for path, access in written.items() if "link" in access.details or os.path.islink(path)}
        temporary = links | {path for path in written if _is_temporary(path, written)}
        for path, access in written.items():
            directory = os.path.dirname(path)
            if not temporary.isdisjoint(lineage(path)[1:]) or (is_broad(path, self._home) and path in parents):
                continue  # The directory above speaks for it, or it only leads to a writable path and may be made.
            in_project = directory == self._project
            if path in temporary and in_project and _has_become_a_cache(path, written):
                continue  # That happens only once, which is no reason to open the project.
            stem, _, ending = path.rpartition(".")
            is_rotated = ending.isdecimal() and stem in written
            will_differ = is_rotated or ("remove" not in access.details and is_dated_shape(_shape_of(path)))
            if path in temporary or (will_differ and not in_project) or directory.endswith("/__pycache__"):
                if self._may_stand_for(directory, writing=True):
                    path = directory
                elif path in temporary:
                    made = "links" if path in links else "temporary files"
                    self.unmet.setdefault(directory, (f"made {made} in", access))
                    if path in links:
                        continue
            if is_broad(path, self._home):
                self.unmet.setdefault(path, ("changed", access))
            else:
                found.setdefault(path, access)
        return found

    def _read_or_listed(self) -> Paths:
        found = refused_reads(self._seen, self._next_run)
        listed = self._seen.made("list")
        modules = [path for path, access in found.items() if access.may_be_import]
        needed_for_imports = {directory for path in modules for directory in _searched_for(path, listed)}
        written_to = {os.path.dirname(path) for path in self._seen.made("write")}
        for path, access in listed.items():
            if not path.startswith("/") or is_bytecode_cache(path) or not refusal(self._next_run, Open(path)):
                continue
            # The import system lists each directory on sys.path, and needs only those in which it finds something.
            if self._seen.is_listed_for_imports(path) and path not in needed_for_imports:
                continue
            # SQLite opens the directory of a database only to flush it, and carries on if it cannot.
            if access.details == ("as a file",) and path in written_to and access.is_by_python:
                continue
            if self._seen.has_kernel or os.path.isdir(path):
                found[path] = access
        for path in list(found):
            is_of_a_process = re.match(r"/proc/\d+(/|$)", path)
            if self._is_in_run_directory(path):
                del found[path]
            elif is_within(path, CONTROL_GROUPS):  # A group's name changes with each login or container.
                found.setdefault(CONTROL_GROUPS, found.pop(path))
            elif is_of_a_process or is_broad(path, self._home):
                access = found.pop(path)
                if not probes.is_routine("read", path, access.who):
                    self.unmet.setdefault("/proc" if is_of_a_process else path, ("listed or searched", access))
        return found

    def _may_stand_for(self, directory: str, *, writing: bool) -> bool:
        if not may_stand_for_its_files(directory, self._next_run.files):
            return False
        # The user's own read-only rule stays in force.
        return not (writing and any(is_within(path, directory) for path in self._read_only))

    def _folded(self, paths: Paths, *, writing: bool) -> Paths:
        """From the deepest directory upwards, put each directory in the place of its paths if there are many."""
        levels: dict[int, dict[str, Paths]] = {}
        for path, access in _outermost(paths).items():
            directory = os.path.dirname(path)
            levels.setdefault(directory.count("/"), {}).setdefault(directory, {})[path] = access
        result: Paths = {}
        for depth in range(max(levels, default=0), 0, -1):
            for directory, below in levels.get(depth, {}).items():
                if self._is_worth_folding(directory, below, writing):
                    below = {directory: next(iter(below.values()))}
                parent = os.path.dirname(directory)
                (levels.setdefault(depth - 1, {}).setdefault(parent, {}) if depth > 1 else result).update(below)
        return dict(sorted(result.items()))

    def _is_worth_folding(self, directory: str, below: Paths, writing: bool) -> bool:
        if len(below) < 2 or not self._may_stand_for(directory, writing=writing):
            return False
        try:
            untouched = [name for name in os.listdir(directory) if f"{directory}/{name}" not in below]
        except OSError:
            untouched = []
        if directory == self._project:
            return len(below) >= MANY_IN_PROJECT and not writing and not any(map(looks_secret, untouched))
        if looks_secret(os.path.basename(directory)) or any(map(looks_secret, untouched)):
            return len(below) >= 10 * MANY_IN_PROJECT
        # A directory that holds nothing but this run's output is its output directory.
        return len(below) >= MANY or (writing and set(untouched).issubset(PLACEHOLDERS))


def _source_of(path: str) -> str | None:
    """Cached bytecode stands for its source, which the next run may have to read instead."""
    if not is_bytecode_cache(path):
        return path
    cache, name = os.path.split(path)
    source = f"{os.path.dirname(cache)}/{name.partition('.')[0]}.py"
    return source if os.path.exists(source) else None


def _shape_of(path: str) -> str:
    return re.sub("[1-9]", "0", os.path.basename(path))


def _is_gone_again(path: str, access: Access) -> bool:
    return not {"create", "mkdir"}.isdisjoint(access.details) and not os.path.lexists(path)


def _is_temporary(path: str, written: Paths) -> bool:
    """Made under a name chosen on the spot, and gone again. A lock or a database's journal keeps its name."""
    access, name, main_file = written[path], os.path.basename(path), main_file_of(path)
    if not _is_gone_again(path, access) or (main_file != path and main_file in written):
        return False
    if access.place.endswith("tempfile"):
        return True
    return _MAY_BE_RANDOM.search(name) is not None and not _NAME_AND_VERSION.fullmatch(name)


def _has_become_a_cache(path: str, written: Paths) -> bool:
    """Whether the directory was built under this name, marked as a cache, and moved into place, as pytest does."""
    tag = written.get(f"{path}/CACHEDIR.TAG")
    return tag is not None and "remove" not in tag.details


def _searched_for(path: str, listed: Paths) -> Iterator[str]:
    """The directories that the import system had to list in order to find this file, if it was the one to find it."""
    directory, name = os.path.split(path)
    if directory.endswith((".dist-info", ".egg-info")):
        yield os.path.dirname(directory)
    was_searched = name.startswith("__init__.") or (directory in listed and "import" in listed[directory].details)
    for above in lineage(directory) if was_searched and name.endswith(SUFFIXES) else ():
        yield above
        if not os.path.basename(above).isidentifier():
            break


def _outside(paths: Paths, covering: Paths) -> Paths:
    return {path: access for path, access in paths.items() if covering.keys().isdisjoint(lineage(path))}


def _outermost(paths: Paths) -> Paths:
    return {path: access for path, access in paths.items() if paths.keys().isdisjoint(lineage(path)[1:])}

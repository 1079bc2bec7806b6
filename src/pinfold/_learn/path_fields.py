"""Writes a resolved path as the field of a rule, so that the rule still holds in the next run.

Two things may differ by then. A link may lead elsewhere, as that of a Kubernetes Secret does after each update, so a
path is written through the links that the program took. And the run may start in another directory. A relative name
then leads to another file, and so does a rule that begins with `./`. An absolute name leads to the same file, and so
does a rule that begins with `${POLICY_DIR}`. Both survive a move of the whole project.
"""

import os
import re
from collections.abc import Iterable

from pinfold._facts.links import home, resolve
from pinfold._learn.observations import Access, Observations
from pinfold._learn.paths import main_file_of
from pinfold._policy import portable_path, quote
from pinfold._policy.decisions.files import is_within, lineage
from pinfold._policy.decisions.suggestions import is_broad

# Kubernetes keeps a volume's files in such a directory, makes a new one for each update, and links to them from above.
_VOLUME_VERSION = re.compile(r"/\.\.\d{4}(_\d\d){5}\.\d+(?=/|$)")


class PathFields:
    def __init__(self, seen: Observations, directory: str, policy_file: str) -> None:
        """`directory` is the one in which the run started."""
        self._directory = directory
        self._policy_file = policy_file
        # These four also cover the directories above each path, since a rule may name one of those.
        self._named_relatively: set[str] = set()
        self._named_relatively_by_python: set[str] = set()
        self._named_absolutely: set[str] = set()
        self._names_with_links: dict[str, str] = {}
        # After a `chdir` to an absolute path, relative names no longer depend on where the run started.
        self._entered_absolutely: set[str] = set()
        self._has_python_left_the_start = False
        self._links_in_project = _links_out_of(directory)
        for action in ("read", "list", "write", "socket", "exec", "look"):
            for path, access in seen.attempted(action).items():
                for given in access.spellings:
                    self._note(path, given, access)

    def field(self, path: str, writable: Iterable[str] = ()) -> str:
        """A link below one of the `writable` paths is not named: that would make it read-only for the program."""
        name = self._through_links(path)
        if name != path and any(is_within(name, other) for other in writable if other != path):
            name = path
        if resolve(os.path.dirname(self._policy_file)) == self._directory and not self._stays_in_place(path):
            return portable_path(name, self._directory, home())
        return from_any_directory(name, self._directory, self._policy_file)

    def _note(self, path: str, given: str, access: Access) -> None:
        name = os.path.normpath(os.path.join(self._directory, given))
        if name != path and resolve(name) != path:
            return  # It was relative to another directory, or its link has changed since.
        is_absolute = given.startswith("/")
        (self._named_absolutely if is_absolute else self._named_relatively).update(lineage(path))
        if is_absolute and "chdir" in access.details:
            self._entered_absolutely.add(path)
            self._has_python_left_the_start |= "chdir" in access.python_details and path == self._directory
        if not is_absolute and access.python_details:
            self._named_relatively_by_python.update(lineage(path))
        if name.startswith(("/proc/", "/dev/")):
            return  # These links differ for each process.
        for above, its_name in zip(lineage(path), lineage(name), strict=False):
            if above == its_name or above in self._names_with_links or resolve(its_name) != above:
                break
            self._names_with_links[above] = its_name

    def _through_links(self, path: str) -> str:
        if _VOLUME_VERSION.search(path):
            return _VOLUME_VERSION.sub("", path)
        if path in self._names_with_links:
            return self._names_with_links[path]
        # The program may have resolved the link by itself. The link's name moves with the project.
        links = self._links_in_project.items()
        return next((link + path[len(end) :] for link, end in links if is_within(path, end)), path)

    def _stays_in_place(self, path: str) -> bool:
        """Whether the program would use this very path if it were started in another directory."""
        if self._has_python_left_the_start:
            return True
        # A child's `chdir` says nothing about the names that its parent uses.
        has_child_left = self._directory in self._entered_absolutely
        relative = self._named_relatively_by_python if has_child_left else self._named_relatively
        # SQLite makes the name of a database absolute, and derives that of the journal from it.
        if not relative.isdisjoint((path, main_file_of(path))):
            return False
        return path in self._named_absolutely or not self._entered_absolutely.isdisjoint(lineage(path))


def from_any_directory(name: str, directory: str, policy_file: str) -> str:
    """A field that leads to `name` wherever the next run starts. This run started in `directory`."""
    named_directory = os.path.dirname(policy_file)
    policy_directory = resolve(named_directory)
    project = policy_directory
    if not is_within(name, project) and is_within(name, directory):
        project = os.path.commonpath([policy_directory, directory])
    is_nearer_home = is_within(name, home() or "\0") and is_within(home(), project)
    relative = os.path.relpath(name, policy_directory)
    # The parser takes `..` by the letter, which leads elsewhere if the policy's directory is named through a link.
    leads_there = resolve(os.path.normpath(f"{named_directory}/{relative}")) == resolve(name)
    if not is_within(name, project) or is_broad(project, "") or is_nearer_home or not leads_there:
        return portable_path(name, "", home())
    return quote("." if relative == "." else f"./{relative}").replace(".", "${POLICY_DIR}", 1)


def _links_out_of(directory: str) -> dict[str, str]:
    try:
        with os.scandir(directory) as entries:
            links = {entry.path: resolve(entry.path) for entry in entries if entry.is_symlink()}
    except OSError:
        return {}
    return {link: end for link, end in links.items() if not is_within(end, directory) and not is_within(directory, end)}

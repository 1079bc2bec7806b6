"""Fetches the facts about files and modules that a decision needs, in the same way for every layer."""

import errno
import os
import stat
import sys

from pinfold._facts.links import trace
from pinfold._policy.decisions import Fact
from pinfold._policy.decisions import file_operations as files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# Taken before the Python layer wraps them to leave hidden names out.
_lstat, _scandir = os.lstat, os.scandir


def about_files(fact: Fact) -> object:
    if isinstance(fact, files.KindOf):
        return kind_of(fact.path)
    if isinstance(fact, files.NamesBelow):
        return _names_below(fact.path)
    if isinstance(fact, files.ResolvesTo):
        return trace(fact.path)
    raise TypeError(f"{fact!r} is for the caller to answer")


def kind_of(path: str) -> str:
    try:
        mode = _lstat(path).st_mode
    except OSError as error:
        return files.UNKNOWN if error.errno == errno.EACCES else files.MISSING
    return files.LINK if stat.S_ISLNK(mode) else files.DIRECTORY if stat.S_ISDIR(mode) else files.FILE


def is_installed(top: str, import_roots: "Iterable[str]" = ()) -> bool:
    """Whether `import TOP` gives a module in site-packages. A module in one of the roots would come before it."""
    if any(os.path.exists(f"{root}/{top}{end}") for root in import_roots for end in (".py", "/__init__.py")):
        return False
    homes = [os.path.join(entry, "") for entry in sys.path if str(entry).endswith(("site-packages", "dist-packages"))]
    places = places_of_module(top)
    return bool(places) and all(place.startswith(tuple(homes)) for place in places)


def places_of_module(top: str) -> list[str]:
    """The file that `import TOP` gives, or the directories of a namespace package. None of the module's code runs."""
    spec = getattr(sys.modules.get(top), "__spec__", None)
    for finder in sys.meta_path or ():
        spec = spec or (finder.find_spec(top, None) if hasattr(finder, "find_spec") else None)
    if spec is None:
        return []
    return [*map(os.path.normpath, [spec.origin] if spec.origin else spec.submodule_search_locations or [top])]


def _names_below(top: str) -> list[str] | None:
    names: list[str] = []
    pending = [""]
    try:
        while pending:
            directory = pending.pop()
            with _scandir(top + directory) as entries:
                for entry in entries:
                    names.append(f"{directory}/{entry.name}")
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(names[-1])
                    if len(names) > files.MAX_NAMES_BELOW:
                        return None
    except OSError:
        return None
    return names

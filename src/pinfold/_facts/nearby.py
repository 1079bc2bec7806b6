"""The directories near a program, which exist in full for it under `os-sandbox=auto`."""

import os

from pinfold._facts.system_paths import PROGRAM_FOLDERS
from pinfold._policy.decisions.files import FileRules, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy import Policy

_IMPORT_ROOT = "an editable install"
_PROGRAMS_OWN = ("the program", "sources of allowed modules")


def nearby_directories(policy: "Policy", files: FileRules, working_directory: str) -> list[str]:
    """The working directory, those of the policy and of the program's sources, and those that hold an exposed path."""
    paths = [*policy.sources[:1], *files.exposed]
    paths += [grant.rule.value for grant in files.exposed.values() if grant.rule]  # As written, before any link.
    paths += [grant.path for grant in files.grants if grant.purpose in _PROGRAMS_OWN and grant.access == "read"]
    parents = {existing_directory(parent) for parent in set(map(os.path.dirname, paths))}
    # Otherwise a local module that no rule names would pass for one that is not installed.
    parents |= {
        path for path, reason in files.protected.items() if reason.startswith(_IMPORT_ROOT) and os.path.isdir(path)
    }
    if any(grant.purpose == "the command" for grant in files.grants):  # Else a shell says "command not found".
        parents.update(filter(os.path.isdir, PROGRAM_FOLDERS))
    return sorted({working_directory, *map(os.path.realpath, parents)})


def existing_directory(path: str) -> str:
    """The path if it is a directory, else the nearest one above it."""
    return next((place for place in lineage(path) if os.path.isdir(place)), "/")

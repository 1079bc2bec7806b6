"""The directories near a program, which exist in full for it under `os-sandbox=auto`."""

import os

from pinfold._facts.system_paths import PROGRAM_DIRECTORIES
from pinfold._policy.decisions.files import FileRules, Purpose, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy import Policy


def nearby_directories(policy: "Policy", files: FileRules, working_directory: str) -> list[str]:
    """The working directory, those of the policy and of the program's sources, and those that hold an exposed path."""
    paths = [*policy.sources[:1], *files.exposed, *files.own_sources]
    paths += [grant.rule.value for grant in files.exposed.values() if grant.rule]  # As written, before any link.
    parents = {existing_directory(parent) for parent in set(map(os.path.dirname, paths))}
    # Otherwise a local module that no rule names would pass for one that is not installed.
    parents.update(filter(os.path.isdir, files.editable_installs))
    if files.granted_as(Purpose.COMMAND):  # Else a shell says "command not found".
        parents.update(filter(os.path.isdir, PROGRAM_DIRECTORIES))
    return sorted({working_directory, *map(os.path.realpath, parents)})


def existing_directory(path: str) -> str:
    """The path if it is a directory, else the nearest one above it."""
    return next((place for place in lineage(path) if os.path.isdir(place)), "/")

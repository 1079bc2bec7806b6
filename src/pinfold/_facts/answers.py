"""Fetches the facts about files that a decision needs, in the same way for every layer."""

import errno
import os
import stat

from pinfold._policy.decisions import Fact
from pinfold._policy.decisions import file_operations as files

# Taken before the Python layer wraps them to leave hidden names out.
_lstat, _scandir = os.lstat, os.scandir


def about_files(fact: Fact) -> object:
    if isinstance(fact, files.KindOf):
        return kind_of(fact.path)
    if isinstance(fact, files.NamesBelow):
        return _names_below(fact.path)
    raise TypeError(f"{fact!r} is for the caller to answer")


def kind_of(path: str) -> str:
    try:
        mode = _lstat(path).st_mode
    except OSError as error:
        return files.UNKNOWN if error.errno == errno.EACCES else files.MISSING
    return files.LINK if stat.S_ISLNK(mode) else files.DIRECTORY if stat.S_ISDIR(mode) else files.FILE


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

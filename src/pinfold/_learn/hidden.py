"""Finds what exists, and was or will be hidden from the program. To the program it is simply absent."""

import os
import sys
from collections.abc import Iterator

from pinfold._facts.links import home
from pinfold._facts.nearby import nearby_directories
from pinfold._learn.next_run import refusal
from pinfold._learn.observations import Access, Observations
from pinfold._policy.decisions import Rules
from pinfold._policy.decisions.file_operations import Stat
from pinfold._policy.decisions.files import is_within
from pinfold._policy.decisions.suggestions import is_broad

_SYSTEM_TREES = ("/bin", "/dev", "/etc", "/lib", "/sbin", "/sys", "/usr")


def by_ignore_rules(seen: Observations, this_run: Rules) -> Iterator[tuple[str, str, str]]:
    """Each path that the run asked for, or that one of its listings left out, with the rule and who asked."""
    if not this_run.policy.rules_for("ignore"):
        return
    asked = {path: access.who for path, access in (seen.attempted("look") | seen.attempted("hidden")).items()}
    for directory, access in seen.made("list").items():
        try:
            names = [] if seen.is_listed_for_imports(directory) else sorted(os.listdir(directory))
        except OSError:
            continue
        for name in names:
            asked.setdefault(os.path.join(directory, name), access.who)
    for path, who in asked.items():
        refused = refusal(this_run, Stat(path)) if path.startswith("/") else None
        if refused and refused.is_hidden and not refused.fails_anyway:
            yield path, refused.denial.rule, who


def by_mount_namespace(seen: Observations, next_run: Rules, *, shows_nearby: bool) -> Iterator[tuple[str, Access]]:
    """Each path that the run only looked at, and that the next run's mount namespace will lack."""
    files = next_run.files
    nearby = nearby_directories(next_run.policy, files, files.directory)
    granted = [grant.path for grant in files.grants if grant.access != "list"]
    in_namespace = Rules(next_run.policy, files, [*granted, *(nearby if shows_nearby else ()), "/proc"])
    listable = {grant.path for grant in files.grants}
    for path, access in seen.made("look").items():
        refused = refusal(in_namespace, Stat(path)) if path.startswith("/") and path not in listable else None
        if refused and not refused.is_hidden and not refused.fails_anyway:
            is_programs_own = bool(access.python_details)
            if is_programs_own or any(is_within(path, tree) for tree in nearby) or not _is_routine_look(path):
                yield path, access


def _is_routine_look(path: str) -> bool:
    """Libraries and programs try many places for settings and tools. What they then use gets a rule of its own."""
    if is_broad(path, home()) or (home() and path.startswith(home() + "/.")):
        return True
    return any(is_within(path, tree) for tree in (*_SYSTEM_TREES, sys.prefix, sys.base_prefix))

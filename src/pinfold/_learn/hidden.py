"""Finds what exists, and was or will be hidden from the program. To the program it is simply absent."""

import os
from collections.abc import Iterator

from pinfold._learn.next_run import refusal
from pinfold._learn.observations import Access, Observations
from pinfold._policy.decisions import Rules
from pinfold._policy.decisions.file_operations import Stat
from pinfold._policy.decisions.files import is_within


def by_ignore_rules(seen: Observations, this_run: Rules) -> Iterator[tuple[str, str, str]]:
    """Each path that the run asked for, or that one of its listings left out, with the rule and who asked."""
    if not this_run.policy.rules_for("ignore"):
        return
    asked = {path: access.who for path, access in (seen.attempted("look") | seen.attempted("hidden")).items()}
    for directory, access in seen.made("list").items():
        try:
            names = [] if access.is_only_for_imports else sorted(os.listdir(directory))
        except OSError:
            continue
        for name in names:
            asked.setdefault(os.path.join(directory, name), access.who)
    for path, who in asked.items():
        refused = refusal(this_run, Stat(path)) if path.startswith("/") else None
        if refused and refused.is_hidden and not refused.fails_anyway:
            yield path, refused.denial.rule, who


def by_mount_namespace(seen: Observations, next_run: Rules) -> Iterator[tuple[str, Access]]:
    """Each path that the run only looked at, and that the next run's mount namespace will lack."""
    for path, access in seen.made("look").items():
        refused = refusal(next_run, Stat(path)) if path.startswith("/") and not is_within(path, "/proc") else None
        if refused and not refused.is_hidden and not refused.fails_anyway:
            yield path, access

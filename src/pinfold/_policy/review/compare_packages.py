"""The rights that isolated packages have under one policy and lack under another."""

from collections.abc import Callable, Iterator

from pinfold._policy.decisions.files import FileRules
from pinfold._policy.isolation import package_policy, rule_for_module
from pinfold._policy.policy import Policy
from pinfold._policy.review.compare import Change, gains


def all_gains(old: Policy, new: Policy, files_of: Callable[[Policy], FileRules]) -> Iterator[tuple[str, Change]]:
    """Each right with the package that gains it, or with "" for the program."""
    yield from (("", change) for change in gains(old, new, files_of(old), files_of(new)))
    for rule in old.rules_for("isolate"):
        for module in rule.parsed[0]:
            if not rule_for_module(new, module):
                yield module, ("isolation", "run without a sandbox of its own, with its importer's rights", rule)
    for rule in new.rules_for("isolate"):
        formers = {module: rule_for_module(old, module) for module in rule.parsed[0]}
        groups = dict.fromkeys(formers.values())
        for former in groups:
            names = ", ".join(module for module in formers if formers[module] == former)
            if former and (others := [module for module in formers if formers[module] != former]):
                yield names, ("isolation", f"share a sandbox with {', '.join(others)}", rule)
            # A module that was not isolated had the program's rights.
            before = package_policy(old, former) if former else old
            for inner, change in all_gains(before, package_policy(new, rule), files_of):
                yield f"{inner} in {names}" if inner else names, change

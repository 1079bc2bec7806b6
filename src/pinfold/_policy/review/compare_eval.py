"""What evaluated source may do under one policy and not under another."""

import itertools
from collections.abc import Iterable, Iterator

from pinfold._policy.language.eval_rules import CHOICES, LISTS, PARTLY_OPEN, EvalRules, profiles
from pinfold._policy.policy import Policy
from pinfold._policy.rule import Rule


def eval_gains(old: Policy, new: Policy) -> Iterator[tuple[str, str, Rule | None]]:
    # A named profile that has lost its last key can no longer be used. The unnamed one gets the defaults.
    usable = profiles(new) | (profiles(old) & {""})
    old_grants, old_denials, old_limits = eval_rights(old, profiles(old))
    new_grants, new_denials, new_limits = eval_rights(new, usable)
    for key, lines in itertools.groupby(sorted(new_grants - old_grants), lambda line: line.partition("=")[0]):
        yield "eval", f"{key}={', '.join(line.partition('=')[2] for line in lines)}", None
    for line in sorted(old_denials - new_denials):
        if line.partition("=")[0].partition(":")[2] in usable:
            yield "eval", f"use what {line} closes", None
    for key, limit in new_limits.items():
        if limit > old_limits.get(key, limit):  # A new profile has shown up among the grants.
            yield "eval", f"go past {key}={old_limits[key]:.12g}", new.rule_for(*key.split(":"))


def eval_rights(
    policy: Policy, profile_names: Iterable[str]
) -> tuple[frozenset[str], frozenset[str], dict[str, float]]:
    """Return the grants, the DENY rules and the limits of these profiles, with presets and groups spelled out.

    A policy is wider if it has a new grant, lacks a DENY, or has a larger limit.
    """
    grants: set[str] = set()
    denials: set[str] = set()
    limits: dict[str, float] = {}
    for profile in profile_names:
        rules = EvalRules(policy, profile)
        for key in LISTS:
            names = {name for name in rules.allowed[key] if not rules.forbidding(key, name)}
            if key == "eval-import":  # All of a module is more than the preset's part, and includes it.
                parts = {f"{name} (what only computes)" for name in names & PARTLY_OPEN}
                names = parts | {name for name in names if not rules.opens_partly(name)}
            grants.update(rules.line(key, name) for name in names)
            denials.update(rules.line(key, f"DENY:{name}") for name in rules.denied[key])
        for key, choice in (("eval-namespace", rules.namespace), ("eval-isolation", rules.isolation)):
            grants.update(rules.line(key, each) for each in CHOICES[key][: CHOICES[key].index(choice) + 1])
        limits.update({rules.line(key, "")[:-1]: number for key, number in rules.limits.items()})
    return frozenset(grants), frozenset(denials), limits

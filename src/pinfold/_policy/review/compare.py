"""The rights that one policy has and another lacks.

Where the answer depends on something unknown, such as what a name will resolve to, the right counts as gained: a gate
on pull requests may ask once too often, but must never stay silent.
"""

import sys
from collections.abc import Iterator
from typing import Any

from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions.files import FileRules, is_within
from pinfold._policy.decisions.http import HttpRules
from pinfold._policy.language import call_table
from pinfold._policy.language.keys import NUMBERS
from pinfold._policy.policy import Policy
from pinfold._policy.review.compare_eval import eval_gains
from pinfold._policy.review.compare_http import http_gains
from pinfold._policy.review.compare_network import network_gains
from pinfold._policy.review.risks import looks_like_socket
from pinfold._policy.rule import Rule, is_pattern, matches

# What kind of right, the right in words, and the rule that gives it or used to withhold it.
Change = tuple[str, str, Rule | None]
_MODULE_GROUPS = {"*": "any module", "@stdlib": "the standard library", "@installed": "any installed package"}


def gains(old: Policy, new: Policy, old_files: FileRules, new_files: FileRules) -> list[Change]:
    """What `new` allows and `old` does not. Swap the arguments for what is lost."""
    changes = [
        *_file_gains(_exposed_only(old_files), _exposed_only(new_files)),
        *(("network", right, rule) for right, rule in network_gains(HttpRules(old).network, HttpRules(new).network)),
        *http_gains(old, new),
        *_variable_gains(old, new),
        *_import_gains(old, new),
        *_call_gains(old, new),
        *_indirect_call_gains(old, new),
        *_program_gains(old, new, old_files, new_files),
        *_setting_gains(old, new),
        *eval_gains(old, new),
    ]
    return list({change[:2]: change for change in changes}.values())


def _covers(wide: str, narrow: str) -> bool:
    """True only if the first pattern matches every name that the second does."""
    if wide == narrow or not is_pattern(narrow):
        return wide == narrow or matches(wide, narrow)
    # The wildcards of `narrow` can then only be taken up by the stars of `wide`.
    return wide == "*" or ("?" not in wide and "[" not in wide + narrow and matches(wide, narrow))


def _exposed_only(files: FileRules) -> FileRules:
    """Without this host's own grants and protections, which the policy will not find on the next host."""
    return FileRules(files.exposed.values(), files.ignores, {}, {}, files.directory, home=files.home)


def _file_gains(old: FileRules, new: FileRules) -> Iterator[Change]:
    for path in sorted({*old.exposed, *new.exposed}):
        shown = new.portable(path)
        grant = new.grant_for(path)
        if grant is None:
            continue
        if old.deny_write(path) and not new.deny_write(path):
            yield "files", f"{'read and write' if old.deny_read(path) else 'write'} {shown}", grant.rule
        elif old.deny_read(path) and not new.deny_read(path):
            yield "files", f"read {shown}", grant.rule
        elif old.deny_socket(path) and not new.deny_socket(path):
            if grant.kind == "special" or (grant.kind == "missing" and looks_like_socket(path)):
                yield "files", f"connect to the socket {shown}", grant.rule
    for rule in old.ignores if new.exposed else ():
        if not _still_hidden(rule.value, old, new):
            yield "files", f"access to files that match {rule.value}", rule


def _still_hidden(pattern: str, old: FileRules, new: FileRules) -> bool:
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    kept = [rule.value for rule in new.ignores]
    if any("/" not in other and _covers(other, part) for other in kept for part in parts if part != "**"):
        return True
    if pattern not in kept:
        return False
    # A pattern with a slash starts at each exposed path, so it moves when they do.
    for root in old.exposed.keys() - new.exposed.keys() if "/" in pattern else ():
        for path in new.exposed:
            below = path[len(root) :].strip("/").split("/")[0]
            if is_within(root, path) or (is_within(path, root) and matches(parts[0], below)):
                return False
    return True


def _generic(template: Any, name: str) -> object:
    """A template, with references to the variable's own name made alike."""
    if template is None:
        return None
    return tuple(
        part if isinstance(part, str) else (None if part[0] == name else part[0], _generic(part[1], name))
        for part in template
    )


def _overlap(first: str, second: str) -> bool:
    """Whether some name matches both patterns, each of which has a star."""
    heads = sorted((first.partition("*")[0], second.partition("*")[0]), key=len)
    tails = sorted((first.rpartition("*")[2], second.rpartition("*")[2]), key=len)
    return heads[1].startswith(heads[0]) and tails[1].endswith(tails[0])


def _variable_gains(old: Policy, new: Policy) -> Iterator[Change]:
    def source(rule: Rule) -> object:
        return _generic(rule.parsed, rule.value)

    def is_removed(pattern: str) -> bool:
        return any(_covers(rule.value, pattern) for rule in new.rules_for("unenv"))

    named = [rule.value for policy in (old, new) for key in ("env", "unenv") for rule in policy.rules_for(key)]
    for name in dict.fromkeys(name for name in named if "*" not in name and not new.deny_env(name)):
        before = [] if old.deny_env(name) else [rule for rule in old.env_rules(name) if rule.key == "env"]
        for rule in (rule for rule in new.env_rules(name) if rule.key == "env"):
            # A pattern sets only names that the host has, which matters unless the value is the host's own.
            same = [other for other in before if source(other) == source(rule)]
            if not any(other.value == name or rule.value != name or source(rule) == ((None, None),) for other in same):
                yield "variables", f"{'another value of' if before else 'read'} {name}", rule

    old_patterns = [rule for rule in old.rules_for("env") if "*" in rule.value]
    old_meanings = {rule.meaning for rule in old_patterns}
    new_meanings = {rule.meaning for rule in new.rules_for("env")}
    for rule in new.rules_for("env"):
        if "*" not in rule.value or is_removed(rule.value):
            continue
        rivals = [
            other for other in old_patterns if _overlap(other.value, rule.value) and source(other) != source(rule)
        ]
        if rule.meaning not in old_meanings and (rivals or not any(_covers(o.value, rule.value) for o in old_patterns)):
            yield "variables", f"read {rule.value}", rule
            continue
        lifted = [other for other in rivals if other.meaning not in new_meanings]
        lifted += [
            other for other in old.rules_for("unenv") if "*" in other.value and _overlap(other.value, rule.value)
        ]
        yield from (("variables", f"read {other.value}", other) for other in lifted if not is_removed(other.value))


def _import_gains(old: Policy, new: Policy) -> Iterator[Change]:
    for rule in new.rules_for("python-import"):
        modules = sys.stdlib_module_names if rule.value == "@stdlib" else [rule.value]
        # What is installed differs from host to host, so a named module is a gain even beside @installed.
        if any(map(old.deny_import, modules)):
            yield "imports", f"import {_MODULE_GROUPS.get(rule.value, rule.value)}", rule


def _call_gains(old: Policy, new: Policy) -> Iterator[Change]:
    for category in call_table.CATEGORIES:
        members = {name for name in call_table.names() if call_table.category_of(name) == category}
        gained = {name for name in members if old.deny_call(name) and not new.deny_call(name)}
        if gained == members:
            yield "calls", f"call every {category} function", new.call_rule(category)
            continue
        if len(gained & call_table.PROGRAM_STARTERS) > 5:
            gained -= call_table.PROGRAM_STARTERS
            yield "calls", "call functions that start programs", new.call_rule(category) or new.rule_for("exec")
        for name in sorted(gained):
            yield "calls", f"call {name}", new.call_rule(name) or old.call_rule(name)


def _indirect_call_gains(old: Policy, new: Policy) -> Iterator[Change]:
    """Some calls go through without a rule of their own, unless a DENY stops them."""
    allows_any = not all(map(new.deny_call, call_table.names()))
    has_eval_keys = any(rule.key.startswith("eval-") for rule in new.rules)
    for name in filter(new.deny_call, call_table.names()):
        before, after = old.call_rule(name), new.call_rule(name)
        if before is None or not before.value.startswith("DENY:"):
            continue
        if call_table.category_of(name) == "dynamic-code":
            if has_eval_keys and after is None:
                yield "calls", f"call {name}, within the eval keys", before
        # A grant covers what its function calls for itself. Only a DENY of the very function holds against that.
        elif allows_any and before.value == f"DENY:{name}" and not (after and after.value == before.value):
            yield "calls", f"reach {name} through an allowed call", before


def _program_gains(old: Policy, new: Policy, old_files: FileRules, new_files: FileRules) -> Iterator[Change]:
    if new.allows_system_programs and not old.allows_system_programs:
        yield "programs", "start any of the system's programs", None
    known = {rule.value for rule in old.rules_for("exec")}
    for rule in new.rules_for("exec"):
        paths = [grant.path for grant in new_files.grants if grant.rule == rule]
        if rule.value not in known and (not paths or any(map(old_files.deny_exec, paths))):
            yield "programs", f"start {rule.text.partition('=')[2]}", rule


def _setting_gains(old: Policy, new: Policy) -> Iterator[Change]:
    for key in (key for key in NUMBERS if key.startswith("limit-")):
        before, after = old.rule_for(key), new.rule_for(key)
        if before and (after is None or after.parsed > before.parsed):
            yield "limits", f"go past {before.text}", after or before
    if capabilities_of(new).strength < capabilities_of(old).strength:
        right = f"run under {new.provider}, which confines less than {old.provider}"
        yield "sandbox", right, new.rule_for("os-sandbox") or old.rule_for("os-sandbox")
    if old.python_layer and not new.python_layer:
        yield "sandbox", "run without the Python layer", new.rule_for("py-sandbox")
    if old.locked and not new.locked:
        yield "sandbox", "learn, and add rules from the command line or from code", old.rule_for("learn")
    if new.learn_file and not old.learn_file:
        yield "sandbox", "learn on every run, with almost everything allowed", new.rule_for("learn")

"""The requests and the secrets that one policy allows and another does not. In doubt, a right counts as gained."""

from collections.abc import Iterator

from pinfold._policy import addresses
from pinfold._policy.decisions.http import HttpRule, HttpRules
from pinfold._policy.language.http_rules import Origin, format_origin
from pinfold._policy.policy import Policy
from pinfold._policy.rule import Rule


def http_gains(old_policy: Policy, new_policy: Policy) -> Iterator[tuple[str, str, Rule | None]]:
    old, new = HttpRules(old_policy), HttpRules(new_policy)
    for origin in dict.fromkeys([*old.by_origin, *new.by_origin]):
        before, after = old.by_origin.get(origin, []), new.by_origin.get(origin, [])
        granting = [rule for rule in after if rule.allows]
        was_open, is_open = _is_open(old, origin), not granting and _may_connect(new, origin)
        for rule in () if was_open else granting:
            if not any(other.allows and _includes(other, rule) for other in before):
                yield "http", f"send {in_words(rule)}", rule.rule
        limit = next((rule.rule for rule in before if rule.allows), None)
        if is_open and limit:
            yield "http", f"send any request to {format_origin(origin)}", limit
        for rule in before if granting or is_open else ():
            if not rule.allows and not any(not other.allows and _includes(other, rule) for other in after):
                yield "http", f"send {in_words(rule)}", rule.rule
    known = {rule.value for rule in old_policy.rules_for("secret")}
    for secret in new_policy.rules_for("secret"):
        name = secret.parsed[0]
        was_readable = any(
            rule.key == "env" and rule.parsed == ((rule.value, None),) for rule in old_policy.env_rules(name)
        )
        if secret.value not in known and (old_policy.deny_env(name) or not was_readable):
            yield "secrets", f"use {name} in requests to {format_origin(secret.parsed[1:])}", secret


def in_words(rule: HttpRule) -> str:
    return f"{', '.join(rule.methods) or 'any request'} to {format_origin(rule.origin)}{rule.pattern}"


def _is_open(rules: HttpRules, origin: Origin) -> bool:
    """Whether it surely takes every request that no DENY rule matches."""
    if any(rule.allows for rule in rules.by_origin.get(origin, [])):
        return False
    is_beside_others = origin not in rules.by_origin and any(other[2] == origin[2] for other in rules.by_origin)
    _, host, port = origin
    named = (rule for rule in rules.network.rules if rule.host in (host, "*"))
    return not is_beside_others and any(rule.allows and rule.applies("OUT", "tcp", port) for rule in named)


def _may_connect(rules: HttpRules, origin: Origin) -> bool:
    """A name may resolve to any address, and an address may have any name."""
    _, host, port = origin
    is_name = addresses.parse_address(host) is None
    fitting = (
        rule for rule in rules.network.rules if rule.ranges or not is_name or rule in rules.network.with_name(host)
    )
    return any(rule.allows and rule.applies("OUT", "tcp", port) for rule in fitting)


def _includes(wide: HttpRule, narrow: HttpRule) -> bool:
    has_methods = not wide.methods or bool(narrow.methods and set(narrow.methods) <= set(wide.methods))
    is_prefix = wide.pattern.endswith("/*") and narrow.pattern.startswith(wide.pattern[:-1])
    return has_methods and (wide.pattern == narrow.pattern or is_prefix)

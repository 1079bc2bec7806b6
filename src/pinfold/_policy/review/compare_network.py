"""The network rights that one policy has and another lacks: what a new ALLOW adds, and what a dropped DENY frees.

Rules cut the addresses into stretches within which nothing changes, so one address stands for each stretch.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from pinfold._policy import addresses
from pinfold._policy.addresses import V6, Ranges, common, contains, format_ports, without
from pinfold._policy.decisions.network import NetRule, NetworkRules
from pinfold._policy.rule import Rule

_ANY_ADDRESS = ((0, 0), (V6, V6))


def network_gains(old: NetworkRules, new: NetworkRules) -> list[tuple[str, Rule | None]]:
    old_values, new_values = ({rule.rule.value for rule in side.rules} for side in (old, new))
    cutting = [rule for rule in old.rules if rule.allows] + [rule for rule in new.rules if not rule.allows]
    edges = _edges([addresses.PUBLIC, _ANY_ADDRESS, *(rule.ranges for rule in cutting)])
    found: list[tuple[str, Rule | None]] = []
    for rule in new.rules:
        if rule.allows and rule.rule.value not in old_values:
            found += ((right, rule.rule) for right in _added(rule, old, new, edges))
    for rule in old.rules:
        if not rule.allows and rule.rule.value not in new_values:
            found += ((right, rule.rule) for right in _freed(rule, new, edges))
    if not found:
        names = {rule.name.replace("*", "any-name") for rule in old.rules + new.rules if rule.name}
        for name in [*sorted(names), "any-name.invalid"]:
            if old.deny_lookup(name) and not new.deny_lookup(name):
                found.append((f"look up {name.replace('any-name.invalid', 'any name').replace('any-name', '*')}", None))
    return found


def _added(rule: NetRule, old: NetworkRules, new: NetworkRules, edges: list[int]) -> Iterator[str]:
    for direction, protocol in itertools.product(rule.directions, rule.protocols):
        names = [rule.name] if rule.name else []
        by_name = [other for other in old.with_name(rule.name) if other.allows and other.name == rule.name]
        wanted = without(rule.ports, _ports(by_name, direction, protocol))
        gained: Ranges = ()
        only_internal = True
        for number in _samples(_reach(rule, direction), edges) if wanted else ():
            closing = [other for other in new.with_address(number) + new.with_name(rule.name) if not other.allows]
            settled = _ports(old.candidates(direction, number, names)[1] + closing, direction, protocol)
            if open_ports := without(wanted, settled):
                gained = common(wanted, gained + open_ports)
                only_internal = only_internal and not contains(addresses.PUBLIC, number)
                if gained == wanted and not only_internal:
                    break
        if gained:
            where = " at an address that is not public" if only_internal and not rule.ranges else ""
            yield _describe(rule, direction, protocol, gained) + where


def _reach(rule: NetRule, direction: str) -> Ranges:
    """Every address that an ALLOW rule could turn out to grant."""
    if rule.name in addresses.METADATA_NAMES:
        return addresses.METADATA + addresses.EVERYTHING
    if rule.ranges:
        reach = rule.ranges
    else:
        reach = addresses.PUBLIC if rule.name.startswith("*.") else addresses.EVERYTHING
    if direction == "IN":
        return reach + tuple(span for span in addresses.EVERYTHING if contains(rule.ranges, span[0]))
    is_one_address = reach[0][0] == reach[-1][1]
    return reach if is_one_address else without(reach, addresses.METADATA)


def _freed(rule: NetRule, new: NetworkRules, edges: list[int]) -> Iterator[str]:
    denied = rule.ranges if rule.ranges and not rule.name else addresses.EVERYTHING
    for direction, protocol in itertools.product(rule.directions, rule.protocols):
        by_name = [other for other in new.with_name(rule.name) if not other.allows]
        lifted = without(rule.ports, _ports(by_name, direction, protocol))
        usable = _ports((other for other in new.rules if other.allows and _meet(other, rule)), direction, protocol)
        lifted = common(lifted, usable)
        closed = lifted
        for number in _samples(denied, edges):
            still = _ports((other for other in new.with_address(number) if not other.allows), direction, protocol)
            closed = common(closed, still)
            if not closed:
                break
        if gained := without(lifted, closed):
            yield _describe(rule, direction, protocol, gained)


def _meet(allow: NetRule, deny: NetRule) -> bool:
    """Whether the DENY rule could ever refuse something that the ALLOW rule grants."""
    if not allow.ranges or deny.name or _intersect(allow.ranges + deny.ranges, _ANY_ADDRESS):
        return True
    return _intersect(allow.ranges, deny.ranges + addresses.EMBEDDING)


def _intersect(first: Ranges, second: Ranges) -> bool:
    return any(low <= other_high and other_low <= high for low, high in first for other_low, other_high in second)


def _edges(all_ranges: Iterable[Ranges]) -> list[int]:
    return sorted({edge for ranges in all_ranges for first, last in ranges for edge in (first, last + 1)})


def _samples(ranges: Ranges, edges: list[int]) -> Iterator[int]:
    for first, last in ranges:
        yield first
        yield from edges[bisect_right(edges, first) : bisect_left(edges, last + 1)]


def _ports(rules: Iterable[NetRule], direction: str, protocol: str) -> Ranges:
    applying = (rule for rule in rules if direction in rule.directions and protocol in rule.protocols)
    return tuple(span for rule in applying for span in rule.ports)


def _describe(rule: NetRule, direction: str, protocol: str, ports: Ranges) -> str:
    verb = "connect to" if direction == "OUT" else "listen on"
    return f"{verb} {rule.host}, {protocol} port {format_ports(ports)}"

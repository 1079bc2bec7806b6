"""What the `http=` and `secret=` rules say about one request.

An origin with an ALLOW rule takes only the requests that such a rule matches. One with only DENY rules or a secret
takes what the `net` rules let through. Another host can share an origin's address, and so reach the gateway too. It
passes only if it could not be a second name for the same service.
"""

import re

from pinfold._errors import Denial
from pinfold._policy import addresses
from pinfold._policy.decisions import url_paths
from pinfold._policy.decisions.network import NetworkRules
from pinfold._policy.language.http_rules import METHODS, Origin, format_origin, is_loopback
from pinfold._policy.rule import Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from pinfold._policy.policy import Policy

_MEANINGFUL = re.compile(r'[|$"{}<\[\\]|(?<=/):|:(?=//)')  # In a rule, or refused there as a likely mistake.


class HttpRule:
    def __init__(self, rule: Rule) -> None:
        action, methods, scheme, host, port, pattern = rule.parsed
        self.rule = rule
        self.allows: bool = action == "ALLOW"
        self.methods: tuple[str, ...] = methods
        self.origin: Origin = scheme, host, port
        self.pattern: str = pattern
        self._paths = url_paths.PathPattern(pattern)

    def covers(self, method: str, path: tuple[str, str]) -> bool:
        if self.methods and method not in self.methods:
            return False
        return self._paths.allows(path) if self.allows else self._paths.denies(path)


class HttpRules:
    def __init__(self, policy: "Policy") -> None:
        self.learning = policy.learning
        self.by_origin: dict[Origin, list[HttpRule]] = {rule.parsed[1:]: [] for rule in policy.rules_for("secret")}
        for rule in map(HttpRule, policy.rules_for("http")):
            self.by_origin.setdefault(rule.origin, []).append(rule)
        # Without those that `http` rules imply, which only open the way to the gateway.
        self.network = NetworkRules([rule for rule in policy.rules if rule.key == "net"], learning=False)

    def judge(self, method: str, origin: Origin, path: str, address: str) -> Denial | Rule | None:
        """A denial, or the rule that allows the request. None if it passes only because the policy is learning.

        `path` has no dot segments and no query. `address` is where the request would be sent.
        """
        method, target = method.upper(), f"{method} {format_origin(origin)}{path}"
        readings = url_paths.readings(path)
        if readings is None:
            return Denial("http", target, "its path hides a dot segment, or is encoded many times over")
        rules = self.by_origin.get(origin, [])
        covering = [rule for rule in rules if rule.covers(method, readings)]
        for rule in covering:
            if not rule.allows:
                return rule.rule.refuse("http", target)
        if covering:
            return covering[0].rule
        suggestion = suggest(method, format_origin(origin) + readings[0])
        if origin not in self.by_origin:
            return self._judge_neighbour(origin, address, target, suggestion)
        if self.learning:
            return None
        if any(rule.allows for rule in rules):
            allowing = next(rule.rule for rule in rules if rule.allows)
            reason = f"no http rule covers it; this origin is limited by '{allowing.text}' ({allowing.origin})"
            return Denial("http", target, reason, suggestion)
        return self._net_rule(origin, address) or Denial("http", target, "no http rule covers it", suggestion)

    def _judge_neighbour(self, origin: Origin, address: str, target: str, suggestion: str) -> Denial | Rule | None:
        scheme, host, port = origin
        limited = [other for other, rules in self.by_origin.items() if rules and other[2] == port]
        granting = self._net_rule(origin, address)
        if not limited:
            return granting or (None if self.learning else Denial("http", target, "no rule covers it", suggestion))
        # The server's certificate then shows that it serves this name as well.
        is_distinct = scheme == "https" and addresses.parse_address(host) is None and not is_loopback(address)
        if is_distinct and self.learning:
            return None
        named = [rule for rule in self.network.with_name(host) if rule.allows and rule.applies("OUT", "tcp", port)]
        if is_distinct and granting and named:
            return named[0].rule
        owner = next((other for other in limited if other[1] in (host, address)), limited[0])
        reason = f"this address serves an origin with http rules, such as {format_origin(owner)}; use that name"
        return Denial("http", target, reason, suggestion if is_distinct else "")

    def _net_rule(self, origin: Origin, address: str) -> Rule | None:
        number = addresses.parse_address(address) or 0
        deciding = self.network.deciding_rule("OUT", "tcp", number, origin[2], [origin[1]])
        return deciding.rule if deciding and deciding.allows else None


def suggest(method: str, url: str) -> str:
    return f"http={rule_field([method], url)}" if method in METHODS and method != "*" else ""


def rule_field(methods: "Iterable[str]", url: str) -> str:
    """A URL is the program's text. Escaped in its own way, it needs no quotes and cannot start a variable."""
    path_at = url.index("/", len("https://"))
    path = _MEANINGFUL.sub(lambda mark: f"%{ord(mark[0]):02X}", url[path_at:])
    return f"ALLOW|{','.join(methods)}|{url[:path_at]}{path}"

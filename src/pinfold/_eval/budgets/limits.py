"""The numbers of one profile, and what is said when one is passed."""

import math

from pinfold._errors import Denial
from pinfold._eval import reports
from pinfold._policy.language.eval_rules import EvalRules

# Division and gcd take time quadratic in the size and cannot be interrupted. At this size they take about a second.
BITS_IN_A_SECOND = 1 << 20


class Limits:
    def __init__(self, rules: EvalRules, learning: bool = False) -> None:
        self._rules = rules
        self._learning = learning
        self._read()

    def _read(self) -> None:
        values = self._rules.limits
        self.timeout = values["eval-timeout"]
        self.iterations = int(values["eval-max-iterations"])
        self.call_depth = int(values["eval-max-call-depth"])
        self.alloc = int(values["eval-max-alloc"])
        self.depth = int(values["eval-max-depth"])
        self.nodes = int(values["eval-max-nodes"])
        self.bits = int(BITS_IN_A_SECOND * math.sqrt(self.timeout))

    def passed(self, key: str, amount: float, what: str) -> Denial | None:
        """Return the denial for needing `amount`. A learning run raises a limit that the policy has not set."""
        rules, amount = self._rules, min(amount, 2**62)
        origin = rules.origin(key)
        if self._learning and not origin:
            rules.limits[key] = 2 * amount
            self._read()
            reports.learn(rules.line(key, _spell(key, 4 * amount)))  # With room for a slower machine.
            return None
        limit = rules.limits[key]
        rule = rules.line(key, _spell(key, limit))
        reason = f"{what}, past '{rule}' ({origin or 'the default'})"
        suggestion = rules.line(key, _spell(key, max(2 * limit, 1.1 * amount)))
        return Denial("eval", "the source", reason, suggestion, rule, origin)


def _spell(key: str, amount: float) -> str:
    if key == "eval-timeout":
        return f"{math.ceil(amount)}s" if amount >= 10 or amount % 1 == 0 else f"{math.ceil(amount * 1000)}ms"
    if key == "eval-max-alloc":
        return f"{math.ceil(amount / 2**20)}MB" if amount >= 2**20 else f"{math.ceil(amount / 2**10)}KB"
    return f"{math.ceil(amount):_}"

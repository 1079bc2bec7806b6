"""What one profile allows: its rules and limits, which a learning run widens as the source needs more."""

from pinfold._errors import Denial, RuleEvalPermissionError
from pinfold._eval import reports
from pinfold._eval.budgets.limits import Limits
from pinfold._policy import Policy
from pinfold._policy.language.eval_rules import EvalRules, profiles


class Permissions:
    def __init__(self, policy: Policy, profile: str) -> None:
        known = profiles(policy)
        if profile and profile not in known and not policy.learning:
            listed = ", ".join(sorted(repr(name) for name in known if name)) or "none"
            raise ValueError(f"the policy has no eval profile {profile!r}; its named profiles: {listed}")
        self.learning = policy.learning
        self.rules = EvalRules(policy, profile)
        self.limits = Limits(self.rules, self.learning)
        self._open: set[tuple[str, str, bool]] = set()
        if self.learning and profile not in known:
            reports.learn(self.rules.line("eval-namespace", "adaptive"))  # The replay needs at least one eval key.

    def deny(self, key: str, name: str, *, implied: bool = False, exactly: bool = False) -> Denial | None:
        """Judge a name. With `exactly`, only a rule that spells it out opens it. A learning run adds that rule."""
        denial = self.rules.deny(key, name, implied=implied)
        if exactly and not denial and name not in self.rules.allowed[key]:
            denial = Denial(
                "eval", name, f"only an {key} rule with this very name allows it", self.rules.line(key, name)
            )
        return None if denial and denial.suggestion and self.learn(key, name, denial.suggestion) else denial

    def learn(self, key: str, name: str, rule: str = "") -> bool:
        """Open the name and write its rule, if this is a learning run."""
        if not self.learning or not all(part.isidentifier() for part in name.split(".")):
            return False
        self.rules.add(key, name)
        reports.learn(rule or self.rules.line(key, name))
        return True

    def require(self, key: str, name: str, *, implied: bool = False) -> None:
        if (key, name, implied) not in self._open:
            if denial := self.deny(key, name, implied=implied):
                raise RuleEvalPermissionError(reports.record(denial))
            if len(self._open) < 10_000 and len(name) < 100:
                self._open.add((key, name, implied))

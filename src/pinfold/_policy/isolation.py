"""The policies of the packages that `isolate=` rules name.

Each was read together with the policy that holds its rule, and travels inside that rule. So it cannot change during a
run, however late its sandbox starts.
"""

from pinfold._policy.policy import Policy, imports_for, with_rules
from pinfold._policy.rule import Rule, is_in_package

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# The program's supervisor holds these for the whole run, whichever process uses them up.
_OF_THE_WHOLE_RUN = ("limit-time", "limit-cpu", "limit-output")


def rule_for_module(policy: Policy, module: str) -> Rule | None:
    rules = policy.rules_for("isolate")
    return next((rule for rule in rules if any(is_in_package(module, name) for name in rule.parsed[0])), None)


def package_policy(policy: Policy, rule: Rule) -> Policy:
    """The file's rules and the right to import the package. The program's limits and lock fill the gaps."""
    own = Policy.from_data(rule.parsed[2])
    kept = [each for each in policy.rules if each.key.startswith("limit-") or (each.key == "learn" and policy.locked)]
    return with_rules(own, [*own.rules, *imports_for(rule), *(each for each in kept if not own.rule_for(each.key))])


def implied_imports(of_package: Policy) -> list[Rule]:
    """The rules that `package_policy` has added, which the package's file need not repeat."""
    return [rule for rule in of_package.rules_for("python-import") if rule.text.lower().startswith("isolate")]


def sandbox_policy(policy: Policy, rule: Rule) -> Policy:
    """What is left for the package's own sandbox to enforce."""
    whole = package_policy(policy, rule)
    rules = [each for each in whole.rules if not (each.key in _OF_THE_WHOLE_RUN and each in policy.rules)]
    return with_rules(whole, rules)


def packages(policy: Policy) -> "Iterator[tuple[Rule, Policy]]":
    """With those that the packages' own policies isolate."""
    for rule in policy.rules_for("isolate"):
        yield rule, (inner := package_policy(policy, rule))
        yield from packages(inner)


def as_known_inside(policy: Policy) -> Policy:
    """A package's policy may spell out a value that is meant for the package alone. The program needs only this."""

    def reduced(rule: Rule) -> Rule:
        modules, path, (rules, directory, _, _) = rule.parsed
        kept = tuple(each for each in rules if each[0].startswith(("limit-", "python-import")))
        return Rule((*rule[:5], (modules, path, (kept, directory, (), False))))

    return with_rules(policy, [reduced(rule) if rule.key == "isolate" else rule for rule in policy.rules])

"""The policy language and every decision. Nothing here does I/O or looks at the environment: see `_facts` for that."""

from pinfold._policy.policy import Policy, select_policy, with_rules
from pinfold._policy.rule import DEFAULT_FILE, Rule, matches, portable_path, quote

__all__ = ["DEFAULT_FILE", "Policy", "Rule", "matches", "portable_path", "quote", "select_policy", "with_rules"]

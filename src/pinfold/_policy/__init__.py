"""The policy language: its parser, and the immutable `Policy` that makes every decision."""

from pinfold._policy.policy import DEFAULT_FILE, Policy, select_policy
from pinfold._policy.rule import Rule, matches, portable_path, quote

__all__ = ["DEFAULT_FILE", "Policy", "Rule", "matches", "portable_path", "quote", "select_policy"]

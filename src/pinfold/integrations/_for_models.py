"""What all integrations for language models have in common."""

from pinfold import Policy
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.wire.arguments import PolicyLike, check_timeout

DEFAULT_SECONDS = 30.0


def policy_and_timeout(policy: PolicyLike | None, timeout: float | None = None) -> tuple[Policy, float]:
    """A model's code always has a time limit."""
    chosen = policy_for_new_sandbox(policy, "an Interpreter")
    return chosen, check_timeout(timeout) or chosen.limit("limit-time") or DEFAULT_SECONDS

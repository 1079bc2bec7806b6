"""What `@sandbox` and `sandboxes` mean to code that is confined already: a plain call, or an error."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from pinfold._policy import Policy
from pinfold._session import current
from pinfold._workers.guest import unpacking
from pinfold._workers.wire.arguments import PolicyLike, refuse_nesting


def decorate(function: Callable[..., Any], name: tuple[str, str] | None, policy: PolicyLike | None) -> object:
    if name:
        unpacking.undecorated[name] = function
    return unpacking.nested(function, policy is not None and not _is_current_policy(policy))


def enter_block(init_fn: Callable[[], object] | None, policy: PolicyLike | None, rules: Sequence[str]) -> object:
    has_rules = any(not rule.startswith(("os-sandbox=", "py-sandbox=", "learn=")) for rule in rules)
    if has_rules or (policy is not None and not _is_current_policy(policy)):
        refuse_nesting("this `with sandboxes()` block has a policy of its own")
    return init_fn() if init_fn else None


def _is_current_policy(policy: PolicyLike) -> bool:
    """Whether this process is confined by just that policy. Its file is usually not readable from inside."""
    session = current()
    assert session
    own = session.policy
    if isinstance(policy, Policy):
        return policy.rules is own.rules or {rule.meaning for rule in policy.rules} == {r.meaning for r in own.rules}
    is_widened = any(rule.origin == "command line" and rule.key not in ("os-sandbox", "learn") for rule in own.rules)
    return own.sources[:1] == (os.path.abspath(policy),) and not is_widened

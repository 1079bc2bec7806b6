"""`guarded_eval`. It stands above the eval layer and the workers, because `eval-isolation=process` needs both."""

import os
from collections.abc import Mapping
from typing import Any

from pinfold import _session
from pinfold._errors import SandBoxError
from pinfold._eval.evaluation import language_of, prepare, run_here
from pinfold._policy import Policy, select_policy


def guarded_eval(
    source: str,
    *,
    profile: str = "",
    names: Mapping[str, Any] | None = None,
    mode: str = "eval",
    policy: Policy | str | os.PathLike[str] | None = None,
) -> Any:
    """Evaluate `source` in the language, and within the budgets, that the policy's eval keys declare.

    `names` are the source's variables; the mapping itself is not changed. `mode` is "eval" for an expression, or
    "exec" for statements, where a final expression gives the result. Without `policy`, that of the enclosing sandbox
    applies, else ./.py-sandboxes.

    Raises `EvalSyntaxRejected` before anything runs, `RuleEvalPermissionError` for what is refused while it runs, and
    `EvalInterrupted` when a budget is spent. All three are a `SandBoxError`. The source's own exceptions pass through.
    """
    if type(policy) is not Policy:
        session = _session.current()
        policy = session.policy if policy is None and session else select_policy(policy)
    language = language_of(policy, profile)
    unit, scope = prepare(language, source, names, mode)
    return (
        language.run_isolated(evaluate_isolated, unit, scope, mode)
        if language.isolated
        else run_here(language, unit, scope)
    )


def evaluate_isolated(*request: Any) -> Any:
    if os.name == "nt":
        raise SandBoxError("eval-isolation=process needs a sandbox, and nothing can be confined on Windows; use WSL 2")
    from pinfold._workers.host.isolated import evaluate  # Slow to load.

    return evaluate(*request)

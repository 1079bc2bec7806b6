"""`guarded_eval`."""

import os
from collections.abc import Mapping
from typing import Any

from pinfold import _session
from pinfold._errors import SandBoxBaseExceptionError
from pinfold._eval.language import Language, Unit, language_of
from pinfold._eval.lazy import LAZY_TYPES, meter
from pinfold._eval.ownership import is_own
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
    unit, scope = _prepare(language, source, names, mode)
    return run_isolated(language, unit, scope, mode) if language.isolated else _run(language, unit, scope)


def evaluate_here(policy: Policy, source: str, names: Mapping[str, Any] | None, profile: str, mode: str) -> Any:
    """What the worker of `eval-isolation=process` calls."""
    language = language_of(policy, profile)
    return _run(language, *_prepare(language, source, names, mode))


def _prepare(language: Language, source: str, names: Any, mode: str) -> tuple[Unit, dict[str, Any]]:
    if not isinstance(source, str):
        raise TypeError(f"the source must be a str, not {type(source).__name__}")
    if mode != "eval" and mode != "exec":
        raise ValueError(f"mode must be 'eval' or 'exec', not {mode!r}")
    if type(names) is not dict and names is not None and not isinstance(names, Mapping):
        raise TypeError(f"names must be a mapping, not {type(names).__name__}")
    scope = {**names} if names else {}
    try:
        spelled = "".join(scope)
    except TypeError:
        raise TypeError("the keys of names must be strings") from None
    if "<" in spelled:  # The guards have such names.
        raise ValueError(f"{next(name for name in scope if '<' in name)!r} is not a name")
    return language.compile(source.lstrip(" \t") if mode == "eval" else source, mode, scope), scope


def _run(language: Language, unit: Unit, scope: dict[str, Any]) -> Any:
    if not LAZY_TYPES.isdisjoint(map(type, scope.values())):
        scope = {name: meter(value) for name, value in scope.items()}
    try:
        return language.run(unit, scope)
    except Exception:
        raise
    except BaseException as error:
        if type(error) in (BaseException, BaseExceptionGroup, GeneratorExit) or is_own(error):
            # It would pass the caller's `except Exception`, and could end a server.
            raise SandBoxBaseExceptionError(f"the source raised {type(error).__name__}") from error
        raise


def run_isolated(language: Language, unit: Unit, scope: dict[str, Any], mode: str) -> Any:
    from pinfold._workers.host.isolated import evaluate

    language.check_names(unit, scope)
    used = {name: scope[name] for name in unit.loaded | unit.bound if name in scope}
    limits = language.limits
    return evaluate(language.policy, unit.source, used, language.profile, mode, limits.timeout, limits.alloc)

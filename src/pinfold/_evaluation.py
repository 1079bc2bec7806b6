"""`guarded_eval` and `Evaluator`. They stand above the eval layer and the workers, since isolation needs both."""

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

from pinfold import _session
from pinfold._errors import SandBoxError
from pinfold._eval.compile.compiler import Unit
from pinfold._eval.evaluation import check_keys, check_mapping, check_source, language_of, prepare
from pinfold._eval.language import Language
from pinfold._eval.variables import Variables
from pinfold._policy import Policy, select_policy

_last: tuple[Any, Any, Any] = object(), None, None  # A policy and a profile, with their language.


def guarded_eval(
    source: str,
    *,
    profile: str = "",
    names: Mapping[str, Any] | None = None,
    mode: str = "eval",
    policy: Policy | str | os.PathLike[str] | None = None,
) -> Any:
    """Evaluate `source` in the language, and within the budgets, that the policy's eval keys declare.

    `names` are the source's variables, in any mapping, which is not changed. `mode` is "eval" for an expression, or
    "exec" for statements, where a final expression gives the result. Without `policy`, that of the enclosing sandbox
    applies, else ./.py-sandboxes.

    Raises `EvalSyntaxRejected` before anything runs, `RuleEvalPermissionError` for what is refused while it runs, and
    `EvalInterrupted` when a budget is spent. All three are a `SandBoxError`. The source's own exceptions pass through.
    """
    global _last
    last_policy, last_profile, language = _last
    if policy is not last_policy or profile is not last_profile:  # Hashing a policy costs a fifth of a short formula.
        language = _language(policy, profile)
        if type(policy) is Policy:
            _last = policy, profile, language
    unit, scope = prepare(language, source, names, mode)
    if language.isolated:
        return language.run_isolated(evaluate_isolated, unit, scope, mode)
    return language.run_private(unit, scope)


class Evaluator:
    """Evaluates many sources under one policy, and keeps the variables that they set.

    `names` may be any mapping. It is read whenever a source needs one of its names, and is never changed. `policy`,
    `profile` and the errors are those of `guarded_eval`.
    """

    __module__ = "pinfold"

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        names: Mapping[str, Any] | None = None,
        profile: str = "",
    ) -> None:
        self._language = _language(policy, profile)
        self._variables = Variables(self._language, {} if names is None else names, evaluate_isolated)

    @property
    def names(self) -> MutableMapping[str, Any]:
        """The variables that runs have set, together with the caller's names."""
        return self._variables

    def run(self, source: str) -> Any:
        """Run statements, keep the variables that they set, and return the value of a final expression."""
        return self._variables.run(self._language.compile(_trimmed(source), "exec", self._variables))

    def compile(self, source: str) -> "CompiledSource":
        """Check the source now, and return a function that evaluates it. That may be called from any thread."""
        language, source = self._language, _trimmed(source)
        # An empty formula would give None each time. As an expression it is refused.
        is_empty = all(line.lstrip()[:1] in ("", "#") for line in source.splitlines())
        unit = language.compile(source, "eval" if is_empty else "exec", self._variables, private=True)
        # A closed builtin such as `id` or `open` may be a variable that each call gives, unless it is called.
        given = [name for name, _ in unit.unless_passed if name not in unit.called or name in self._variables]
        language.check_names(unit, given)
        return CompiledSource(unit, self._variables)


class CompiledSource:
    """What `Evaluator.compile` returns. Each call has a budget of its own, and sets no variable of the evaluator."""

    def __init__(self, unit: Unit, variables: Variables) -> None:
        self._unit, self._variables = unit, variables

    def __call__(self, row: Mapping[str, Any] | None = None, /, **names: Any) -> Any:
        """Evaluate with the keyword arguments, then the mapping `row`, in front of the evaluator's names."""
        check_keys(names)
        if row is not None and type(row) is not dict:
            check_mapping(row)
        return self._variables.call(self._unit, row, names)

    def __repr__(self) -> str:
        return f"<pinfold compiled source {self._unit.source!r}>"


def _language(policy: Policy | str | os.PathLike[str] | None, profile: str) -> Language:
    if type(policy) is not Policy:
        session = _session.current()
        policy = session.policy if policy is None and session else select_policy(policy)
    return language_of(policy, profile)


def _trimmed(source: str) -> str:
    """A single line may have space around it, as it has in a form or a configuration file."""
    check_source(source)
    return source if "\n" in source.strip() else source.strip()


def evaluate_isolated(*request: Any) -> Any:
    if os.name == "nt":
        raise SandBoxError("eval-isolation=process needs a sandbox, and nothing can be confined on Windows; use WSL 2")
    from pinfold._workers.host.eval_process import evaluate  # Slow to load.

    return evaluate(*request)

"""The way in for the Python layer: the program's own `eval`, `exec` and `compile` under `pinfold run`."""

from types import FrameType
from typing import Any

from pinfold._eval import reports
from pinfold._eval.compile.compiler import Unit
from pinfold._eval.dynamic_code import bind_arguments, can_guard, compile_guarded, run_in
from pinfold._eval.evaluation import language_of
from pinfold._eval.language import Language, RunInWorker
from pinfold._policy import Policy

__all__ = ["call", "can_guard"]


def call(
    policy: Policy,
    frame: FrameType | None,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    run_in_worker: RunInWorker,
) -> Any:
    language = language_of(policy, "")
    if name == "compile":
        return compile_guarded(language, run_in_worker, *args, **kwargs)
    code, scope, local = bind_arguments(language, run_in_worker, name, *args, **kwargs)
    if scope is None and frame and _sees_caller(language, code.unit, frame, local):
        scope, local = frame.f_globals, frame.f_locals if local is None else local
    if language.rules.namespace == "closed":
        scope = local = None
    value = run_in(code, {} if scope is None else scope, local)
    return value if name == code.mode == "eval" else None


def _sees_caller(language: Language, unit: Unit, frame: FrameType, local: Any) -> bool:
    rules = language.rules
    if language.learning and not rules.origin("eval-namespace") and rules.namespace != "caller":
        needed = unit.loaded - set(local or ())
        reads = any(name in frame.f_locals or name in frame.f_globals for name in needed - {"__name__"})
        # What a bare `exec` defines at module level, the program may go on to use.
        defines = local is None and frame.f_locals is frame.f_globals and unit.bound & {*frame.f_code.co_names}
        if reads or defines:
            rules.namespace = "caller"
            reports.learn("eval-namespace=caller")
    return rules.namespace == "caller"

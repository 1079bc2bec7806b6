"""One evaluation of a string with the caller's names."""

import functools
from collections.abc import Mapping
from typing import Any

from pinfold._errors import SandBoxBaseExceptionError
from pinfold._eval.budgets.iterators import LAZY_TYPES, meter
from pinfold._eval.compile.compiler import Unit
from pinfold._eval.dynamic_code import call_from_source
from pinfold._eval.language import Language
from pinfold._eval.runtime.ownership import is_own
from pinfold._policy import Policy


@functools.lru_cache(64)
def language_of(policy: Policy, profile: str) -> Language:
    return Language(policy, profile, call_from_source)


def evaluate_here(policy: Policy, source: str, names: Mapping[str, Any] | None, profile: str, mode: str) -> Any:
    """What the worker of `eval-isolation=process` calls."""
    language = language_of(policy, profile)
    return run_here(language, *prepare(language, source, names, mode))


def prepare(language: Language, source: str, names: Any, mode: str) -> tuple[Unit, dict[str, Any]]:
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
    return language.compile_for(source.lstrip(" \t") if mode == "eval" else source, mode, scope), scope


def run_here(language: Language, unit: Unit, scope: dict[str, Any]) -> Any:
    if not unit.formula and not LAZY_TYPES.isdisjoint(map(type, scope.values())):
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

"""One evaluation of a string with the caller's names."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from pinfold._eval.budgets.iterators import meter, unwrap
from pinfold._eval.compile.compiler import Unit
from pinfold._eval.dynamic_code import call_from_source
from pinfold._eval.language import KEPT, Language
from pinfold._eval.runtime.ownership import is_own
from pinfold._policy import Policy
from pinfold._policy.language.eval_rules import is_magic


@functools.lru_cache(64)
def language_of(policy: Policy, profile: str) -> Language:
    return Language(policy, profile, call_from_source)


def check_source(source: object) -> None:
    if not isinstance(source, str):
        raise TypeError(f"the source must be a str, not {type(source).__name__}")


def check_mapping(names: object) -> None:
    if not isinstance(names, Mapping):
        raise TypeError(f"names must be a mapping, not {type(names).__name__}")


def check_keys(names: Iterable[Any]) -> None:
    try:
        spelled = "".join(names)
    except TypeError:
        raise TypeError("the keys of names must be strings") from None
    if "<" in spelled:  # The guards have such names.
        raise ValueError(f"{next(name for name in names if '<' in name)!r} is not a name")


def wanted_by(unit: Unit, names: Iterable[Any]) -> set[str]:
    """The variables to fetch for a unit. One that can look at all of them, as with `eval` or `dir`, gets all."""
    if not unit.introspects:
        return unit.variables
    return unit.variables | {name for name in names if type(name) is str and name.isidentifier() and not is_magic(name)}


def fetch(language: Language, unit: Unit, names: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """Ask the mapping once for each name."""
    found, is_dict = {}, isinstance(names, dict)
    for name in wanted:
        # A dictionary's `__missing__` answers for any name, and must not hide a builtin.
        if is_dict and name not in names and (type(names) is dict or name in language.builtins or name in unit.bound):
            continue
        try:
            found[name] = names[name]
        except KeyError:
            pass
    return found


def prepare(language: Language, source: str, names: Any, mode: str) -> tuple[Unit, dict[str, Any]]:
    """The unit, and a new scope for it."""
    if type(source) is not str:
        check_source(source)
    if mode == "eval":
        source = source.lstrip(" \t")
    elif mode != "exec":
        raise ValueError(f"mode must be 'eval' or 'exec', not {mode!r}")
    if type(names) is dict or names is None:
        scope = {**names} if names else {}
        check_keys(scope)
        return language.compile(source, mode, scope, "", 0, True), scope
    check_mapping(names)
    unit = language.compile(source, mode, names, private=True)
    return unit, fetch(language, unit, names, wanted_by(unit, names))


def evaluate_here(policy: Policy, source: str, names: dict[str, Any], profile: str, mode: str) -> Any:
    """What the worker of `eval-isolation=process` calls.

    For an `Evaluator`, which lists variables under `KEPT`, it returns the value, those of the variables that are data,
    and the names of the others.
    """
    language, kept = language_of(policy, profile), names.pop(KEPT, None)
    if kept is None:
        return language.run_private(*prepare(language, source, names, mode))
    scope = {name: meter(value) for name, value in names.items()}
    value = language.run_contained(language.compile(source, mode, scope), scope, None, None)
    variables = {name: unwrap(scope[name]) for name in kept if name in scope}
    lost = [name for name, each in variables.items() if not _is_data(each)]
    return value, {name: each for name, each in variables.items() if name not in lost}, lost


def _is_data(value: Any) -> bool:
    return not (isinstance(value, (ModuleType, FunctionType, Iterator)) or callable(value) or is_own(value))

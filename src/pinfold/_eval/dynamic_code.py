"""`eval`, `exec` and `compile` with their own signatures, for the program under `pinfold run` and for the source.

`compile` must return a real code object, which anything may later run. So it returns a tiny one whose only constant is
a `Compiled`, and running that code calls the constant, which runs the unit under its guards.

A namespace gets the source's builtins, guards included. One that the source can reach, or that has builtins of its own,
is therefore copied for the run, and the changes are written back.
"""

import ast
import builtins
import importlib.util
import os
import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from pinfold._eval import reports
from pinfold._eval.budgets.budget import state
from pinfold._eval.compile.compiler import Unit
from pinfold._eval.language import Language, RunInWorker
from pinfold._eval.runtime.ownership import MARK

_TEMPLATE = compile("('unit' or 0)()", "<guarded>", "eval")
_MISSING = object()


class Compiled:
    """The one constant of a code object from `compile`. Whoever runs that code only calls this."""

    def __init__(self, language: Language, unit: Unit, mode: str, run_in_worker: RunInWorker | None = None) -> None:
        self.language, self.unit, self.mode, self.run_in_worker = language, unit, mode, run_in_worker

    def __call__(self) -> Any:
        frame = sys._getframe(1)
        value = run_in(self, frame.f_globals, frame.f_locals, in_place=False)
        return value if self.mode == "eval" else None


def _compiled(code: object) -> Compiled | None:
    constants = code.co_consts if type(code) is CodeType else ()
    return next((each for each in constants if type(each) is Compiled), None)


def can_guard(name: str, args: tuple[Any, ...]) -> bool:
    """A code object from anywhere but our `compile` has never been checked."""
    return name == "compile" or not args or type(args[0]) is not CodeType or _compiled(args[0]) is not None


def call_from_source(language: Language, frame: FrameType, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
    if name == "compile":
        return compile_guarded(language, None, *args, **kwargs)
    if not can_guard(name, args):
        raise reports.refusal(name, "this code object was never checked")
    code, scope, local = bind_arguments(language, None, name, *args, **kwargs)
    if scope is None:
        value = language.execute(
            code.unit, frame.f_globals, _without_guards(frame.f_locals, frame.f_globals), frame.f_builtins
        )
    else:
        # The source keeps these dictionaries, so they must neither hold the guards nor be able to shadow them.
        value = _on_copies(language.execute, code.unit, scope, local)
    return value if name == code.mode == "eval" else None


def _without_guards(local: Any, scope: dict[str, Any]) -> Any:
    return local if local is scope else _copy(local)


def _copy(namespace: Any) -> dict[str, Any]:
    return {name: namespace[name] for name in list(namespace) if type(name) is str and name.isidentifier()}


def _text(source: Any, name: str) -> str:
    if isinstance(source, ast.AST) and name == "compile":
        return ast.unparse(source)  # A tree can hold names that no text can.
    if isinstance(source, (bytes, bytearray, memoryview)):
        return importlib.util.decode_source(bytes(source))
    if not isinstance(source, str):
        raise TypeError(f"{name}() arg 1 must be a string, bytes or {'AST' if name == 'compile' else 'code'} object")
    return str.__str__(source)


def compile_guarded(
    language: Language,
    run_in_worker: RunInWorker | None,
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = False,
    optimize: int = -1,
) -> CodeType:
    if mode not in ("exec", "eval", "single"):
        raise ValueError("compile() mode must be 'exec', 'eval' or 'single'")
    filename, mode = os.fsdecode(filename), str.__str__(mode)
    flags &= ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    unit = language.compile(_text(source, "compile"), mode, (), "" if filename == "<string>" else filename, flags)
    compiled = Compiled(language, unit, mode, run_in_worker)
    constants = tuple(compiled if each == "unit" else each for each in _TEMPLATE.co_consts)
    # Programs vet code by its `co_names`.
    names = {
        node.id if type(node) is ast.Name else getattr(node, "attr", "") for node in ast.walk(ast.parse(unit.source))
    }
    return _TEMPLATE.replace(co_consts=constants, co_filename=filename, co_names=tuple(sorted(names - {""})))


def bind_arguments(
    language: Language,
    run_in_worker: RunInWorker | None,
    name: str,
    source: Any,
    /,
    globals: Any = None,
    locals: Any = None,
    *,
    closure: None = None,
) -> tuple[Compiled, Any, Any]:
    if globals is not None and not isinstance(globals, dict):
        raise TypeError(f"{name}() globals must be a dict, not {type(globals).__name__}")
    if locals is not None and not hasattr(locals, "__getitem__"):
        raise TypeError("locals must be a mapping")
    if code := _compiled(source):
        return code, globals, locals
    text = _text(source, name)
    passed = {*(globals or ()), *(locals if isinstance(locals, Mapping) else ())}
    unit = language.compile(text.lstrip(" \t") if name == "eval" else text, name, passed)
    return Compiled(language, unit, name, run_in_worker), globals, locals


def run_in(code: Compiled, scope: dict[str, Any], local: Any, in_place: bool = True) -> Any:
    language, unit = code.language, code.unit
    if language.isolated and code.run_in_worker:  # Without it, this is the isolated process.
        names = {**_copy(scope), **_copy(local or {})}
        return language.run_isolated(code.run_in_worker, unit, names, "eval" if code.mode == "eval" else "exec")
    if not in_place:  # Nobody knows who owns these namespaces.
        return _on_copies(language.execute if state.budget.depth else language.run, unit, scope, local)
    present = scope.get("__builtins__", language.builtins)
    if type(scope) is dict and present is language.builtins and not any(value is scope for value in scope.values()):
        return language.run(unit, scope, local)
    # The dictionary has builtins of its own, as a module's does. Its other code must keep them.
    extra = _copy(present) if type(present) is dict and present is not vars(builtins) and MARK not in present else {}
    return _on_copies(language.run, unit, scope, local, extra)


def _on_copies(run: Any, unit: Unit, scope: dict[str, Any], local: Any, extra: dict[str, Any] | None = None) -> Any:
    """Run in copies of the namespaces, and write back what changed."""
    pairs = [(scope, {**(extra or {}), **_copy(scope)})]
    if local is not None and local is not scope:
        pairs.append((local, _copy(local) if isinstance(local, Mapping) else _looked_up(unit, local)))
    before = [dict(copy) for _, copy in pairs]
    try:
        return run(unit, *[copy for _, copy in pairs])
    finally:
        for (original, copy), old in zip(pairs, before, strict=True):
            for name in old.keys() - copy.keys():
                original.pop(name, None)
            for name, value in _copy(copy).items():
                if name != "__builtins__" and old.get(name, _MISSING) is not value:
                    original[name] = value


def _looked_up(unit: Unit, local: Any) -> dict[str, Any]:
    found = {}
    for name in unit.loaded:
        try:
            found[name] = local[name]
        except KeyError:
            pass
    return found

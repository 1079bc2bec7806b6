"""Runs a source's top-level loops as a function, whose variables are several times quicker than globals.

The source is cut before its first top-level loop, and the rest becomes the body of a function. That must not show, so
a variable is made local only if all of these hold, and is declared global otherwise:

- No function, class or generator expression mentions it, since those would look for it among the globals.
- It is certain to be set wherever it is read. An unset local would neither fall back on a builtin or a name of the
  caller's, nor give the same error.
- Nothing deletes it.

The locals are never written back, so this is only for a scope that nobody sees afterwards.
"""

import ast
from collections.abc import Iterable
from typing import Any, NamedTuple

from pinfold._eval.compile.nodes import CHILDREN, bound_name, names_in, walk

NAME = "<module>"  # Of the function, as tracebacks show it.
_SCOPES = frozenset("AsyncFunctionDef ClassDef FunctionDef GeneratorExp Lambda TypeAlias".split())
# These are errors at the top level, or mean something else in a function.
_TOP_LEVEL_ONLY = frozenset(
    "AnnAssign AsyncFor AsyncWith Await Global Nonlocal Return TypeAlias Yield YieldFrom".split()
)


class Plan(NamedTuple):
    start: int  # The index of the first statement of the function.
    variables: set[str]
    arguments: list[str]  # The variables that earlier statements have set.


def _outside_functions(statements: list[Any]) -> Iterable[Any]:
    nodes = list(statements)
    for node in nodes:
        yield node
        for field in CHILDREN[type(node)]:
            if field != "body" or type(node) not in (ast.FunctionDef, ast.AsyncFunctionDef):
                child = getattr(node, field)
                nodes += child if type(child) is list else [child]


def _must_stay(node: Any) -> bool:
    is_special = any(getattr(node, flag, 0) for flag in ("is_async", "is_lazy"))
    return is_special or type(node).__name__ in _TOP_LEVEL_ONLY or getattr(node, "module", "") == "__future__"


def _assigned(target: Any) -> set[str]:
    if type(target) in (ast.Tuple, ast.List):
        return {name for each in target.elts for name in _assigned(each)}
    return {target.id} if type(target) is ast.Name else set()


def _follow(statements: list[Any], known: set[str], unsure: set[str]) -> set[str]:
    """Add to `known` what is certain to be set after the statements, and to `unsure` what they may read unset."""
    for node in statements:
        kind = type(node)
        if kind is ast.Assign or kind is ast.For:
            targets, value = (node.targets, node.value) if kind is ast.Assign else ([node.target], node.iter)
            read = [each for each in walk([value, *targets]) if not bound_name(each)]
            unsure |= names_in(read) - known
            assigned = {name for target in targets for name in _assigned(target)}
            if kind is ast.Assign:
                known |= assigned
            else:
                _follow(node.body, known | assigned, unsure)
                _follow(node.orelse, set(known), unsure)
        elif kind is ast.If or kind is ast.While:
            unsure |= names_in(walk([node.test])) - known
            both = _follow(node.body, set(known), unsure) & _follow(node.orelse, set(known), unsure)
            known |= both if kind is ast.If else set()
        else:
            unsure |= names_in(walk([node])) - known
    return known


def _has_loop(statement: Any) -> bool:
    nodes = [statement]
    for node in nodes:
        if type(node) in (ast.If, ast.With, ast.Try):
            nodes += node.body + getattr(node, "orelse", [])
    return any(type(node) in (ast.For, ast.While) for node in nodes)


def plan(body: list[Any], nodes: list[Any]) -> Plan | None:
    """`nodes` are all those of the source. None if it has no top-level loop, or cannot be cut."""
    start = next((index for index, node in enumerate(body) if _has_loop(node)), None)
    if start is None or any(map(_must_stay, _outside_functions(body[start:]))):
        return None
    shared = names_in(walk(node for node in nodes if type(node).__name__ in _SCOPES))
    stored: set[str] = set()
    for node in nodes:
        if type(node) is ast.Global or type(node) is ast.Nonlocal:
            shared.update(node.names)
        elif (name := bound_name(node)) and type(node) is not ast.arg:
            # A class reads `__x` as `_Class__x`.
            is_plain = type(getattr(node, "ctx", None)) is ast.Store and "__" not in name
            (stored if is_plain else shared).add(name)
    before = _follow(body[:start], set(), set())
    _follow(body[start:], set(before), shared)
    return Plan(start, stored - shared, sorted(before & stored - shared))

"""Finds the imports that a source can do without, so that a closed module there does not refuse all of it.

This only decides when a refusal comes. Every import is judged again if it runs.
"""

import ast
from typing import Any

from pinfold._eval.compile.nodes import walk

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"Exception", "BaseException"}
_IMPORTS = (ast.Import, ast.ImportFrom)
_RARELY_TRUE = {"TYPE_CHECKING", "version_info"}


def _words(*roots: Any) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in walk(roots)}


def _optional_statements(node: Any) -> list[Any]:
    if type(node) is ast.If:
        return node.body + node.orelse if _words(node.test) & _RARELY_TRUE else []
    if type(node) is ast.With:
        caught = _words(*node.items)
        return node.body if "suppress" in caught and caught & _IMPORT_ERRORS else []
    if type(node) is not ast.Try:
        return []
    caught = {word for each in node.handlers for word in (_words(each.type) if each.type else _ANY_ERROR)}
    # A catch-all around a whole program is not about its imports, whose refusals the author needs to see.
    only_imports = all(
        type(each) in _IMPORTS or type(getattr(each, "value", None)) is ast.Constant for each in node.body
    )
    if caught & _IMPORT_ERRORS or (caught & _ANY_ERROR and only_imports):
        return node.body + [each for handler in node.handlers for each in handler.body]
    return []


def optional_imports(nodes: list[Any]) -> set[Any]:
    """`nodes` are all those of the source."""
    statements = [each for node in nodes for each in _optional_statements(node)]
    for node in statements:
        if type(node) in (ast.If, ast.With):
            statements += node.body + getattr(node, "orelse", [])
    return {node for node in statements if type(node) in _IMPORTS}

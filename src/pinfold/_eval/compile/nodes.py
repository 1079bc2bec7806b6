"""Walking syntax trees, and making nodes that stand at the position of another."""

import ast
import functools
from collections.abc import Iterable
from typing import Any

LOAD, STORE = ast.Load(), ast.Store()

_NOT_CHILDREN = frozenset(
    "ctx op ops id attr name names arg asname module level type_comment kind conversion "
    "is_async is_lazy simple rest kwd_attrs str".split()
)
_BINDER_FIELDS = {
    "FunctionDef": "name", "AsyncFunctionDef": "name", "ClassDef": "name", "ExceptHandler": "name", "MatchAs": "name",
    "MatchStar": "name", "TypeVar": "name", "ParamSpec": "name", "TypeVarTuple": "name", "MatchMapping": "rest",
    "arg": "arg",
}  # fmt: skip
# The field in which each of these nodes names a variable.
BINDERS: dict[type, str] = {getattr(ast, kind): field for kind, field in _BINDER_FIELDS.items() if hasattr(ast, kind)}


class _Children(dict[type, tuple[str, ...]]):
    def __missing__(self, kind: Any) -> tuple[str, ...]:
        literal = kind in (ast.Constant, ast.MatchSingleton)
        skipped = _NOT_CHILDREN - {"names"} if kind in (ast.Import, ast.ImportFrom) else _NOT_CHILDREN
        if kind.__name__ == "TypeAlias":
            skipped = frozenset()
        self[kind] = () if literal else tuple(field for field in getattr(kind, "_fields", ()) if field not in skipped)
        return self[kind]


CHILDREN = _Children()  # For each kind of node, the fields that hold other nodes.


def walk(roots: Iterable[Any], only: frozenset[type] | None = None) -> list[Any]:
    """The nodes and all below them. With `only`, the list is empty if any is of another kind."""
    found = list(roots)
    for node in found:
        kind = type(node)
        if only and kind not in only:
            return []
        for field in CHILDREN[kind]:
            child = getattr(node, field)
            if type(child) is list:
                found += child
            elif child is not None:
                found.append(child)
    return found


def bound_name(node: Any) -> str | None:
    """The variable that a node sets or deletes, if any."""
    kind = type(node)
    if kind is ast.Name:
        return None if type(node.ctx) is ast.Load else node.id
    if kind is ast.alias:
        return str(node.asname or node.name.partition(".")[0])
    return getattr(node, BINDERS[kind]) if kind in BINDERS else None


def names_in(nodes: Iterable[Any]) -> set[str]:
    return {node.id for node in nodes if type(node) is ast.Name}


def after_preamble(body: list[Any]) -> int:
    """Where a statement may be inserted: after the docstring and any `from __future__`."""
    first = body[0] if body else None
    index = int(type(first) is ast.Expr and type(first.value) is ast.Constant and type(first.value.value) is str)
    while index < len(body) and type(body[index]) is ast.ImportFrom and body[index].module == "__future__":
        index += 1
    return index


def at(model: Any, node: Any) -> Any:
    node.lineno = model.lineno
    node.col_offset = model.col_offset
    node.end_lineno = model.end_lineno
    node.end_col_offset = model.end_col_offset
    return node


def statement(expression: Any) -> Any:
    """Not an expression statement, whose value the interactive mode would print."""
    return at(expression, ast.If(expression, [at(expression, ast.Pass())], []))


def variable(model: Any, name: str, context: Any = LOAD) -> Any:
    return at(model, ast.Name(name, context))


def parameters(model: Any, names: Iterable[str]) -> Any:
    return ast.arguments([], [at(model, ast.arg(name)) for name in names], None, [], [], None, [])


def definition(model: Any, name: str, arguments: Any, body: list[Any]) -> Any:
    extra: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return at(model, ast.FunctionDef(name, arguments, body, [], None, **extra))


@functools.cache
def template(text: str) -> Any:
    """A statement or an expression whose every name is made unspellable.

    All sources share these nodes, because making nodes is slow. So they stand on the first line, must never be changed,
    and must not be what raises an error.
    """
    node = ast.parse(text).body[0]
    for each in ast.walk(node):
        if hasattr(each, "lineno"):
            vars(each).update(lineno=1, col_offset=0, end_lineno=1, end_col_offset=0)
        if type(each) is ast.Name:
            each.id = f"<{each.id}>"
    return node.value if type(node) is ast.Expr else node


@functools.cache
def _helper(name: str) -> Any:
    return variable(template("0"), f"<{name}>")


class Builder:
    """What each part of the rewriter needs: the guards by name, and facts about the code at hand."""

    def __init__(self) -> None:
        self.helpers: set[str] = set()
        self.hot = False  # Whether the code at hand may run many times.
        self.temporaries = False  # Whether it may have a local variable of ours.
        # The variables of enclosing loops over a `range`. Each has a flag of ours, true if it holds a small integer.
        self.counters: dict[str, str] = {}

    def helper(self, name: str) -> Any:
        node = _helper(name)
        self.helpers.add(node.id)
        return node

    def call(self, model: Any, helper: str, *arguments: Any) -> Any:
        function = _helper(helper)
        self.helpers.add(function.id)
        return at(model, ast.Call(function, [*arguments], []))

    def type_test(self, value: Any, operator: ast.cmpop, helper: str) -> Any:
        """`type(value) is <helper>`, or `in`."""
        return at(value, ast.Compare(self.call(value, "type", value), [operator], [self.helper(helper)]))

    def twice(self, value: Any) -> tuple[Any, Any] | None:
        """Expressions for the first and for later uses of a value that is to be tested inline, if it can be."""
        if type(value) is ast.Name:
            return (value, value) if self.hot else None
        if not self.temporaries or not self.hot:
            return None
        return at(value, ast.NamedExpr(variable(value, "<value>", STORE), value)), variable(value, "<value>")

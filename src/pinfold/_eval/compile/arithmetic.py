"""Rewrites the operators that can make something huge. In loops and functions, small numbers skip the guard."""

import ast
from collections.abc import Callable
from typing import Any

from pinfold._eval.compile.nodes import LOAD, Builder

_GUARDED = {
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
}
_WORD = 1 << 64
Visit = Callable[[Any], Any]


def _is_number(node: Any) -> bool:
    if type(node) is ast.UnaryOp:
        node = node.operand
    return type(node) is ast.Constant and isinstance(node.value, (int, float)) and node.value < _WORD


def _is_float(node: Any) -> bool:
    return type(node) is ast.Constant and type(node.value) is float


def _guard_of(operator: Any, left: Any, right: Any) -> str | None:
    kind = type(operator)
    if kind not in _GUARDED or _is_float(left):
        return None
    if (kind in (ast.Div, ast.FloorDiv) and _is_number(right)) or (kind is not ast.Mod and _is_float(right)):
        return None
    return _GUARDED[kind]


def _added(builder: Builder, left: Any, right: Any, new_right: Any) -> Any:
    """Return the right side of a `+`. A sequence can only double if that side is large, and was not just priced."""
    if _is_number(left) or type(right) in (ast.Constant, ast.UnaryOp, ast.JoinedStr, ast.List, ast.Tuple, ast.ListComp):
        return new_right
    if type(right) is ast.BinOp and type(right.op) is not ast.Add:
        return new_right
    if parts := builder.twice(new_right):
        first, again = parts
        checked = builder.call(right, "piece", again)
        return builder.at(right, ast.IfExp(_has_type(builder, first, "int"), again, checked))
    return builder.call(right, "piece", new_right)


def _has_type(builder: Builder, name: Any, kind: str) -> Any:
    return builder.at(name, ast.Compare(builder.call(name, "type", name), [ast.Is()], [builder.helper(name, kind)]))


def _variables(node: Any, names: dict[str, Any]) -> bool | None:
    """Collect the variables of a formula that is cheap if they are numbers.

    Returns None for any other expression, and else whether integers must also be small.
    """
    if type(node) is ast.Name:
        names.setdefault(node.id, node)
        return False
    if _is_number(node):
        return False
    if type(node) is ast.UnaryOp:
        return _variables(node.operand, names)
    if type(node) is not ast.BinOp:
        return None
    kind = type(node.op)
    if kind in (ast.Pow, ast.LShift):
        if type(node.left) is not ast.Name or type(node.right) is not ast.Constant or node.right.value not in range(65):
            return None
    left, right = _variables(node.left, names), _variables(node.right, names)
    if left is None or right is None:
        return None
    return (
        left or right or kind is ast.Pow or (kind in _GUARDED and not (_is_number(node.left) or _is_number(node.right)))
    )


def _is_cheap(builder: Builder, name: Any, bounded: bool) -> Any:
    test = _has_type(builder, name, "int")
    if bounded:
        low, high = (builder.at(name, ast.Constant(bound)) for bound in (-_WORD, _WORD))
        within = builder.at(name, ast.Compare(low, [ast.Lt(), ast.Lt()], [name, high]))
        test = builder.at(name, ast.BoolOp(ast.And(), [test, within]))
    return builder.at(name, ast.BoolOp(ast.Or(), [test, _has_type(builder, name, "float")]))


def _guarded(builder: Builder, node: Any, visit: Visit) -> Any:
    left, right = visit(node.left), visit(node.right)
    if type(node.op) is ast.Add:
        right = _added(builder, node.left, node.right, right)
    elif guard := _guard_of(node.op, node.left, node.right):
        return builder.call(node, guard, left, right)
    # A new node, because the old one may also serve as the quick branch.
    return node if left is node.left and right is node.right else builder.at(node, ast.BinOp(left, node.op, right))


def binary(builder: Builder, node: Any, visit: Visit) -> Any:
    if not builder.hot or not _guard_of(node.op, node.left, node.right):
        return _guarded(builder, node, visit)
    names: dict[str, Any] = {}
    bounded = _variables(node, names)
    if bounded is None:
        return _guarded(builder, node, visit)
    if not names:
        return node

    def visit_formula(part: Any) -> Any:
        if type(part) is ast.UnaryOp:
            return builder.at(part, ast.UnaryOp(part.op, visit_formula(part.operand)))
        return _guarded(builder, part, visit_formula) if type(part) is ast.BinOp else part

    tests = [_is_cheap(builder, name, bounded) for name in names.values()]
    test = tests[0] if len(tests) == 1 else builder.at(node, ast.BoolOp(ast.And(), tests))
    return builder.at(node, ast.IfExp(test, node, visit_formula(node)))


def augmented(builder: Builder, node: Any, visit: Visit) -> Any:
    value = node.value
    node.target, node.value = visit(node.target), visit(value)
    if type(node.op) is ast.Add:
        node.value = _added(builder, node.target, value, node.value)
    elif guard := _guard_of(node.op, node.target, value):
        if type(node.target) is ast.Name:
            old = builder.at(node.target, ast.Name(node.target.id, LOAD))
            return builder.at(node, ast.Assign([node.target], builder.call(node, f"i{guard}", old, node.value)))
        node.target.value = builder.call(node.target, "place", node.target.value)
    return node

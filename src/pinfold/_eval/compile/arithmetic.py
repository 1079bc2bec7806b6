"""Rewrites the operators that can make something huge.

Each becomes a call of its guard. A formula, which is made only of variables and numbers, needs no guard if the
variables hold small numbers. So hot code gets both forms: `a * b if <both are small> else <mul>(a, b)`.
"""

import ast
from collections.abc import Callable
from typing import Any

from pinfold._eval.budgets.operators import WORD
from pinfold._eval.compile.nodes import LOAD, Builder, at, variable

_GUARDED = {
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
}
_NEVER_LARGE = frozenset([ast.Constant, ast.UnaryOp, ast.JoinedStr, ast.List, ast.Tuple, ast.ListComp])
# These bound the size of a formula's result, and so the time that it takes.
_MAX_FORMULA_DEPTH, _MAX_EXPONENT = 16, 64
_SEGMENT = 100  # Operators. Python compiles a tree only if it is less deep than the recursion limit.
_IS = ast.Is()
Visit = Callable[[Any], Any]


def _is_number(node: Any) -> bool:
    if type(node) is ast.UnaryOp:
        node = node.operand
    return type(node) is ast.Constant and isinstance(node.value, (int, float)) and node.value < WORD


def _is_float(node: Any) -> bool:
    return type(node) is ast.Constant and type(node.value) is float


def _may_explode(node: Any) -> bool:
    """Whether the operation could make a huge number out of small ones."""
    if type(node.op) is not ast.Pow and type(node.op) is not ast.LShift:
        return False
    is_constant = type(node.right) is ast.Constant and _is_number(node.right)
    return type(node.left) is not ast.Name or not is_constant or node.right.value > _MAX_EXPONENT


def _guard_of(operator: Any, left: Any, right: Any) -> str | None:
    kind = type(operator)
    if kind not in _GUARDED or _is_float(left):
        return None
    if (kind in (ast.Div, ast.FloorDiv) and _is_number(right)) or (kind is not ast.Mod and _is_float(right)):
        return None
    return _GUARDED[kind]


def _added(builder: Builder, left: Any, right: Any, visit: Visit) -> Any:
    """Visit the right side of a `+`. A sequence can only double if that side is large, and was not just priced."""
    kind = type(right)
    if kind in _NEVER_LARGE or _is_number(left) or (kind is ast.BinOp and type(right.op) is not ast.Add):
        return visit(right)
    right = visit(right)
    if parts := builder.twice(right):
        first, again = parts
        return at(
            right, ast.IfExp(builder.type_test(first, _IS, "int"), again, builder.call(right, "priced addend", again))
        )
    return builder.call(right, "priced addend", right)


def _variables(node: Any, names: dict[str, Any], depth: int = 0) -> bool | None:
    """Collect the variables of a formula.

    Returns None for any other expression, and else whether integers must also be small.
    """
    if type(node) is ast.Name:
        names.setdefault(node.id, node)
        return False
    if _is_number(node):
        return False
    if type(node) is ast.UnaryOp:
        return _variables(node.operand, names, depth)
    if type(node) is not ast.BinOp or depth > _MAX_FORMULA_DEPTH or _may_explode(node):
        return None
    left, right = _variables(node.left, names, depth + 1), _variables(node.right, names, depth + 1)
    if left is None or right is None:
        return None
    kind = type(node.op)
    return (
        left or right or kind is ast.Pow or (kind in _GUARDED and not (_is_number(node.left) or _is_number(node.right)))
    )


def _is_cheap(builder: Builder, name: Any, bounded: bool) -> Any:
    if name.id in builder.counters:
        return variable(name, builder.counters[name.id])
    test = builder.type_test(name, _IS, "int")
    if bounded:
        low, high = at(name, ast.Constant(-WORD)), at(name, ast.Constant(WORD))
        test = at(name, ast.BoolOp(ast.And(), [test, at(name, ast.Compare(low, [ast.Lt(), ast.Lt()], [name, high]))]))
    return at(name, ast.BoolOp(ast.Or(), [test, builder.type_test(name, _IS, "float")]))


def _guarded(builder: Builder, node: Any, left: Any, visit: Visit) -> Any:
    """One operation, whose `left` side has been visited."""
    if type(node.op) is ast.Add:
        right = _added(builder, node.left, node.right, visit)
    elif guard := _guard_of(node.op, node.left, node.right):
        return builder.call(node, guard, left, visit(node.right))
    else:
        right = visit(node.right)
    # A new node, because the old one may also serve as the quick branch.
    return node if left is node.left and right is node.right else at(node, ast.BinOp(left, node.op, right))


def _both_forms(builder: Builder, node: Any) -> Any:
    """The rewritten formula, or None if it is not one."""
    names: dict[str, Any] = {}
    bounded = _variables(node, names)
    if bounded is None or not names:
        return None if bounded is None else node

    def visit(part: Any) -> Any:
        if type(part) is ast.UnaryOp:
            return at(part, ast.UnaryOp(part.op, visit(part.operand)))
        return _guarded(builder, part, visit(part.left), visit) if type(part) is ast.BinOp else part

    tests = [_is_cheap(builder, name, bounded) for name in names.values()]
    test = tests[0] if len(tests) == 1 else at(node, ast.BoolOp(ast.And(), tests))
    return at(node, ast.IfExp(test, node, visit(node)))


def binary(builder: Builder, node: Any, visit: Visit) -> Any:
    """`a + b + c` is a tree that leans left. This walks it in a loop, since it may have thousands of terms."""
    chain, left = [], None
    while type(node) is ast.BinOp:
        if builder.hot and _guard_of(node.op, node.left, node.right) and (left := _both_forms(builder, node)):
            break
        chain.append(node)
        node = node.left
    left, segments = left or visit(node), []
    for count, node in enumerate(reversed(chain), 1):
        left = _guarded(builder, node, left, visit)
        if not count % _SEGMENT:  # The value so far is put down, and picked up again as the very next step.
            segments.append(builder.call(node, "put down", left))
            left = builder.call(node, "pick up")
    if not segments:
        return left
    return at(node, ast.Subscript(at(node, ast.Tuple([*segments, left], LOAD)), at(node, ast.Constant(-1)), LOAD))


def augmented(builder: Builder, node: Any, visit: Visit) -> Any:
    guard = _guard_of(node.op, node.target, node.value)
    node.target = visit(node.target)
    node.value = _added(builder, node.target, node.value, visit) if type(node.op) is ast.Add else visit(node.value)
    if guard and type(node.target) is ast.Name:
        old = variable(node.target, node.target.id)
        return at(node, ast.Assign([node.target], builder.call(node, f"i{guard}", old, node.value)))
    if guard:
        node.target.value = builder.call(node.target, "augmented target", node.target.value)
    return node

"""Finds the sources that need no guard and no budget: short formulas, as long as they are given only small numbers.

Such a source has no loop and makes no sequence, and its integers stay within some thousand bits for each of its nodes.
So it runs as it was written. For any other values the same text is compiled again, with its guards.
"""

import ast
import math
from collections.abc import Iterable, Mapping
from typing import Any

from pinfold._eval.budgets.operators import WORD

_PARTS = frozenset(
    [ast.Module, ast.Expr, ast.Expression, ast.Name, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call]
)
_MAX_WEIGHT = 512  # The number of nodes, times each exponent.
_MATH = "acos asin atan atan2 ceil cos degrees exp fabs floor hypot log log10 log2 radians sin sqrt tan tanh trunc"
# None of these makes a number larger than a float can be. They are kept by identity, so that no `__eq__` runs.
_FUNCTIONS = {id(each): each for each in (abs, bool, float, int, max, min, *map(vars(math).get, _MATH.split()))}


def is_formula(nodes: list[Any]) -> bool:
    """`nodes` are all those of a source."""
    weight = len(nodes)
    for node in nodes:
        kind = type(node)
        if kind in _PARTS:
            continue
        if kind is ast.Constant:
            if type(node.value) is not float and not (type(node.value) in (int, bool) and node.value < WORD):
                return False
        elif kind is not ast.BinOp:
            return False
        elif type(node.op) is ast.Pow or type(node.op) is ast.LShift:
            exponent = node.right.value if type(node.right) is ast.Constant else None
            if not isinstance(exponent, (int, float)):
                return False
            weight *= max(1, math.ceil(min(exponent, _MAX_WEIGHT)))
    return weight <= _MAX_WEIGHT


def are_safe(variables: Iterable[str], names: Mapping[str, Any], builtins: Mapping[str, Any]) -> bool:
    """Whether each variable of a formula holds a small number, or a function that makes no large one."""
    for variable in variables:
        value: Any = names[variable] if variable in names else builtins.get(variable)
        kind = type(value)
        if kind is not float and not (-WORD < value < WORD if kind is int else kind is bool or id(value) in _FUNCTIONS):
            return False
    return True

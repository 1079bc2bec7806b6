"""Finds the sources that need no guard and no budget: short formulas, as long as they are given only small numbers.

A formula has only numbers, variables, operators, parentheses and calls. So it has no loop and makes no sequence, and
its integers stay within some thousand bits for each of its words. It runs as it was written. For any other values, the
same text is compiled again with its guards.

Making a syntax tree costs more than running most formulas, so they are recognised by their words. This is only a
shortcut: it never refuses, and whatever it has any doubt about goes to the checker.
"""

import keyword
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pinfold._eval.budgets.operators import WORD
from pinfold._eval.library.builtin_names import BUILTIN_NAMES
from pinfold._eval.permissions import Permissions

_WORDS = re.compile(r"[\w.]+(?:(?<=\de)[-+]\d+)?|[*/<>=!]+|\S", re.ASCII).findall
_NUMBER = re.compile(r"\d{1,18}(\.\d*)?(e[-+]?\d+)?|\.\d+", re.ASCII).fullmatch
# Each operator, and the nodes that it can be a part of.
_OPERATORS = {
    "+": "Add UAdd", "-": "Sub USub", "*": "Mult", "/": "Div", "//": "FloorDiv", "%": "Mod", "**": "Pow",
    "<": "Lt", "<=": "LtE", ">": "Gt", ">=": "GtE", "==": "Eq", "!=": "NotEq",
    "and": "And", "or": "Or", "not": "Not", "if": "IfExp", "else": "IfExp",
}  # fmt: skip
_MAX_WEIGHT = 512  # The number of words, times each exponent.
_MAX_CHARACTERS = 2000
_WRAPPERS = 2  # The nodes around an expression: `Module` and `Expr`.
_MATH = "acos asin atan atan2 ceil cos degrees exp fabs floor hypot log log10 log2 radians sin sqrt tan tanh trunc"
# None of these makes a number larger than a float can be. They are kept by identity, so that no `__eq__` runs.
_FUNCTIONS = {id(each): each for each in (abs, bool, float, int, max, min, *map(vars(math).get, _MATH.split()))}


class Formulas:
    def __init__(self, permissions: Permissions, builtins: Mapping[str, Any]) -> None:
        rules, self._limits, self._builtins = permissions.rules, permissions.limits, builtins
        self._has_denials = bool(rules.denied["eval-syntax"] or rules.denied["eval-call"])
        self._operators = {
            word for word, nodes in _OPERATORS.items() if rules.allowed["eval-syntax"].issuperset(nodes.split())
        }
        self._not_variables = {*keyword.kwlist, *BUILTIN_NAMES.difference(builtins)}

    def variables_of(self, source: str) -> set[str] | None:
        """None unless the source, if it is an expression at all, is a formula that the checker would accept."""
        if self._has_denials or len(source) > _MAX_CHARACTERS or "__" in source or not source.isascii():
            return None
        words: list[str] = _WORDS(source)
        variables: set[str] = set()
        opened: list[str] = []  # For each open parenthesis, the variable that it calls, or "".
        weight, operations, previous = len(words), 0, ""
        for index, word in enumerate(words):
            if word in self._operators:
                operations += 1
                if word == "**":
                    exponent, after = (*words[index + 1 : index + 3], "", "")[:2]
                    if not _NUMBER(exponent) or after == "**":
                        return None
                    weight *= max(1, math.ceil(min(float(exponent), _MAX_WEIGHT)))
            elif word == "(":
                if previous == ")" or previous[:1].isdigit():
                    return None
                opened.append(previous if previous in variables else "")
                operations += previous in variables
            elif word == ")" and opened and previous != "(":
                opened.pop()
            elif word == "," and opened and opened[-1]:  # Any other comma would make a tuple.
                if opened[-1] == "round" and not _are_few_digits(words[index + 1 : index + 3]):
                    return None
            elif word.isidentifier() and word not in self._not_variables:
                if word == "round" and words[index + 1 : index + 2] != ["("]:
                    return None
                variables.add(word)
            elif not _NUMBER(word):
                return None
            previous = word
        fits = operations + _WRAPPERS <= self._limits.depth and len(words) + _WRAPPERS <= self._limits.nodes
        return variables if fits and weight <= _MAX_WEIGHT else None

    def are_safe(self, variables: Iterable[str], names: Mapping[str, Any]) -> bool:
        """Whether each variable of a formula holds a small number, or a function that makes no large one."""
        for variable in variables:
            value: Any = names[variable] if variable in names else self._builtins.get(variable)
            kind = type(value)
            if kind is float or (-WORD < value < WORD if kind is int else kind is bool or id(value) in _FUNCTIONS):
                continue
            if variable != "round" or variable in names:
                return False
        return True


def _are_few_digits(words: list[str]) -> bool:
    """`round` makes a power of ten out of its second argument."""
    return words[1:] == [")"] and words[0].isdigit() and len(words[0]) <= 2

"""Rewrites loops and comprehensions, so that each turn is drawn from the budget.

Light code neither calls nor keeps anything, so it reads the clock only once in a stride of turns. A `for` over
`range(...)` goes through `<counted>`, which also returns a flag: whether the loop's variable will be a small integer.
Formulas test that flag in place of the variable. It is found at run time, because `range` may be any object.
"""

import ast
import enum
from collections.abc import Callable, Container
from typing import Any

from pinfold._eval.budgets.budget import MAX_STRIDE
from pinfold._eval.compile.nodes import (
    LOAD,
    STORE,
    Builder,
    at,
    bound_name,
    names_in,
    statement,
    template,
    variable,
    walk,
)

_LIGHT = frozenset([
    ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.If, ast.Assign,
    ast.AugAssign, ast.Pass, ast.Break, ast.Continue, ast.Return,
])  # fmt: skip
_LIGHT_OR_CALL = _LIGHT | {ast.Call}
_LONG_STRIDE = 256  # For turns that work only on their own counter, which cannot be slow.
Visit = Callable[[Any], Any]


class Use(enum.Enum):
    """How the items of a comprehension are drawn."""

    ALL = enum.auto()
    SOME = enum.auto()
    SLOWLY = enum.auto()  # With work of unknown cost in between, such as the `key` of `max`.


def light_nodes(roots: list[Any], callee: str = "") -> list[Any]:
    """All nodes of the code if it is light, else none. It may call the function named `callee`."""
    nodes = walk(roots, _LIGHT_OR_CALL if callee else _LIGHT)
    for node in nodes:
        if type(node) is ast.Compare and any(type(each) in (ast.In, ast.NotIn) for each in node.ops):
            return []
        if type(node) is ast.Call and getattr(node.func, "id", None) != callee:
            return []
    return nodes


def take_turn(builder: Builder, node: Any, light: bool) -> Any:
    """An expression that takes one turn, and is true."""
    if not light:
        return builder.call(node, "next", builder.call(node, "timed turns"))
    return builder.call(node, "next", template("state.budget.turns or turns()"))


def _counter(loop: Any, inside: list[Any]) -> str | None:
    """The variable of a loop over `range(...)`, if nothing `inside` the loop sets it."""
    if type(loop.target) is ast.Name and type(loop.iter) is ast.Call and getattr(loop.iter.func, "id", "") == "range":
        return None if loop.target.id in map(bound_name, walk(inside)) else loop.target.id
    return None


def _counted(builder: Builder, iterable: Any, flag: str, stride: int, to_the_end: bool) -> tuple[Any, Any]:
    """A target and a value that set the flag and `<items>`. A stride of 0 reads the clock at each turn."""
    target = at(iterable, ast.Tuple([variable(iterable, flag, STORE), variable(iterable, "<items>", STORE)], STORE))
    options = [at(iterable, ast.Constant(each)) for each in (stride, to_the_end)]
    return target, builder.call(iterable, "counted", iterable, *options)


def for_statement(builder: Builder, node: Any, visit_all: Visit, locals_: Container[str]) -> list[Any]:
    """`locals_` are the variables that only the code at hand can set."""
    light = light_nodes(node.body)
    counter = _counter(node, node.body) if getattr(node.target, "id", "") in locals_ else None
    (node.iter,), node.orelse = visit_all([node.iter]), visit_all(node.orelse)
    outer = builder.hot, builder.counters
    builder.hot = True
    (node.target,) = visit_all([node.target])
    if counter:
        builder.counters = {**builder.counters, counter: f"<{counter} is small>"}
    node.body = visit_all(node.body)
    flags = builder.counters
    builder.hot, builder.counters = outer
    if not counter:
        node.iter = builder.call(node.iter, "loop" if light else "timed loop", node.iter)
        return [node]
    to_the_end = not any(type(each) in (ast.Break, ast.Return) for each in light)
    target, value = _counted(builder, node.iter, flags[counter], MAX_STRIDE if light else 0, to_the_end)
    node.iter = variable(value, "<items>")
    return [at(value, ast.Assign([target], value)), node]


def while_statement(builder: Builder, node: Any, visit_children: Visit) -> Any:
    """Also for `async for`."""
    light = type(node) is ast.While and bool(light_nodes([node.test, *node.body]))
    was_hot, builder.hot = builder.hot, True
    visit_children(node)
    builder.hot = was_hot
    node.body.insert(0, statement(take_turn(builder, node, light)))
    return node


def _stride(results: list[Any], clause: Any, counter: str | None) -> int:
    """For the innermost clause. Its results are kept, so they must be old objects, or numbers made of the counter."""
    nodes = light_nodes([*results, *clause.ifs])
    if nodes and counter and names_in(nodes) <= {counter}:
        return _LONG_STRIDE
    made = [result for result in results if type(result) is not ast.Name]
    return MAX_STRIDE if nodes and names_in(walk(made)) <= {counter} else 0


def comprehension(builder: Builder, node: Any, visit: Visit, use: Use) -> Any:
    fields = ("key", "value") if type(node) is ast.DictComp else ("elt",)
    results = [getattr(node, field) for field in fields]
    outer = builder.hot, builder.temporaries, builder.counters
    # Python gives a `:=` here to the outer scope. A generator may run after an outer loop has moved on.
    builder.temporaries, builder.counters = False, {} if type(node) is ast.GeneratorExp else dict(builder.counters)
    clauses = []
    for index, clause in enumerate(node.generators):
        later = node.generators[index + 1 :]
        counter = None if clause.is_async else _counter(clause, [*results, *clause.ifs, *later])
        stride = 0 if later or use is Use.SLOWLY else _stride(results, clause, counter)
        iterable, builder.hot = visit(clause.iter), True
        clause.target = visit(clause.target)
        if counter:
            flag = builder.counters[counter] = f"<{counter} is small>"
            target, value = _counted(builder, iterable, flag, stride, use is Use.ALL)
            clauses.append(ast.comprehension(target, at(value, ast.Tuple([value], LOAD)), [], 0))
            clause.iter = variable(value, "<items>")
        else:
            loop = "loop" if stride else "timed loop"
            clause.iter = iterable if clause.is_async else builder.call(iterable, loop, iterable)
        clause.ifs = [visit(each) for each in clause.ifs]
        if clause.is_async:
            clause.ifs.insert(0, take_turn(builder, iterable, False))
        clauses.append(clause)
    node.generators = clauses
    for field, result in zip(fields, results, strict=True):
        setattr(node, field, result and visit(result))  # From 3.15, `{**each for each in dicts}` has no value.
    builder.hot, builder.temporaries, builder.counters = outer
    return node

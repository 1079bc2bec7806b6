"""The code that each function runs on its way in and out, to count its depth and to look at the clock.

Anything may call a function, on any thread, so it must first find that thread's budget. That is most of what a call
costs. A light function that calls only itself already has the budget, and is split in two: the function as the source
sees it, which enters as usual, and an inner one that recurses with the budget and the depth as arguments.
"""

import ast
from types import CodeType
from typing import Any

from pinfold._eval.compile.loops import light_nodes
from pinfold._eval.compile.nodes import (
    STORE,
    Builder,
    after_preamble,
    at,
    definition,
    parameters,
    template,
    variable,
)


def is_light(function: Any) -> bool:
    return bool(light_nodes(function.body[after_preamble(function.body) :], function.name))


def add_entry_and_exit(builder: Builder, function: Any, light: bool) -> None:
    """The usual case of `budgets.functions.make_enter` is written out, because a call would double the cost."""
    index = after_preamble(function.body)
    quick = [template("budget.depth = depth + 1")]
    if light:
        test = template("budget.credit and depth < budget.ceiling")
        quick.append(template("budget.credit -= 1"))
    else:
        test = template("depth and clock() < budget.next_check and depth < budget.ceiling")
    enter = at(function, ast.Assign([variable(function, "<budget>", STORE)], builder.call(function, "enter")))
    leave = [template("budget.depth = depth"), template("if not depth: budget.end()")]
    function.body[index:] = [
        template("depth = (budget := state.budget).depth"),
        at(function, ast.If(test, quick, [enter])),
        at(function, ast.Try(function.body[index:] or [template("pass")], [], [], leave)),
    ]


def split_recursion(builder: Builder, function: Any) -> Any:
    """Move the body of a light function to an inner one, and return that. None if its calls do not allow it.

    The function's name must be bound by nothing else, so that each call by that name is a call of itself.
    """
    index, arguments = after_preamble(function.body), function.args
    names = [each.arg for each in arguments.posonlyargs + arguments.args]
    calls = [node for node in light_nodes(function.body[index:], function.name) if type(node) is ast.Call]
    if not calls or arguments.vararg or arguments.kwonlyargs or arguments.kwarg or getattr(function, "type_params", ()):
        return None
    if any(len(call.args) != len(names) for call in calls):
        return None
    inner, budget = builder.helper(f"{function.name} again"), template("budget")
    for call in calls:
        call.func, call.args = inner, [budget, template("depth + 1"), *call.args]
    values = [variable(function, name) for name in names]
    first = at(function, ast.Call(inner, [budget, template("budget.depth"), *values], []))
    # The inner function tests only the credit, so that must not reach past the ceiling.
    trim = template("if budget.depth + budget.credit > budget.ceiling: budget.credit = 0")
    body, function.body[index:] = function.body[index:], [trim, at(function, ast.Return(first))]
    return definition(function, inner.id, parameters(function, ["<budget>", "<depth>", *names]), body)


def add_descent(builder: Builder, inner: Any) -> None:
    """What the inner function does in place of an entry. The outer one's exit puts the depth back."""
    quick = [template("budget.credit -= 1"), template("budget.depth = depth")]
    slow = at(inner, ast.Expr(builder.call(inner, "descend", template("budget"), template("depth"))))
    inner.body.insert(0, at(inner, ast.If(template("not budget.credit"), [slow], quick)))


def is_inner(code: CodeType) -> bool:
    return code.co_argcount > 0 and code.co_varnames[0] == "<budget>"


def with_source_names(code: Any) -> Any:
    """The code, with each function in it named as in the source, whatever the rewriter has wrapped around it."""
    if type(code) is not CodeType:
        return code
    name, path = code.co_name, code.co_qualname.removeprefix("<module>.<locals>.")
    if is_inner(code):
        name = path = name[1:].partition(" ")[0]
    return code.replace(co_name=name, co_qualname=path, co_consts=tuple(map(with_source_names, code.co_consts)))

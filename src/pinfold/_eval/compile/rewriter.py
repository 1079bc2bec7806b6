"""Turns checked source into source that asks the guards.

CPython runs the result, so the source means what it means in Python wherever a guard does not say no. The rewriter
only has to find each place where code can reach something or spend something:

| The source has                     | It becomes                                                              |
|------------------------------------|-------------------------------------------------------------------------|
| `a.b`                              | `<read>(a, "b")`, or `<view>(a).b` as a target                          |
| `a * b`, `**`, `<<`, `%`, `/`      | A call that prices the result first (see `arithmetic`)                  |
| A loop or a comprehension          | The same, drawing one turn from the budget each time round              |
| A function                         | The same, counting its depth, and starting a budget if none is running  |
| An f-string, `str(a)`              | The same, once the length of the text has been priced                   |
| `except`, `finally`, a `with`      | The same, and `<proceed>()`, which raises again if a budget is spent    |
| `class`, a class pattern           | The same, with a hook that marks the class or judges the pattern        |

Three invariants hold:

- Guards are builtins with names such as `<read>`. No source can spell such a name, so none can rebind or shadow one.
- Each part of the source is still evaluated once, and in Python's order. Only a plain variable is ever read twice.
- Each new node takes the position of the one that it replaces, so tracebacks point into the source as written.

A call costs more than most operations. So in code that may run many times, which is called hot, the guard's usual case
is written out inline, such as `type(x) is int`, and the call remains as the other branch. Code that runs once gets only
the call, which is quicker to compile.

The obvious alternative, an interpreter of the tree, would be ten times slower and would have to imitate Python.
"""

import ast
from collections.abc import Container
from typing import Any

from pinfold._eval.budgets.text_sizes import width_of
from pinfold._eval.compile import arithmetic
from pinfold._eval.compile.checker import CHILDREN
from pinfold._eval.compile.nodes import LOAD, STORE, Builder
from pinfold._eval.runtime.ownership import ADOPTER

# Code made only of these neither calls nor keeps anything, so it need not read the clock at every turn.
_LIGHT = (
    ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.If, ast.Assign,
    ast.AugAssign, ast.Pass, ast.Break, ast.Continue, ast.Return, ast.operator, ast.unaryop, ast.boolop,
    ast.expr_context, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Is, ast.IsNot,
)  # fmt: skip
_DRAINING = frozenset("all any dict frozenset list max min set sorted sum tuple".split())
# The usual case of `functions.entrance` is written out, because a call would double the cost.
_FUNCTION = """
budget = state.budget
depth = budget.depth
if {} and depth < budget.ceiling:
    budget.depth = depth + 1
    {}
else:
    budget = enter()
try:
    pass
finally:
    budget.depth = depth
    if not depth:
        budget.end()
"""
_TIMED_FUNCTION = _FUNCTION.format("depth and clock() < budget.next_check", "")
_LIGHT_FUNCTION = _FUNCTION.format("budget.credit", "budget.credit -= 1")


def _is_light(nodes: list[Any], own_name: str = "") -> bool:
    return all(
        isinstance(each, _LIGHT) or (type(each) is ast.Call and getattr(each.func, "id", None) == own_name)
        for node in nodes
        for each in ast.walk(node)
    )


def _after_preamble(body: list[Any]) -> int:
    """Where a statement may be inserted: after the docstring and any `from __future__`."""
    first = body[0] if body else None
    index = int(type(first) is ast.Expr and type(first.value) is ast.Constant and type(first.value.value) is str)
    while index < len(body) and type(body[index]) is ast.ImportFrom and body[index].module == "__future__":
        index += 1
    return index


class Rewriter(Builder):
    def __init__(self, methods: Container[str], bound: Container[str], lazy_annotations: bool) -> None:
        super().__init__()
        self._methods = methods
        self._bound = bound
        self._lazy_annotations = lazy_annotations
        self._in_function = self._yields = False
        self._matchers: list[Any] = []
        self._patterns = 0

    def visit(self, node: Any) -> Any:
        kind = type(node)
        if kind is ast.Name or kind is ast.Constant:
            return node
        return _HANDLERS.get(kind, Rewriter._children)(self, node)

    def _children(self, node: Any) -> Any:
        for field in CHILDREN[type(node)]:
            child = getattr(node, field)
            if type(child) is list:
                setattr(node, field, self._each(child))
            elif child is None:
                pass
            elif field != "annotation" and field != "returns":
                setattr(node, field, self.visit(child))
            elif not self._lazy_annotations:
                setattr(node, field, self._without_temporaries(self.visit, child))
        return node

    def _without_temporaries(self, visit: Any, node: Any) -> Any:
        """Visit code where Python forbids `:=`, or gives it to an outer scope."""
        before, self.temporaries = self.temporaries, False
        result = visit(node)
        self.temporaries = before
        return result

    def on_TypeAlias(self, node: Any) -> Any:
        return self._without_temporaries(self._children, node)

    def _each(self, nodes: list[Any]) -> list[Any]:
        result: list[Any] = []
        for node in nodes:
            new = node and self.visit(node)
            if type(new) is list:
                result += new
            else:
                result.append(new)
        return result

    def _repeated(self, node: Any) -> Any:
        """Visit code that may run many times, where an inline test is worth its time to compile."""
        before, self.hot = self.hot, True
        self._children(node)
        self.hot = before
        return node

    def on_Module(self, node: Any) -> Any:
        self._children(node)
        if self.helpers:  # This makes them quicker to look up.
            index = _after_preamble(node.body)
            node.body.insert(index, self.at(node.body[0], ast.Global(sorted(self.helpers))))
        return node

    # Attributes

    def on_Attribute(self, node: Any) -> Any:
        value, name = self.visit(node.value), node.attr
        mangled = name[:2] == "__" and name[-2:] != "__"  # Only the compiler knows what it becomes.
        parts = self.twice(value) if name[:2] != "__" else None
        if type(node.ctx) is ast.Load and not mangled and not (self.hot and name in self._methods):
            read = self.call(node, "read", parts[1] if parts else value, self.at(node, ast.Constant(name)))
            if not parts:
                return read
            node.value = parts[1]
            return self.at(node, ast.IfExp(self._type_in(parts[0], "transparent"), node, read))
        # The dot stays, on the object itself if its type allows that, and else on a view of it.
        method = type(node.ctx) is ast.Load and not mangled
        if parts:
            test = self._type_in(parts[0], f"direct {name}" if method else "transparent")
            if method:
                test = self.at(node, ast.BoolOp(ast.Or(), [test, self._type_in(parts[1], "transparent")]))
            node.value = self.at(node, ast.IfExp(test, parts[1], self.call(node, "view", parts[1])))
        elif method:
            node.value = self.call(node, "gate", value, self.helper(node, f"direct {name}"))
        else:
            node.value = self.call(node, "view", value)
        return node

    def _type_in(self, value: Any, classes: str) -> Any:
        return self.at(value, ast.Compare(self.call(value, "type", value), [ast.In()], [self.helper(value, classes)]))

    # Operators and text

    def on_BinOp(self, node: Any) -> Any:
        return arithmetic.binary(self, node, self.visit)

    def on_AugAssign(self, node: Any) -> Any:
        return arithmetic.augmented(self, node, self.visit)

    def on_Assign(self, node: Any) -> Any:
        self._children(node)
        if any(type(each) is ast.Subscript and type(each.slice) is ast.Slice for each in node.targets):
            node.value = self.call(node.value, "piece", node.value)
        return node

    def on_Starred(self, node: Any) -> Any:
        self._children(node)
        if type(node.ctx) is ast.Load:
            node.value = self.call(node, "piece", node.value)
        return node

    def on_FormattedValue(self, node: Any) -> Any:
        node.value = self.call(node.value, "shown", self.visit(node.value))
        specification = node.format_spec
        if specification is not None:
            parts = getattr(specification, "values", [specification])
            if any(type(part) is not ast.Constant or width_of(part.value) > 1000 for part in parts):
                checked = self.call(node, "specification", self.visit(specification))
                node.format_spec = self.at(node, ast.JoinedStr([self.at(node, ast.FormattedValue(checked, -1, None))]))
        return node

    def on_Call(self, node: Any) -> Any:
        name = node.func.id if type(node.func) is ast.Name and node.func.id not in self._bound else ""
        only = node.args[0] if len(node.args) == 1 else None
        if name in _DRAINING and type(only) is ast.GeneratorExp and len(only.generators) == 1:
            if not only.generators[0].is_async:  # It cannot outlive the call, so it needs no budget of its own.
                node.args, node.keywords = [self._comprehension(only)], self._each(node.keywords)
                return node
        self._children(node)
        if name == "str" and only is not None and type(only) is not ast.Starred:
            node.args = [self.call(only, "shown", node.args[0])]
        return node

    # Loops

    def _turn(self, node: Any, light: bool) -> Any:
        """An expression that takes one turn, and is true."""
        if not light:
            return self.call(node, "next", self.call(node, "timed turns"))
        ready = self.attribute(self.attribute(self.helper(node, "state"), "budget"), "turns")
        return self.call(node, "next", self.at(node, ast.BoolOp(ast.Or(), [ready, self.call(node, "turns")])))

    def on_For(self, node: Any) -> Any:
        light = _is_light(node.body)
        self._repeated(node)
        node.iter = self.call(node.iter, "loop" if light else "timed loop", node.iter)
        return node

    def on_While(self, node: Any) -> Any:
        light = type(node) is ast.While and _is_light([node.test, *node.body])
        self._repeated(node)
        node.body.insert(0, self.statement(self._turn(node, light)))
        return node

    on_AsyncFor = on_While

    def _comprehension(self, node: Any) -> Any:
        self._without_temporaries(self._repeated, node)
        for clause in node.generators:
            if clause.is_async:
                clause.ifs.insert(0, self._turn(clause.iter, False))
            else:
                clause.iter = self.call(clause.iter, "timed loop", clause.iter)
        return node

    on_ListComp = on_SetComp = on_DictComp = _comprehension

    def on_GeneratorExp(self, node: Any) -> Any:
        return self.call(node, "generator", self._comprehension(node))

    # Functions and classes

    def on_Yield(self, node: Any) -> Any:
        self._yields = True
        return self._children(node)

    on_YieldFrom = on_Yield

    def _scope(self, node: Any, in_function: bool) -> bool:
        """Visit a definition, and return whether its own body yields."""
        body, node.body = node.body, []
        self._without_temporaries(self._children, node)
        outer = self.hot, self._in_function, self._yields, self.temporaries
        self.hot, self._in_function, self._yields = in_function, in_function, False
        self.temporaries = in_function and type(node) is not ast.Lambda
        node.body = self._each(body) if type(body) is list else self.visit(body)
        yields = self._yields
        self.hot, self._in_function, self._yields, self.temporaries = outer
        return yields

    def on_Lambda(self, node: Any) -> Any:
        self._scope(node, True)
        return self.call(node, "function", node)

    def on_FunctionDef(self, node: Any) -> Any:
        index = _after_preamble(node.body)
        template = _LIGHT_FUNCTION if _is_light(node.body[index:], node.name) else _TIMED_FUNCTION
        if self._scope(node, True) or type(node) is ast.AsyncFunctionDef:
            node.decorator_list.append(self.helper(node, "function"))
            return node
        *entry, guard = self.template(node, template)
        guard.body = node.body[index:] or guard.body
        node.body[index:] = [*entry, guard]
        return node

    on_AsyncFunctionDef = on_FunctionDef

    def on_ClassDef(self, node: Any) -> Any:
        self._scope(node, False)
        adopter = ast.Assign([self.at(node, ast.Name(ADOPTER, STORE))], self.helper(node, "adopter"))
        node.body.insert(_after_preamble(node.body), self.at(node, adopter))
        return node

    # Going on after an exception

    def _proceed(self, node: Any) -> Any:
        return self.statement(self.call(node, "proceed"))

    def on_Try(self, node: Any) -> Any:
        self._children(node)
        for handler in node.handlers:
            handler.body.insert(0, self._proceed(handler))
        if node.finalbody:
            node.finalbody.insert(0, self._proceed(node.finalbody[0]))
        return node

    on_TryStar = on_Try

    def on_With(self, node: Any) -> Any:
        return [self._children(node), self._proceed(node)]

    on_AsyncWith = on_With

    # Patterns

    def on_Match(self, node: Any) -> Any:
        outer, self._matchers = self._matchers, []
        self._children(node)
        assignments, self._matchers = self._matchers, outer
        if self._in_function or not assignments:
            return [*assignments, node]
        targets: list[Any] = [self.at(node, ast.Name(each.targets[0].id, ast.Del())) for each in assignments]
        return [*assignments, self.at(node, ast.Try([node], [], [], [self.at(node, ast.Delete(targets))]))]

    def _deferred(self, node: Any, helper: str, expression: Any, *details: Any) -> Any:
        """A pattern takes only dotted names, so what it needs is put in a variable before the `match`."""
        self._patterns += 1
        name = f"<pattern {self._patterns}>"
        nothing = ast.arguments([], [], None, [], [], None, [])
        find = self.at(node, ast.Lambda(nothing, self._without_temporaries(self.visit, expression)))
        value = self.call(node, helper, find, *[self.at(node, ast.Constant(each)) for each in details])
        self._matchers.append(self.at(node, ast.Assign([self.at(node, ast.Name(name, STORE))], value)))
        return self.at(node, ast.Name(name, LOAD))

    def on_MatchClass(self, node: Any) -> Any:
        node.patterns, node.kwd_patterns = self._each(node.patterns), self._each(node.kwd_patterns)
        if node.patterns or node.kwd_attrs or type(node.cls) is not ast.Name:
            lazy = self._deferred(node, "matcher", node.cls, len(node.patterns), *node.kwd_attrs)
            node.cls = self.attribute(lazy, "matcher")
        return node

    def _dotted(self, node: Any) -> Any:
        if type(node) is ast.Attribute:
            node.value = self.call(node, "view", self.visit(node.value))
        return node

    def on_MatchValue(self, node: Any) -> Any:
        self._dotted(node.value)
        return node

    def on_MatchMapping(self, node: Any) -> Any:
        node.keys, node.patterns = [self._dotted(key) for key in node.keys], self._each(node.patterns)
        return node


_HANDLERS = {
    getattr(ast, name[3:]): method
    for name, method in vars(Rewriter).items()
    if name.startswith("on_") and hasattr(ast, name[3:])
}

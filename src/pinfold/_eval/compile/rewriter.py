"""Turns checked source into source that asks the guards.

CPython runs the result, so the source means what it means in Python wherever a guard does not say no. The rewriter
only has to find each place where code can reach something or spend something:

| The source has                     | It becomes                                                              |
|------------------------------------|-------------------------------------------------------------------------|
| `a.b`                              | `<read>(a, "b")`, or `<view>(a).b` as a target                          |
| `a * b`, `**`, `<<`, `%`, `/`      | A call that prices the result first (see `arithmetic`)                  |
| A loop or a comprehension          | The same, drawing a turn from the budget each time round (see `loops`)  |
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

Two more rewrites are only there for speed, and only for a scope that no other code sees: `fast_locals`, and the split
of a recursive function in `functions`.

The obvious alternative, an interpreter of the tree, would be ten times slower and would have to imitate Python.
"""

import ast
from collections.abc import Container
from typing import Any

from pinfold._eval.budgets.text_sizes import width_of
from pinfold._eval.compile import arithmetic, functions, loops
from pinfold._eval.compile.checker import Checker
from pinfold._eval.compile.fast_locals import NAME, Plan
from pinfold._eval.compile.nodes import (
    CHILDREN,
    LOAD,
    STORE,
    Builder,
    after_preamble,
    at,
    bound_name,
    definition,
    parameters,
    statement,
    variable,
)
from pinfold._eval.library.builtin_names import DRAINING, EXITS
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.ownership import ADOPTER

_IN = ast.In()


class Rewriter(Builder):
    def __init__(self, attributes: Attributes, checker: Checker, lazy_annotations: bool) -> None:
        super().__init__()
        self._attributes = attributes
        self._checker = checker
        self._lazy_annotations = lazy_annotations
        self._in_function = self._yields = False
        self._locals: Container[str] = ()  # Of the names that the code at hand sets, those that no other code can.
        self._callee: Any = None
        self._matchers: list[Any] = []
        self._patterns = 0
        self.has_inner_functions = False
        self.unshared: Container[Any] = ()  # The statements of the top level, if only this source sees its globals.

    def visit(self, node: Any) -> Any:
        kind = type(node)
        if kind is ast.Name or kind is ast.Constant:
            return node
        return _HANDLERS.get(kind, Rewriter._children)(self, node)

    def _children(self, node: Any) -> Any:
        for field in CHILDREN[type(node)]:
            child = getattr(node, field)
            if type(child) is list:
                if child:
                    setattr(node, field, self._each(child))
            elif type(child) in _LEAVES:
                pass
            elif field != "annotation" and field != "returns":
                setattr(node, field, self.visit(child))
            elif not self._lazy_annotations:
                setattr(node, field, self._elsewhere(self.visit, child))
        return node

    def _each(self, nodes: list[Any]) -> list[Any]:
        result: list[Any] = []
        for node in nodes:
            kind = type(node)
            new = node if kind in _LEAVES else _HANDLERS.get(kind, Rewriter._children)(self, node)
            if type(new) is list:
                result += new
            else:
                result.append(new)
        return result

    def _elsewhere(self, visit: Any, node: Any) -> Any:
        """Visit code that may run later or in a scope of its own, where it can use no variable of ours."""
        before = self.temporaries, self.counters
        self.temporaries, self.counters = False, {}
        result = visit(node)
        self.temporaries, self.counters = before
        return result

    def on_TypeAlias(self, node: Any) -> Any:
        return self._elsewhere(self._children, node)

    def on_If(self, node: Any) -> Any:
        """A chain of `elif` or of conditional expressions is walked in a loop, since it may be long."""
        link = node
        while type(link) is ast.IfExp:
            link.test, link.body, last = self.visit(link.test), self.visit(link.body), link.orelse
            if type(last) is not ast.IfExp:
                link.orelse = self.visit(last)
                return node
            link = last
        while True:
            link.test, link.body = self.visit(link.test), self._each(link.body)
            if len(link.orelse) != 1 or type(link.orelse[0]) is not ast.If:
                link.orelse = self._each(link.orelse)
                return node
            link = link.orelse[0]

    on_IfExp = on_If

    # The top level

    def on_Module(self, node: Any) -> Any:
        self._children(node)
        if self.helpers and node.body:  # This makes them quicker to look up.
            node.body.insert(after_preamble(node.body), at(node.body[0], ast.Global(sorted(self.helpers))))
        return node

    def as_function(self, body: list[Any], plan: Plan) -> Any:
        """A module that defines the function which `fast_locals` has planned."""
        if type(body[-1]) is ast.Expr:
            body[-1] = at(body[-1], ast.Return(body[-1].value))
        self._in_function, self.temporaries, self._locals = True, True, plan.variables
        first, body = body[0], self._each(body)
        if others := self._checker.bound - plan.variables | self.helpers:
            body.insert(0, at(first, ast.Global(sorted(others))))
        return ast.Module([definition(first, NAME, parameters(first, plan.arguments), body)], [])

    # Attributes

    def on_Attribute(self, node: Any) -> Any:
        is_called, is_read = node is self._callee, type(node.ctx) is ast.Load
        value, name = self.visit(node.value), node.attr
        if self._attributes.reads_keys and is_read and not is_called and name[:2] != "__":
            return self.call(node, "read key", value, at(node, ast.Constant(name)))
        mangled = name[:2] == "__" and name[-2:] != "__"  # Only the compiler knows what it becomes.
        parts = self.twice(value) if name[:2] != "__" else None
        if is_read and not mangled and not (self.hot and name in self._attributes.inlined):
            read = self.call(node, "read", parts[1] if parts else value, at(node, ast.Constant(name)))
            if not parts:
                return read
            node.value = parts[1]
            return at(node, ast.IfExp(self.type_test(parts[0], _IN, "transparent"), node, read))
        # The dot stays, on the object itself if its type allows that, and else on a view of it.
        method = is_read and not mangled
        if parts:
            test = self.type_test(parts[0], _IN, f"direct {name}" if method else "transparent")
            if method:
                test = at(node, ast.BoolOp(ast.Or(), [test, self.type_test(parts[1], _IN, "transparent")]))
            node.value = at(node, ast.IfExp(test, parts[1], self.call(node, "view", parts[1])))
        elif method:
            node.value = self.call(node, "gate", value, self.helper(f"direct {name}"))
        else:
            node.value = self.call(node, "view", value)
        return node

    # Operators and text

    def on_BinOp(self, node: Any) -> Any:
        return arithmetic.binary(self, node, self.visit)

    def on_AugAssign(self, node: Any) -> Any:
        return arithmetic.augmented(self, node, self.visit)

    def on_Assign(self, node: Any) -> Any:
        self._children(node)
        for each in node.targets:
            if type(each) is ast.Subscript and type(each.slice) is ast.Slice:
                node.value = self.call(node.value, "priced addend", node.value)
        return node

    def on_Starred(self, node: Any) -> Any:
        self._children(node)
        if type(node.ctx) is ast.Load:
            node.value = self.call(node, "priced addend", node.value)
        return node

    def on_FormattedValue(self, node: Any) -> Any:
        node.value = self.call(node.value, "priced for text", self.visit(node.value))
        specification = node.format_spec
        if specification is not None:
            parts = getattr(specification, "values", [specification])
            if any(type(part) is not ast.Constant or width_of(part.value) > 1000 for part in parts):
                checked = self.call(node, "specification", self.visit(specification))
                node.format_spec = at(node, ast.JoinedStr([at(node, ast.FormattedValue(checked, -1, None))]))
        return node

    def on_Call(self, node: Any) -> Any:
        name = node.func.id if type(node.func) is ast.Name and node.func.id not in self._checker.bound else ""
        only: Any = node.args[0] if len(node.args) == 1 else None
        if name in DRAINING and type(only) is ast.GeneratorExp and len(only.generators) == 1:
            if not only.generators[0].is_async:
                use = loops.Use.SOME if name in ("all", "any") else loops.Use.ALL
                use = loops.Use.SLOWLY if node.keywords else use
                items = self.call(only, "drained", node.func, loops.comprehension(self, only, self.visit, use))
                node.args, node.keywords = [items], self._each(node.keywords)
                return node
        self._callee = node.func
        self._children(node)
        if name == "str" and only is not None and type(only) is not ast.Starred:
            node.args = [self.call(only, "priced for text", node.args[0])]
        return node

    # Loops

    def on_For(self, node: Any) -> Any:
        return loops.for_statement(self, node, self._each, self._locals)

    def on_While(self, node: Any) -> Any:
        return loops.while_statement(self, node, self._children)

    on_AsyncFor = on_While

    def on_ListComp(self, node: Any) -> Any:
        return loops.comprehension(self, node, self.visit, loops.Use.ALL)

    on_SetComp = on_DictComp = on_ListComp

    def on_GeneratorExp(self, node: Any) -> Any:
        return self.call(node, "generator", loops.comprehension(self, node, self.visit, loops.Use.SOME))

    # Functions and classes

    def on_Yield(self, node: Any) -> Any:
        self._yields = True
        return self._children(node)

    on_YieldFrom = on_Yield

    def _scope(self, node: Any, in_function: bool) -> bool:
        """Visit a definition, and return whether its own body yields."""
        body, node.body = node.body, []
        self._elsewhere(self._children, node)
        outer = self.hot, self._in_function, self._yields, self.temporaries, self.counters, self._locals
        self.hot, self._in_function, self._yields, self.counters = in_function, in_function, False, {}
        self.temporaries = in_function and type(node) is not ast.Lambda
        self._locals = self._checker.undeclared if in_function else ()
        node.body = self._each(body) if type(body) is list else self.visit(body)
        yields = self._yields
        self.hot, self._in_function, self._yields, self.temporaries, self.counters, self._locals = outer
        return yields

    def on_Lambda(self, node: Any) -> Any:
        self._scope(node, True)
        return self.call(node, "function", node)

    def _has_only_its_name(self, function: Any) -> bool:
        if function not in self.unshared or function.decorator_list or type(function) is not ast.FunctionDef:
            return False
        return (
            function.name in self._checker.loaded and [*map(bound_name, self._checker.nodes)].count(function.name) == 1
        )

    def on_FunctionDef(self, node: Any) -> Any:
        light, before = functions.is_light(node), []
        if light and self._has_only_its_name(node) and (inner := functions.split_recursion(self, node)):
            self._scope(inner, True)
            functions.add_descent(self, inner)
            before, self.has_inner_functions = [inner], True
            body, node.body = node.body, []
            self._scope(node, True)
            node.body = body
        elif self._scope(node, True) or type(node) is ast.AsyncFunctionDef:
            node.decorator_list.append(at(node, ast.Name("<function>", LOAD)))
            return node
        functions.add_entry_and_exit(self, node, light)
        return [*before, node]

    on_AsyncFunctionDef = on_FunctionDef

    def on_ClassDef(self, node: Any) -> Any:
        self._scope(node, False)
        adopter = ast.Assign([variable(node, ADOPTER, STORE)], self.helper("adopter"))
        node.body.insert(after_preamble(node.body), at(node, adopter))
        return node

    # Going on after an exception

    def _proceed(self, node: Any) -> Any:
        return statement(self.call(node, "proceed"))

    def on_Try(self, node: Any) -> Any:
        self._children(node)
        for handler in node.handlers:
            handler.body.insert(0, self._proceed(handler))
            if handler.type and not self._checker.loaded.isdisjoint(EXITS):
                handler.type = self.call(handler.type, "caught", handler.type)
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
        targets: list[Any] = [at(node, ast.Name(each.targets[0].id, ast.Del())) for each in assignments]
        return [*assignments, at(node, ast.Try([node], [], [], [at(node, ast.Delete(targets))]))]

    def _deferred(self, node: Any, helper: str, expression: Any, *details: Any) -> Any:
        """A pattern takes only dotted names, so what it needs is put in a variable before the `match`."""
        self._patterns += 1
        name = f"<pattern {self._patterns}>"
        find = at(node, ast.Lambda(parameters(node, ()), self._elsewhere(self.visit, expression)))
        value = self.call(node, helper, find, *[at(node, ast.Constant(each)) for each in details])
        self._matchers.append(at(node, ast.Assign([at(node, ast.Name(name, STORE))], value)))
        return at(node, ast.Name(name, LOAD))

    def on_MatchClass(self, node: Any) -> Any:
        node.patterns, node.kwd_patterns = self._each(node.patterns), self._each(node.kwd_patterns)
        if node.patterns or node.kwd_attrs or type(node.cls) is not ast.Name:
            lazy = self._deferred(node, "matcher", node.cls, len(node.patterns), *node.kwd_attrs)
            node.cls = at(node, ast.Attribute(lazy, "matcher", LOAD))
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


_LEAVES = frozenset([ast.Name, ast.Constant, type(None)])
_HANDLERS = {
    getattr(ast, name[3:]): method
    for name, method in vars(Rewriter).items()
    if name.startswith("on_") and hasattr(ast, name[3:])
}

"""Picks the top-level statements of an application's module that one of its functions needs.

Importing the module in the sandbox would repeat all of its imports and side effects, and read its secrets. Copying
the values of its globals would carry secrets in. So a worker runs only the statements that define or change a name
that the function uses, and computes their values for itself, with the sandbox's rights.
"""

import __future__

import ast
import copy
import dis
import functools
import logging
import marshal
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pinfold._workers.wire.protocol import SourceLines

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = _Function | ast.ClassDef
_Import = ast.Import | ast.ImportFrom
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_DESCRIPTORS = ("classmethod", "staticmethod", "property")


def globals_of(code: types.CodeType) -> set[str]:
    """The global names that this code, or code inside it, reads."""
    names, assigned = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME":
            assigned.add(instruction.argval)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names |= {instruction.argval} - assigned
    return names.union(*(globals_of(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


class Statement:
    def __init__(self, node: ast.stmt, source: list[str], compile_node: Callable[[ast.stmt], types.CodeType]) -> None:
        self.node = node
        self.sandboxed: set[str] = set()  # The qualified names of the `@sandbox` functions that it defines.
        self._source = source
        self._compile = compile_node

    @functools.cached_property
    def _code(self) -> types.CodeType:
        return self._compile(self.node)

    @functools.cached_property
    def packed(self) -> tuple[bytes, SourceLines]:
        numbers = range(self.node.lineno, (self.node.end_lineno or self.node.lineno) + 1)
        return marshal.dumps(self._code), {number: self._source[number - 1] for number in numbers}

    @functools.cached_property
    def uses(self) -> set[str]:
        names = globals_of(self._code)
        if isinstance(self.node, ast.ClassDef):  # Libraries evaluate the annotations of fields, even as strings.
            for field in self.node.body:
                if isinstance(field, ast.AnnAssign):
                    names.update(re.findall(r"(?<![.\w])\w+", ast.unparse(field.annotation)))
        return names


class Outline:
    def __init__(self, module: types.ModuleType, source: list[str], is_sandboxed: Callable[[str, int], bool]) -> None:
        """`is_sandboxed(qualname, line)` tells whether that very definition was handed to `sandbox`."""
        self._namespace = vars(module)
        self._is_sandboxed = is_sandboxed
        self._flags = 0
        self._statements = [
            Statement(node, source, self._compile) for node in self._flatten(ast.parse("".join(source)))
        ]
        self._binders: dict[str, list[Statement]] = {}
        self._closures: dict[frozenset[str], tuple[list[Statement], set[str]]] = {}
        self._star_imports = []
        loop_variables: dict[str, list[Statement]] = {}
        for statement in self._statements:
            self._strip_decorators(statement, statement.node, "")
            lasting, passing = _bound_names(statement.node)
            for names, table in ((lasting, self._binders), (passing, loop_variables)):
                for name in names:
                    table.setdefault(name, []).append(statement)
            if "*" in lasting:
                self._star_imports.append(statement)
        self._binders = loop_variables | self._binders
        self.sandboxed = {qualname for statement in self._statements for qualname in statement.sandboxed}
        self._changers: dict[str, list[Statement]] = {}
        for statement in self._statements:
            for name in filter(self._is_own_object, self._changed_by(statement)):
                self._changers.setdefault(name, []).append(statement)

    def defines(self, name: str) -> bool:
        return name in self._binders

    def needed_for(self, names: Iterable[str]) -> tuple[list[Statement], set[str]]:
        """The statements, in order, and the module's globals that are needed but that no statement defines."""
        key = frozenset(names)
        if key not in self._closures:
            statements, reached = self._reach(key, self._changers)
            left_out = {name for name in reached if name in self._namespace and name not in self._binders}
            self._closures[key] = [statement for statement in self._statements if statement in statements], left_out
        return self._closures[key]

    def _reach(self, names: Iterable[str], changers: dict[str, list[Statement]]) -> tuple[set[Statement], set[str]]:
        statements: set[Statement] = set()
        reached: set[str] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name not in reached and (name in self._binders or not name.startswith("__")):
                reached.add(name)
                unknown = self._star_imports if name in self._namespace else []
                for statement in (*self._binders.get(name, unknown), *changers.get(name, ())):
                    statements.add(statement)
                    pending += statement.uses
        return statements, reached

    def _compile(self, node: ast.stmt) -> types.CodeType:
        tree = ast.fix_missing_locations(ast.Module([node], []))
        code: types.CodeType = compile(tree, self._namespace["__file__"], "exec", self._flags, dont_inherit=True)
        return code

    def _flatten(self, tree: ast.Module) -> Iterator[ast.stmt]:
        for top in tree.body:
            nodes = [top]
            if isinstance(top, ast.If) and re.search(
                r"__name__ (==|in) .*'__main__'|'__main__' ==", ast.unparse(top.test)
            ):
                nodes = [node for node in top.body if isinstance(node, _Import | _Definition)]
                nodes += [] if self._namespace["__name__"] == "__main__" else top.orelse
            for node in nodes:
                if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                    self._flags |= sum(getattr(__future__, alias.name).compiler_flag for alias in node.names)
                elif isinstance(node, _Import):
                    for alias in node.names:
                        single = copy.copy(node)
                        single.names = [alias]
                        yield single
                else:
                    yield node

    def _strip_decorators(self, statement: Statement, node: ast.AST, prefix: str) -> None:
        """`@sandbox`, the decorators above it and the annotations belong to the application, with their imports."""
        if not isinstance(node, _Function):
            prefix += f"{node.name}." if isinstance(node, ast.ClassDef) else ""
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr):
                    self._strip_decorators(statement, child, prefix)
            return
        decorators, qualname = node.decorator_list, prefix + node.name
        position = next((n for n, decorator in enumerate(decorators) if self._is_sandbox(decorator)), None)
        if position is None and decorators and self._is_sandboxed(qualname, decorators[0].lineno):
            position = len(decorators) - 1  # The application's own decorator applied it.
        if position is not None:
            mark = ast.Call(ast.Name("__sandboxed__", ast.Load()), [ast.Constant(qualname)], [])
            kept = [outer for outer in decorators[:position] if getattr(outer, "id", "") in _DESCRIPTORS]
            decorators[: position + 1] = [*kept, ast.copy_location(mark, decorators[position])]
            statement.sandboxed.add(qualname)
            node.returns = None
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None

    def _is_sandbox(self, decorator: ast.expr) -> bool:
        found = self._look_up(decorator.func if isinstance(decorator, ast.Call) else decorator)
        found = found.func if type(found) is functools.partial else found
        return type(found) is types.FunctionType and found.__code__.co_filename.endswith("/_workers/decorator.py")

    def _look_up(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self._look_up(node.value)
            return vars(owner).get(node.attr) if type(owner) is types.ModuleType else None
        return self._namespace.get(node.id) if isinstance(node, ast.Name) else None

    def _is_own_object(self, name: str) -> bool:
        """Calls on modules and loggers, such as `uvicorn.run(app)` or `log.addHandler(...)`, are the application's."""
        is_shared = issubclass(type(self._namespace.get(name)), types.ModuleType | logging.Logger)
        binders = self._binders.get(name, ())
        is_imported = bool(binders) and all(isinstance(binder.node, _Import) for binder in binders)
        return name in self._namespace and not is_shared and not is_imported

    def _changed_by(self, statement: Statement) -> set[str]:
        nodes = list(_run_at_import(statement.node))
        changed = _changed_names(nodes)
        callees = [node.func for node in nodes if isinstance(node, ast.Call)] + _decorators(nodes)
        called = {node.id for node in callees if isinstance(node, ast.Name) and self._is_function(node.id)}
        for function in self._reach(called, {})[0]:
            if isinstance(function.node, _Function):
                changed |= _changed_names(list(ast.walk(function.node))) & (function.uses | _declared(function.node))
        for node in nodes:  # fill(TABLE)
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _root(node.value.func) in called:
                changed.update(argument.id for argument in node.value.args if isinstance(argument, ast.Name))
        if changed and not isinstance(statement.node, _Definition):
            # A statement that leads to a sandboxed function, such as `main()`, is the application at work.
            if any(other.sandboxed for other in self._reach(statement.uses, {})[0]):
                return set()
        return changed

    def _is_function(self, name: str) -> bool:
        return any(isinstance(binder.node, _Function) for binder in self._binders.get(name, ()))


def _run_at_import(node: ast.AST, skipped: Any = ()) -> Iterator[ast.AST]:
    """The nodes that run when the statement does. Those of the `skipped` types are given, but not entered."""
    yield node
    if not isinstance(node, skipped):
        bodies = node.body if isinstance(node, _Function) else [node.body] if isinstance(node, ast.Lambda) else []
        for child in ast.iter_child_nodes(node):
            if not any(child is body for body in bodies):
                yield from _run_at_import(child, skipped)


def _bound_names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The globals that it sets: those that are meant to last, and the variables of its `for` and `with`."""
    names: set[str] = set()
    passing: set[str] = set()
    for node in _run_at_import(statement, _Definition | _Comprehension):
        match node:
            case ast.Name(name, ast.Store()) | ast.MatchAs(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
            case ast.For(target) | ast.withitem(optional_vars=ast.expr() as target):
                passing.update(inner.id for inner in ast.walk(target) if isinstance(inner, ast.Name))
    return names - passing, names & passing


def _decorators(nodes: list[ast.AST]) -> list[ast.expr]:
    return [decorator for node in nodes if isinstance(node, _Definition) for decorator in node.decorator_list]


def _changed_names(nodes: list[ast.AST]) -> set[str]:
    """The X of `X[k] = v`, `X.a = v`, `X.method()` as a statement, `@X.register` and `global X`."""
    changed = set()
    for node in nodes:
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                changed.add(_root(node))
            case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name())))):
                pass  # `make().start()` does not change `make`.
            case ast.Expr(ast.Call(ast.Attribute() as method)):
                changed.add(_root(method))
            case ast.Global(names):
                changed.update(names)
    for decorator in _decorators(nodes):
        if isinstance(decorator.func if isinstance(decorator, ast.Call) else decorator, ast.Attribute):
            changed.add(_root(decorator))
    return changed - {""}


def _declared(function: ast.AST) -> set[str]:
    return {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""

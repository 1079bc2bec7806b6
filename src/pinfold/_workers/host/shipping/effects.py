"""What a top-level statement does to its module's globals, as far as its syntax shows."""

import ast
import dis
import types
from collections.abc import Iterable, Iterator
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

CHANGING_METHODS = frozenset(
    "add append clear discard extend insert pop popitem popleft remove setdefault update".split()
)
_READING_METHODS = frozenset("copy count format get index isdisjoint issubset items join keys union values".split())
# Functions of the standard library that change an argument.
_CHANGING_FUNCTIONS = frozenset(
    """delattr delitem heapify heappop heappush heappushpop heapreplace insort insort_left insort_right islice next
    setattr setitem shuffle""".split()
)
_READING_FUNCTIONS = frozenset(
    """all any bool deepcopy dict dumps enumerate frozenset getattr hasattr id isinstance len list max min pprint print
    repr set sorted str sum tuple type zip critical debug error info warning""".split()
)


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    codes = [code]
    for current in codes:
        codes += [inner for inner in current.co_consts if isinstance(inner, types.CodeType)]
    return codes


def globals_of(code: types.CodeType) -> set[str]:
    """The global names that this code, or code inside it, reads."""
    names: set[str] = set()
    for current in codes_in(code):
        assigned = set()
        for instruction in dis.get_instructions(current):
            if instruction.opname == "STORE_NAME":
                assigned.add(instruction.argval)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                names |= {instruction.argval} - assigned
    return names


def run_at_import(node: ast.AST, skipped: Any = ()) -> Iterator[ast.AST]:
    """The nodes that run when the statement does. Those of the `skipped` types are given, but not entered."""
    yield node
    if not isinstance(node, skipped):
        bodies = node.body if isinstance(node, Function) else [node.body] if isinstance(node, ast.Lambda) else []
        for child in ast.iter_child_nodes(node):
            if not any(child is body for body in bodies):
                yield from run_at_import(child, skipped)


def bound_names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The globals that it sets: those that are meant to last, and the variables of its `for` and `with`."""
    names: set[str] = set()
    passing: set[str] = set()
    for node in run_at_import(statement, Definition | _Comprehension):
        match node:
            case ast.Name(name, ast.Store()) | ast.MatchAs(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
            case ast.For(target) | ast.withitem(optional_vars=ast.expr() as target):
                passing.update(names_in(ast.walk(target)))
    return names - passing, names & passing


def sets_names_by_text(nodes: list[ast.AST]) -> bool:
    """As `globals().update(...)` and `globals()[name] = value` do."""
    for node in nodes:
        match node:
            case ast.Attribute(ast.Call(ast.Name("globals")), "update"):
                return True
            case ast.Subscript(ast.Call(ast.Name("globals")), ctx=ast.Store()):
                return True
    return False


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def decorators(nodes: list[ast.AST]) -> list[ast.expr]:
    return [decorator for node in nodes if isinstance(node, Definition) for decorator in node.decorator_list]


def changed_names(nodes: list[ast.AST]) -> set[str]:
    """The X of `X[k] = v`, `X.a = v`, `X.method()` as a statement, `@X.register` and `global X`."""
    changed = set()
    for node in nodes:
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                changed.add(root(node))
            case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name())))):
                pass  # `make().start()` does not change `make`.
            case ast.Expr(ast.Call(ast.Attribute() as method)):
                changed.add(root(method))
            case ast.Global(names):
                changed.update(names)
    for decorator in decorators(nodes):
        if isinstance(decorator.func if isinstance(decorator, ast.Call) else decorator, ast.Attribute):
            changed.add(root(decorator))
    return changed - {""}


def touched_names(nodes: list[ast.AST]) -> set[str]:
    """Those that may well be changed: also the X of `n = X.pop()`, `X += v`, `next(X)` and `map(X.add, items)`."""
    touched = changed_names(nodes)
    for node in nodes:
        match node:
            case ast.AugAssign(target):
                touched.add(root(target))
            case ast.Call(function, arguments):
                if not (isinstance(function, ast.Attribute) and function.attr in _READING_METHODS):
                    touched.add(root(function))
                if last_name(function) in _CHANGING_FUNCTIONS or last_name(function) == "map":
                    touched.update(map(root, arguments[:1]))
    return touched - {""}


def only_calls_methods(nodes: list[ast.AST]) -> bool:
    """Whether nothing in it is a plain change, as with `html = TEMPLATE.render()` and `print(FRAME.describe())`."""
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name)) if name not in _READING_FUNCTIONS:
                return False
            case ast.Attribute(attr=name) if name in CHANGING_METHODS or name in _CHANGING_FUNCTIONS:
                return False
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                return False
            case ast.AugAssign() | ast.ClassDef():
                return False
    return True


def handed_over(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """The arguments of calls that could do anything with them."""
    for node in nodes:
        if isinstance(node, ast.Call) and last_name(node.func) not in _READING_FUNCTIONS | _READING_METHODS:
            for argument in (*node.args, *(keyword.value for keyword in node.keywords if keyword.arg)):
                yield from _parts(argument)


def aliases(nodes: list[ast.AST]) -> Iterator[tuple[set[str], set[str]]]:
    """The names that an assignment or a loop sets, and those whose objects, or parts of them, they may then hold."""
    for node in nodes:
        match node:
            case ast.Assign(targets, value):
                pass
            case ast.AnnAssign(target, value=ast.expr() as value) | ast.NamedExpr(target, value):
                targets = [target]
            case ast.For(target, value) | ast.comprehension(target, value):
                targets = [target]
            case ast.withitem(value, ast.expr() as target):
                targets = [target]
            case _:
                continue
        names = {part.id for target in targets for part in _parts(target) if isinstance(part, ast.Name)}
        yield names, set(map(root, _parts(value))) - {""}


def _parts(node: ast.expr) -> Iterator[ast.expr]:
    """An expression, or the members of one that only bundles or chooses them."""
    if isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict | ast.BoolOp | ast.IfExp | ast.Starred):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                yield from _parts(child)
    else:
        yield node


def root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""

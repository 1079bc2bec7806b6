"""Warns of a top-level setting, such as `decimal.setcontext(...)`, that a function relies on and a worker lacks.

A worker cannot simply repeat such calls: syntax does not tell `mimetypes.add_type(...)` from `uvicorn.run(...)` for
certain, and their arguments may be secrets. The name of what is called is good enough for a warning.
"""

import ast
import dis
import functools
import inspect
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pinfold._workers.host.shipping import effects
from pinfold._workers.host.shipping.outline import Outline, Statement, outline_of

_SETTING = re.compile(
    r"_?((un|re)?(set|register|install)|add_|config|enable|disable|init|patch|monkey|filterw|simplefilter|use(_|$))"
    r"|.*(seed|_limit)$|tzset$|rc$|load_dotenv$|(put|unset)env$|(bind)?textdomain$"
)
# What a worker takes over by itself, and settings of the application's own process that it has no use for.
_IGNORED = re.compile(
    r"(logging|pinfold|atexit|signal|multiprocessing|asyncio|faulthandler|sys\.(\w*path\w*|std...|argv|modules))\b"
)


class _Setting(NamedTuple):
    statement: Statement
    line: int
    root: str  # The name that it starts from.
    path: str  # Such as "decimal.getcontext.prec".


class _Uses(NamedTuple):
    packages: set[str]
    variables: set[str]
    words: set[str]  # All the names in its code, attributes included.


class Watch:
    """Gives each warning once."""

    def __init__(self, init_fn: Callable[[], object] | None, remedy: str) -> None:
        self._init_fn = init_fn
        self._remedy = remedy
        self._checked: dict[object, tuple[list[Outline], list[int]]] = {}
        self._warned: set[_Setting] = set()

    def check(self, function: Any) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        key = getattr(function, "__code__", None), getattr(function, "__module__", None)
        outlines, progress = self._checked.get(key) or (_outlines_around(function), None)
        if progress == (now := [outline.progress() for outline in outlines]):
            return
        if len(self._checked) > 10_000:  # Functions may be made from strings without end.
            self._checked.clear()
        self._checked[key] = outlines, now
        uses = functools.cache(lambda: _uses(function))
        for outline, count in zip(outlines, now, strict=True):
            for setting in _settings(outline):
                if setting.statement.index <= count and setting not in self._warned and self._matters(setting, uses()):
                    self._warned.add(setting)
                    file, package = outline.header["__file__"], setting.path.partition(".")[0]
                    text = (
                        f"line {setting.line} of {file} sets up {package}, "
                        f"which {getattr(function, '__name__', 'the function')}() uses, but does not run in the "
                        f"sandbox: {self._remedy}"
                    )
                    warnings.warn_explicit(text, RuntimeWarning, file, setting.line)

    def _matters(self, setting: _Setting, uses: _Uses) -> bool:
        package, *_, word = setting.path.split(".")
        if package not in uses.packages or setting.root in uses.variables:  # A variable is compared, or copied.
            return False
        if setting.path.startswith(("os.environ", "os.putenv", "os.unsetenv")):
            is_relevant = not uses.words.isdisjoint({"environ", "getenv"})
        else:
            is_relevant = not (word in uses.words and _SETTING.match(word))  # Else the function makes it itself.
        return is_relevant and not (self._init_fn and package in _uses(self._init_fn).packages)


def _outlines_around(function: object) -> list[Outline]:
    names = dict.fromkeys([getattr(function, "__module__", None) or "", "__main__"])
    modules = [sys.modules[name] for name in names if name in sys.modules]
    return [outline for module in modules if (outline := outline_of(module)) and not outline.is_library]


def _uses(function: Any) -> _Uses:
    function = inspect.unwrap(getattr(function, "__func__", function))
    uses = _Uses({str(getattr(function, "__module__", "")).partition(".")[0].lstrip("_")}, set(), set())
    module = sys.modules.get(getattr(function, "__module__", ""))
    outline = module and outline_of(module)
    if not isinstance(function, types.FunctionType) or (outline and outline.is_library):
        return uses
    codes = [function.__code__]
    if outline:
        plan = outline.plan(frozenset(effects.globals_of(function.__code__)), outline.progress(), frozenset())
        codes += [statement.code for statement in plan.statements]
        uses.variables.update(plan.variables)
        uses.packages.clear()
    for code in [inner for outer in codes for inner in effects.codes_in(outer)]:
        uses.words.update(code.co_names)
        imports = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
        uses.packages.update(name.partition(".")[0] for name in imports)
    return uses


@functools.lru_cache(256)
def _settings(outline: Outline) -> list[_Setting]:
    paths: dict[str, str] = {}  # What each imported name, or alias of one, stands for.
    found = []
    seen: set[Statement] = set()
    for statement in outline.statements:
        nodes = list(statement.nodes)
        if not statement.leads_to_sandbox:
            called = {effects.root(node.func) for node in nodes if isinstance(node, ast.Call)}
            behind = [each for each in outline.definitions_behind(called) if each not in seen]
            seen.update(behind)
            functions = [each.node for each in behind]
            nodes += [
                node for function in functions if isinstance(function, effects.Function) for node in ast.walk(function)
            ]
        discarded = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            paths.update(_named_by(node, paths))
            target = _target(node)
            if target and (path := _path(target, paths)) and "." in path and not _IGNORED.match(path):
                if not isinstance(node, ast.Call) or _looks_like_a_setting(path, node in discarded):
                    found.append(_Setting(statement, target.lineno, effects.root(target), path))
    return found


def _looks_like_a_setting(path: str, is_discarded: bool) -> bool:
    """`old = locale.setlocale(...)` is one, but `rest = numpy.setdiff1d(...)` is not."""
    owner, _, word = path.rpartition(".")
    if word in effects.CHANGING_METHODS:
        return owner not in sys.modules
    return bool(_SETTING.match(word)) and (is_discarded or path.partition(".")[0] in sys.stdlib_module_names)


def _named_by(node: ast.AST, paths: dict[str, str]) -> Iterator[tuple[str, str]]:
    match node:
        case ast.Import(names):
            for alias in names:
                first = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (first, first)
        case ast.ImportFrom(str(module), names):
            yield from ((alias.asname or alias.name, f"{module}.{alias.name}") for alias in names)
        case ast.Assign([ast.Name(name)], value):  # context = decimal.getcontext()
            yield name, _path(value, paths)


def _target(node: ast.AST) -> ast.expr | None:
    """What a node calls or assigns to."""
    if isinstance(node, ast.Call):
        return node.func
    return node if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load) else None


def _path(node: ast.expr, paths: dict[str, str]) -> str:
    """Empty unless it leads to a module, or to an object that a module keeps. A call other than a getter makes one."""
    match node:
        case ast.Name(name):
            return paths.get(name, "")
        case ast.Attribute(owner, name):
            return (path := _path(owner, paths)) and f"{path}.{name}"
        case ast.Subscript(owner):
            return _path(owner, paths)
        case ast.Call(function, []) if effects.last_name(function).startswith("get"):
            return _path(function, paths)
    return ""

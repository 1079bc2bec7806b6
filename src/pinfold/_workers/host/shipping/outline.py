"""Picks the top-level statements of an application's module that one of its functions needs.

Importing the module in the sandbox would repeat all of its imports and side effects, and read its secrets. Copying
the values of its globals would carry secrets in. So a worker runs only the statements that define or change a name
that the function uses, and computes their values for itself, with the sandbox's rights.
"""

import __future__

import ast
import bisect
import copy
import dis
import functools
import itertools
import linecache
import logging
import marshal
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, Protocol

from pinfold._facts.file_grants import PACKAGE
from pinfold._policy import Policy
from pinfold._workers.host.shipping import effects
from pinfold._workers.host.shipping.effects import Definition, Function, Import
from pinfold._workers.wire.protocol import ModuleHeader, SourceLines

_DESCRIPTORS = ("classmethod", "staticmethod", "property")
_MAIN_TEST = re.compile(r"__name__ (==|in) .*'__main__'|'__main__' ==")


class Sandboxed(Protocol):
    """What `@sandbox` keeps as `wrapper.__sandbox__`."""

    function: Callable[..., Any]
    wrapper: Callable[..., Any]

    def may_run_under(self, policy: Policy) -> bool: ...


# The decorated functions at the top level of modules and classes, by module and qualified name.
sandboxed: dict[str, dict[str, Sandboxed]] = {}

_outlines: dict[str, tuple[object, "Outline"]] = {}
_sources: dict[str, tuple[object, list[str]]] = {}
_lock = threading.RLock()


class Statement:
    def __init__(self, index: int, node: ast.stmt, is_in_main_block: bool, outline: "Outline") -> None:
        self.index = index
        self.node = node
        self.is_in_main_block = is_in_main_block  # Under `if __name__ == "__main__":`, which no worker runs.
        self.sandboxed: set[str] = set()  # The qualified names of the `@sandbox` functions that it defines.
        self.sets: set[str] = set()  # The globals that it binds, or visibly changes.
        self._outline = outline

    @functools.cached_property
    def code(self) -> types.CodeType:
        return self._outline.compile(self.node)

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        """Those that run when the statement does."""
        return list(effects.run_at_import(self.node))

    @functools.cached_property
    def packed(self) -> tuple[bytes, SourceLines]:
        numbers = range(self.node.lineno, (self.node.end_lineno or self.node.lineno) + 1)
        return marshal.dumps(self.code), {number: self._outline.source[number - 1] for number in numbers}

    @functools.cached_property
    def uses(self) -> set[str]:
        names = effects.globals_of(self.code)
        if isinstance(self.node, ast.ClassDef):  # Libraries evaluate the annotations of fields, even as strings.
            for field in self.node.body:
                if isinstance(field, ast.AnnAssign):
                    names.update(re.findall(r"(?<![.\w])\w+", ast.unparse(field.annotation)))
        return names

    @functools.cached_property
    def leads_to_sandbox(self) -> bool:
        """A statement that leads to a sandboxed function, such as `main()`, is the application at work."""
        if isinstance(self.node, Definition | Import):
            return False
        return any(other.sandboxed for other in self._outline.reach(self.uses)[0])

    @property
    def may_be_repeated(self) -> bool:
        return not self.is_in_main_block and not self.leads_to_sandbox


class Plan:
    """What a worker must run in order to have `names`."""

    def __init__(self, names: frozenset[str], statements: list[Statement], variables: list[str], left_out: set[str]):
        self.names = names
        self.statements = statements
        self.variables = variables  # The globals that it sets, apart from modules and plain definitions.
        self.left_out = left_out  # Those that the application has and the statements need, but none of them sets.


class Outline:
    def __init__(self, module: types.ModuleType, source: list[str]) -> None:
        self.namespace = vars(module)
        self.header = header_of(self.namespace)
        self.source = source
        self._module = module
        self._flags = 0
        self._frame = _running_frame(self.namespace)
        self._progress = -1, 0  # The frame's last instruction, and what that meant.
        self.plan = functools.lru_cache(1024)(self._plan)
        nodes = self._flatten(ast.parse("".join(source)))
        self.statements = [Statement(index, *found, self) for index, found in enumerate(nodes)]
        self._binders: dict[str, list[Statement]] = {}
        self._hidden_binders = []  # And other statements that bind names which their syntax does not show.
        loop_variables: dict[str, list[Statement]] = {}
        for statement in self._outside_main_block():
            self._strip_decorators(statement, statement.node, "")
            lasting, passing = effects.bound_names(statement.node)
            statement.sets |= lasting
            for names, table in ((lasting, self._binders), (passing, loop_variables)):
                for name in names:
                    table.setdefault(name, []).append(statement)
            if "*" in lasting or effects.sets_names_by_text(statement.nodes):
                self._hidden_binders.append(statement)
        self._binders = loop_variables | self._binders
        self.sandboxed = {qualname for statement in self.statements for qualname in statement.sandboxed}
        self.classes = {each.node.name for each in self.statements if isinstance(each.node, ast.ClassDef)}
        # It is true of an application even if it is installed. `sandbox(library.function)` does not make a library one.
        self.is_library = is_installed(self.header["__file__"]) and not self.sandboxed

    def _outside_main_block(self) -> list[Statement]:
        return [statement for statement in self.statements if not statement.is_in_main_block]

    @functools.cached_property
    def _changers(self) -> dict[str, list[Statement]]:
        changers: dict[str, list[Statement]] = {}
        for statement in self._outside_main_block():
            for name in filter(self._is_own_object, self._changed_by(statement)):
                changers.setdefault(name, []).append(statement)
                statement.sets.add(name)
        return changers

    def defines(self, name: str) -> bool:
        return name in self._binders

    def has_changers(self, name: str) -> bool:
        return name in self._changers

    def progress(self) -> int:
        """How many statements the application has finished. A script is still at its top level while it runs."""
        frame = self._frame
        if frame is None:
            return len(self.statements)
        if (instruction := frame.f_lasti) != self._progress[0]:
            if dis.opname[frame.f_code.co_code[instruction]].startswith("RETURN"):
                self._frame = None
                return len(self.statements)
            line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), instruction // 2, None))
            place = line or frame.f_lineno or 0, sys.maxsize if column is None else column
            ends = [(each.node.end_lineno or 0, each.node.end_col_offset or 0) for each in self.statements]
            self._progress = instruction, bisect.bisect_right(ends, place)
        return self._progress[1]

    def _plan(self, names: frozenset[str], progress: int, added: frozenset[tuple[str, Statement]]) -> Plan:
        """`added` holds further statements that change a global."""
        changers = {name: list(statements) for name, statements in self._changers.items()}
        for name, statement in added:
            changers.setdefault(name, []).append(statement)
            statement.sets.add(name)
        current = self.statements[progress].node if progress < len(self.statements) else None
        # What a block has bound so far cannot be had without the rest of it.
        end = progress + isinstance(current, ast.If | ast.With | ast.Try | ast.ClassDef)
        statements, reached = self.reach(names, changers, end)
        present = {name for name in reached if name in self.namespace}
        known = {name for name in present if any(each.index < end for each in self._binders.get(name, ()))}
        known |= present.intersection(changers)
        ordered = sorted(statements, key=lambda statement: statement.index)
        return Plan(names, ordered, sorted(filter(self._is_variable, known)), present - known)

    def reach(
        self, names: Iterable[str], changers: dict[str, list[Statement]] | None = None, end: int = sys.maxsize
    ) -> tuple[set[Statement], set[str]]:
        """The statements before `end` that these names depend on, and the names that those use."""
        statements: set[Statement] = set()
        reached: set[str] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name not in reached and (name in self._binders or not name.startswith("__")):
                reached.add(name)
                unknown = self._hidden_binders if name in self.namespace else []
                for statement in (*self._binders.get(name, unknown), *(changers or {}).get(name, ())):
                    if statement.index < end:
                        statements.add(statement)
                        pending += statement.uses
        return statements, reached

    def definitions_behind(self, names: Iterable[str]) -> list[Statement]:
        """The module's functions and classes that calling these names, or their methods, can run."""
        own = [name for name in names if name in self._binders]
        return [each for each in self.reach(own)[0] if isinstance(each.node, Definition) and not each.sandboxed]

    def overtaken(self, new: list[Statement], has_run: Container[object]) -> set[str]:
        """The globals set by statements that have run, but that should have come after one of the `new` ones."""
        done = [statement for statement in self.statements if statement in has_run]
        late: set[str] = set()
        for statement in new if done else ():
            reads = self.reach(effects.names_in(statement.nodes), end=statement.index)[1]
            for later in done:
                if later.index > statement.index and not isinstance(later.node, Import):
                    late |= later.sets & (reads | statement.sets)
                    if not statement.sets.isdisjoint(effects.names_in(later.nodes)):
                        late |= later.sets
        return {name for name in late if name in self.namespace}

    def compile(self, node: ast.stmt) -> types.CodeType:
        tree = ast.fix_missing_locations(ast.Module([node], []))
        code: types.CodeType = compile(tree, self.header["__file__"], "exec", self._flags, dont_inherit=True)
        return code

    def _flatten(self, tree: ast.Module) -> Iterator[tuple[ast.stmt, bool]]:
        """Each statement, with one name for each import, and whether it is one of the main block's own."""
        is_main = self.header["__name__"] == "__main__"
        for top in tree.body:
            nodes = [(top, False)]
            if isinstance(top, ast.If) and _MAIN_TEST.search(ast.unparse(top.test)):
                nodes = [(node, not isinstance(node, Import | Definition)) for node in top.body]
                if not is_main:
                    nodes = [each for each in nodes if not each[1]] + [(node, False) for node in top.orelse]
            for node, is_in_main_block in nodes:
                if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                    self._flags |= sum(getattr(__future__, alias.name).compiler_flag for alias in node.names)
                elif isinstance(node, Import):
                    for alias in node.names:
                        single = copy.copy(node)
                        single.names = [alias]
                        yield single, False
                else:
                    yield node, is_in_main_block

    def _strip_decorators(self, statement: Statement, node: ast.AST, prefix: str) -> None:
        """`@sandbox`, the decorators above it and the annotations belong to the application, with their imports."""
        if not isinstance(node, Function):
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
        return self.namespace.get(node.id) if isinstance(node, ast.Name) else None

    def _is_sandboxed(self, qualname: str, line: int) -> bool:
        """Whether that very definition was handed to `sandbox`."""
        entry = sandboxed.get(self.header["__name__"], {}).get(qualname)
        if entry is None or look_up(self._module, qualname) is entry.function:
            return False
        code = getattr(entry.function, "__code__", None)
        return code is not None and (code.co_filename, code.co_firstlineno) == (self.header["__file__"], line)

    def _is_variable(self, name: str) -> bool:
        value = self.namespace.get(name)
        if isinstance(value, type):
            return name in self.classes
        is_function = any(isinstance(binder.node, Function) for binder in self._binders.get(name, ()))
        is_imported_code = self._is_imported(name) and callable(value)
        return not (is_function or is_imported_code or issubclass(type(value), types.ModuleType | logging.Logger))

    def _is_imported(self, name: str) -> bool:
        binders = self._binders.get(name, ())
        return bool(binders) and all(isinstance(binder.node, Import) for binder in binders)

    def _is_own_object(self, name: str) -> bool:
        """Calls on modules and loggers, such as `uvicorn.run(app)` or `log.addHandler(...)`, are the application's."""
        is_shared = issubclass(type(self.namespace.get(name)), types.ModuleType | logging.Logger)
        is_unborn = name not in self.namespace and self._frame is None
        return not is_unborn and not is_shared and not self._is_imported(name)

    def _changed_by(self, statement: Statement) -> set[str]:
        nodes = statement.nodes
        changed = effects.changed_names(nodes)
        callees = [node.func for node in nodes if isinstance(node, ast.Call)] + effects.decorators(nodes)
        called = {node.id for node in callees if isinstance(node, ast.Name) and self._is_function(node.id)}
        for function in self.reach(called)[0]:
            if isinstance(function.node, Function):
                inner = list(ast.walk(function.node))
                declared = {name for node in inner if isinstance(node, ast.Global) for name in node.names}
                changed |= effects.changed_names(inner) & (function.uses | declared)
        for node in nodes:
            match node:
                case ast.Expr(ast.Call(callee, arguments)) if effects.root(callee) in called:  # fill(TABLE)
                    changed |= effects.names_in(arguments)
                case ast.ClassDef(bases=bases) if any("__subclasses__" in line for line in self.source):
                    changed |= effects.names_in(bases) & self.classes
        return set() if changed and statement.leads_to_sandbox else changed

    def _is_function(self, name: str) -> bool:
        return any(isinstance(binder.node, Function) for binder in self._binders.get(name, ()))


def outline_of(module: types.ModuleType) -> Outline | None:
    """None if the module has no source file, as at a prompt."""
    name, spec = module.__name__, vars(module).get("__spec__")
    with _lock:
        if name not in _outlines or _outlines[name][0] is not spec:  # Reloading makes a new spec.
            if not (source := source_of(module)):
                return None
            _outlines[name] = spec, Outline(module, source)
        return _outlines[name][1]


def source_of(module: types.ModuleType) -> list[str]:
    """As it was when it was first asked for. A deployment may replace the file while the application runs."""
    name, file, spec = module.__name__, vars(module).get("__file__"), vars(module).get("__spec__")
    if not isinstance(file, str) or file.startswith("<") or file.endswith(("/_pyrepl/__main__.py", ".pyc", ".so")):
        return []
    if name not in _sources or _sources[name][0] is not spec:
        linecache.checkcache(file)
        _sources[name] = spec, linecache.getlines(file, vars(module))
    return _sources[name][1]


def header_of(namespace: dict[str, Any]) -> ModuleHeader:
    header = {name: namespace[name] for name in ("__name__", "__file__", "__package__") if name in namespace}
    return header | ({"__path__": list(namespace["__path__"])} if "__path__" in namespace else {})


def look_up(module: types.ModuleType, qualname: str) -> object:
    found: object = module
    for name in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found.__func__ if isinstance(found, staticmethod) else found


@functools.lru_cache(1024)
def is_installed(file: str) -> bool:
    return file.startswith((PACKAGE + "/", os.path.dirname(os.__file__) + "/")) or any(
        directory in file for directory in ("/site-packages/", "/dist-packages/")
    )


def _running_frame(namespace: dict[str, Any]) -> types.FrameType | None:
    """The frame of a module's top level, if some thread is still in it."""
    found = None
    for innermost in sys._current_frames().values():
        frame: types.FrameType | None = innermost
        while frame:
            code = frame.f_code
            if frame.f_globals is namespace and (code.co_name, code.co_filename) == ("<module>", namespace["__file__"]):
                found = frame
            frame = frame.f_back
    return found


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)

"""What the application's pickles call inside a worker to rebuild its functions and the parts of its modules."""

import builtins
import linecache
import marshal
import os
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from pinfold._python.callers import call_as_program
from pinfold._workers.wire.arguments import refuse_nesting
from pinfold._workers.wire.protocol import ModuleHeader, SourceLines

# The functions under `@sandbox` in this process, by module and qualified name.
undecorated: dict[tuple[str, str], Callable[..., object]] = {}

_executed: dict[str, set[bytes]] = {}  # For each module that is here in part, the statements that have run.
_left_out: set[str] = set()


def define(
    header: ModuleHeader, statements: list[tuple[bytes, SourceLines]], refused: set[str], left_out: set[str]
) -> Any:
    """Run those of a module's top-level statements that have not run yet, and return its namespace."""
    name = header["__name__"]
    if name not in sys.modules or (name == "__main__" and name not in _executed):
        _create_module(header)
    namespace = vars(sys.modules[name])
    _left_out.update(left_out)

    def mark(qualname: str) -> Callable[[Any], object]:
        def record(function: Any) -> object:
            undecorated[name, qualname] = function
            return nested(function, qualname in refused)

        return record

    namespace["__sandboxed__"] = mark
    for code, lines in statements:
        executed = _executed.get(name)  # None once the policy has allowed a real import, and it has happened.
        if executed is not None and code not in executed:
            _remember(header["__file__"], lines)
            exec(marshal.loads(code), namespace)
            executed.add(code)
    return namespace


def namespace_of_copy(name: str) -> dict[str, Any]:
    return vars(sys.modules[name])


def _create_module(header: ModuleHeader) -> None:
    name = header["__name__"]
    module = sys.modules.setdefault(name, types.ModuleType(name))
    vars(module).update(header)
    _executed[name] = set()

    def load_the_rest(attribute: str) -> object:
        """Another module of the application imports this one, and wants a part that is not here."""
        if attribute.startswith("_") or sys._getframe(1).f_code.co_name != "<module>":
            raise AttributeError(f"module {name!r} has no attribute {attribute!r} in the sandbox")
        from importlib.machinery import SourceFileLoader

        del vars(module)["__getattr__"], _executed[name]
        linecache.cache.pop(header["__file__"], None)
        SourceFileLoader(name, header["__file__"]).exec_module(module)
        return getattr(module, attribute)

    if name != "__main__":
        vars(module)["__getattr__"] = load_the_rest


def _remember(filename: str, lines: SourceLines) -> None:
    """Tracebacks show the lines that were sent. The file itself is not readable."""
    entry: Any = linecache.cache.get(filename, ())
    known = entry[2] if len(entry) == 4 else []
    known += ["\n"] * (max(lines, default=0) - len(known))
    for number, text in lines.items():
        known[number - 1] = text
    linecache.cache[filename] = (0, None, known, filename)


def explain(error: BaseException) -> None:
    if isinstance(error, NameError) and error.name in _left_out:
        error.add_note(
            f"'{error.name}' is not set by a top-level statement outside `if __name__ == \"__main__\":`, and values "
            "are not copied into the sandbox: pass it as an argument, or set it in init_fn"
        )


def find(namespace: dict[str, Any], qualname: str) -> object:
    first, *rest = qualname.split(".")
    found = namespace[first]
    for name in rest:
        found = getattr(found, name)
    return found


def find_undecorated(namespace: dict[str, Any], qualname: str) -> object:
    return undecorated[namespace["__name__"], qualname]


def import_for_program(name: str, *submodules: str) -> types.ModuleType:
    """Judged by `python-import`, as if the program had written it."""
    for module in (name, *submodules):
        call_as_program(__import__, module)
    return sys.modules[name]


def own_environment(as_bytes: bool) -> object:
    """Stands for the application's `os.environ`, of which only `env=` rules let anything in."""
    return os.environb if as_bytes else os.environ


def namespace_of_library(name: str) -> dict[str, Any]:
    __import__(name)
    return vars(sys.modules[name])


def make_function(
    code: bytes, lines: SourceLines, namespace: dict[str, Any], cells: tuple[types.CellType, ...]
) -> object:
    loaded = marshal.loads(code)
    namespace.setdefault("__builtins__", builtins)  # C code that imports looks for it there.
    if lines:
        _remember(loaded.co_filename, lines)
    return types.FunctionType(loaded, namespace, closure=cells)


def make_cell() -> types.CellType:
    return types.CellType()


def fill_function(function: Any, state: tuple[dict[str, Any], dict[int, object], dict[str, object]]) -> None:
    """A step of its own, so that a function can refer to itself."""
    attributes, cells, variables = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in cells.items():
        function.__closure__[index].cell_contents = value
    function.__globals__.update(variables)


def cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    import functools

    return functools.lru_cache(**parameters)(function)


def nested(function: Any, is_refused: bool) -> object:
    """What stands for a `@sandbox` function that confined code calls."""

    def refused(*args: object, **kwargs: object) -> NoReturn:
        refuse_nesting(f"{function.__qualname__}() has a policy of its own")

    return refused if is_refused else function

"""The import statements in the program's own source, found without running it.

The search begins with the program's frames on the stack, and follows their imports into each module of the program's
own that is readable. It imports nothing, not even `ast`: the program may have a module of the same name.
"""

import os
import sys

from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Open
from pinfold._python import callers
from pinfold._python.files.locating import decide, locate
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

_ONLY_AST = 0x400
_MAX_FILES = 200
_MAX_REMEMBERED = 256
_BRANCHES = ("body", "orelse", "finalbody", "handlers", "cases")

_parsed: "dict[tuple[str | bytes, str], list[Statement]]" = {}


class Statement:
    """`is_certain` is False where it may never run: under a condition, in a handler, or in most functions."""

    def __init__(self, module: str, names: list[str], is_certain: bool) -> None:
        self.module = module
        self.names = names
        self.is_certain = is_certain


def of_running_program() -> list[Statement]:
    found: list[Statement] = []
    frame, files = callers.caller(), set()
    while frame:
        if callers.is_program(frame) and frame.f_code.co_filename not in files:
            files.add(frame.f_code.co_filename)
            found += _in_source(_source_of(frame), str(frame.f_globals.get("__package__") or ""))
        frame = frame.f_back
    for statement in found:  # It grows on the way.
        for file, package in _own_files(statement):
            if file not in files and len(files) < _MAX_FILES:
                files.add(file)
                inner = _in_source(_read(file), package)
                found += [
                    Statement(each.module, each.names, each.is_certain and statement.is_certain) for each in inner
                ]
    return found


def _source_of(frame: "FrameType") -> str | bytes:
    file = frame.f_code.co_filename
    if not file.startswith("<"):
        return _read(file)
    if file == "<string>" and frame.f_back is None and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    entry = getattr(sys.modules.get("linecache"), "cache", {}).get(file, ())  # A cell of an `Interpreter` is here.
    return "".join(entry[2]) if len(entry) == 4 else ""


def _read(file: str) -> bytes:
    session = current()
    if session is None or isinstance(decide(session.rules, Open(locate(file))), Deny) or not os.path.isfile(file):
        return b""
    try:
        with open(file, "rb") as source:
            return source.read()
    except OSError:
        return b""


def _own_files(statement: Statement) -> "Iterator[tuple[str, str]]":
    """Each source file outside the installation that the statement may run, with the package that it is in."""
    parts = statement.module.split(".")
    wanted = [parts[:depth] for depth in range(1, len(parts) + 1)] + [[*parts, name] for name in statement.names]
    for entry in sys.path:
        if type(entry) is str and not callers.is_installed(entry + "/") and parts[0] not in sys.stdlib_module_names:
            for names in wanted:
                stem = os.path.join(entry, *names)
                for file, package in ((stem + "/__init__.py", names), (stem + ".py", names[:-1])):
                    if os.access(file, os.F_OK):
                        yield file, ".".join(package)


def _in_source(source: str | bytes, package: str) -> list[Statement]:
    if (source, package) not in _parsed:
        if len(_parsed) >= _MAX_REMEMBERED:
            _parsed.clear()
        try:
            found = list(_below(compile(source, "<imports>", "exec", _ONLY_AST), package, True, {}))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            found = []
        _parsed[source, package] = found
    return _parsed[source, package]


def _below(node: "Any", package: str, is_certain: bool, functions: "dict[str, Any]") -> "Iterator[Statement]":
    """`functions` collects the definitions on the way, so that a plain call such as `main()` can be followed."""
    kind = type(node).__name__
    if kind == "FunctionDef" and is_certain:
        functions[node.name] = node
    call: Any = getattr(node, "value", None) if is_certain else None
    while type(call).__name__ == "Call":  # Also `sys.exit(main())`.
        for statement in getattr(functions.pop(getattr(call.func, "id", ""), None), "body", ()):
            yield from _below(statement, package, True, functions)
        call = call.args[0] if call.args else None
    if kind == "Import":
        yield from (Statement(alias.name, [], is_certain) for alias in node.names)
    elif kind == "ImportFrom":
        above = package.rsplit(".", node.level - 1)[0] if node.level else ""
        if above or not node.level:
            module = ".".join(filter(None, [above, node.module]))
            yield Statement(module, [alias.name for alias in node.names], is_certain)
    elif kind == "If" and "TYPE_CHECKING" in (getattr(node.test, "id", ""), getattr(node.test, "attr", "")):
        return
    else:
        is_main_block = kind == "If" and getattr(getattr(node.test, "left", None), "id", "") == "__name__"
        always_runs = kind in ("Module", "ClassDef", "With", "Try") or (is_main_block and not package)
        for branch in _BRANCHES:
            for child in getattr(node, branch, ()):
                yield from _below(
                    child, package, is_certain and always_runs and branch in ("body", "finalbody"), functions
                )

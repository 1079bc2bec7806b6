"""From text to a `Unit`: parse, check, rewrite and compile. Units are kept, so the same text is translated once."""

import ast
import itertools
import linecache
from collections.abc import Container
from types import CodeType
from typing import Any

from pinfold._errors import Denial, EvalSyntaxRejected
from pinfold._eval.compile.checker import Checker, Vocabulary
from pinfold._eval.compile.rejection import Violation, rejection
from pinfold._eval.compile.rewriter import Rewriter

FUTURE_ANNOTATIONS = 0x1000000
_MAX_UNITS = 512
# Parsing takes some hundred bytes for each character, before the nodes can be counted.
_CHARACTERS_PER_NODE, _MIN_CHARACTERS = 10, 100_000
_serial = itertools.count(1)


class Unit:
    """Checked and rewritten source. In "exec" mode a final expression is compiled apart, for its value."""

    __slots__ = ("body", "bound", "filename", "last", "loaded", "source", "unless_passed")

    def __init__(self, source: str, filename: str, checker: Checker, body: CodeType | None, last: CodeType | None):
        self.source, self.filename, self.body, self.last = source, filename, body, last
        self.loaded, self.bound, self.unless_passed = checker.loaded, checker.bound, checker.unless_passed


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._limits = vocabulary.permissions.limits
        self._units: dict[tuple[str, str, str, int], Unit] = {}

    def compile(self, source: str, mode: str, passed: Container[str], filename: str = "", flags: int = 0) -> Unit:
        """`passed` holds the names that the caller provides."""
        key = source, mode, filename, flags
        unit = self._units.get(key)
        if unit is None:
            unit = self._translate(source, mode, passed, filename or f"<evaluated source {next(_serial)}>", flags)
            if len(self._units) >= _MAX_UNITS:
                self._forget_older_half()
            self._units[key] = unit
            if not filename:  # So that a traceback shows the lines.
                linecache.cache[unit.filename] = len(source), None, source.splitlines(True), unit.filename
        return unit

    def _forget_older_half(self) -> None:
        for key in list(self._units)[: _MAX_UNITS // 2]:
            unit = self._units.pop(key, None)
            if unit and not key[2]:
                linecache.cache.pop(unit.filename, None)

    def _translate(self, source: str, mode: str, passed: Container[str], filename: str, flags: int) -> Unit:
        if len(source) > _MIN_CHARACTERS and len(source) > _CHARACTERS_PER_NODE * self._limits.nodes:
            needed = len(source) / _CHARACTERS_PER_NODE
            if denial := self._limits.passed("eval-max-nodes", needed, f"it has {len(source):,} characters"):
                raise rejection(source[:200], filename, [Violation(1, 0, 1, denial)])
        try:
            tree: Any = compile(source, filename, mode, flags | ast.PyCF_ONLY_AST, True)
            checker = Checker(self._vocabulary)
            checker.check(tree)
            if checker.violations:
                builtins = [violation for name, violation in checker.unless_passed if name not in passed]
                raise rejection(source, filename, checker.violations + builtins)
            return Unit(source, filename, checker, *self._generate(tree, mode, checker, filename, flags))
        except EvalSyntaxRejected:
            raise
        except (SyntaxError, ValueError) as error:
            details = error if isinstance(error, SyntaxError) else SyntaxError(str(error))
            rejected = EvalSyntaxRejected(details.msg)
            for name in ("filename", "lineno", "offset", "text", "end_lineno", "end_offset"):
                setattr(rejected, name, getattr(details, name))
            raise rejected from None
        except (RecursionError, MemoryError):
            denial = Denial("eval", "the source", "it nests too deeply for Python to compile")
            raise rejection(source[:200], filename, [Violation(1, 0, 1, denial)]) from None

    def _generate(self, tree: Any, mode: str, checker: Checker, filename: str, flags: int) -> tuple[Any, Any]:
        flags &= FUTURE_ANNOTATIONS
        lazy_annotations = bool(flags) or (mode != "eval" and any(map(_postpones_annotations, tree.body[:10])))
        rewriter = Rewriter(self._vocabulary.attributes.inlined, checker.bound, lazy_annotations)
        if mode == "eval":
            tree.body = rewriter.visit(tree.body)
            return None, compile(tree, filename, "eval", flags, True)
        last = None
        if mode == "exec" and tree.body and type(tree.body[-1]) is ast.Expr:
            last = compile(ast.Expression(rewriter.visit(tree.body.pop().value)), filename, "eval", flags, True)
        return compile(rewriter.visit(tree), filename, mode, flags, True) if tree.body else None, last


def _postpones_annotations(statement: Any) -> bool:
    if type(statement) is not ast.ImportFrom or statement.module != "__future__":
        return False
    return any(alias.name == "annotations" for alias in statement.names)

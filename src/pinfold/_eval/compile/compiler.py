"""From text to a `Unit`: parse, check, rewrite and compile. Units are kept, so the same text is translated once."""

import ast
import itertools
import linecache
from collections.abc import Container, Mapping
from types import CodeType
from typing import Any

from pinfold._errors import Denial, EvalSyntaxRejected
from pinfold._eval.compile import fast_locals, formulas
from pinfold._eval.compile.checker import Checker, Vocabulary
from pinfold._eval.compile.functions import with_source_names
from pinfold._eval.compile.rejection import Violation, rejection
from pinfold._eval.compile.rewriter import Rewriter

_FUTURE_ANNOTATIONS = 0x1000000
_MAX_UNITS = 512
# Parsing takes some hundred bytes for each character, before the nodes can be counted.
_CHARACTERS_PER_NODE, _MIN_CHARACTERS = 10, 100_000
# With one of these, a source can reach variables that it does not name.
_INTROSPECTION = frozenset("breakpoint builtins compile dir eval exec globals locals vars".split())
_serial = itertools.count(1)


class Unit:
    """Checked source, compiled in parts that run in this order. The last one that exists gives the value."""

    body: CodeType | None = None  # Statements.
    function: CodeType | None = None  # The statements that `fast_locals` has made a function.
    arguments: list[str]  # The variables to move from the scope into that function.
    last: CodeType | None = None  # A final expression.
    # In place of all those: the source as it was written, if `formulas` finds that it needs no guard.
    formula: CodeType | None = None
    called: Container[str] = ()  # Which of `unless_passed` are called.

    def __init__(self, source: str, filename: str, checker: Checker) -> None:
        self.source, self.filename = source, filename
        self.loaded, self.bound, self.unless_passed = checker.loaded, checker.bound, checker.unless_passed

    @property
    def introspects(self) -> bool:
        return not _INTROSPECTION.isdisjoint(self.loaded)

    def globals_used(self, only_later: bool = False) -> set[str]:
        """The variables that the code looks up in its scope. `only_later` keeps those of its functions and classes."""
        codes = [code for code in (self.body, self.function, self.last, self.formula) if code]
        top = len(codes)
        for code in codes:
            codes += [each for each in code.co_consts if type(each) is CodeType]
        return self.loaded.intersection([name for code in codes[top * only_later :] for name in code.co_names])


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._limits, self._builtins = vocabulary.permissions.limits, vocabulary.builtins
        self._units: dict[tuple[Any, ...], Unit] = {}

    def compile(
        self, source: str, mode: str, passed: Container[str], filename: str = "", flags: int = 0, private: bool = False
    ) -> Unit:
        """`passed` holds the names that the caller provides. A `private` scope is seen by no other code, ever."""
        key = source, mode, filename, flags, private
        return self._units.get(key) or self._keep(key, self._translate(passed, None, *key), filename)

    def compile_for(self, source: str, mode: str, names: dict[str, Any]) -> Unit:
        """Compile for a private scope with these very names. The unit has a `formula` only if that is safe on them."""
        key: tuple[Any, ...] = source, mode
        unit = self._units.get(key)
        if unit is None:
            return self._keep(key, self._translate(names, names, source, mode, "", 0, True), "")
        if unit.formula and not formulas.are_safe(unit.loaded, names, self._builtins):
            return self.compile(source, mode, names, private=True)
        return unit

    def _keep(self, key: tuple[Any, ...], unit: Unit, given_filename: str) -> Unit:
        if len(self._units) >= _MAX_UNITS:
            for old_key in list(self._units)[: _MAX_UNITS // 2]:
                if (old := self._units.pop(old_key, None)) and old.filename.startswith("<evaluated source "):
                    linecache.cache.pop(old.filename, None)
        self._units[key] = unit
        if not given_filename:  # So that a traceback shows the lines.
            linecache.cache[unit.filename] = len(unit.source), None, unit.source.splitlines(True), unit.filename
        return unit

    def _translate(
        self,
        passed: Container[str],
        values: Mapping[str, Any] | None,
        source: str,
        mode: str,
        filename: str,
        flags: int,
        private: bool,
    ) -> Unit:
        filename = filename or f"<evaluated source {next(_serial)}>"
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
            unit = Unit(source, filename, checker)
            if checker.unless_passed:
                unit.called = {node.id for node in checker.called_names()}
            is_one_expression = mode == "eval" or len(tree.body) == 1
            if values is not None and is_one_expression and formulas.is_formula(checker.nodes):
                if formulas.are_safe(unit.loaded, values, self._builtins):
                    tree = tree if mode == "eval" else ast.Expression(tree.body[0].value)
                    unit.formula = compile(tree, filename, "eval", 0, True)
                    return unit
            self._generate(unit, tree, mode, checker, flags & _FUTURE_ANNOTATIONS, private)
            return unit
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

    def _generate(self, unit: Unit, tree: Any, mode: str, checker: Checker, flags: int, private: bool) -> None:
        if mode != "eval" and checker.imported and any(map(_postpones_annotations, tree.body[:10])):
            flags = _FUTURE_ANNOTATIONS
        rewriter = Rewriter(self._vocabulary.attributes, checker, lazy_annotations=bool(flags))
        if mode == "eval":
            tree.body = rewriter.visit(tree.body)
            unit.last = compile(tree, unit.filename, "eval", flags, True)
            return
        plan, rest = None, []
        if private and not unit.introspects and "*" not in checker.imported:
            rewriter.unshared = set(tree.body)
            plan = fast_locals.plan(tree.body, checker.nodes)
        if plan:
            tree.body, rest = tree.body[: plan.start], tree.body[plan.start :]
        elif mode == "exec" and tree.body and type(tree.body[-1]) is ast.Expr:
            last = ast.Expression(rewriter.visit(tree.body.pop().value))
            unit.last = compile(last, unit.filename, "eval", flags, True)
        if tree.body:
            unit.body = compile(rewriter.visit(tree), unit.filename, mode, flags, True)
        if plan:
            module = compile(rewriter.as_function(rest, plan), unit.filename, "exec", flags, True)
            function = next(each for each in module.co_consts if type(each) is CodeType)
            unit.function, unit.arguments = with_source_names(function), plan.arguments
        if rewriter.has_inner_functions:
            unit.body = with_source_names(unit.body)


def _postpones_annotations(statement: Any) -> bool:
    if type(statement) is not ast.ImportFrom or statement.module != "__future__":
        return False
    return any(alias.name == "annotations" for alias in statement.names)

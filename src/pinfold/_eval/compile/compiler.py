"""From text to a `Unit`: parse, check, rewrite and compile. Units are kept, so the same text is translated once."""

import __future__

import ast
import functools
import io
import itertools
import linecache
from collections.abc import Container, Sequence, Set
from types import CodeType
from typing import Any

from pinfold._errors import Denial, EvalSyntaxRejected
from pinfold._eval.compile import fast_locals
from pinfold._eval.compile.checker import Checker, Vocabulary
from pinfold._eval.compile.formulas import Formulas
from pinfold._eval.compile.functions import with_source_names
from pinfold._eval.compile.rejection import Violation, rejection
from pinfold._eval.compile.rewriter import Rewriter

_FUTURE_ANNOTATIONS = __future__.annotations.compiler_flag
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
    guarded: "Unit | None" = None  # For other values, once there have been any.
    # As the checker found them.
    bound: Set[str] = frozenset()
    deleted: Sequence[str] = ()
    unless_passed: Sequence[tuple[str, Violation]] = ()
    called: Container[str] = ()  # Which of `unless_passed` are called.

    def __init__(self, source: str, mode: str, filename: str, loaded: set[str]) -> None:
        self.source, self.mode, self.filename, self.loaded = source, mode, filename, loaded

    @functools.cached_property
    def introspects(self) -> bool:
        return not _INTROSPECTION.isdisjoint(self.loaded)

    @functools.cached_property
    def variables(self) -> set[str]:
        """Those that the source looks up in its scope, as opposed to the local ones of its functions."""
        return self._looked_up([self.body, self.function, self.last, self.formula])

    @functools.cached_property
    def variables_of_functions(self) -> set[str]:
        """Those of them that it may look up after it has run."""
        parts = [code for code in (self.body, self.function, self.last) if code]
        return self._looked_up([each for code in parts for each in code.co_consts])

    def _looked_up(self, codes: list[Any]) -> set[str]:
        names: set[str] = set()
        for code in codes:
            if type(code) is CodeType:
                codes += code.co_consts
                names.update(code.co_names)
        return names & self.loaded


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._limits = vocabulary.permissions.limits
        self.formulas = Formulas(vocabulary.permissions, vocabulary.builtins)
        self._units: dict[tuple[Any, ...], Unit] = {}

    def compile(
        self, source: str, mode: str, passed: Container[str], filename: str = "", flags: int = 0, private: bool = False
    ) -> Unit:
        """`passed` holds the names that the caller provides. A `private` scope is seen by no other code, ever."""
        key = source, mode, filename, flags, private
        unit = self._units.get(key)
        if unit is None:
            name = filename or f"<evaluated source {next(_serial)}>"
            unit = self._formula(passed, source, mode, name) if private else None
            unit = self._keep(key, unit or self._translate(passed, source, mode, name, flags, private), filename)
        return unit

    def _formula(self, passed: Container[str], source: str, mode: str, filename: str) -> Unit | None:
        variables = self.formulas.variables_of(source)
        # If these values need the guards, later ones probably do too.
        if variables is None or (type(passed) is dict and not self.formulas.are_safe(variables, passed)):
            return None
        unit = Unit(source, mode, filename, variables)
        try:
            unit.formula = compile(source, filename, "eval", 0, True)
        except (SyntaxError, RecursionError, MemoryError):
            return None
        return unit

    def with_guards(self, formula: Unit) -> Unit:
        """The same source for values on which its `formula` is not safe."""
        if formula.guarded is None:
            formula.guarded = self._translate((), formula.source, formula.mode, formula.filename, 0, True)
        return formula.guarded

    def _keep(self, key: tuple[Any, ...], unit: Unit, given_filename: str) -> Unit:
        if len(self._units) >= _MAX_UNITS:
            for old_key in list(self._units)[: _MAX_UNITS // 2]:
                if (old := self._units.pop(old_key, None)) and old.filename.startswith("<evaluated source "):
                    linecache.cache.pop(old.filename, None)
        self._units[key] = unit
        if not given_filename:  # So that a traceback shows the lines.
            lines = io.StringIO(unit.source.removesuffix("\n") + "\n", newline=None).readlines()  # As in a file.
            linecache.cache[unit.filename] = len(unit.source), None, lines, unit.filename
        return unit

    def _translate(
        self, passed: Container[str], source: str, mode: str, filename: str, flags: int, private: bool
    ) -> Unit:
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
            unit = Unit(source, mode, filename, checker.loaded)
            unit.bound, unit.deleted, unit.unless_passed = checker.bound, checker.deleted, checker.unless_passed
            if checker.unless_passed:
                unit.called = {node.id for node in checker.called_names()}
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

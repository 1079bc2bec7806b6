"""One profile of one policy, ready to compile and run source."""

import ast
import functools
import itertools
import linecache
import time
from collections.abc import Container
from types import CodeType, TracebackType
from typing import Any

from pinfold._errors import Denial, EvalInterrupted, EvalSyntaxRejected, RuleEvalPermissionError
from pinfold._eval import budget, functions, groups, lazy, names, operators, ownership, reports, text
from pinfold._eval.attributes import Attributes, View, gate
from pinfold._eval.budget import Budget
from pinfold._eval.check import Checker, Violation, rejection
from pinfold._eval.classes import ClassMaker
from pinfold._eval.limits import Limits
from pinfold._eval.matching import LazyMatcher
from pinfold._eval.modules import Modules
from pinfold._eval.rewrite import Rewriter
from pinfold._policy import Policy
from pinfold._policy.language.eval_rules import SEALED, EvalRules, profiles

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


class _LearningBuiltins(dict[str, Any]):
    """Learns each builtin when the source really reaches it."""

    language: "Language"

    def __missing__(self, name: str) -> Any:
        if name not in names.BUILTIN_NAMES or self.language.deny("eval-call", name):
            raise KeyError(name)
        self[name] = self.language.all_builtins[name]
        return self[name]


class Language:
    def __init__(self, policy: Policy, profile: str) -> None:
        known = profiles(policy)
        if profile and profile not in known and not policy.learning:
            listed = ", ".join(sorted(repr(name) for name in known if name)) or "none"
            raise ValueError(f"the policy has no eval profile {profile!r}; its named profiles: {listed}")
        self.policy, self.profile, self.learning = policy, profile, policy.learning
        self.rules = EvalRules(policy, profile)
        self.limits = Limits(self.rules, self.learning)
        self.isolated = self.rules.isolation == "process" and not self.learning
        self.open_syntax: set[type] = {ast.comprehension}  # A part of other nodes, whose name a group has taken.
        self._open: set[tuple[str, str, bool]] = set()
        self._units: dict[tuple[str, str, str, int], Unit] = {}
        self.classes = ClassMaker(self)
        self.attributes = Attributes(self)
        self.modules = Modules(self)
        self.enter = functions.entrance(self.limits)
        self.all_builtins = names.all_builtins(self)
        self.builtins = self._builtins()
        if self.learning and profile not in known:
            reports.learn(self.rules.line("eval-namespace", "adaptive"))  # The replay needs at least one eval key.

    def _builtins(self) -> dict[str, Any]:
        table: dict[str, Any] = {}
        if self.learning:
            table = learning = _LearningBuiltins()
            learning.language = self
        rules = self.rules
        for name, value in self.all_builtins.items():
            if name in names.BY_NAME_ONLY and name not in rules.allowed["eval-call"]:
                continue
            if rules.deny("eval-call", name, implied=rules.namespace == "caller") is None:
                table[name] = value
        helpers = {
            **operators.GUARDED,
            **{f"direct {name}": self.attributes.direct[name] for name in self.attributes.inlined},
            "clock": time.monotonic,
            "gate": gate(self.attributes),
            "adopter": ownership.Adopter(),
            "enter": self.enter,
            "float": float,
            "function": functools.partial(functions.guard_function, self.enter),
            "generator": functools.partial(functions.guard_generator, self.enter),
            "int": int,
            "loop": lazy.loop,
            "matcher": functools.partial(LazyMatcher, self.attributes),
            "next": next,
            "piece": operators.piece,
            "place": operators.Place,
            "proceed": functions.proceed,
            "read": self.attributes.read,
            "shown": text.shown,
            "specification": text.checked_specification,
            "state": budget.state,
            "timed loop": lazy.timed_loop,
            "timed turns": budget.timed_turns,
            # The quick way to an own attribute knows nothing of DENY rules, which the check has already applied.
            "transparent": ownership.transparent,
            "turns": budget.turns,
            "type": type,
            "view": functools.partial(View, self.attributes),
        }
        table.update({f"<{name}>": helper for name, helper in helpers.items()})
        table.update(__import__=self.modules.import_, __build_class__=self.classes.build, __name__="__main__")
        table[ownership.MARK] = True
        return table

    # Rules

    def deny(self, key: str, name: str, *, implied: bool = False, exactly: bool = False) -> Denial | None:
        """Judge a name. With `exactly`, only a rule that spells it out opens it. A learning run adds that rule."""
        denial = self.rules.deny(key, name, implied=implied)
        if exactly and not denial and name not in self.rules.allowed[key]:
            denial = Denial(
                "eval", name, f"only an {key} rule with this very name allows it", self.rules.line(key, name)
            )
        if denial and self.learning and denial.suggestion and all(part.isidentifier() for part in name.split(".")):
            self.rules.allowed[key].add(name)
            reports.learn(denial.suggestion)
            return None
        return denial

    def require(self, key: str, name: str, *, implied: bool = False) -> None:
        if (key, name, implied) not in self._open:
            if denial := self.deny(key, name, implied=implied):
                raise RuleEvalPermissionError(reports.record(denial))
            if len(self._open) < 10_000 and len(name) < 100:
                self._open.add((key, name, implied))

    def may_open(self, attribute: str) -> bool:
        """Whether some object could have this attribute open without a rule that names it."""
        allowed = self.rules.allowed["eval-attribute"]
        if self.rules.deny("eval-syntax", "ClassDef") is None or allowed & {"library-methods", "date-methods"}:
            return attribute not in SEALED
        return any(
            hasattr(cls, attribute) and groups.group_of(cls, attribute) in allowed for cls in groups.BUILTIN_CLASSES
        )

    # Compiling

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
        if len(source) > _MIN_CHARACTERS and len(source) > _CHARACTERS_PER_NODE * self.limits.nodes:
            needed = len(source) / _CHARACTERS_PER_NODE
            if denial := self.limits.passed("eval-max-nodes", needed, f"it has {len(source):,} characters"):
                raise rejection(source[:200], filename, [Violation(1, 0, 1, denial)])
        try:
            tree: Any = compile(source, filename, mode, flags | ast.PyCF_ONLY_AST, True)
            checker = Checker(self)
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
        rewriter = Rewriter(self.attributes.inlined, checker.bound, lazy_annotations)
        if mode == "eval":
            tree.body = rewriter.visit(tree.body)
            return None, compile(tree, filename, "eval", flags, True)
        last = None
        if mode == "exec" and tree.body and type(tree.body[-1]) is ast.Expr:
            last = compile(ast.Expression(rewriter.visit(tree.body.pop().value)), filename, "eval", flags, True)
        return compile(rewriter.visit(tree), filename, mode, flags, True) if tree.body else None, last

    # Running

    def check_names(self, unit: Unit, passed: Container[str]) -> None:
        violations = [violation for name, violation in unit.unless_passed if name not in passed]
        if self.learning:
            violations = [each for each in violations if self.deny("eval-call", each.denial.target)]
        if violations:
            raise rejection(unit.source, unit.filename, violations)

    def execute(self, unit: Unit, scope: dict[str, Any], local: Any = None) -> Any:
        """Run within the present budget. `scope` must be the source's to keep, since it gets the source's builtins."""
        if unit.unless_passed:
            self.check_names(unit, {*scope, *(local or ())})
        scope["__builtins__"] = self.builtins
        if unit.body:
            eval(unit.body, scope, local)
        return eval(unit.last, scope, local) if unit.last else None

    def run(self, unit: Unit, scope: dict[str, Any], local: Any = None) -> Any:
        spending = Budget(self.limits).begin()
        spending.ceiling += 1
        try:
            value = self.execute(unit, scope, local)
        except BaseException as error:
            _drop_guard_frames(error)
            if spending.denial and not isinstance(error, (EvalInterrupted, KeyboardInterrupt)):
                raise EvalInterrupted(spending.denial) from error
            if isinstance(error, (RecursionError, MemoryError)):
                what = "stack" if isinstance(error, RecursionError) else "memory"
                denial = Denial("eval", "the source", f"it needs more {what} than Python has")
                raise EvalInterrupted(reports.record(denial)) from error
            raise
        finally:
            spending.end()
            if ownership.judged or ownership.transparent:
                ownership.drop_shortcuts()
        if spending.denial:  # The caller's code or a library caught it.
            raise EvalInterrupted(spending.denial)
        return lazy.unwrap(value)


def _postpones_annotations(statement: Any) -> bool:
    if type(statement) is not ast.ImportFrom or statement.module != "__future__":
        return False
    return any(alias.name == "annotations" for alias in statement.names)


def _drop_guard_frames(error: BaseException) -> None:
    entries, entry = [], error.__traceback__
    while entry:
        if not str(entry.tb_frame.f_globals.get("__package__")).startswith("pinfold._eval"):
            entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept


@functools.lru_cache(64)
def language_of(policy: Policy, profile: str) -> Language:
    return Language(policy, profile)

"""One profile of one policy, ready to compile and run source."""

import ast
import copy
import functools
import time
from collections import ChainMap
from collections.abc import Callable, Container
from types import FunctionType, TracebackType
from typing import Any

from pinfold._errors import Denial, EvalInterrupted, SandBoxBaseExceptionError
from pinfold._eval import reports
from pinfold._eval.budgets import budget, functions, iterators, operators, text_sizes
from pinfold._eval.budgets.budget import Budget
from pinfold._eval.compile.checker import Vocabulary
from pinfold._eval.compile.compiler import Compiler, Unit
from pinfold._eval.compile.functions import is_inner
from pinfold._eval.compile.rejection import rejection
from pinfold._eval.library import builtin_names
from pinfold._eval.library.stand_ins import make_stand_ins
from pinfold._eval.permissions import Permissions
from pinfold._eval.runtime import ownership
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.class_patterns import LazyMatcher
from pinfold._eval.runtime.modules import Modules
from pinfold._eval.runtime.views import View, gate
from pinfold._policy import Policy

# Runs one evaluation in another process. It takes the policy, the source, its names, the profile, the mode, and the
# limits on time and memory. Workers are built on this layer, so whoever calls the layer supplies this function.
RunInWorker = Callable[[Policy, str, dict[str, Any], str, str, float, int], Any]
KEPT = "<kept>"  # Among the names of an isolated evaluation: the variables to send back with its value.


class _LearningBuiltins(dict[str, Any]):
    """Learns each builtin when the source really reaches it."""

    language: "Language"

    def __missing__(self, name: str) -> Any:
        if name not in builtin_names.BUILTIN_NAMES or self.language.permissions.deny("eval-call", name):
            raise KeyError(name)
        self[name] = self.language.all_builtins[name]
        return self[name]


class Language:
    def __init__(self, policy: Policy, profile: str, run_text: Callable[..., Any]) -> None:
        """`run_text` serves the source's own `compile`, `eval` and `exec`. Its first argument is this language."""
        self.policy, self.profile, self.learning = policy, profile, policy.learning
        self.permissions = Permissions(policy, profile)
        self.rules, self.limits = self.permissions.rules, self.permissions.limits
        self.isolated = self.rules.isolation == "process" and not self.learning
        self.modules = Modules(self.permissions, self._stand_ins)
        self.attributes = Attributes(self.permissions, self.modules)
        self.enter = functions.make_enter(self.limits)
        self.all_builtins = builtin_names.all_builtins(self.attributes, functools.partial(run_text, self))
        self._draining = {id(self.all_builtins[name]) for name in builtin_names.DRAINING}
        self.builtins = self._builtins()
        # The node `comprehension` is only a part of others, and needs no rule. Asked by name, it would mean the group.
        vocabulary = Vocabulary(self.permissions, self.modules, self.attributes, self.builtins, {ast.comprehension})
        self._compiler = Compiler(vocabulary)
        self.compile = self._compiler.compile

    def _stand_ins(self, module: str) -> dict[str, Any]:
        return self.all_builtins if module == "builtins" else make_stand_ins(self.attributes, module)

    def _builtins(self) -> dict[str, Any]:
        table: dict[str, Any] = {}
        if self.learning:
            table = learning = _LearningBuiltins()
            learning.language = self
        rules = self.rules
        for name, value in self.all_builtins.items():
            if name in builtin_names.BY_NAME_ONLY and name not in rules.allowed["eval-call"]:
                continue
            if rules.deny("eval-call", name, implied=rules.namespace == "caller") is None:
                table[name] = value
        helpers = {
            **operators.GUARDED,
            **{f"direct {name}": self.attributes.direct[name] for name in self.attributes.inlined},
            "clock": time.monotonic,
            "counted": iterators.counted,
            "drained": self._drained,
            "descend": Budget.descend,
            "pick up": operators.shelf.pick_up,
            "put down": operators.shelf.put_down,
            "gate": gate(self.attributes),
            "adopter": ownership.Adopter(),
            "enter": self.enter,
            "float": float,
            "function": functools.partial(functions.guard_function, self.enter),
            "generator": functools.partial(functions.guard_generator, self.enter),
            "int": int,
            "loop": iterators.loop,
            "matcher": functools.partial(LazyMatcher, self.attributes),
            "next": next,
            "priced addend": operators.priced_addend,
            "augmented target": operators.AugmentedTarget,
            "proceed": functions.proceed,
            "read": self.attributes.read,
            "read key": self.attributes.read_key,
            "caught": builtin_names.caught,
            "priced for text": text_sizes.priced_for_text,
            "specification": text_sizes.checked_specification,
            "state": budget.state,
            "timed loop": iterators.timed_loop,
            "timed turns": budget.timed_turns,
            # The quick way to an own attribute knows nothing of DENY rules, which the check has already applied.
            "transparent": ownership.transparent,
            "turns": budget.turns,
            "type": type,
            "view": functools.partial(View, self.attributes),
        }
        table.update({f"<{name}>": helper for name, helper in helpers.items()})
        table.update(__build_class__=self.attributes.classes.build, __name__="__main__")
        # Python 3.15 calls the second for `lazy import`, which therefore imports at once, and is judged at once.
        table["__import__"] = table["__lazy_import__"] = functools.partial(self.modules.import_, self.attributes.read)
        table[ownership.MARK] = True
        return table

    def _drained(self, function: Any, generator: Any) -> Any:
        """A generator that cannot outlive its call needs no budget of its own. But a name may be any function."""
        return generator if id(function) in self._draining else functions.guard_generator(self.enter, generator)

    def copy_of_builtins(self) -> dict[str, Any]:
        return copy.copy(self.builtins)

    def check_names(self, unit: Unit, passed: Container[str]) -> None:
        violations = [violation for name, violation in unit.unless_passed if name not in passed]
        if self.learning:
            violations = [each for each in violations if self.permissions.deny("eval-call", each.denial.target)]
        if violations:
            raise rejection(unit.source, unit.filename, violations)

    def execute(self, unit: Unit, scope: dict[str, Any], local: Any = None, builtins: Any = None) -> Any:
        """Run within the present budget. `scope` must be the source's to keep, since it gets the source's builtins."""
        scope["__builtins__"] = builtins = builtins or self.builtins
        if unit.unless_passed:
            self.check_names(unit, ChainMap(scope, builtins, dict.fromkeys(local or ())))
        if unit.body:
            eval(unit.body, scope, local)
        if unit.function:
            return FunctionType(unit.function, scope)(*map(scope.pop, unit.arguments))
        return eval(unit.last, scope, local) if unit.last else None

    def run_isolated(self, run_in_worker: RunInWorker, unit: Unit, scope: dict[str, Any], mode: str) -> Any:
        self.check_names(unit, scope)
        used = {name: scope[name] for name in (*unit.loaded, *unit.bound, KEPT) if name in scope}
        return run_in_worker(self.policy, unit.source, used, self.profile, mode, self.limits.timeout, self.limits.alloc)

    def run_private(self, unit: Unit, scope: dict[str, Any], spending: Budget | None = None) -> Any:
        """Run a unit that was compiled for a private scope, in a new dictionary of the caller's values."""
        if unit.formula:
            if self._compiler.formulas.are_safe(unit.loaded, scope):
                scope["__builtins__"] = self.builtins
                return eval(unit.formula, scope)
            unit = self._compiler.with_guards(unit)
        if not iterators.LAZY_TYPES.isdisjoint(map(type, scope.values())):
            scope = {name: iterators.meter(value) for name, value in scope.items()}
        return self.run_contained(unit, scope, None, spending)

    def run_contained(self, unit: Unit, scope: dict[str, Any], builtins: Any, spending: Budget | None) -> Any:
        """Run, and let nothing that the source raises pass the caller's `except Exception`, or end a server."""
        try:
            return self.run(unit, scope, None, builtins, spending)
        except Exception:
            raise
        except BaseException as error:
            if type(error) in (BaseException, BaseExceptionGroup, GeneratorExit) or ownership.is_own(error):
                raise SandBoxBaseExceptionError(f"the source raised {type(error).__name__}") from error
            raise

    def run(
        self, unit: Unit, scope: dict[str, Any], local: Any = None, builtins: Any = None, spending: Budget | None = None
    ) -> Any:
        spending = (spending or Budget(self.limits)).begin()
        spending.ceiling += 1
        try:
            value = self.execute(unit, scope, local, builtins)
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
        return iterators.unwrap(value)


def _drop_guard_frames(error: BaseException) -> None:
    entries, entry = [], error.__traceback__
    while entry:
        frame, called = entry.tb_frame, entry.tb_next
        only_enters = called and is_inner(called.tb_frame.f_code) and not is_inner(frame.f_code)
        if not only_enters and not str(frame.f_globals.get("__package__")).startswith("pinfold._eval"):
            entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept

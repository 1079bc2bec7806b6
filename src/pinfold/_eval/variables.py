"""The state of an `Evaluator`: the variables that its runs have set, in front of the caller's mapping.

The variables are the globals of every run, so a function from one run sees what a later run sets. The caller's values
never go there. Before each run, those that it uses are fetched into a private copy of the builtins, where Python looks
next. So a variable hides a name of the caller's, and the caller's mapping is read afresh each time and never written.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._eval.budgets.budget import Budget
from pinfold._eval.budgets.iterators import meter, unwrap
from pinfold._eval.compile.compiler import Unit
from pinfold._eval.evaluation import check_keys, check_mapping, fetch, wanted_by
from pinfold._eval.language import KEPT, Language, RunInWorker

_PYTHONS_OWN = frozenset(
    "__annotate__ __annotations__ __builtins__ __conditional_annotations__ __doc__ __warningregistry__".split()
)


class Variables(MutableMapping[str, Any]):
    def __init__(self, language: Language, given: Mapping[str, Any], run_in_worker: RunInWorker) -> None:
        check_mapping(given)
        self._language, self._given, self._run_in_worker = language, given, run_in_worker
        self._scope: dict[str, Any] = {}
        self._builtins = language.copy_of_builtins()
        self._deleted: set[str] = set()  # Names of the caller's that no longer show.
        self._of_functions: set[str] = set()  # What the functions of earlier runs look up.
        self._lost: set[str] = set()  # Variables that could not leave an isolated process.
        self._redo: Callable[[], object] | None = None  # Restores what runs have set in a library.

    def __getitem__(self, name: str) -> Any:
        if name in self._scope and name not in _PYTHONS_OWN:
            return unwrap(self._scope[name])
        if name in self._deleted:
            raise KeyError(name)
        return self._given[name]

    def __contains__(self, name: object) -> bool:
        return (name in self._scope and name not in _PYTHONS_OWN) or (name not in self._deleted and name in self._given)

    def __setitem__(self, name: str, value: Any) -> None:
        check_keys([name])
        self._scope[name] = meter(value)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._scope.pop(name, None)
        self._deleted.add(name)

    def __iter__(self) -> Iterator[str]:
        given = [name for name in self._given if name not in self._deleted]
        return iter(dict.fromkeys(given + [name for name in list(self._scope) if name not in _PYTHONS_OWN]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _fetch(self, unit: Unit, wanted: set[str]) -> dict[str, Any]:
        """The caller's values for those of the names that no variable hides."""
        wanted = wanted.difference(self._scope)
        if self._lost and (lost := sorted(wanted & self._lost - unit.bound)):
            raise SandBoxProtocolError(
                f"{lost[0]!r} was not kept: under eval-isolation=process only data outlives a run. "
                "Import or define it in the run that uses it"
            )
        return fetch(self._language, unit, self._given, wanted - self._deleted)

    def _refresh(self, unit: Unit, wanted: set[str]) -> dict[str, Any]:
        """Put the caller's present values where the code will find them, and return them."""
        found, usual = self._fetch(unit, wanted), self._language.builtins
        for name in wanted:
            if name in found or name in usual:
                self._builtins[name] = meter(found[name]) if name in found else usual[name]
            else:
                self._builtins.pop(name, None)
        return found

    def _with_functions(self, wanted: set[str]) -> set[str]:
        """Any variable may lead to a function of an earlier run."""
        return wanted if self._scope.keys().isdisjoint(wanted) else wanted | self._of_functions

    def run(self, unit: Unit) -> Any:
        wanted = wanted_by(unit, self)
        if self._language.isolated:
            return self._run_isolated(unit, wanted)
        found = self._refresh(unit, self._with_functions(wanted))
        self._of_functions = self._of_functions | unit.variables_of_functions
        for name in wanted.intersection(unit.deleted):  # Only a global can be deleted.
            self._deleted.add(name)
            if name in found:
                self._scope[name] = self._builtins.pop(name)
        spending = Budget(self._language.limits, self._redo)
        try:
            return self._language.run_contained(unit, self._scope, self._builtins, spending)
        finally:
            self._redo = spending.redo

    def _run_isolated(self, unit: Unit, wanted: set[str]) -> Any:
        own = {name: unwrap(self._scope[name]) for name in wanted | unit.bound if name in self._scope}
        kept = sorted({*unit.bound, *own})
        scope = {**self._fetch(unit, wanted), **own, KEPT: kept}
        match self._language.run_isolated(self._run_in_worker, unit, scope, "exec"):
            case value, dict(variables), list(lost):
                pass
            case _:
                raise SandBoxProtocolError("the sandbox sent an invalid result")
        for name in kept:  # The worker does not get to name others.
            self._lost.discard(name)
            if name in variables:
                self._scope[name] = variables[name]
            elif name in scope or name in lost:
                self._scope.pop(name, None)
                self._deleted.add(name)
                self._lost.update([name] if name in lost else [])
        return value

    def call(self, unit: Unit, row: Mapping[str, Any] | None, arguments: dict[str, Any]) -> Any:
        """Run a unit in a scope of its own. A name is looked up in the `arguments`, then in the `row`, then here."""
        language, scope = self._language, arguments
        wanted = wanted_by(unit, [*(row or ()), *self]) if unit.introspects else unit.variables
        if row is not None:
            scope |= fetch(language, unit, row, wanted.difference(scope))
        if wanted := wanted.difference(scope):
            if self._of_functions:
                found = self._refresh(unit, self._with_functions(wanted))
                scope |= {name: found[name] for name in wanted & found.keys()}
            else:
                scope |= self._fetch(unit, wanted)
            scope |= {name: self._scope[name] for name in wanted & self._scope.keys()}
        if language.isolated:
            return language.run_isolated(self._run_in_worker, unit, scope, "exec")
        return language.run_private(unit, scope, Budget(language.limits, self._redo) if self._redo else None)

"""Builds the part of an application's module that its workers need, and checks the result.

A worker computes a module's globals for itself, from the statements that `outline` picks by their syntax. Syntax cannot
show every change, and a statement may give another result with the sandbox's rights. So the first worker reports the
fingerprint of each global, and the application compares it with its own. Where they differ:

1. If other top-level statements look as if they change that global, the worker runs those too, and reports again.
2. If it still differs, and a top-level statement that the worker cannot run may be why, the call is an error.
3. Otherwise the application changed it later, or it depends on the process, as a clock does. That gets one warning.

So a statement is sent on suspicion only after a difference has shown, and no value is ever sent. Before each later
call, a glance at the application's globals tells whether to compare again.
"""

import itertools
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from pinfold._errors import SandBoxError, SandBoxProtocolError
from pinfold._policy import Policy
from pinfold._workers.host import logs
from pinfold._workers.host.shipping.effects import only_calls_methods
from pinfold._workers.host.shipping.outline import Outline, Plan, Statement, sandboxed
from pinfold._workers.host.shipping.suspects import Suspect, Suspects
from pinfold._workers.host.worker import Worker
from pinfold._workers.wire.fingerprint import fingerprint
from pinfold._workers.wire.protocol import Define

_GLANCED_ITEMS = 16
_REMEDY = "pass the value as an argument, or set it in the init_fn of sandboxes()"

Fingerprints = tuple[bytes | None, bytes | None]  # The plain one and the deep one.


class OutOfOrder(SandBoxError):
    """A statement is needed that should have run before others which this worker has run. A new worker can do that."""


class _Verdict(NamedTuple):
    """A global has been compared."""

    progress: int  # How many of the module's statements had run.
    glance: list[object] | None  # None once nothing more will be said about later changes.


class ModuleCopy:
    """One for each module and pool."""

    def __init__(self, outline: Outline, policy: Policy) -> None:
        self._outline = outline
        self._policy = policy
        self._lock = threading.RLock()
        self._suspects = Suspects(outline)
        self._added: frozenset[tuple[str, Statement]] = frozenset()  # What runs on suspicion, and for which global.
        self._on_trial: set[tuple[str, Statement]] = set()
        self._failed: dict[Statement, Exception] = {}
        self._together: frozenset[str] = frozenset()  # Globals whose statements must be sent at one go.
        self._inside: dict[str, Fingerprints] = {}
        self._verdicts: dict[str, _Verdict] = {}

    def provide(
        self, worker: Worker, names: frozenset[str], ask: Callable[[Define], Any], is_for_init_fn: bool
    ) -> None:
        """Have `worker` define `names`. What `init_fn` uses is its to set, and may differ without a word."""
        progress = self._outline.progress()
        plan = self._plan(names, progress)
        if all(self._is_settled(name, progress) for name in plan.variables):
            if plan not in worker.loaded:
                self._run(worker, plan, [], ask)
            return
        with self._lock:
            while True:
                plan = self._plan(names, progress)
                open_names = [name for name in plan.variables if not self._is_settled(name, progress)]
                try:
                    self._run(worker, plan, open_names, ask)
                except OutOfOrder:
                    raise
                except Exception as error:
                    if not self._withdraw_trial(error) or not worker.is_alive:
                        raise
                    continue
                self._on_trial.clear()
                if not self._compare(plan, open_names, progress, is_for_init_fn):
                    return

    def _plan(self, names: frozenset[str], progress: int) -> Plan:
        return self._outline.plan(names | self._together if self._together else names, progress, self._added)

    def _is_settled(self, name: str, progress: int) -> bool:
        verdict = self._verdicts.get(name)
        if verdict is None or verdict.progress != progress:
            return False
        return verdict.glance is None or _are_identical(verdict.glance, _glance(self._outline.namespace.get(name)))

    def _run(self, worker: Worker, plan: Plan, open_names: list[str], ask: Callable[[Define], Any]) -> None:
        new = [statement for statement in plan.statements if statement not in worker.loaded]
        if late := self._outline.overtaken(new, worker.loaded):
            self._together |= plan.names | late
            raise OutOfOrder("this value needs top-level statements that the generator's worker can no longer run")
        tried = {name for name, _ in self._on_trial}
        wanted = [name for name in open_names if name not in self._inside or tried]
        if new or wanted or self._outline not in worker.loaded:
            deep = [name for name in wanted if self._is_ever_changed(name)]
            packed = [statement.packed for statement in new]
            request = Define(
                self._outline.header, packed, self._refused(new), plan.left_out, wanted, deep, logs.levels()
            )
            try:
                answer = ask(request)
            except BaseException:
                self._together = frozenset()  # One function's failure must not become that of the others.
                raise
            self._inside.update(_read_fingerprints(answer, wanted))
        # The module has gone on since the last comparison. The worker may have made changes of its own meanwhile, so
        # only a new one could be compared.
        changed = {name for statement in new for name in statement.sets}
        for name in changed.intersection(open_names).difference(wanted):
            self._inside[name] = self._fingerprints(name)
        worker.loaded.update((*new, plan, self._outline))

    def _refused(self, statements: list[Statement]) -> set[str]:
        entries = sandboxed.get(self._outline.header["__name__"], {})
        return {
            qualname
            for statement in statements
            for qualname in statement.sandboxed
            if qualname not in entries or not entries[qualname].may_run_under(self._policy)
        }

    def _withdraw_trial(self, error: Exception) -> bool:
        trial, self._on_trial = self._on_trial, set()
        self._added -= trial
        self._failed.update((statement, error) for _, statement in trial)
        return bool(trial)

    def _is_ever_changed(self, name: str) -> bool:
        return self._outline.has_changers(name) or any(
            name not in suspect.statement.sets or suspect.statement.is_in_main_block
            for suspect in self._suspects.of(name)
        )

    def _fingerprints(self, name: str) -> Fingerprints:
        value, module = self._outline.namespace.get(name), self._outline.header["__name__"]
        plain = fingerprint(value, module, deep=False)
        return plain, fingerprint(value, module, deep=True) if self._is_ever_changed(name) else plain

    def _compare(self, plan: Plan, names: list[str], progress: int, is_for_init_fn: bool) -> bool:
        """Returns whether more statements are to be tried."""
        differences = []
        for name in names:
            before, glance = self._verdicts.get(name), _glance(self._outline.namespace.get(name))
            suspects = [
                suspect
                for suspect in self._suspects.of(name)
                if (before.progress if before else 0) <= suspect.statement.index <= progress
                and suspect.statement not in plan.statements
            ]
            is_unchanged = before and (before.glance is None or _are_identical(before.glance, glance))
            if before and is_unchanged and not suspects:
                self._verdicts[name] = before._replace(progress=progress)
                continue
            ours, theirs = self._fingerprints(name), self._inside[name]
            if ours == theirs and (ours[1] is not None or not any(suspect.is_likely for suspect in suspects)):
                self._verdicts[name] = _Verdict(progress, None if is_for_init_fn else glance)
                continue
            differences.append((name, suspects, ours[0] != theirs[0], ours != theirs))
            likely = [each.statement for each in suspects if each.is_likely and each.statement not in self._failed]
            untried = [each for each in likely if each.may_be_repeated and each.index < progress]
            plain = [each for each in untried if not only_calls_methods(each.nodes)]  # These may be enough.
            self._on_trial.update((name, statement) for statement in plain or untried)
        if self._on_trial:
            self._added |= self._on_trial
            return True
        for name, suspects, is_certain, is_seen in differences:
            if is_certain and suspects:
                raise self._error(name, suspects)
            if not is_for_init_fn and (is_seen or any(each.statement in self._failed for each in suspects)):
                self._warn(name, suspects, plan)
            self._verdicts[name] = _Verdict(progress, None)
        return False

    def _error(self, name: str, suspects: list[Suspect]) -> SandBoxError:
        statement, is_likely = max(suspects, key=lambda suspect: suspect.is_likely)
        cause = self._failed.get(statement)
        outcome = f"fails in the sandbox ({type(cause).__name__}: {cause})" if cause else "does not run in the sandbox"
        error = SandBoxError(
            f"the global '{name}' would not have the application's value in the sandbox: {self._place(statement)} "
            f"{'changes' if is_likely else 'may change'} it, and {outcome}\n  {_REMEDY}"
        )
        error.__cause__ = cause
        return error

    def _warn(self, name: str, suspects: list[Suspect], plan: Plan) -> None:
        statement = [each for each in plan.statements if name in each.sets][-1:] or plan.statements[-1:]
        if suspects:
            statement = [suspects[0].statement]
            reason = f"{self._place(statement[0])} may change it, and does not run there"
        elif name in self._verdicts:
            reason = "the application has changed it since the worker computed it"
        else:
            reason = f"{self._place(statement[0])} gives another result there, or the application has changed it since"
        text = f"the global '{name}' does not have the application's value in the sandbox: {reason}; {_REMEDY}"
        warnings.warn_explicit(text, RuntimeWarning, self._outline.header["__file__"], statement[0].node.lineno)

    def _place(self, statement: Statement) -> str:
        return f"line {statement.node.lineno} of {self._outline.header['__file__']}"


def _read_fingerprints(answer: object, names: list[str]) -> dict[str, Fingerprints]:
    if type(answer) is list and len(answer) == len(names):
        if all(type(pair) is tuple and len(pair) == 2 and {*map(type, pair)} <= {bytes, type(None)} for pair in answer):
            return dict(zip(names, answer, strict=True))
    raise SandBoxProtocolError("the sandbox sent invalid fingerprints")


def _glance(value: Any) -> list[object]:
    """Enough to notice most changes, in constant time: the object, its size, and the first of the objects in it."""
    cls = type(value)
    if issubclass(cls, (dict, list, set)):
        content = value
    elif issubclass(cls, (type, types.FunctionType)) or not cls.__dictoffset__:
        return [value]
    else:
        content = getattr(value, "__dict__", {})
    try:
        return [
            value,
            len(content),
            *itertools.islice(content.values() if isinstance(content, dict) else content, _GLANCED_ITEMS),
        ]
    except RuntimeError:  # Another thread is changing it.
        return []


def _are_identical(old: list[object], new: list[object]) -> bool:
    return len(old) == len(new) and all(
        a is b or (type(a) is int is type(b) and a == b) for a, b in zip(old, new, strict=True)
    )

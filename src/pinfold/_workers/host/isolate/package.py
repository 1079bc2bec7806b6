"""`isolate`: a package that is imported only in a sandbox of its own."""

import atexit
import collections
import contextlib
import functools
import operator
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pinfold._errors import ConfigSyntaxError, SandBoxCrashError, SandBoxError, SandBoxProtocolError, printable
from pinfold._policy import Policy, Rule, select_policy
from pinfold._workers.host import logs
from pinfold._workers.host.channel import Message
from pinfold._workers.host.deadlines import deadline
from pinfold._workers.host.isolate.attribute_copies import AttributeCopies
from pinfold._workers.host.isolate.exceptions import ExceptionClasses
from pinfold._workers.host.isolate.handles import Reference, make_handle, make_value, reference_of
from pinfold._workers.host.isolate.lending import Loans, members_of, would_be_lent
from pinfold._workers.host.isolate.warning import warn_caller
from pinfold._workers.host.limits import name_limit, time_limit
from pinfold._workers.host.results import value_of
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.host.screening import redacted_outline
from pinfold._workers.host.shipping.shipper import Pickled, Shipper
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import START_SECONDS, WorkerSandbox
from pinfold._workers.wire import protocol
from pinfold._workers.wire.arguments import PolicyLike, check_timeout
from pinfold._workers.wire.error_rebuilding import Description
from pinfold._workers.wire.fingerprint import ATOMS
from pinfold._workers.wire.format import Record
from pinfold._workers.wire.framing import Parts, frame_request
from pinfold._workers.wire.isolate import (
    EXCEPTION_CLASS,
    IMPORT,
    OBJECT,
    SPECIAL_METHODS,
    Import,
    ObjectOf,
    Operate,
    PathOf,
)
from pinfold._workers.wire.tables import Tables

_SERVICE = "pinfold._workers.guest.isolate.service"
_SHUTDOWN_SECONDS = 5.0
_MAX_NAME, _MAX_WARNINGS = 200, 8
_PLAIN_TYPES = (str, int, float, bytes, tuple)
# Python makes these calls by itself, as in `result in (None, function)`, so they lend nothing.
_COMPARISONS = frozenset(f"__{name}__" for name in "eq ne lt le gt ge".split())
_NO_LONGER_LENT = (
    "a file or callback of the application can be used only during the call that it was passed to; "
    "to let the package read a file later, pass io.BytesIO(file.read())"
)

_packages: "weakref.WeakSet[Package]" = weakref.WeakSet()


def isolate(name: str, policy: PolicyLike | None = None, *, timeout: float | None = None) -> Any:
    """A stand-in for the module `name`, which is imported only inside a sandbox of its own.

    The module has the rights of `policy`, and none if that is left out. `timeout` is in seconds, for each use of it.
    Data crosses by value. Other objects stay inside, and come out as handles.
    """
    if not isinstance(name, str):
        raise TypeError(f'isolate takes the name of a module, such as "yaml", not {type(name).__name__}')
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is not the name of a module")
    chosen = policy_for_new_sandbox(Policy.parse("") if policy is None else policy, "isolate()")
    if chosen.deny_import(top := name.partition(".")[0]):
        with contextlib.suppress(ConfigSyntaxError):  # A locked policy has to say so itself.
            chosen = select_policy(chosen, [f"python-import={top}"])
    return Package(name, chosen, check_timeout(timeout), lambda: WorkerSandbox(chosen, _SERVICE)).module(name)


class Package:
    def __init__(
        self,
        name: str,
        policy: Policy,
        timeout: float | None,
        make_sandbox: Callable[[], WorkerSandbox],
        rule: Rule | None = None,
        call: Callable[..., Any] = operator.call,
    ) -> None:
        """`rule` is the `isolate=` rule, if it is one that isolates the package. `call` runs a callback."""
        self._call = call
        self.name = name
        self.rule = rule
        self.remedy = "name the calling module in the same isolate rule" if rule else "isolate the caller too"
        self._make_sandbox = make_sandbox
        self._imported: list[str] = []
        self._policy = policy
        self._seconds = time_limit(policy, timeout)
        self._shipper = Shipper(policy, by_value=True, code_only=True)
        self._exceptions = ExceptionClasses(rule.parsed[0] if rule else None)
        self._worker: Worker | None = None
        self._forget_calls()
        self._forget_objects()
        _packages.add(self)

    def _forget_calls(self) -> None:
        self._lock = threading.RLock()  # Calls take turns, and a callback may make further ones.
        self._calls: list[Loans] = []

    def _forget_objects(self) -> None:
        self._released: collections.deque[tuple[int, int]] = collections.deque()
        self._references: weakref.WeakValueDictionary[int, Reference] = weakref.WeakValueDictionary()
        self._handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._copies = AttributeCopies()

    def module(self, name: str) -> Any:
        """Imports a module in the sandbox, and returns its stand-in."""
        reference = Reference(self, 0, None)
        reference.path, reference.is_module, reference.hash = PathOf(name, ()), True, id(reference)
        by_name = make_handle(reference, "module", 0)
        with self._lock:
            try:
                found = self.operate(IMPORT, by_name, (), {})
            except BaseException:
                if not self._imported and not self._calls:
                    self.close(0)
                raise
            self._imported += [name] * (name not in self._imported)
        if (own := reference_of(found)) is None or not own.is_module:  # It has put something else in its place.
            return by_name
        own.path = reference.path
        return found

    def start(self) -> Worker:
        """After a fault the whole sandbox is replaced, so nothing that the package started lives on."""
        self._forget_objects()
        sandbox = self._make_sandbox()
        try:
            worker = Worker(sandbox)
            request = Import(self.name, self._imported, logs.levels())
            value_of(worker.ask(request, seconds=self._seconds_for(IMPORT)), None, self._policy)
        except BaseException:
            sandbox.close()
            raise
        self._worker = worker
        return worker

    def _seconds_for(self, method: str) -> float | None:
        return max(self._seconds, START_SECONDS) if self._seconds and method == IMPORT else self._seconds

    def close(self, seconds: float) -> None:
        worker, self._worker = self._worker, None
        if worker:
            if seconds and worker.is_alive:
                worker.ask_to_exit()
                worker.wait_for_exit(deadline(seconds))
            worker.end()
            worker.sandbox.close()

    def operate(self, method: str, target: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        if method in _COMPARISONS and args and reference_of(args[0]) is None and would_be_lent(args[0]):
            return NotImplemented
        with self._lock:
            if self._worker and not self._calls and not self._worker.is_alive:
                self.close(0)
            for what in self._copies.take_changed((*args, *kwargs.values())):
                self._warn_of_lost_change(what)
            place = tuple(self._stand_in(target) or ())
            worker, loans = self._worker or self.start(), Loans()
            raised: dict[int, Exception] = {}
            if ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
                pickled: Pickled = [pickle.dumps((args, kwargs))]
            else:
                pickled = self._pack((args, kwargs), None if method in _COMPARISONS else loans, may_write_back=True)
            released = [self._released.popleft() for _ in range(len(self._released))]
            if not self._calls:
                worker.sandbox.restart_cpu_count()
            self._calls.append(loans)
            try:
                request = Operate(method, place, released, logs.levels())
                on_callback = functools.partial(self._call_back, raised)
                message = worker.ask(request, pickled, seconds=self._seconds_for(method), on_callback=on_callback)
            finally:
                self._calls.pop()
            value = self._read_answer(message, loans, raised)
            if method in ("__getattr__", "__getitem__") and type(args[0]) is not slice:
                self._copies.watch(f"the attribute {args[0]!r}" if method == "__getattr__" else "an item", value)
            return value

    def _pack(self, value: object, loans: Loans | None, *, may_write_back: bool) -> Pickled:
        members = members_of(value)

        def substitute(found: object) -> tuple[Any, ...] | None:
            if (instead := self._stand_in(found)) is None and loans and id(found) in members:
                return loans.lend(found, may_write_back=may_write_back)
            return instead

        return self._shipper.pack(value, substitute=substitute)

    def _stand_in(self, value: object) -> tuple[Any, ...] | None:
        """For one of the package's own objects."""
        if (reference := reference_of(value)) is None:
            return self._exceptions.paths.get(value) if type(value) is type else None
        if reference.package is not self:
            remedy = "name both in one isolate rule" if self.rule else "reach both modules through one stand-in"
            raise SandBoxError(
                f"an object of the isolated package '{reference.package.name}' cannot be passed to '{self.name}', "
                f"which has a sandbox of its own: pass data, or {remedy}"
            )
        if reference.released is self._released and self._worker and not self._worker.has_ended:
            return ObjectOf(reference.number)
        if reference.path:
            return reference.path
        raise SandBoxCrashError(
            f"this {type(value).__name__} is gone: the process of the isolated package '{self.name}' has ended since "
            "it was made"
        )

    def _read_answer(self, message: Message, loans: Loans, raised: dict[int, Exception]) -> Any:
        if message.kind == protocol.Answer.ERROR:
            value_of(message, None, self._policy)
        match self._with_handles(message):
            case (value, None, list(buffers), list(changed)):
                loans.write_back(buffers)
                self._warn_of_changes(changed)
                return value
            case (_, (dict(description), type() as cls, handle, int(callback)), list(buffers), list(changed)):
                loans.write_back(buffers)
                self._warn_of_changes(changed)
                if (error := raised.pop(callback, None)) is None:
                    error = self._exceptions.rebuild(description, cls, handle)
                name_limit(error, self._policy)
                if self.rule and vars(error).get("__sandbox_denials__"):
                    error.add_note(_where_rules_go(self.rule))
                try:
                    raise error
                finally:
                    del error  # Its traceback holds this frame, and the cycle would keep the arguments' objects alive.
        raise self._broken("result")

    def _warn_of_changes(self, class_names: list[object]) -> None:
        for name in class_names[:_MAX_WARNINGS]:
            if type(name) is not str:
                raise self._broken("result")
            warn_caller(
                f"the isolated package '{self.name}' has changed its copy of a {name[:_MAX_NAME]!r} that was passed to "
                f"it, and the original is unchanged; if the caller relies on the change, {self.remedy}"
            )

    def _warn_of_lost_change(self, what: str) -> None:
        warn_caller(
            f"{what} of an object of the isolated package '{self.name}' is a copy, so your change to it has not "
            "reached the package; keep the copy in a variable, change it, and assign it back"
        )

    def _broken(self, what: str) -> SandBoxProtocolError:
        if self._worker:
            self._worker.end()
        return SandBoxProtocolError(f"the sandbox sent an invalid {what}")

    def _call_back(self, raised: dict[int, Exception], message: Message) -> Parts:
        match self._with_handles(message):
            case (int(number), str(name), tuple(args), dict(kwargs)):
                pass
            case _:
                raise SandBoxProtocolError("the sandbox sent an invalid callback")
        try:
            function = next((loans.offered[name] for loans in self._calls if name in loans.offered), None)
            if function is None:
                raise SandBoxError(_NO_LONGER_LENT)
            pickled = self._pack(self._call(function, *args, **kwargs), self._calls[-1], may_write_back=False)
            return frame_request(protocol.CallbackReturned(number), pickled)
        except Exception as error:
            raised.clear()
            raised[number] = error
            return frame_request(protocol.CallbackRaised(number, self.outline(error)))

    def outline(self, error: BaseException) -> Description:
        return redacted_outline(self._policy, error)

    def _with_handles(self, message: Message) -> Any:
        if not message.has_records:
            return message.value
        try:
            return self._replace_records(message.value, Tables())
        except (TypeError, ValueError, SandBoxProtocolError) as error:
            raise self._broken(f"message: {error}") from None

    def _replace_records(self, value: Any, tables: Tables) -> Any:
        cls = type(value)
        if cls is Record:
            return (
                self._exceptions.class_for(value.content)
                if value.name == EXCEPTION_CLASS
                else self._handle(value, tables)
            )
        if isinstance(value, dict):
            return cls(tables.fill({}, self._replace_records(list(value.items()), tables)))
        if cls not in (list, tuple, set, frozenset, collections.deque):
            return value
        items = [self._replace_records(item, tables) for item in value]
        if cls is collections.deque:
            return cls(items, value.maxlen)
        return cls(tables.fill(set(), items) if cls in (set, frozenset) else items)

    def _handle(self, record: Record, tables: Tables) -> object:
        match record.name == OBJECT and record.content:
            case (int(number), str(type_name), methods, int() | None as hashed, plain, bool(is_lasting)):
                pass
            case _:
                raise ValueError("a reference of an unknown form")
        reference = self._references.get(number) or Reference(self, number, self._released)
        self._references[number] = reference
        reference.count += 1
        reference.hash, reference.is_lasting, reference.is_module = hashed, is_lasting, type_name == "module"
        plain = self._replace_records(plain, tables)
        if type_name == "NotImplementedType":
            return NotImplemented
        if type(plain) in _PLAIN_TYPES and type(methods) is list and all(type(name) is str for name in methods):
            return make_value(reference, type_name[:_MAX_NAME], methods, plain)
        if type(methods) is not int or not 0 <= methods < 1 << len(SPECIAL_METHODS):
            raise ValueError("a reference of an unknown form")
        if (handle := self._handles.get(number)) is None:
            handle = self._handles[number] = make_handle(reference, type_name[:_MAX_NAME], methods)
        return handle


def _where_rules_go(rule: Rule) -> str:
    place = f"in {rule.parsed[1]}" if rule.parsed[1] else "in a policy file, to be named after '|' in that rule"
    return printable(f"pinfold: {rule.value} is isolated by '{rule.text}' ({rule.origin}), so its rules go {place}")


@atexit.register
def _close_all() -> None:
    for package in list(_packages):
        package.close(_SHUTDOWN_SECONDS)


def _after_fork() -> None:
    for package in _packages:
        package._forget_calls()


os.register_at_fork(after_in_child=_after_fork)

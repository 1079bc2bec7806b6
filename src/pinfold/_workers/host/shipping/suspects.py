"""Finds the top-level statements that could be why a global differs between the application and a worker."""

import ast
import functools
import inspect
from typing import Any, NamedTuple

from pinfold._workers.host.shipping import effects
from pinfold._workers.host.shipping.outline import Outline, Statement
from pinfold._workers.wire.fingerprint import is_simple

_UNKNOWN = object()


class Suspect(NamedTuple):
    statement: Statement
    is_likely: bool  # It looks like a change. Otherwise it only hands the object to code of another module.


class _Reading(NamedTuple):
    """What one statement may do, itself or through the functions and classes of its module."""

    touched: set[str]
    handed_over: set[str]
    rebound: set[str]


class Suspects:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._readings: dict[Statement, _Reading] = {}
        self._definitions: dict[Statement, _Reading] = {}

    def of(self, name: str) -> list[Suspect]:
        names = set() if is_simple(self._outline.namespace.get(name)) else self._with_aliases(name)
        found = []
        for statement in self._outline.statements:
            reading = self._readings.get(statement) or self._readings.setdefault(statement, self._read(statement))
            is_likely = name in reading.rebound or not names.isdisjoint(reading.touched)
            if is_likely or not names.isdisjoint(reading.handed_over):
                found.append(Suspect(statement, is_likely))
        return found

    @functools.cached_property
    def _aliases(self) -> list[tuple[set[str], set[str]]]:
        pairs = []
        for statement in self._outline.statements:
            for names, sources in effects.aliases(statement.nodes):
                for definition in self._outline.definitions_behind(sources):  # table = get_table()
                    sources = sources | definition.uses | effects.names_in(statement.nodes)
                pairs.append(({name for name in names if not is_simple(self._value(name))}, sources))
        return pairs

    def _with_aliases(self, name: str) -> set[str]:
        names = [name]
        for current in names:
            names += {alias for aliases, sources in self._aliases if current in sources for alias in aliases} - {*names}
        return set(names)

    def _read(self, statement: Statement) -> _Reading:
        nodes = statement.nodes
        touched, handed_over = effects.touched_names(nodes), self._handed_over(nodes)
        rebound = set().union(*effects.bound_names(statement.node))
        if statement.may_be_repeated and not isinstance(statement.node, effects.Import):
            # Its own functions and classes: called, used as a decorator or derived from.
            bases = [part for node in nodes if isinstance(node, ast.ClassDef) for part in (*node.bases, *node.keywords)]
            used = touched | handed_over | {effects.root(node) for node in effects.decorators(nodes)}
            used |= effects.names_in(node for base in bases for node in ast.walk(base))
            for definition in self._outline.definitions_behind(used):
                changed, passed_on, declared = self._read_definition(definition)
                rebound |= declared
                touched |= changed & definition.uses
                if changed - definition.uses:  # A parameter, or something that came from one.
                    touched |= handed_over | (used & set(self._outline.classes))
                handed_over |= passed_on & definition.uses
        return _Reading({name for name in touched if not self._is_function(name)}, handed_over, rebound)

    def _read_definition(self, definition: Statement) -> _Reading:
        """What calling it may do."""
        if definition not in self._definitions:
            inner = list(ast.walk(definition.node))
            declared = {name for node in inner if isinstance(node, ast.Global) for name in node.names}
            self._definitions[definition] = _Reading(effects.touched_names(inner), self._handed_over(inner), declared)
        return self._definitions[definition]

    def _is_function(self, name: str) -> bool:
        """Calling it does not change it, unless it is a closure."""
        value = self._value(name)
        return inspect.isfunction(value) and (value.__closure__ is None or "__wrapped__" in vars(value))

    def _handed_over(self, nodes: list[ast.AST]) -> set[str]:
        arguments = [argument for argument in effects.handed_over(nodes) if not isinstance(argument, ast.Call)]
        return {effects.root(argument) for argument in arguments if not is_simple(self._peek(argument))}

    def _value(self, name: str) -> object:
        return self._outline.namespace.get(name, _UNKNOWN)

    def _peek(self, node: ast.expr) -> Any:
        """The present value of `X`, `X["key"]` or `X.name`, if it can be had without running code."""
        match node:
            case ast.Name(name):
                return self._value(name)
            case ast.Subscript(owner, ast.Constant(key)) if type(table := self._peek(owner)) is dict:
                return table.get(key, _UNKNOWN)
            case ast.Attribute(owner, name):
                return inspect.getattr_static(self._peek(owner), name, _UNKNOWN)
        return _UNKNOWN

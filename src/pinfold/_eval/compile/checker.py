"""Finds every violation in a parsed source, before any of it runs. A node that is not known is refused.

The tree is walked level by level, without recursion. A chain such as `a + b + c`, `a.b().c()` or `elif` is nested in
the tree but flat to its author, so its next link stays on the same level and does not count towards `eval-max-depth`.
"""

import ast
import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from pinfold._errors import Denial
from pinfold._eval.compile.nodes import BINDERS, CHILDREN, bound_name, walk
from pinfold._eval.compile.optional_imports import optional_imports
from pinfold._eval.compile.rejection import Violation
from pinfold._eval.library.builtin_names import BUILTIN_NAMES
from pinfold._eval.permissions import Permissions
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.modules import Modules
from pinfold._policy.language.eval_rules import is_magic

_INSPECTED = frozenset([
    *BINDERS, ast.Attribute, ast.UnaryOp, ast.Import, ast.ImportFrom, ast.alias, ast.Global, ast.Nonlocal,
    ast.MatchClass, ast.BoolOp, ast.AugAssign, ast.Compare, ast.comprehension,
])  # fmt: skip
_TRAILERS = (ast.Attribute, ast.Call, ast.Subscript)
# The fields that continue a chain, if they hold one of these kinds of node.
_LINKS: dict[tuple[type, str], tuple[type, ...]] = {
    (ast.IfExp, "orelse"): (ast.IfExp,),
    (ast.If, "orelse"): (ast.If,),
    (ast.Attribute, "value"): _TRAILERS,
    (ast.Call, "func"): _TRAILERS,
    (ast.Subscript, "value"): _TRAILERS,
}
_fields: dict[type, list[tuple[str, tuple[type, ...]]]] = {}


def _at(node: Any, denial: Denial) -> Violation:
    line, start = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
    end = node.end_col_offset if getattr(node, "end_lineno", 0) == line else start + 1
    return Violation(line, start, end, denial)


class Vocabulary(NamedTuple):
    """What the checks of one profile share."""

    permissions: Permissions
    modules: Modules
    attributes: Attributes
    builtins: Mapping[str, Any]
    open_syntax: set[type]  # The kinds of node that have been found open so far.


class Checker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._permissions, self._modules, self._open_attributes, self._open_builtins, self._open_syntax = vocabulary
        self._attributes: list[ast.Attribute] = []
        self._imports: list[Any] = []
        self._closed_builtins: list[ast.Name] = []
        self._declared: list[str] = []
        self.nodes: list[Any] = []
        self.loaded: set[str] = set()  # The variables that the source may need to find set, in any of its scopes.
        self.bound: set[str] = set()
        self.deleted: list[str] = []
        self.imported: set[str] = set()  # The variables that imports set, or "*".
        self.violations: list[Violation] = []
        # Builtins that no rule opens. They are violations unless the caller passes in something of that name.
        self.unless_passed: list[tuple[str, Violation]] = []

    @property
    def undeclared(self) -> set[str]:
        """The variables that the source sets, and names in no `global` or `nonlocal`."""
        return self.bound.difference(self._declared) if self._declared else self.bound

    def check(self, tree: ast.AST) -> None:
        limits, level, depth = self._permissions.limits, [tree], 0
        while level:
            if depth > limits.depth:
                if denial := limits.passed("eval-max-depth", depth, f"it nests more than {limits.depth} deep"):
                    self._add(level[0], denial)
                    break
            below = self._scan(level)
            self.nodes += level
            level, depth = below, depth + 1
        if (count := len(self.nodes)) > limits.nodes:
            self._add(tree, limits.passed("eval-max-nodes", count, f"it has {count:,} nodes"))
        if self._attributes:
            written = {node.attr for node in self._attributes if type(node.ctx) is not ast.Load}
            for node in self._attributes:
                self._judge_attribute(node, node.attr in written)
        for node in self._imports:
            self._judge_import(node)
        if self._closed_builtins or self._permissions.rules.denied["eval-call"]:
            self._judge_variables()

    def called_names(self) -> set[ast.Name]:
        return {node.func for node in self.nodes if type(node) is ast.Call and type(node.func) is ast.Name}

    def _add(self, node: Any, denial: Denial | None) -> None:
        if denial:
            self.violations.append(_at(node, denial))

    def _syntax(self, node: Any, kind: type) -> None:
        if kind not in self._open_syntax:
            denial = self._permissions.deny("eval-syntax", kind.__name__)
            self._add(node, denial)
            if denial is None:
                self._open_syntax.add(kind)

    def _scan(self, level: list[Any]) -> list[Any]:
        """Check one level, which grows by the links of chains, and return the next."""
        below: list[Any] = []
        open_syntax = self._open_syntax
        for node in level:
            kind = type(node)
            if kind not in open_syntax:
                self._syntax(node, kind)
            if kind is ast.Name:
                name = node.id
                if type(node.ctx) is ast.Load:
                    self.loaded.add(name)
                else:
                    self.bound.add(name)
                    if type(node.ctx) is ast.Del:
                        self.loaded.add(name)
                        self.deleted.append(name)
                if name in BUILTIN_NAMES:
                    if name not in self._open_builtins:
                        self._closed_builtins.append(node)
                elif "__" in name:
                    self._magic(node, name)
            elif kind is ast.BinOp:
                if type(node.op) not in open_syntax:
                    self._syntax(node, type(node.op))
                left = node.left
                (level if type(left) is ast.BinOp else below).append(left)
                below.append(node.right)
            elif kind is not ast.Constant:
                if kind in _INSPECTED:
                    self._inspect(node, kind)
                if kind not in _fields:
                    _fields[kind] = [(field, _LINKS.get((kind, field), ())) for field in CHILDREN[kind]]
                for field, links in _fields[kind]:
                    child = getattr(node, field)
                    if type(child) is not list:
                        if child is not None:
                            (level if type(child) in links else below).append(child)
                    elif links and len(child) == 1 and type(child[0]) in links:
                        level += child
                    elif child:
                        below += filter(None, child)
        return below

    def _inspect(self, node: Any, kind: type) -> None:
        if kind is ast.Compare:
            for operator in node.ops:
                self._syntax(node, type(operator))
        elif kind is ast.Attribute:
            self._attributes.append(node)
        elif kind is ast.BoolOp or kind is ast.AugAssign:
            self._syntax(node, type(node.op))
            if kind is ast.AugAssign and type(node.target) is ast.Name:
                self.loaded.add(node.target.id)
        elif kind is ast.UnaryOp:
            if type(node.op) not in (ast.USub, ast.UAdd) or type(node.operand) is not ast.Constant:  # Not just -1.
                self._syntax(node, type(node.op))
        elif kind is ast.comprehension:
            for target in () if type(node.target) is ast.Name else walk([node.target]):
                if type(target) in _TRAILERS:  # `[0 for prices["a"] in [0]]` is an assignment.
                    self._syntax(target, ast.Assign)
        elif kind is ast.Import or kind is ast.ImportFrom:
            self._imports.append(node)
        elif kind is ast.Global or kind is ast.Nonlocal:
            self._declared += node.names
            for name in node.names:
                self._magic(node, name)
        elif kind is ast.MatchClass:
            for name in node.kwd_attrs:
                self._add(node, self._deny_attribute(name, implied=True))
        elif bound := bound_name(node):
            if kind is ast.alias:
                self.imported.add(bound)
            self.bound.add(bound)
            self._magic(node, bound)

    def _magic(self, node: Any, name: str) -> None:
        if is_magic(name):
            self._add(node, self._permissions.deny("eval-magic", name))

    def _judge_variables(self) -> None:
        rules = self._permissions.rules
        refused = set()
        if rules.denied["eval-call"]:  # A DENY also closes a function of the caller's.
            called = self.called_names()
            for node in self.nodes:
                if type(node) is ast.Name and node.id not in self.bound:
                    rule = rules.forbidding("eval-call", node.id)
                    is_named = node.id in rules.denied["eval-call"] and node.id not in BUILTIN_NAMES
                    if rule and (is_named or (node in called and "*" not in rules.denied["eval-call"])):
                        refused.add(node)
                        self._add(node, rules.deny("eval-call", node.id))
        for node in self._closed_builtins:
            if node.id not in self.bound and node not in refused and "*" not in self.imported:
                if denial := rules.deny("eval-call", node.id):
                    self.unless_passed.append((node.id, _at(node, denial)))

    def _judge_import(self, node: Any) -> None:
        modules = self._modules
        if type(node) is ast.Import:
            found = [(alias, modules.deny(alias.name)) for alias in node.names]
        elif node.level or not node.module:
            self._add(node, Denial("eval", "." * node.level + (node.module or ""), "the source is in no package"))
            return
        elif denial := modules.deny(node.module):
            found = [(node, denial)]
        else:
            found = [(alias, modules.deny_member(node.module, alias.name)) for alias in node.names]
        for place, denial in found:
            if denial and node not in self._optional_imports:  # Those are refused if they run, as an `ImportError`.
                self._add(place, denial)

    @functools.cached_property
    def _optional_imports(self) -> set[Any]:
        return optional_imports(self.nodes)

    def _deny_attribute(self, name: str, implied: bool) -> Denial | None:
        if is_magic(name):
            return self._permissions.deny("eval-magic", name)
        return self._permissions.deny("eval-attribute", name, implied=implied)

    def _judge_attribute(self, node: ast.Attribute, is_written: bool) -> None:
        """Refuse now what could be open on no object. The rest depends on the object, and is judged when it is read."""
        name, root = node.attr, node.value
        if name in self._open_attributes.inlined:
            return
        while type(root) is ast.Attribute:
            root = root.value
        modules = self._permissions.rules.allowed["eval-import"]
        implied = (
            is_written
            or bool(self._open_attributes.direct.get(name))
            or (type(root) is ast.Name and root.id in self.imported)
            or self._open_attributes.may_open(name)
            or any(name in getattr(sys.modules.get(each), "__dict__", ()) for each in modules)
        )
        if denial := self._deny_attribute(name, implied):
            end = node.end_col_offset or 0
            self.violations.append(Violation(node.end_lineno or 1, max(end - len(name.encode()), 0), end, denial))

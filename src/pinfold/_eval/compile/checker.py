"""Finds every violation in a parsed source, before any of it runs. A node that is not known is refused."""

import ast
import sys
from collections.abc import Container
from typing import Any, NamedTuple

from pinfold._errors import Denial
from pinfold._eval.compile.rejection import Violation
from pinfold._eval.library.builtin_names import BUILTIN_NAMES
from pinfold._eval.permissions import Permissions
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.modules import Modules
from pinfold._policy.language.eval_rules import is_magic

_NOT_CHILDREN = frozenset(
    "ctx op ops id attr name names arg asname module level type_comment kind conversion "
    "is_async is_lazy simple rest kwd_attrs str".split()
)
# The field in which each of these nodes names a variable.
_BINDERS = {
    "FunctionDef": "name", "AsyncFunctionDef": "name", "ClassDef": "name", "ExceptHandler": "name", "MatchAs": "name",
    "MatchStar": "name", "TypeVar": "name", "ParamSpec": "name", "TypeVarTuple": "name", "MatchMapping": "rest",
    "arg": "arg",
}  # fmt: skip
_INSPECTED = frozenset(
    getattr(ast, name)
    for name in (*_BINDERS, *"Attribute UnaryOp Import ImportFrom alias Global Nonlocal MatchClass".split())
    if hasattr(ast, name)
)


class _Children(dict[type, tuple[str, ...]]):
    def __missing__(self, kind: Any) -> tuple[str, ...]:
        literal = kind in (ast.Constant, ast.MatchSingleton)
        skipped = _NOT_CHILDREN - {"names"} if kind in (ast.Import, ast.ImportFrom) else _NOT_CHILDREN
        if kind.__name__ == "TypeAlias":
            skipped = frozenset()
        self[kind] = () if literal else tuple(field for field in kind._fields if field not in skipped)
        return self[kind]


CHILDREN = _Children()


def _at(node: Any, denial: Denial) -> Violation:
    line, start = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
    end = node.end_col_offset if getattr(node, "end_lineno", 0) == line else start + 1
    return Violation(line, start, end, denial)


class Vocabulary(NamedTuple):
    """What the checks of one profile share."""

    permissions: Permissions
    modules: Modules
    attributes: Attributes
    builtins: Container[str]
    open_syntax: set[type]  # The kinds of node that have been found open so far.


class Checker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._permissions, self._modules, self._open_attributes, self._open_builtins, self._open_syntax = vocabulary
        self._max_depth = self._permissions.limits.depth
        self._count = self._deepest = 0
        self._attributes: list[ast.Attribute] = []
        self._imported: set[str] = set()
        self._written: set[str] = set()
        self._star = False
        self._builtins: list[ast.Name] = []
        self.loaded: set[str] = set()
        self.bound: set[str] = set()
        self.violations: list[Violation] = []
        # Builtins that no rule opens. They are violations unless the caller passes in something of that name.
        self.unless_passed: list[tuple[str, Violation]] = []

    def check(self, tree: ast.AST) -> None:
        permissions = self._permissions
        self._visit(tree, 0)
        if self._count > permissions.limits.nodes:
            self._add(tree, permissions.limits.passed("eval-max-nodes", self._count, f"it has {self._count:,} nodes"))
        for node in self._attributes:
            self._judge_attribute(node)
        for name in self._builtins:
            if name.id not in self._open_builtins and name.id not in self.bound:
                denial = permissions.rules.deny("eval-call", name.id)
                if denial and not self._star:
                    self.unless_passed.append((name.id, _at(name, denial)))

    def _add(self, node: Any, denial: Denial | None) -> None:
        if denial:
            self.violations.append(_at(node, denial))

    def _syntax(self, node: Any, kind: type) -> None:
        if kind not in self._open_syntax:
            denial = self._permissions.deny("eval-syntax", kind.__name__)
            self._add(node, denial)
            if denial is None:
                self._open_syntax.add(kind)

    def _visit(self, node: Any, depth: int) -> None:
        self._count += 1
        kind, open_syntax = type(node), self._open_syntax
        if kind not in open_syntax:
            self._syntax(node, kind)
        if depth > self._max_depth and not self._go_deeper(node, depth):
            return
        if kind is ast.Name:
            name = node.id
            (self.loaded if type(node.ctx) is ast.Load else self.bound).add(name)
            if name[0] == "_":
                self._magic(node, name)
            elif name in BUILTIN_NAMES:
                self._builtins.append(node)
            return
        if kind is ast.Constant:
            return
        if kind is ast.BinOp or kind is ast.BoolOp or kind is ast.AugAssign:
            if type(node.op) not in open_syntax:
                self._syntax(node, type(node.op))
        elif kind is ast.Compare:
            for operator in node.ops:
                self._syntax(node, type(operator))
        elif kind in _INSPECTED:
            self._inspect(node, kind)
        depth += 1
        for field in CHILDREN[kind]:
            child = getattr(node, field)
            if type(child) is not list:
                if child is not None:
                    self._visit(child, depth)
            elif field == "orelse" and len(child) == 1 and type(child[0]) is ast.If:
                self._visit(child[0], depth - 1)  # An `elif` does not look nested to its author.
            else:
                for each in child:
                    if each is not None:
                        self._visit(each, depth)

    def _go_deeper(self, node: Any, depth: int) -> bool:
        if self._deepest:
            return False
        limits = self._permissions.limits
        denial = limits.passed("eval-max-depth", depth, f"it nests more than {limits.depth} deep")
        self._add(node, denial)
        self._max_depth, self._deepest = limits.depth, depth if denial else 0
        return denial is None

    def _inspect(self, node: Any, kind: type) -> None:
        if kind is ast.Attribute:
            self._attributes.append(node)
            if type(node.ctx) is not ast.Load:
                self._written.add(node.attr)
        elif kind is ast.UnaryOp:
            if type(node.op) not in (ast.USub, ast.UAdd) or type(node.operand) is not ast.Constant:  # Not just -1.
                self._syntax(node, type(node.op))
        elif kind is ast.Import:
            for alias in node.names:
                self._add(alias, self._modules.deny(alias.name))
        elif kind is ast.ImportFrom:
            self._import_from(node)
        elif kind is ast.alias:
            name = node.asname or node.name.partition(".")[0]
            self._star |= name == "*"
            self._imported.add(name)
            self._bind(node, name)
        elif kind is ast.Global or kind is ast.Nonlocal:
            for name in node.names:
                self._magic(node, name)
        elif kind is ast.MatchClass:
            for name in node.kwd_attrs:
                self._add(node, self._deny_attribute(name, implied=True))
        elif name := getattr(node, _BINDERS.get(kind.__name__, ""), None):
            self._bind(node, name)

    def _import_from(self, node: ast.ImportFrom) -> None:
        if node.level or not node.module:
            self._add(node, Denial("eval", "." * node.level + (node.module or ""), "the source is in no package"))
        elif denial := self._modules.deny(node.module):
            self._add(node, denial)
        else:
            for alias in node.names:
                self._add(alias, self._modules.deny_member(node.module, alias.name))

    def _bind(self, node: Any, name: str) -> None:
        self.bound.add(name)
        self._magic(node, name)

    def _magic(self, node: Any, name: str) -> None:
        if is_magic(name):
            self._add(node, self._permissions.deny("eval-magic", name))

    def _deny_attribute(self, name: str, implied: bool) -> Denial | None:
        if is_magic(name):
            return self._permissions.deny("eval-magic", name)
        return self._permissions.deny("eval-attribute", name, implied=implied)

    def _judge_attribute(self, node: ast.Attribute) -> None:
        """Refuse now what could be open on no object. The rest depends on the object, and is judged when it is read."""
        name, root = node.attr, node.value
        while type(root) is ast.Attribute:
            root = root.value
        rules = self._permissions.rules
        implied = (
            bool(self._open_attributes.direct.get(name))
            or name in self._written
            or (type(root) is ast.Name and root.id in self._imported)
            or self._open_attributes.may_open(name)
            or any(name in getattr(sys.modules.get(each), "__dict__", ()) for each in rules.allowed["eval-import"])
        )
        if denial := self._deny_attribute(name, implied):
            end = node.end_col_offset or 0
            self.violations.append(Violation(node.end_lineno or 1, max(end - len(name.encode()), 0), end, denial))

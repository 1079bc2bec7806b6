"""Imports, and the attributes of modules. The source holds real modules, and each read of one is judged here."""

import builtins
import importlib
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from pinfold._errors import Denial, RuleEvalPermissionError, RuleModuleNotFoundError
from pinfold._eval import reports
from pinfold._eval.budgets.budget import current
from pinfold._eval.permissions import Permissions
from pinfold._eval.runtime.module_allowlist import ALWAYS_LISTED, EXPORTS
from pinfold._policy.language.eval_rules import is_magic

Read = Callable[[Any, str], Any]


def _uncharged(action: Any, *args: Any) -> Any:
    """Loading a module is not the source's doing, so it costs no memory."""
    budget = current()
    if budget.memory:
        budget.memory.measure()
    try:
        return action(*args)
    finally:
        if budget.memory:
            budget.memory.measure(counted=False)


def _load(name: str) -> ModuleType:
    return sys.modules.get(name) or _uncharged(importlib.import_module, name)


def _require_importable(denial: Denial | None) -> None:
    """Only an import that the source can do without gets this far, and its handler expects an `ImportError`."""
    if denial:
        raise RuleModuleNotFoundError(reports.record(denial))


def _name_of(module: ModuleType) -> str:
    name = vars(module).get("__name__")
    return name if type(name) is str else "?"


class Modules:
    def __init__(self, permissions: Permissions, make_stand_ins: Callable[[str], dict[str, Any]]) -> None:
        self._permissions, self._make_stand_ins = permissions, make_stand_ins
        self._stand_ins: dict[str, dict[str, Any]] = {}
        self._exported: dict[tuple[ModuleType, str], Any] = {}

    def has_allowlist(self, module: str) -> bool:
        return module in ALWAYS_LISTED or (module in EXPORTS and self._permissions.rules.opens_partly(module))

    def deny(self, name: str) -> Denial | None:
        package = name.partition(".")[0]
        if package == "pinfold":
            return Denial("eval", name, "no rule opens Pinfold itself")
        # What lies behind a module with an allowlist would be a way around it.
        behind = name not in EXPORTS and (
            self.has_allowlist(package) or any(part[:1] == "_" for part in name.split("."))
        )
        return self._permissions.deny("eval-import", name, exactly=behind)

    def deny_member(self, module: str, name: str) -> Denial | None:
        """Judge `from module import name` as far as that can be done before running it."""
        if name == "*":
            return None
        if is_magic(name):
            return self._permissions.deny("eval-magic", name)
        path, rules = f"{module}.{name}", self._permissions.rules
        if rules.forbidding("eval-import", path):
            return rules.deny("eval-import", path)
        if self.has_allowlist(module) and name not in EXPORTS[module] and path not in EXPORTS:
            if module in ALWAYS_LISTED:
                return Denial("eval", path, f"it is not among the names that evaluated source gets from {module}")
            reason = f"the preset opens only what computes in {module}, and a rule that names it opens all of it"
            denial = Denial("eval", path, reason, rules.line("eval-import", module))
            if not self._permissions.learn("eval-import", module):
                return denial
        return self._permissions.deny("eval-attribute", name, implied=name[0] != "_")

    def _require(self, denial: Denial | None) -> None:
        if denial:
            raise RuleEvalPermissionError(reports.record(denial))

    def require_reachable(self, module: ModuleType, path: str = "") -> None:
        """`path` is how it was reached: `os.path` is a submodule of `os`, whatever it calls itself."""
        name = path if sys.modules.get(path) is module else _name_of(module)
        if path and name != path and self._permissions.rules.opens_partly(name):
            raise reports.refusal(path, f"the module only imported {name} for its own use")
        self._require(self.deny(name))

    def exposes(self, module: ModuleType, name: str) -> bool:
        home, rules = _name_of(module), self._permissions.rules
        value = vars(module).get(name)
        if name[0] == "_" or isinstance(value, ModuleType) or rules.forbidding("eval-attribute", name):
            return False
        if rules.deny("eval-import", home) or rules.forbidding("eval-import", f"{home}.{name}"):
            return False
        if self.has_allowlist(home):
            return name in EXPORTS[home]
        return name in vars(module) and not self._borrowed(module, name, value)

    def _borrowed(self, module: ModuleType, name: str, value: Any) -> str:
        """The package that a function or class comes from, if the module only imported it for its own use."""
        if not isinstance(value, (type, FunctionType, BuiltinFunctionType)) or name in vars(module).get("__all__", ()):
            return ""
        home = str(value.__module__ or _name_of(module)).partition(".")[0].lstrip("_")
        return "" if home == _name_of(module).partition(".")[0].lstrip("_") else str(value.__module__)

    def read(self, module: ModuleType, name: str, vet: Callable[[Any], Any]) -> Any:
        try:
            return self._exported[module, name]
        except KeyError:
            pass
        home = _name_of(module)
        path = f"{home}.{name}"
        value = vars(module).get(name)
        if isinstance(value, ModuleType) and name[0] != "_":
            self._permissions.require("eval-attribute", name, implied=True)
            self.require_reachable(value, path)
            return value
        self._require_module(module, home)
        if self.has_allowlist(home) and not hasattr(module, name):
            raise AttributeError(f"module {home!r} has no attribute {name!r}")
        self._require(self.deny_member(home, name))
        if home == "builtins":
            self._permissions.require("eval-call", name)
            return self.stand_ins_of(home)[name]
        value = getattr(module, name)
        if self.has_allowlist(home):
            value = self._exported[module, name] = self.stand_ins_of(home).get(name, value)
            return value
        if isinstance(value, ModuleType):
            self.require_reachable(value, path)
            return value
        if origin := self._borrowed(module, name, value):
            self._require(self.deny(origin))
            if self.has_allowlist(origin) or origin == "builtins":
                return self.read(_load(origin), value.__name__, vet)
        return vet(value)

    def _require_module(self, module: ModuleType, home: str) -> None:
        if self._permissions.rules.deny("eval-import", home):
            aliases = [name for name, each in list(sys.modules.items()) if each is module and "." in name]
            home = next((name for name in aliases if not self._permissions.rules.deny("eval-import", name)), home)
        self._require(self.deny(home))

    def stand_ins_of(self, home: str) -> dict[str, Any]:
        if home not in self._stand_ins:
            self._stand_ins.setdefault(home, _uncharged(self._make_stand_ins, home))
        return self._stand_ins[home]

    def import_(
        self, read: Read, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """The source's `__import__`, which only an import statement and the interpreter can call."""
        if type(fromlist) is list:  # C code loading a helper, as `strptime` does. It takes it from `sys.modules`.
            _load(name)
            return None
        _require_importable(self.deny(name))
        module = _load(name)
        if not fromlist:
            return sys.modules[name.partition(".")[0]]
        if fromlist == ("*",):
            public = vars(module).get("__all__") or list(vars(module))
            fromlist = [each for each in public if self.exposes(module, each)]
        return SimpleNamespace(**{each: self._member(read, module, name, each) for each in fromlist})

    def _member(self, read: Read, module: ModuleType, home: str, name: str) -> Any:
        _require_importable(self.deny_member(home, name))
        if not hasattr(module, name):
            if hasattr(module, "__path__") and self.deny(f"{home}.{name}") is None:
                _uncharged(builtins.__import__, home, None, None, (name,))
            if not hasattr(module, name):
                raise ImportError(f"cannot import name {name!r} from {home!r}", name=home)
        return read(module, name)

"""The modules that a confined program gets in place of those that an `isolate=` rule covers."""

import functools
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from pinfold._policy import Rule
from pinfold._policy.isolation import sandbox_policy
from pinfold._session import Session
from pinfold._workers.host.isolate.kept_sandbox import KeptSandbox
from pinfold._workers.host.isolate.package import Package

_packages: dict[str, Package] = {}


def stand_in_spec(
    session: Session, rule: Rule, name: str, real: ModuleSpec | None, call: Callable[..., Any]
) -> ModuleSpec | None:
    """`real` says where the module's files are, which the package is not asked. Finding it has run none of its code.

    `call` runs a callback so that the Python layer judges it as the program's own call.
    """
    package = _packages.get(rule.value) or _packages.setdefault(rule.value, _package(session, rule, call))
    if real is None:  # It may be on the package's own PYTHONPATH, or be made by its parent.
        try:
            is_package = "__path__" in dir(package.module(name))
        except ModuleNotFoundError as error:
            if error.name == name:
                return None
            raise
        return ModuleSpec(name, _Loader(package, None), is_package=is_package)  # type: ignore[arg-type]
    spec = ModuleSpec(name, _Loader(package, real.loader), origin=real.origin)  # type: ignore[arg-type]
    spec.submodule_search_locations, spec.has_location = real.submodule_search_locations, real.has_location
    return spec


def _package(session: Session, rule: Rule, call: Callable[..., Any]) -> Package:
    policy = sandbox_policy(session.policy, rule)
    sandbox = functools.partial(KeptSandbox, session.directory, rule.value, policy)
    return Package(rule.value, policy, None, sandbox, rule, call)


class _Loader:
    def __init__(self, package: Package, real: Any) -> None:
        self._package = package
        self._real = real

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module: ModuleType = self._package.module(spec.name)
        vars(module).update(__name__=spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """It has run in the sandbox."""

    def get_code(self, name: str) -> NoReturn:
        raise ImportError(f"{name} is isolated, so it cannot be run as the program", name=name)

    def __getattr__(self, name: str) -> Any:
        """`importlib.resources` and `pkgutil` read the package's data files through these."""
        if name not in ("get_data", "get_resource_reader", "is_package"):
            raise AttributeError(name)
        return getattr(self._real, name)

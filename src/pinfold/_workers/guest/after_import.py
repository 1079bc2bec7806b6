"""Adapts a library when the code imports it. Importing it in advance would slow every start."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_adapters: dict[str, Callable[[Any], object]] = {}


def after_import(name: str, adapt: Callable[[Any], object]) -> None:
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    _adapters[name] = adapt
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _adapters:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader and spec.has_location:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # The loader of an archive serves many modules.
                    _adapters[name](module)

            vars(spec.loader)["exec_module"] = execute_and_adapt
        return spec


_FINDER = _Finder()

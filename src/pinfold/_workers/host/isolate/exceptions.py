"""Real classes for an isolated package's exceptions, so that `except` can name them. They outlast its workers."""

import sys
from collections.abc import Sequence
from typing import Any

from pinfold._errors import SandBoxProtocolError
from pinfold._policy.rule import is_in_package
from pinfold._workers.wire.error_rebuilding import loaded_classes, rebuild
from pinfold._workers.wire.isolate import PathOf

_MAX_CLASSES = 1000
_MAX_NAME = 200


class ExceptionClasses:
    def __init__(self, isolated: Sequence[str] | None) -> None:
        """Given the modules that a rule isolates, the classes of all others are the program's own."""
        self._isolated = isolated
        self._classes: dict[tuple[str, str], type] = {}
        self.paths: dict[type, PathOf] = {}  # Of those that were made here.

    def class_for(self, ancestry: object) -> type:
        match ancestry:
            case (str(module), str(name), list(bases)) if len(module) + len(name) <= _MAX_NAME:
                if (module, name) not in self._classes:
                    parents = [self.class_for(base) for base in bases]
                    if len(self._classes) >= _MAX_CLASSES:
                        raise SandBoxProtocolError(f"the package has more than {_MAX_CLASSES:,} exception classes")
                    self._classes[module, name] = self._shared(module, name) or self._make(module, name, parents)
                return self._classes[module, name]
        raise SandBoxProtocolError("the sandbox sent an invalid exception class")

    def _shared(self, module: str, name: str) -> type | None:
        """The application's own class, if it has loaded one that means the same."""
        is_shared = module.partition(".")[0] in (*sys.stdlib_module_names, "pinfold")
        if self._isolated is not None:
            is_shared = not any(is_in_package(module, each) for each in self._isolated)
        return loaded_classes().get((module, name)) if is_shared else None

    def _make(self, module: str, name: str, parents: list[type]) -> type:
        namespace = {"__module__": module, "__qualname__": name, "_stands_in": True}
        bases = (*(() if any(issubclass(parent, _Isolated) for parent in parents) else (_Isolated,)), *parents)
        try:
            cls = type(name.rpartition(".")[2], bases if parents else (_Isolated, Exception), namespace)
        except TypeError:  # Bases that Python cannot combine, or not in this order.
            cls = type(name.rpartition(".")[2], (_Isolated, Exception), namespace)
        self.paths[cls] = PathOf(module, tuple(name.split(".")))
        return cls

    def rebuild(self, description: object, cls: type, handle: object) -> Exception:
        if cls not in self.paths:
            return rebuild(description)
        error = rebuild(description, {(cls.__module__, cls.__qualname__): cls})
        vars(error)["_pinfold_handle"] = handle
        return error


class _Isolated:
    """The attributes that are data came with the exception. The others are fetched from the original."""

    def __str__(self) -> str:
        description = vars(self).get("_description")
        return description["message"] if description else BaseException.__str__(self)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "denial" or "_pinfold_handle" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(vars(self)["_pinfold_handle"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (vars(self).get("_description"),)

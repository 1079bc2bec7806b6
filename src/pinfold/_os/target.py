"""A target says what to run, and what that needs in order to start."""

import os
import sys

from pinfold._facts.file_grants import Program
from pinfold._facts.links import resolve
from pinfold._facts.python_installation import PythonInstallation
from pinfold._os import python_command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Protocol

    class Target(Protocol):
        @property
        def executable(self) -> str: ...

        def command(self, run_directory: str) -> list[str]:
            """All of its arguments. It may leave files for itself in the run directory."""

        @property
        def python(self) -> str:
            """The interpreter that `python` is to mean inside, or "" for whichever is on PATH."""

        def needs(self, variables: "Mapping[str, str]") -> Program:
            """The files that it reads for itself, given the environment variables that it will have."""

        def own_variables(self) -> dict[str, str]:
            """The environment variables without which it would not find its own files."""


class PythonTarget:
    """A program, given as the arguments of `python`."""

    def __init__(
        self,
        python: PythonInstallation,
        arguments: list[str],
        *,
        modules: "Sequence[str]" = (),
        import_roots: "Sequence[str] | None" = None,
    ) -> None:
        """`modules` are imported before any rule applies. `import_roots` replace the program's own directory."""
        self._python = python
        self._arguments = arguments
        self._modules = modules
        self._import_roots = import_roots

    @property
    def executable(self) -> str:
        return self._python.executable

    @property
    def python(self) -> str:
        return self._python.executable

    def command(self, run_directory: str) -> list[str]:
        return [self.executable, *python_command.command(self._arguments, run_directory)]

    def needs(self, variables: "Mapping[str, str]") -> Program:
        _, kind, name, _ = python_command.split(self._arguments)
        sources, modules, root = [], [*self._modules], os.getcwd()
        if kind == "script" and os.path.isdir(name):
            root = name
            modules.append("__main__")
        elif kind == "script":
            root = os.path.dirname(resolve(name))
            sources.append(name)
        elif kind == "module":
            modules.append(name)
        python_path = [entry for entry in variables.get("PYTHONPATH", "").split(":") if entry]
        roots = [root, *python_path] if self._import_roots is None else [*python_path, *self._import_roots]
        policy_homes = [os.path.abspath(path) for path in homes(self._arguments)]
        return Program(sources, modules, roots, homes=policy_homes, python=self._python)

    def own_variables(self) -> dict[str, str]:
        return self._python.variables


def homes(arguments: list[str]) -> list[str]:
    """The directories of the script, or of the `-m` module's packages, nearest first."""
    _, kind, name, _ = python_command.split(arguments)
    if kind == "script":
        return [name if os.path.isdir(name) else os.path.dirname(name)]
    parts = name.split(".") if kind == "module" else []
    packages = [os.path.join(*parts[:depth]) for depth in range(len(parts), 0, -1)]
    return [
        home for root in ("", *sys.path[1:]) for each in packages if os.path.isdir(home := os.path.join(root, each))
    ]

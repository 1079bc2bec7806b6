"""The targets other than Pinfold's own Python: another interpreter, and any command."""

import os

from pinfold._errors import SandBoxError
from pinfold._facts.file_grants import Program
from pinfold._facts.links import resolve
from pinfold._facts.targets import grants, python
from pinfold._facts.targets.command import Command
from pinfold._os import python_command
from pinfold._os.target import PythonTarget

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from pinfold._facts.grant_list import GrantList

# A file in the run directory. If it is there, a Python that is too old for the Python layer shows its text and runs.
TOO_OLD_NOTICE = "too-old-notice"


class CommandTarget:
    def __init__(self, words: list[str]) -> None:
        self._command = command = Command(words)
        self.executable = os.path.abspath(command.executable)
        self.installation = python.installation(self.executable)
        self.is_guarded = bool(self.installation and self.installation.version >= python.OLDEST_GUARDED)
        self.python = self.executable if self.installation else ""
        self.has_scripts = bool(command.scripts)
        self.too_old_notice: str | None = None
        # What an installed console script imports. The script is the environment's own, like a `-m` module.
        self.entry_modules: list[str] = []
        if self.installation and command.scripts:
            script = resolve(command.scripts[-1])
            prefixes = filter(None, (*self.installation.prefixes, self.installation.user_base))
            if os.path.dirname(script) in [resolve(prefix + "/bin") for prefix in prefixes]:
                self.entry_modules = python.entry_modules(script)

    def command(self, run_directory: str) -> list[str]:
        if self.too_old_notice is not None:
            with open(f"{run_directory}/{TOO_OLD_NOTICE}", "w") as file:
                file.write(self.too_old_notice)
        name, *arguments = self._command.arguments
        if self.is_guarded:
            arguments = python_command.command(arguments, run_directory)
        return [self.executable if self.installation else name, *arguments]  # Python finds its files by that name.

    def needs(self, variables: "Mapping[str, str]") -> Program:
        scripts, installation = self._command.scripts, self.installation
        program = Program()
        if installation:
            # The words of a #! line are never taken for the program: that would make any file that they name readable.
            arguments = [os.path.abspath(scripts[-1])] if scripts else self._command.arguments[1:]
            program = PythonTarget(installation, arguments).needs(variables)

        def add_target(found: "GrantList", modules: set[str]) -> list[str]:
            grants.add_scripts(found, scripts, self._command.executable)
            if installation:
                return grants.add_python(found, installation, modules)
            grants.add_binary(found, self.executable, variables.get("LD_LIBRARY_PATH", "").split(":"))
            return []

        program.add_target = add_target
        return program

    def own_variables(self) -> dict[str, str]:
        return self.installation.variables if self.installation else {}


def other_python(name: str, arguments: list[str]) -> CommandTarget:
    """For `--python`: an interpreter's path or its name on PATH, or an environment's directory."""
    if os.path.isdir(name):
        inside = [path for path in (f"{name}/bin/python", f"{name}/bin/python3") if os.path.lexists(path)]
        if not inside:
            raise SandBoxError(f"--python {name!r}: it is no virtual environment, since it has no bin/python")
        name = inside[0]
    target = CommandTarget([name, *arguments])
    if target.has_scripts:
        raise SandBoxError(
            f"--python {name!r}: it is a script, such as a version manager's shim, and not the interpreter; "
            f"`{name} -c 'import sys; print(sys.executable)'` shows the path to give"
        )
    if not target.installation:
        raise SandBoxError(f"--python {name!r}: it is no CPython, or its standard library cannot be found")
    if not target.is_guarded:
        raise SandBoxError(
            f"--python {name!r}: the Python layer needs 3.11 or later, and this is "
            f"{'.'.join(map(str, target.installation.version))}; `pinfold exec` runs it under the kernel's rules alone"
        )
    return target

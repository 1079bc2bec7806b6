"""The magics that the code may use, which are IPython's.

IPython is a library, so the Python layer would let it import any module and evaluate any string. That must not become
the code's right. So the code never gets the shell itself. It gets the listed magics, none of which imports by name.
Those that run code take only text that stood in its source, and `%run` needs what `exec` needs.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from pinfold._errors import RuleApiPermissionError
from pinfold._python import denials
from pinfold._python.callers import call_as_program
from pinfold._session import current
from pinfold._workers.guest.interpreter import display

_LINE = "cat cd cp env ls mkdir mv pinfo pinfo2 pwd rm rmdir run set_env sx time timeit who who_ls whos".split()
_CELL = "HTML SVG capture file html latex markdown svg time timeit writefile".split()
_SHELLS = ("bash", "sh")
_NOT_NEEDED = ("autoreload", "config", "matplotlib")  # They set up a notebook's front end.
_RUN_TEXT = ("capture", "time", "timeit")


def translate(source: str) -> str:
    return str(TransformerManager().transform_cell(source))  # type: ignore[no-untyped-call, unused-ignore]


class Magics:
    """What `get_ipython()` gives the code. The names of its methods are those in IPython's translation."""

    def __init__(self, run_cell: Callable[[str], object]) -> None:
        self._run_cell = run_cell
        self._made: Any = None

    def run_line_magic(self, name: str, line: str) -> object:
        if name in _NOT_NEEDED or (name in ("load_ext", "reload_ext") and line.strip() == "autoreload"):
            return None
        if name == "pip":
            _pip(line)
            return None
        _check(name, _LINE, "%", line)
        if name == "run" and line.lstrip().startswith("-"):
            raise UsageError("%run takes a file and its arguments here, and no options")
        if name == "run":
            _need_exec()
        return call_as_program(self._shell.run_line_magic, name, line, _stack_depth=3)

    def run_cell_magic(self, name: str, line: str, cell: str) -> object:
        if name in _SHELLS:  # Without SHELL, bash would look the user up, and be refused.
            if status := call_as_program(subprocess.call, [name, "-c", cell], env={"SHELL": name, **os.environ}):
                raise subprocess.CalledProcessError(status, f"%%{name}")
            return None
        _check(name, [*_CELL, *_SHELLS], "%%", line, cell)
        return call_as_program(self._shell.run_cell_magic, name, line, cell)

    def system(self, command: str) -> None:
        if match := re.fullmatch(r"\s*(?:python3? -m )?pip3? (install .*)", command):
            _pip(match[1])
        else:
            _system(self._shell.var_expand(command, depth=1))

    def getoutput(self, command: str) -> object:
        return call_as_program(self._shell.getoutput, command, depth=2)

    @property
    def _shell(self) -> Any:
        if self._made is None:
            self._made = _make_shell(self._run_cell)
        return self._made


def _check(name: str, allowed: list[str], prefix: str, *texts: str) -> None:
    if name not in allowed:
        others = ", ".join(prefix + each for each in allowed if each.islower())
        raise UsageError(f"{prefix}{name} is not available here. Write plain Python, or use one of: {others}")
    literals = ("", *sys._getframe(2).f_code.co_consts)  # From Python 3.15, the empty string is not listed.
    if name in _RUN_TEXT and not all(text in literals for text in texts):
        raise UsageError(f"{prefix}{name} takes only code that is written out in the run")


def _need_exec() -> None:
    session = current()
    if session and session.policy.python_layer and (denial := session.policy.deny_call("builtins.exec")):
        raise RuleApiPermissionError(denials.record(denial))


def _system(command: str) -> None:
    """IPython's own ways need a terminal, or swallow the interrupt that ends a run."""
    sys.stdout.flush()
    vars(sys.modules["__main__"])["_exit_code"] = call_as_program(subprocess.call, command, shell=True)


def _pip(line: str) -> None:
    """Models begin with this out of habit. It succeeds if there is nothing to do."""
    verb, *words = line.split() or [""]
    if verb != "install":
        _system(f"{sys.executable} -m pip {line}")
        return
    wanted = [word.strip("'\"") for word in words if not word.startswith("-")]
    versions = {name: _version(re.split(r"[^\w.-]", name)[0]) for name in wanted}
    if missing := [name for name in wanted if not versions[name]]:
        raise UsageError(
            f"code cannot install packages. Do without {', '.join(missing)}, or ask the user to install it"
        )
    for name, version in versions.items():
        print(f"{name}: version {version} is installed already, and stays as it is")


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return ""


def _make_shell(run_cell: Callable[[str], object]) -> Any:
    def nothing(*args: object, **kwargs: object) -> None:
        pass

    def run_captured(shell: object, source: str, **options: object) -> None:
        run_cell(source)

    def reraise(*args: object, **kwargs: object) -> None:
        raise  # What IPython would print and swallow is the run's error.

    # `codeop` and `timeit` compile for their caller, which takes a rule. This text has been checked above.
    class Compiler(CachingCompiler):
        def __call__(self, source: Any, filename: str, symbol: str, flags: int = 0) -> Any:
            return compile(source, filename, symbol, flags, True)

    execution: Any = importlib.import_module("IPython.core.magics.execution")
    execution.Timer.__init__ = lambda self, timer: setattr(self, "timer", timer)

    # It leaves the code's variables, `sys` and `builtins` alone, and libraries do not take it for a notebook.
    left_out = "init_user_ns init_sys_modules init_virtualenv init_prompts init_history atexit_operations".split()
    methods = dict.fromkeys(left_out, nothing) | {
        "run_cell": run_captured,
        "showtraceback": reraise,
        "system": lambda shell, command: _system(command),
    }
    config = Config({"InteractiveShell": {"colors": "nocolor"}})
    shell = type("Shell", (InteractiveShell,), methods)(
        config=config, user_module=sys.modules["__main__"], compiler_class=Compiler
    )
    shell.builtin_trap.auto_builtins.clear()
    shell.display_pub.publish = lambda data, *args, **kwargs: display.publish(data)
    return shell

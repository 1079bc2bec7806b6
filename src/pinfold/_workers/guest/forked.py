"""The start of a program that was forked from a template. It does what executing `python -m` would have done."""

import _locale
import gc
import os
import sys
import time
from typing import Any, NoReturn

from pinfold._os.linux.raw import exit_interpreter
from pinfold._os.python_command import BOOT_DIRECTORY
from pinfold._session import Session
from pinfold._workers.guest import main

_boot: dict[str, Any] = {"__name__": "boot", "__file__": BOOT_DIRECTORY + "/sitecustomize.py"}
_path: list[str] = []


def before_forks(path: list[str]) -> None:
    """`path` is `sys.path` as the interpreter started with it."""
    _path[:] = path
    with open(_boot["__file__"], "rb") as source:
        exec(compile(source.read(), _boot["__file__"], "exec"), _boot)


def run(variables: dict[str, str], session: Session) -> NoReturn:
    """The process is confined already, and has only its standard streams and its channel."""
    status = 1
    try:
        gc.freeze()  # The supervisor's objects, which a look from the collector would copy.
        _take_environment(variables)
        _forget_what_must_differ()
        _boot["_enter"](session.directory, session)
        gc.enable()
        main.main()
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        try:
            exit_interpreter(status)  # The supervisor's frames lie below ours, and must never be returned to.
        finally:
            os._exit(status)


def _take_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    for name, value in variables.items():
        os.environ[name] = value
    sys.path[:] = [*variables["PYTHONPATH"].split(":"), *_path]
    time.tzset()
    if any(name == "LANG" or name.startswith("LC_") for name in variables):
        try:
            _locale.setlocale(_locale.LC_CTYPE, "")
        except _locale.Error:  # type: ignore[attr-defined]
            pass  # As at Python's own start.


def _forget_what_must_differ() -> None:
    """`random` reseeds itself at a fork, and each worker reseeds numpy."""
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile).update(tempdir=None, _name_sequence=None)
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
    if torch := sys.modules.get("torch"):
        torch.seed()

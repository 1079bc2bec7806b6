"""Checks of the public interface's arguments, which are the same in the application and in a sandbox."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from pinfold._errors import SandBoxError
from pinfold._policy import Policy

PolicyLike = Policy | str | os.PathLike[str]


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, int | float)):
        raise TypeError(f"timeout must be a number of seconds or None, not {type(timeout).__name__}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be greater than 0, not {timeout}")
    return timeout


def check_preload(modules: Sequence[str]) -> tuple[str, ...]:
    if isinstance(modules, str) or not all(isinstance(name, str) for name in modules):
        raise TypeError('preload must be a list of module names, such as ["numpy"]')
    return tuple(modules)


def refuse_nesting(what: str) -> NoReturn:
    raise SandBoxError(f"{what}, and one sandbox cannot start inside another: use it from outside the sandbox")


def calling_module() -> dict[str, Any]:
    """The globals of the nearest caller outside Pinfold."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "pinfold":
        frame = frame.f_back
    return frame.f_globals

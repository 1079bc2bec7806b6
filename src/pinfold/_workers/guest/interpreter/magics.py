"""Notebook syntax: `%magic`, `!command` and `name?`. IPython translates it, and is imported only if it is used."""

import builtins
import sys
from collections.abc import Callable

from pinfold._workers.guest.after_import import after_import
from pinfold._workers.guest.interpreter import display

_WITHOUT_IPYTHON = (
    "notebook syntax (%magic, !command, name?) is not available here. Write plain Python in its place, such as "
    "subprocess.run([...]) for a command; figures need no %matplotlib. The user can turn it on by installing "
    "pinfold[notebook]"
)

_run_cell: Callable[[str], object]


def install(run_cell: Callable[[str], object]) -> None:
    global _run_cell
    _run_cell = run_cell
    after_import("IPython.core.display_functions", _adapt_display)


def translate(source: str, error: SyntaxError) -> str | None:
    """The Python for source that did not parse, or None if notebook syntax is not the reason."""
    line = "".join(source.split("\n")[(error.lineno or 1) - 1 :][:1]).strip()
    assigned = line.partition("=")[2].lstrip()
    if not (line.startswith(("%", "!", "?")) or line.endswith("?") or assigned.startswith(("%", "!"))):
        return None
    try:
        from pinfold._workers.guest.interpreter import shell
    except ModuleNotFoundError as missing:
        if str(missing.name).partition(".")[0] != "IPython":
            raise
        error.msg = _WITHOUT_IPYTHON
        return None
    if "get_ipython" not in vars(builtins):
        offered = shell.Magics(_run_cell)
        vars(builtins)["get_ipython"] = lambda: offered
    return shell.translate(source)


def _adapt_display(module: object) -> None:
    """Without a shell, `IPython.display.display` would only print."""
    original = vars(module)["display"]
    for name, loaded in list(sys.modules.items()):
        if name.startswith("IPython") and vars(loaded).get("display") is original:
            vars(loaded)["display"] = display.display
    vars(module)["clear_output"] = lambda wait=False: None
    vars(module)["publish_display_data"] = lambda data, *args, **kwargs: display.publish(data)

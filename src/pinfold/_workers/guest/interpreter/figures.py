"""matplotlib in an `Interpreter`: a figure that is shown, or left open, is displayed once as a PNG image.

As in a notebook, `plt.show()` and the end of a run close pyplot's figures, so that the next plot starts a new one. In
headless Python they stay open, and a later `plt.savefig(...)` writes the plot. So where that call would now write an
empty figure, it writes the one that was closed.

The library's functions are replaced, not its backend, because code often chooses "Agg" for itself.
"""

import functools
import io
import os
import sys
import weakref
from typing import Any

from pinfold._python.callers import call_as_program
from pinfold._workers.guest.after_import import after_import
from pinfold._workers.guest.interpreter import display

_shown: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # In this run, with a hash of the image.
_closed_for_the_code: list[Any] = []  # At most one: what would be the current figure in headless Python.
_plain_savefig: Any = None


def use_no_display() -> None:
    os.environ["MPLBACKEND"] = "agg"
    if "matplotlib" in sys.modules:
        sys.modules["matplotlib"].rcParams["backend"] = "agg"


def install() -> None:
    after_import("matplotlib.figure", _adapt_figure)
    after_import("matplotlib.pyplot", _adapt_pyplot)


def forget_shown() -> None:
    if _shown:
        _shown.clear()


def show_open() -> None:
    helpers: Any = sys.modules.get("matplotlib._pylab_helpers")
    if helpers is None or not (managers := helpers.Gcf.get_all_fig_managers()):
        return
    current = managers[-1].canvas.figure
    try:
        for manager in sorted(managers, key=lambda manager: manager.num):
            if not _is_empty(manager.canvas.figure):
                _show(manager.canvas.figure)
    finally:
        if not _is_empty(current):
            _closed_for_the_code[:] = [current]
        helpers.Gcf.destroy_all()


def _show(figure: Any, *args: object, **kwargs: object) -> None:
    if figure in _shown and not figure.stale:
        return
    file = io.BytesIO()
    _plain_savefig(figure, file, format="png")
    figure.stale, image = False, file.getvalue()
    if _shown.get(figure) != hash(image):
        _shown[figure] = hash(image)
        display.publish({"text/plain": repr(figure), "image/png": image})


def _is_empty(figure: Any) -> bool:
    return len(figure.get_children()) <= 1  # Its background.


def _adapt_figure(module: Any) -> None:
    global _plain_savefig
    _plain_savefig = module.Figure.savefig

    @functools.wraps(_plain_savefig)
    def savefig(figure: Any, *args: object, **kwargs: object) -> object:
        if _closed_for_the_code and figure.canvas.manager and _is_empty(figure):
            figure = _closed_for_the_code[0]
        return call_as_program(_plain_savefig, figure, *args, **kwargs)

    module.Figure.savefig, module.Figure.show = savefig, _show
    display.displayers[module.Figure] = _show


def _adapt_pyplot(pyplot: Any) -> None:
    close = pyplot.close

    @functools.wraps(pyplot.show)
    def show(*args: object, **kwargs: object) -> None:
        show_open()

    @functools.wraps(close)
    def close_for_good(fig: object = None) -> None:
        close(fig)
        _closed_for_the_code.clear()

    pyplot.show, pyplot.close = show, close_for_good

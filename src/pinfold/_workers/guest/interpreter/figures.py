"""The matplotlib backend of an `Interpreter`: a figure that is shown, or left open, becomes one of the run's images."""

import io
import sys
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from pinfold._workers.guest.interpreter.notebook import images

FigureCanvas = FigureCanvasAgg


def show(*args: object, **kwargs: object) -> None:
    collect(None)


def collect(value: object) -> None:
    """Render and close pyplot's figures, and `value` if it is a figure made without pyplot."""
    pyplot: Any = sys.modules.get("matplotlib.pyplot")
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()] if pyplot else []
    if isinstance(value, Figure) and value not in figures:
        figures.append(value)
    try:
        for figure in figures:
            file = io.BytesIO()
            figure.savefig(file, format="png")
            images.append(file.getvalue())
    finally:
        if pyplot:
            pyplot.close("all")

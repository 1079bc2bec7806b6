"""Tells the caller where a stand-in has not done what the package itself would have."""

import sys
import warnings
from types import FrameType


def warn_caller(text: str) -> None:
    """The warning names the caller's own line, however many of our frames lie between."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"pinfold: {text}", RuntimeWarning, stacklevel=level)

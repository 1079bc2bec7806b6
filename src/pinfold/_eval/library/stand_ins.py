"""Finds the stand-ins of a module. Each file loads only when a source first uses one of its modules."""

import importlib
from typing import Any

from pinfold._eval.runtime.attributes import Attributes

# The file of this package that has a function `MODULE_stand_ins(attributes)`.
_FILES = {
    **dict.fromkeys(["decimal", "fractions", "math", "random", "statistics"], "numbers"),
    **dict.fromkeys(["abc", "collections", "copy", "dataclasses", "enum", "functools", "typing"], "objects"),
    **dict.fromkeys(["heapq", "itertools", "json", "operator", "string", "textwrap"], "data"),
    "re": "regular_expressions",
}


def make_stand_ins(attributes: Attributes, module: str) -> dict[str, Any]:
    """The replacements for some of the module's names."""
    if module not in _FILES:
        return {}
    make = getattr(importlib.import_module(f"pinfold._eval.library.{_FILES[module]}"), f"{module}_stand_ins")
    return dict(make(attributes))

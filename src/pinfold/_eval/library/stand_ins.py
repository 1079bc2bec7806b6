"""Finds the stand-ins of a module. Each file loads only when a source first uses one of its modules."""

import importlib
from typing import Any

from pinfold._eval.disguises import like_those_of
from pinfold._eval.runtime.attributes import Attributes

# For each file of this package, the modules for which it has a function `MODULE_stand_ins(attributes)`.
_MODULES = {
    "copies": "copy",
    "data": "graphlib heapq itertools operator sys types",
    "data_classes": "dataclasses",
    "decimals": "decimal",
    "encodings": "base64 hmac secrets struct zlib",
    "enumerations": "enum",
    "numbers": "colorsys fractions math random statistics",
    "objects": "abc collections functools typing",
    "regular_expressions": "re",
    "streams": "csv io json pprint",
    "text": "difflib html shlex string textwrap tomllib unicodedata urllib.parse",
}
_FILES = {module: file for file, modules in _MODULES.items() for module in modules.split()}


def make_stand_ins(attributes: Attributes, module: str) -> dict[str, Any]:
    """The replacements for some of the module's names."""
    if module not in _FILES:
        return {}
    file = importlib.import_module(f"pinfold._eval.library.{_FILES[module]}")
    make = getattr(file, f"{module.replace('.', '_')}_stand_ins")
    return like_those_of(importlib.import_module(module), make(attributes))

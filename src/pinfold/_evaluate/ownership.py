"""Which classes and functions are the source's own. Only these, and their instances, may be changed."""

import weakref
from types import FunctionType
from typing import Any, TypeVar

from pinfold._evaluate.functions import is_wrapper

T = TypeVar("T")

MARK = "<evaluated>"  # A key of the builtins of all evaluated code.
ADOPTER = "__pinfold_adopter__"

_classes: set[weakref.ref[type]] = set()
# Own classes in recent use that inherit nothing foreign: the rewritten code reads and writes their instances directly.
transparent: set[type] = set()


def adopt(cls: T) -> T:
    if isinstance(cls, type):
        _classes.add(weakref.ref(cls, _classes.discard))
        if ADOPTER in vars(cls):
            type.__delattr__(cls, ADOPTER)
    return cls


class Adopter:
    """The first member of each class body, so that the class is the source's own before any of its hooks run."""

    def __set_name__(self, owner: type, name: str) -> None:
        adopt(owner)


def is_own_class(cls: type) -> bool:
    return weakref.ref(cls) in _classes


def is_own(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType:
        return MARK in value.__builtins__ or is_wrapper(value)
    return is_own_class(value if issubclass(kind, type) else kind)

"""Which classes and functions are the source's own. Only these, and their instances, may be changed."""

import abc
import sys
import typing
import weakref
from types import FrameType, FunctionType
from typing import Any, TypeVar

from pinfold._eval.budgets.functions import is_wrapper
from pinfold._eval.reports import refusal

T = TypeVar("T")

MARK = "<evaluated>"  # A key of the builtins of all evaluated code.
ADOPTER = "__pinfold_adopter__"
INERT_BASES = (object, abc.ABC, typing.Generic)
_MAX_SHORTCUTS = 1024

_classes: set[weakref.ref[type]] = set()
# Stand-ins that only a source makes. Their instances are its own, with all public attributes open. The class is not.
SOURCE_MADE: set[type] = set()
# Shortcuts, which are dropped after each evaluation so that they keep no class alive. Instances of a transparent class
# inherit nothing foreign, and the rewritten code uses them directly. A judged attribute is defined by no foreign base.
transparent: set[type] = set()
judged: set[tuple[type, str]] = set()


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
    return is_own_class(value) if issubclass(kind, type) else is_own_class(kind) or kind in SOURCE_MADE


def require_own(value: Any, helper: str) -> None:
    if not is_own(value):
        raise refusal(helper, "it may only be applied to a class, an instance or a function of the source's own")


def source_made(cls: T) -> T:
    SOURCE_MADE.add(cls)  # type: ignore[arg-type]
    return cls


def source_frame() -> FrameType | None:
    """The nearest frame of evaluated source. A library or a guard may lie in between."""
    frame: FrameType | None = sys._getframe(1)
    while frame and MARK not in frame.f_builtins:
        frame = frame.f_back
    return frame


def note_own_attribute(value: Any, name: str) -> None:
    cls = value if issubclass(type(value), type) else type(value)
    if len(judged) + len(transparent) >= _MAX_SHORTCUTS:
        drop_shortcuts()
    foreign = [base for base in cls.__mro__ if not is_own_class(base)]
    if all(base in INERT_BASES for base in foreign):
        transparent.add(cls)
    if not any(name in vars(base) for base in (*foreign, *type(cls).__mro__)):
        judged.add((cls, name))


def drop_shortcuts() -> None:
    transparent.clear()
    judged.clear()

"""Class patterns in `match`, which read attributes without a dot."""

import functools
from collections.abc import Callable
from typing import Any

from pinfold._eval.runtime.attribute_groups import BUILTIN_CLASSES
from pinfold._eval.runtime.attributes import Attributes


class LazyMatcher:
    """The rewritten pattern names `.matcher`, so its class is still looked up only when its case is reached."""

    def __init__(self, attributes: Attributes, find: Callable[[], Any], positional: int, *keywords: str) -> None:
        self._parts = attributes, find, positional, keywords

    @property
    def matcher(self) -> type:
        attributes, find, positional, keywords = self._parts
        cls = find()
        if not issubclass(type(cls), type):
            raise TypeError("called match pattern must be a class")
        names = getattr(cls, "__match_args__", None) if positional else ()
        if names is not None and (type(names) is not tuple or any(type(name) is not str for name in names)):
            raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple of strings")
        return _matcher(attributes, cls, names if names is None else names[:positional], keywords)


@functools.lru_cache(128)
def _matcher(attributes: Attributes, real: type, names: tuple[str, ...] | None, keywords: tuple[str, ...]) -> type:
    """A class that matches what `real` matches, once the attributes that the pattern reads have been judged."""

    class Judge(type):
        def __instancecheck__(cls, subject: object) -> bool:
            if not isinstance(subject, real):
                return False
            for name in (*(names or ()), *keywords):
                attributes.check_pattern(subject, name)
            return True

    if names is None and issubclass(real, BUILTIN_CLASSES):
        return Judge(real.__name__, (int,), {})  # Like `int`, these match the whole subject.
    return Judge(real.__name__, (), {"__match_args__": names or ()})

"""Objects that let rewritten code keep its dot, and still send it through `Attributes`."""

from collections.abc import Callable
from typing import Any

from pinfold._eval.runtime.attributes import Attributes


class View:
    """Stands for the object where an attribute is a target, or has a name that the compiler mangles."""

    __slots__ = ("_parts",)

    def __init__(self, attributes: Attributes, value: Any) -> None:
        object.__setattr__(self, "_parts", (attributes, value))

    def __getattribute__(self, name: str) -> Any:
        attributes, value = _parts(self)
        return attributes.read(value, name)

    def __setattr__(self, name: str, new: Any) -> None:
        attributes, value = _parts(self)
        attributes.write(value, name, new)

    def __delattr__(self, name: str) -> None:
        attributes, value = _parts(self)
        attributes.delete(value, name)


def gate(attributes: Attributes) -> Callable[[Any, set[type]], Any]:
    """Return the quick test for a method of a builtin class, where the object has no name to test twice."""
    return lambda value, classes: value if type(value) in classes else View(attributes, value)


_parts = vars(View)["_parts"].__get__

"""The class of what stands for an instance of a subclass of `str`, `bytes`, `int`, `float` or `tuple`.

It behaves as the base type, whatever the subclass overrides. Otherwise a package could return text that passes a check
such as `path.startswith(...)` and is something else when it is used. So using an overridden method gives a warning.
"""

import functools
from collections.abc import Callable
from typing import Any

from pinfold._workers.host.isolate.warning import warn_caller


@functools.lru_cache(1024)
def value_class(name: str, base: Any, overridden: frozenset[str], attributes: type) -> type:
    """`attributes` is the class that fetches from the package what the base type lacks."""

    def as_plain(self: object, protocol: object) -> object:
        return base, (base.__getnewargs__(self)[0],)

    namespace: dict[str, object] = {"__reduce_ex__": as_plain, "__module__": "pinfold", "__hash__": base.__hash__}
    for method in overridden:
        namespace[method] = _operator(base, method) if method.startswith("__") else _attribute(base, method)
    return type(name, (attributes, base), namespace)


def _operator(base: type, method: str) -> Callable[..., object]:
    def as_the_base_type(self: Any, *args: object) -> object:
        _warn(self, base, method)
        if hasattr(base, method):
            return getattr(base, method)(self, *args)
        return len(self) > 0 if method == "__bool__" else NotImplemented

    return as_the_base_type


def _attribute(base: type, name: str) -> property:
    def get(self: Any) -> object:
        if not callable(theirs := self.__getattr__(name)):  # Such as the field `count` of a named tuple.
            return theirs
        _warn(self, base, name)
        return vars(base)[name].__get__(self, base)

    return property(get)


def _warn(value: Any, base: type, method: str) -> None:
    package = value._pinfold_reference.package
    warn_caller(
        f"{type(value).__name__!r} of the isolated package '{package.name}' overrides {method}, but outside its "
        f"sandbox it behaves as a plain {base.__name__}; if the caller relies on the override, {package.remedy}"
    )

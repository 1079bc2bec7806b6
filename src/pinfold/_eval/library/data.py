"""Stand-ins for the modules that work on containers and iterators."""

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from pinfold._eval.budgets import iterators
from pinfold._eval.budgets.operators import GUARDED, priced_addend
from pinfold._eval.budgets.text_sizes import priced_for_text
from pinfold._eval.disguises import class_like, stands_for
from pinfold._eval.library.builtin_names import EXITS
from pinfold._eval.library.interruptible import private_copy
from pinfold._eval.runtime.attributes import Attributes, exact_name
from pinfold._eval.runtime.ownership import source_made


def heapq_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import heapq

    def selecting(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda n, iterable, key=None: function(n, iterators.timed_loop(iterable), key)

    return {
        "merge": lambda *iterables, **options: heapq.merge(*map(iterators.timed_loop, iterables), **options),
        "nlargest": selecting(heapq.nlargest),
        "nsmallest": selecting(heapq.nsmallest),
    }


def itertools_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {**iterators.ITERTOOLS, "tee": iterators.tee}


def _getter_class(real: Any, apply: Callable[..., Any]) -> Any:
    """A class like `attrgetter`, whose instances call `apply` with their argument and then with their own."""

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        checked = real(*args, **kwargs)
        names = len(args) if real is operator.attrgetter else 1
        self: Any = object.__new__(stand_in)  # Never of `cls`, whose owner could read the slot.
        self._parts = (*map(exact_name, args[:names]), *args[names:]), kwargs, checked
        return self

    members = {
        "__slots__": ("_parts",),
        "__new__": __new__,
        "__call__": lambda self, value, /: apply(value, *self._parts[0], **self._parts[1]),
        "__repr__": lambda self: repr(priced_for_text(self._parts)[2]),
        "__copy__": lambda self: self,
        "__deepcopy__": lambda self, memo: self,
    }
    stand_in = class_like(real, (), members, final=True)
    return stand_in


def operator_stand_ins(attributes: Attributes) -> dict[str, Any]:
    read = attributes.read

    def get(value: Any, *paths: str) -> Any:
        found = tuple([functools.reduce(read, path.split("."), value) for path in paths])
        return found if len(found) > 1 else found[0]

    def call(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return read(value, name)(*args, **kwargs)

    return {
        **GUARDED,
        "attrgetter": _getter_class(operator.attrgetter, get),
        "length_hint": iterators.length_hint,
        "methodcaller": _getter_class(operator.methodcaller, call),
        "concat": lambda left, right, /: operator.concat(left, priced_addend(right)),
        "iconcat": lambda left, right, /: vars(operator)["iconcat"](left, priced_addend(right)),
        "setitem": lambda container, key, value, /: operator.setitem(container, key, priced_addend(value)),
    }


def graphlib_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"TopologicalSorter": private_copy("graphlib").TopologicalSorter}


def sys_stand_ins(attributes: Attributes) -> dict[str, Any]:
    def exit(status: Any = None, /) -> NoReturn:
        raise EXITS["SystemExit"](*[] if status is None else [status])

    return {"exit": exit}


@source_made
@stands_for(SimpleNamespace)
class _Namespace(SimpleNamespace):
    __slots__ = ()

    def __repr__(self) -> str:  # Only the real class is shown as "namespace".
        return SimpleNamespace.__repr__(self).replace("types.SimpleNamespace", "namespace", 1)


def types_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"SimpleNamespace": _Namespace}

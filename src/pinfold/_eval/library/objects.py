"""Stand-ins for the helpers of `abc`, `collections`, `functools` and `typing` that make classes or set attributes."""

import abc
import collections
import functools
import typing
from collections.abc import Callable
from types import FunctionType
from typing import Any

from pinfold._eval.budgets.iterators import timed_loop
from pinfold._eval.budgets.text_sizes import priced_for_text
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.ownership import adopt, is_own, require_own

MAX_FIELDS = 1000  # Each field becomes generated code.


def _for_own(decorator: Any) -> Callable[[Any], Any]:
    """For a decorator that sets attributes on its argument."""

    def guarded(value: Any, /) -> Any:
        if type(value) not in (staticmethod, classmethod):  # Marking one of these changes nothing that is shared.
            require_own(value, decorator.__name__)
        return decorator(value)

    return guarded


def abc_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"ABCMeta": attributes.classes.abstract, "abstractmethod": _for_own(abc.abstractmethod)}


def typing_stand_ins(attributes: Attributes) -> dict[str, Any]:
    markers = [name for name in ("final", "override", "runtime_checkable") if hasattr(typing, name)]

    def named_tuple(*args: Any, **kwargs: Any) -> Any:
        return adopt(vars(typing)["NamedTuple"](*args, **kwargs))

    vars(named_tuple)["__mro_entries__"] = lambda bases: vars(typing)["NamedTuple"].__mro_entries__(
        tuple(typing.NamedTuple if base is named_tuple else base for base in bases)
    )

    def vetted(value: Any) -> Any:
        """An alias holds real classes, such as `type`. A `Callable` has a list of them."""
        return [*map(attributes.vet, value)] if type(value) is list else attributes.vet(value)

    return {
        **{name: _for_own(getattr(typing, name)) for name in markers},
        "assert_never": lambda arg, /: typing.assert_never(priced_for_text(arg)),
        "get_args": lambda tp: tuple(map(vetted, typing.get_args(tp))),
        "get_origin": lambda tp: vetted(typing.get_origin(tp)),
        "NamedTuple": named_tuple,
        "overload": lambda function, /: function,  # The real one keeps every function in a table of the host's.
    }


def collections_stand_ins(attributes: Attributes) -> dict[str, Any]:
    def namedtuple(typename: str, field_names: Any, **options: Any) -> Any:
        names = field_names.replace(",", " ").split() if isinstance(field_names, str) else list(field_names)
        if len(names) > MAX_FIELDS:
            raise ValueError(f"a named tuple may have at most {MAX_FIELDS} fields")
        names = [str.__str__(str(name)) for name in names]
        return adopt(collections.namedtuple(str.__str__(str(typename)), names, **{"module": "__main__", **options}))

    return {"namedtuple": namedtuple}


def functools_stand_ins(attributes: Attributes) -> dict[str, Any]:
    def update_wrapper(wrapper: Any, wrapped: Any, assigned: Any = None, updated: Any = None) -> Any:
        require_own(wrapper, "functools.wraps")
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if (assigned is None or name in assigned) and isinstance(label := getattr(wrapped, name, None), str):
                setattr(wrapper, name, label)
        for name in assigned or ():
            if name not in functools.WRAPPER_ASSIGNMENTS:
                attributes.write(wrapper, name, attributes.read(wrapped, str.__str__(name)))
        if type(wrapped) is FunctionType and is_own(wrapped) and (updated is None or "__dict__" in updated):
            for name, value in attributes.variables(wrapped).items():
                attributes.write(wrapper, name, value)
            if type(wrapper) is FunctionType:
                vars(wrapper)["__wrapped__"] = wrapped  # For the caller's `inspect.signature`.
        return wrapper

    def wraps(wrapped: Any, assigned: Any = None, updated: Any = None) -> Callable[[Any], Any]:
        return lambda wrapper: update_wrapper(wrapper, wrapped, assigned, updated)

    def reduce(function: Any, iterable: Any, /, *args: Any, **kwargs: Any) -> Any:
        return functools.reduce(function, timed_loop(iterable), *args, **kwargs)

    return {
        "update_wrapper": update_wrapper,
        "wraps": wraps,
        "reduce": reduce,
        "total_ordering": _for_own(functools.total_ordering),
    }

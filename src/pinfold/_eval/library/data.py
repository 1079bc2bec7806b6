"""Stand-ins for the modules that work on sequences and text."""

import functools
import operator
import string
from collections.abc import Callable
from typing import Any

from pinfold._eval.budgets import iterators
from pinfold._eval.budgets.budget import allocate, reserve
from pinfold._eval.budgets.operators import GUARDED, count_of, piece
from pinfold._eval.budgets.text_sizes import size_of, text_size
from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes, exact_name

_itertools = functools.cache(iterators.itertools_stand_ins)


def heapq_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import heapq

    return {"merge": lambda *iterables, **options: heapq.merge(*map(iterators.timed_loop, iterables), **options)}


def itertools_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return _itertools()


def operator_stand_ins(attributes: Attributes) -> dict[str, Any]:
    read = attributes.read

    def attrgetter(first: str, /, *others: str) -> Callable[[Any], Any]:
        paths = [exact_name(path).split(".") for path in (first, *others)]
        if others:
            return lambda value: tuple([functools.reduce(read, path, value) for path in paths])
        return lambda value: functools.reduce(read, paths[0], value)

    def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        name = exact_name(name)
        return lambda value: read(value, name)(*args, **kwargs)

    return {
        **GUARDED,
        "attrgetter": attrgetter,
        "methodcaller": methodcaller,
        "concat": lambda left, right, /: operator.concat(left, piece(right)),
        "iconcat": lambda left, right, /: vars(operator)["iconcat"](left, piece(right)),
        "setitem": lambda container, key, value, /: operator.setitem(container, key, piece(value)),
    }


def json_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import json

    def dumps(obj: Any, *, cls: Any = None, **options: Any) -> str:
        if cls is not None:
            raise refusal("cls", "json.dumps takes no encoder class here; pass default=")
        indent = options.get("indent")
        padding = size_of(indent) + count_of(indent) + sum(map(size_of, options.get("separators") or ()))
        size = text_size(obj)
        return allocate(size if padding < 16 else size * padding, json.dumps, obj, **options)

    return {"dumps": dumps}


class Template(string.Template):
    __module__ = "string"

    def __init_subclass__(cls) -> None:
        raise refusal("Template", "a subclass would choose the regular expression that it runs")

    def _price(self, mappings: tuple[Any, ...], names: dict[str, Any]) -> None:
        values = [
            value for mapping in (*mappings, names) if isinstance(mapping, dict) for value in dict.values(mapping)
        ]
        reserve(str.count(self.template, "$") * max(map(text_size, values), default=0))

    def substitute(self, /, *args: Any, **kwargs: Any) -> str:
        self._price(args, kwargs)
        return super().substitute(*args, **kwargs)

    def safe_substitute(self, /, *args: Any, **kwargs: Any) -> str:
        self._price(args, kwargs)
        return super().safe_substitute(*args, **kwargs)


def string_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"Formatter": attributes.formatter, "Template": Template}


def textwrap_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import textwrap

    def indent(text: str, prefix: str, predicate: Any = None) -> str:
        return allocate(len(str.splitlines(text)) * size_of(prefix), textwrap.indent, text, prefix, predicate)

    def wrapping(function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(text: str, width: int = 70, **options: Any) -> Any:
            prefix = max(size_of(options.get("initial_indent")), size_of(options.get("subsequent_indent")))
            if prefix >= width:  # textwrap would loop for ever on some such input.
                raise ValueError(f"invalid width {width!r} (must be > {prefix})")
            size = size_of(text) + str.count(text, "\t") * count_of(options.get("tabsize", 8))
            reserve(size * width // (width - prefix))
            return function(text, width, **options)

        return guarded

    return {"indent": indent, **{name: wrapping(getattr(textwrap, name)) for name in ("fill", "shorten", "wrap")}}

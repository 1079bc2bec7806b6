"""Stand-ins for the modules that work on text."""

import functools
import re
import string
from collections.abc import Callable
from typing import Any

from pinfold._eval.budgets.budget import allocate, current, reserve
from pinfold._eval.budgets.operators import count_of
from pinfold._eval.budgets.text_sizes import size_of, text_size
from pinfold._eval.library.interruptible import on_plain_data, private_copy
from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.module_allowlist import EXPORTS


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


@functools.cache
def _text_wrapper() -> Any:
    import textwrap

    class TextWrapper(textwrap.TextWrapper):
        @property
        def width(self) -> Any:
            """It is read for each line, and cutting a line off a long word copies the rest of that word."""
            current().check()
            return self._width

        @width.setter
        def width(self, width: Any) -> None:
            self._width = width

    return TextWrapper


def textwrap_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import textwrap

    def wrapper_for(text: str, width: Any, options: dict[str, Any]) -> Any:
        wrapper = _text_wrapper()(width=width, **options)
        prefix = max(size_of(wrapper.initial_indent), size_of(wrapper.subsequent_indent))
        if prefix >= width:  # textwrap would loop for ever on some such input.
            raise ValueError(f"invalid width {width!r} (must be > {prefix})")
        size = size_of(text) + str.count(text, "\t") * count_of(wrapper.tabsize)
        reserve(int(size * width // (width - prefix)))
        _expect_scan(size)
        return wrapper

    def wrap(text: str, width: int = 70, **options: Any) -> Any:
        return wrapper_for(text, width, options).wrap(text)

    def fill(text: str, width: int = 70, **options: Any) -> Any:
        return wrapper_for(text, width, options).fill(text)

    def shorten(text: str, width: int, **options: Any) -> Any:
        return wrapper_for(text, width, {"max_lines": 1, **options}).fill(" ".join(str.split(text)))

    def indent(text: str, prefix: str, predicate: Any = None) -> str:
        _expect_scan(size_of(text))
        return allocate(len(str.splitlines(text)) * size_of(prefix), textwrap.indent, text, prefix, predicate)

    def dedent(text: str) -> str:
        _expect_scan(size_of(text))
        return textwrap.dedent(text)

    return {"dedent": dedent, "fill": fill, "indent": indent, "shorten": shorten, "wrap": wrap}


def _expect_scan(characters: int) -> None:
    """For a pass over a text with a regular expression, which cannot be interrupted."""
    current().expect_seconds(characters * 1e-7, f"going through {characters:,} characters takes too long")


def unicodedata_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import unicodedata

    def priced(function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(form: str, text: str, /) -> Any:
            if size_of(text) > 2000 and issubclass(type(text), str) and not str.isascii(text):
                # A run of combining marks is sorted in quadratic time. Some characters become one only when decomposed.
                _expect_scan(4 * size_of(text))
                marks = [
                    each
                    for each in set(str.__iter__(text))
                    if unicodedata.combining(unicodedata.normalize("NFKD", each)[0])
                ]
                runs = re.findall(f"[{''.join(marks)}]{{100,}}", text) if marks else []
                current().expect_seconds(sum(len(run) ** 2 for run in runs) * 1e-8, "these marks take too long to sort")
            return function(form, text)

        return guarded

    return {name: priced(getattr(unicodedata, name)) for name in ("is_normalized", "normalize")}


def _on_plain_data(module: str, growth: int = 1) -> dict[str, Any]:
    return {name: on_plain_data(getattr(private_copy(module), name), growth) for name in EXPORTS[module]}


def difflib_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {name: getattr(private_copy("difflib"), name) for name in EXPORTS["difflib"]}


def html_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return _on_plain_data("html", growth=len("&quot;"))


def shlex_stand_ins(attributes: Attributes) -> dict[str, Any]:
    functions = _on_plain_data("shlex", growth=5)
    split = functions["split"]
    # Given None, Python 3.11 reads the standard input.
    return {**functions, "split": lambda s, comments=False, posix=True: split(str.__str__(s), comments, posix)}


def tomllib_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"loads": on_plain_data(private_copy("tomllib._parser").loads)}


def urllib_parse_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return _on_plain_data("urllib.parse", growth=len("%20"))

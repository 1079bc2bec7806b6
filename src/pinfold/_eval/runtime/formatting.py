"""Format strings, which can read attributes, under the same rules as the dot."""

import _string  # type: ignore[import-not-found]
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pinfold._eval.budgets.budget import reserve
from pinfold._eval.budgets.text_sizes import guarded_format, priced_for_text, text_size, width_of

Read = Callable[[Any, str], Any]


def formatter_class(read: Read) -> type[string.Formatter]:
    class Formatter(string.Formatter):
        __module__, __qualname__ = "string", "Formatter"

        def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            first, rest = _string.formatter_field_name_split(field_name)
            value = self.get_value(first, args, kwargs)
            for is_attribute, key in rest:
                value = read(value, key) if is_attribute else value[key]
            return value, first

        def convert_field(self, value: Any, conversion: str | None) -> Any:
            return super().convert_field(priced_for_text(value), conversion)

        def format_field(self, value: Any, format_spec: str) -> Any:
            return guarded_format(value, format_spec)

    return Formatter


def format_size(template: str, values: Sequence[Any]) -> int | None:
    """A bound on the length of the result, or None if a field reaches into a value or has a computed width."""
    fields = [(name, spec) for _, name, spec, _ in _string.formatter_parser(template) if name is not None]
    if any("." in name or "[" in name or "{" in spec for name, spec in fields):
        return None
    sizes = [text_size(value) for value in values]
    repeats = len(fields) - len({name or index for index, (name, _) in enumerate(fields)})
    return sum(sizes) + repeats * max(sizes, default=0) + width_of(" ".join(spec for _, spec in fields))


def format_fields(formatter: type[string.Formatter], template: str, args: Sequence[Any], names: Any) -> str:
    """`str.format`, field by field."""
    instance: Any = formatter()
    format_field, size, next_index, numbered = instance.format_field, 0, 0, False

    def parse(text: str) -> Iterator[Any]:  # Before 3.14, Formatter does not number a field such as "{.real}".
        nonlocal next_index, numbered
        for literal, name, specification, conversion in _string.formatter_parser(text):
            if name is not None and name[:1] in ("", ".", "["):
                name, next_index = f"{next_index}{name}", next_index + 1
            elif name and name[0].isdigit():
                numbered = True
            if numbered and next_index:
                raise ValueError("cannot switch between automatic field numbering and manual field specification")
            yield literal, name, specification, conversion

    def add_up(value: Any, specification: str) -> Any:
        nonlocal size
        text = format_field(value, specification)
        size += len(text)
        reserve(size)
        return text

    instance.parse, instance.format_field = parse, add_up
    return str(instance.vformat(template, args, names))

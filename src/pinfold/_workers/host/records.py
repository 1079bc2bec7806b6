"""Rebuilds dataclasses, pydantic models, named tuples and enumerations from an annotation.

The annotation is the application's, so a worker can only choose among the classes that it names.
"""

import collections.abc
import enum
import ipaddress
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from pinfold._workers.wire.format import Record, Unsendable
from pinfold._workers.wire.tables import Tables

_MAX_LAZY_ITEMS = 65_536  # In all the ranges and networks of one model.


def rebuild(value: Any, hint: Any, tables: Tables) -> Any:
    """`value` with each Record replaced. Other data is left as it is: as in plain Python, hints do not check it."""
    cls = type(value)
    if cls is Record:
        return _rebuild_record(value, hint, tables)
    if cls in (list, set, frozenset, collections.deque):
        item_hint = _item_hints(hint, cls, 1)[0]
        items = [rebuild(item, item_hint, tables) for item in value]
        if cls is collections.deque:
            return cls(items, value.maxlen)
        return items if cls is list else cls(tables.fill(set(), items))
    if cls is tuple:
        return tuple(rebuild(*pair, tables) for pair in zip(value, _item_hints(hint, cls, len(value)), strict=True))
    if isinstance(value, dict):
        fields = next((_field_hints(option) for option in _options(hint) if typing.is_typeddict(option)), {})
        key_hint, item_hint = _item_hints(hint, cls, 2)
        keys = [rebuild(key, key_hint, tables) for key in value]
        items = [rebuild(item, fields.get(key, item_hint), tables) for key, item in value.items()]
        return cls(tables.fill({}, list(zip(keys, items, strict=True))))
    return value


def _options(hint: Any) -> Iterator[Any]:
    """The alternatives of a union, seen through aliases and `Annotated`."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        for option in typing.get_args(hint):
            yield from _options(option)
    elif origin is typing.Annotated:
        yield from _options(hint.__origin__)
    elif origin is typing.Literal:
        yield from map(type, typing.get_args(hint))
    elif type(hint).__name__ == "TypeAliasType":
        yield from _options(hint.__value__)
    elif isinstance(hint, typing.NewType):
        yield from _options(hint.__supertype__)
    else:
        yield hint


def _item_hints(hint: Any, cls: type, count: int) -> list[Any]:
    for option in _options(hint):
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if not (arguments and isinstance(origin, type)):
            continue
        if issubclass(cls, dict):
            if issubclass(origin, collections.abc.Mapping):
                return [*arguments, Any][:2]
        elif origin is tuple and arguments[-1] is not ...:
            if cls is tuple and len(arguments) == count:
                return list(arguments)
        elif issubclass(origin, collections.abc.Iterable) and not issubclass(origin, collections.abc.Mapping):
            return [arguments[0]] * count
    return [Any] * count


def _field_hints(hint: Any) -> dict[str, Any]:
    cls = typing.get_origin(hint) or hint
    try:
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls, **{p.__name__: p for p in _parameters(cls)}})
    except NameError:  # Some annotation is only for type checkers. The others may still be enough.
        hints = {name: _resolve(field.type, cls) for name, field in getattr(cls, "__dataclass_fields__", {}).items()}
    chosen = dict(zip(_parameters(cls), typing.get_args(hint), strict=False))
    return {name: _substitute(field, chosen) for name, field in hints.items()} if chosen else hints


def _parameters(generic: Any) -> tuple[Any, ...]:
    return getattr(generic, "__parameters__", ())


def _substitute(hint: Any, chosen: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return chosen.get(hint, Any)
    if typing.get_origin(hint) and _parameters(hint):
        return hint[tuple(chosen.get(parameter, Any) for parameter in _parameters(hint))]
    return hint


def _resolve(annotation: Any, owner: Any, names: collections.abc.Mapping[str, Any] | None = None) -> Any:
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    namespace = getattr(sys.modules.get(getattr(owner, "__module__", "")), "__dict__", {})
    try:
        return typing.get_type_hints(holder, namespace, names)["it"]
    except (NameError, TypeError):
        return Any


def return_hint(function: Any) -> Any:
    """The return annotation alone, so that a parameter's annotation for type checkers cannot get in the way."""
    import functools
    import inspect

    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        return function
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    if sys.version_info >= (3, 14):
        import annotationlib

        annotations = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
    else:
        annotations = inspect.get_annotations(function)
    enclosing = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    return _resolve(annotations.get("return", Any), function, enclosing)


def _rebuild_record(record: Record, hint: Any, tables: Tables) -> Any:
    for option in _options(hint):
        cls = typing.get_origin(option) or option
        if not isinstance(cls, type) or cls.__name__.partition("[")[0] != record.name.partition("[")[0]:
            continue
        if issubclass(cls, enum.Enum):
            return cls(rebuild(record.content, Any, tables))
        match record.content:
            case tuple(items) if issubclass(cls, tuple) and hasattr(cls, "_fields"):
                hints = map(_field_hints(option).get, cls._fields)
                return cls(*(rebuild(*pair, tables) for pair in zip(items, hints, strict=True)))
            case dict(fields) if hasattr(cls, "__dataclass_fields__"):
                return _build_dataclass(cls, fields, _field_hints(option), tables)
            case (dict(fields), list(given)) if hasattr(cls, "__pydantic_fields__"):
                return _build_model(cls, fields, given, tables)
    if record.is_plain:
        return rebuild(record.content, Any, tables)
    raise Unsendable(
        f"a value of type {record.name[:100]!r} cannot leave the sandbox unless the return annotation names that "
        "class: add it to the annotation, or return a dict instead"
    )


def _build_dataclass(cls: Any, content: dict[Any, Any], hints: dict[str, Any], tables: Tables) -> Any:
    import dataclasses

    fields = {field.name: field for field in dataclasses.fields(cls)}
    if not content.keys() <= fields.keys():
        raise Unsendable(f"the sandbox returned a {cls.__name__} with fields that the class does not have")
    values = {name: rebuild(value, hints.get(name), tables) for name, value in content.items()}
    if hasattr(cls, "__pydantic_fields__"):
        _check_lazy_items(cls, values, hints)
    # The constructor gets its chance to reject the values, but must not convert them a second time.
    instance = cls(**{name: value for name, value in values.items() if fields[name].init})
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance


def _check_lazy_items(cls: type, values: dict[str, Any], hints: dict[str, Any]) -> None:
    """Where pydantic expects a collection it goes through any iterable, and "::/0" has 2**128 items."""
    if sum(_lazy_items(value, hints.get(name)) for name, value in values.items()) > _MAX_LAZY_ITEMS:
        raise Unsendable(
            f"the sandbox returned a {cls.__name__} with a huge range or network in a field of another type"
        )


def _lazy_items(value: Any, hint: Any) -> int:
    cls = type(value)
    if cls in (range, ipaddress.IPv4Network, ipaddress.IPv6Network):
        options = list(_options(hint))
        is_named = any(getattr(option, "__name__", "") in (cls.__name__, "IPvAnyNetwork") for option in options)
        if is_named and not any(map(typing.get_origin, options)):
            return 0
        return len(value) if cls is range else int(value.num_addresses)
    if isinstance(value, dict):
        key_hint, item_hint = _item_hints(hint, cls, 2)
        return sum(_lazy_items(key, key_hint) + _lazy_items(item, item_hint) for key, item in value.items())
    if cls in (list, tuple, set, frozenset, collections.deque):
        return sum(map(_lazy_items, value, _item_hints(hint, cls, len(value))))
    return 0


def _build_model(cls: Any, content: dict[Any, Any], given: list[Any], tables: Tables) -> Any:
    hints = {name: field.annotation for name, field in cls.model_fields.items()}
    values = {name: rebuild(value, hints.get(name), tables) for name, value in content.items()}
    _check_lazy_items(cls, values, hints)
    data = values.get("root") if cls.__pydantic_root_model__ else values
    model = cls.model_validate(data, by_alias=False, by_name=True)
    model.model_fields_set.intersection_update(name for name in given if isinstance(name, str))
    return model

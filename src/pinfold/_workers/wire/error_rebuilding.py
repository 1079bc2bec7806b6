"""Makes an exception from its description, which may be hostile.

Only a class that the caller has already loaded is used, and none of its constructors runs.
"""

import abc
import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from pinfold._errors import (
    Denial,
    SandBoxBaseExceptionError,
    SandBoxProtocolError,
    restore_either,
)

_MAX_MEMBERS = 1000  # Exceptions in a group, at all depths.
MAX_LINEAGE = 50
_MAX_NAME = 200
_MAX_FIELDS = 200
# A field that reaches into a value or has a computed width, or any large width, for `str.format` or `%`.
_TEMPLATE = r"\{[^{}:.\[]*+(?:[.\[]|:[^{}]{0,12}(?:\{|\d{5}))|[%)][-#0 +]*+\d{0,4}\.?(?:\*|\d{5})"
_MAX_POSITION = 1_000_000  # Python draws a SyntaxError's carets up to whatever column it is told.

# What built-in exceptions keep outside `args` and `__dict__`.
_SLOTS: dict[type, tuple[str, ...]] = {
    OSError: ("errno", "strerror", "filename", "filename2"),
    ImportError: ("msg", "name", "path"),
    SyntaxError: ("msg", "filename", "lineno", "offset", "text", "end_lineno", "end_offset"),
    StopIteration: ("value",),
    **dict.fromkeys((UnicodeDecodeError, UnicodeEncodeError), ("encoding", "object", "start", "end", "reason")),
}

Description = dict[str, Any]


class RemoteTraceback(Exception):
    """The cause of a rebuilt exception. Its text is the traceback inside the sandbox."""


def slots_of(cls: type) -> list[str]:
    return [name for base, names in _SLOTS.items() if issubclass(cls, base) for name in names]


def rebuild(description: object, stand_ins: dict[tuple[str, str], type] | None = None) -> Exception:
    """The exception to raise in the caller, or a SandBoxProtocolError if the description makes no sense.

    `stand_ins` are classes that the caller has made for the sandbox's, by module and name.
    """
    try:
        return _rebuild(description, loaded_classes() | (stand_ins or {}), iter(range(_MAX_MEMBERS)).__next__)
    except Exception:
        return SandBoxProtocolError("the sandbox sent an invalid description of an exception")


def _rebuild(description: Any, classes: dict[tuple[str, str], type], count: Callable[[], int]) -> Exception:
    count()
    message = _text(description["message"])
    lineage = [
        (_text(module)[:_MAX_NAME], _text(name)[:_MAX_NAME])
        for module, name in _list(description["lineage"])[:MAX_LINEAGE]
    ]
    module, name = lineage[0]
    error: Any
    if ("builtins", "Exception") not in lineage:
        error = SandBoxBaseExceptionError(f"the sandboxed code raised {name}{': ' if message else ''}{message}")
        error.exception_type = name if module == "builtins" else f"{module}.{name}"
        error.code = description.get("code")
    else:
        members = [_rebuild(member, classes, count) for member in _list(description.get("members", []))]
        error = _nearest(lineage, classes, description, members)
    vars(error)["__sandbox_denials__"] = [_text(line) for line in _list(description.get("denied", []))]
    if text := _text(description.get("traceback", "")):
        vars(BaseException)["__cause__"].__set__(error, RemoteTraceback("in the sandbox:\n" + text.rstrip()))
    return error  # type: ignore[no-any-return]


def _nearest(lineage: Any, classes: dict[tuple[str, str], type], description: Description, members: list[Any]) -> Any:
    """An instance of the very class if possible, else of a stand-in that derives from the nearest one we have."""
    for key in lineage:
        cls = classes.get(key)
        if cls is None:
            continue
        cls = restore_either(cls, lineage)
        with contextlib.suppress(TypeError):  # Classes of native extensions may refuse both ways.
            if key == lineage[0] and "_stands_in" in vars(cls):
                error = instantiate(cls, description, members)
                vars(error)["_description"] = description
                return error
            if key == lineage[0] and (members or description.get("is_whole")):
                if _can_print(error := instantiate(cls, description, members)):
                    return error
            if key == lineage[0] and cls.__str__ is BaseException.__str__:  # type: ignore[comparison-overlap]
                return instantiate(cls, description | {"args": None}, members)
            error = instantiate(_stand_in(cls, *lineage[0]), description, members)
            vars(error)["_description"] = description
            return error
    raise LookupError


def _can_print(error: BaseException) -> bool:
    """A class's own `__str__` may use an attribute as a template, whose fields would read the application's objects."""
    method = type(error).__str__
    if isinstance(method, types.WrapperDescriptorType):
        return True
    formats = not str(getattr(method, "__module__", "")).startswith("pinfold.")  # Ours use no text as a template.
    if _may_unfold([error.args, vars(error)], formats):
        return False
    try:
        str(error)
    except Exception:
        return False
    return True


def _may_unfold(value: object, formats: bool) -> bool:
    """Whether printing could make far more of it: as a template, or by going through a range or a network."""
    if isinstance(value, str):
        import re

        return formats and (value.count("{") + value.count("%") > _MAX_FIELDS or bool(re.search(_TEMPLATE, value)))
    if isinstance(value, dict):
        return _may_unfold(list(value.items()), formats)
    if isinstance(value, list | tuple | set | frozenset):
        return any(_may_unfold(part, formats) for part in value)
    return hasattr(value, "__iter__") and not isinstance(value, bytes | bytearray)


def instantiate(cls: Any, description: Description, members: list[Any]) -> Any:
    args = description.get("args")
    args = args if isinstance(args, tuple) else (description["message"],)
    if members:
        error = BaseExceptionGroup.__new__(cls, _text(args[0]), members)
    else:
        native = cls
        while not isinstance(native.__new__, types.BuiltinFunctionType):
            native = native.__base__
        if native.__new__.__self__.__module__ != "builtins":
            raise TypeError
        error = native.__new__(cls)
        BaseException.args.__set__(error, args)  # type: ignore[attr-defined]
    _set_attributes(error, description.get("attributes", {}))
    if denials := rebuild_denials(description.get("denials", []))[:_MAX_MEMBERS]:
        vars(error).update(denial=denials[0], **({"denials": tuple(denials)} if isinstance(error, SyntaxError) else {}))
    return error


def _set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    cls = type(error)
    if isinstance(error, UnicodeError) and "start" in attributes:  # CPython does not check them before use.
        if not 0 <= attributes["start"] <= attributes["end"] <= len(attributes["object"]):
            raise TypeError
        if type(attributes["object"]) is not (bytes if isinstance(error, UnicodeDecodeError) else str):
            raise TypeError
    for base, names in _SLOTS.items():
        for name in names if isinstance(error, base) else ():
            value = attributes.get(name)
            is_position = base is SyntaxError and name.endswith(("lineno", "offset"))
            if is_position and not (type(value) is int and abs(value) < _MAX_POSITION):
                continue
            if value is not None and (base is not SyntaxError or is_position or isinstance(value, str)):
                vars(base)[name].__set__(error, value)
    for name, value in attributes.items():
        if name == "__notes__":
            vars(error)[name] = [_text(note) for note in _list(value)]
        elif not name.startswith("__") and name != "denial" and not callable(getattr(cls, name, None)):
            if name not in slots_of(cls):
                vars(error)[name] = value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _list(value: object) -> list[Any]:
    """Other data can be far longer than its message: a range, an IP network, or a text as its characters."""
    if not isinstance(value, list):
        raise TypeError
    return value


def rebuild_denials(described: object) -> list[Denial]:
    """Raises TypeError if they are not denials."""
    if not all(isinstance(data, tuple) for data in _list(described)):
        raise TypeError
    return [Denial(*data) for data in _list(described)]


def loaded_classes() -> dict[tuple[str, str], type]:
    """Found by descent: looking a name up in a module could import something."""
    classes: list[Any] = [Exception]
    seen = set(classes)
    for cls in classes:
        subclasses = [subclass for subclass in cls.__subclasses__() if subclass not in seen]
        seen.update(subclasses)
        classes += subclasses
    return {
        (cls.__module__, cls.__qualname__): cls
        for cls in classes
        if "_stands_in" not in vars(cls) and not hasattr(cls, "__del__")
    }


class _Unannounced:
    """Comes first among a stand-in's bases, so that a worker's names enter no registry of subclasses."""

    def __init_subclass__(cls) -> None:
        pass


@functools.lru_cache(256)
def _stand_in(base: type, module: str, name: str) -> type:
    namespace = {
        "_stands_in": True,
        "__module__": module,
        "__qualname__": name,
        "__str__": lambda self: self._description["message"],
        "__repr__": lambda self: f"{type(self).__name__}({str(self)!r})",
        "__reduce__": lambda self: (rebuild, (self._description,)),
    }
    make: Any = abc.ABCMeta.__new__ if isinstance(base, abc.ABCMeta) else type.__new__  # Not the metaclass's own.
    has_hook = any("__init_subclass__" in vars(cls) for cls in base.__mro__[:-1])
    bases = (_Unannounced, base) if has_hook else (base,)
    return make(type(base), name.rpartition(".")[2], bases, namespace)  # type: ignore[no-any-return]

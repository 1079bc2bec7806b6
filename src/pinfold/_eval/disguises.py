"""Makes a stand-in look like what it stands for, in its `repr`, its type's name and its errors.

This is only about looks: nothing here guards anything. A stand-in keeps the real thing in private slots, which
`runtime.attributes` hides from the source whatever the policy says.
"""

import abc
import functools
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType, MethodType, WrapperDescriptorType
from typing import Any, NoReturn

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # The flags of a class.
_NAME = vars(type)["__name__"]

REAL_CLASSES: dict[type, type] = {}  # What each class made here stands for.
STAND_INS: dict[type, type] = {}  # The class that the source gets in place of a real one.


class StandInType(abc.ABCMeta):
    """Python's errors show a class of C with its module, as in 'itertools.count', and `__name__` without."""

    @property
    def __name__(cls) -> str:
        return str(_NAME.__get__(cls).rpartition(".")[2])

    @__name__.setter
    def __name__(cls, name: str) -> None:
        _NAME.__set__(cls, name)

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(type.__subclasscheck__(each, subclass) for each in (cls, REAL_CLASSES.get(cls, cls)))


def class_like(real: type, bases: tuple[type, ...], members: dict[str, Any], *, final: bool = False) -> Any:
    """A new class with the names of `real`. A `final` one cannot be subclassed."""
    is_c = real.__flags__ & _IMMUTABLE_TYPE or not real.__flags__ & _HEAP_TYPE
    name = f"{real.__module__}.{real.__name__}" if is_c and real.__module__ != "builtins" else real.__name__
    for key, member in members.items():
        if type(member) is FunctionType:
            member.__name__, member.__qualname__ = key, f"{real.__name__}.{key}".removesuffix(".__new__")

    def refuse_subclass(cls: type) -> NoReturn:
        raise TypeError(f"type {name!r} is not an acceptable base type")

    labels = {"__module__": real.__module__, "__qualname__": real.__qualname__}
    closed = {"__init_subclass__": refuse_subclass} if final else {}
    cls = StandInType(name, bases, {"__slots__": (), "__doc__": real.__doc__, **members, **labels, **closed})
    REAL_CLASSES[cls] = real
    return cls


def stands_for(real: type, *, final: bool = False) -> Callable[[type], Any]:
    """Decorates a class that the source gets in place of `real`. It is made anew, so it cannot use a bare `super()`."""

    def remake(draft: type) -> Any:
        made_by_python = ("__dict__", "__weakref__", "__doc__", *vars(draft).get("__slots__", ()))
        members = {key: value for key, value in vars(draft).items() if key not in made_by_python}
        if "__new__" in members:
            members["__new__"] = members["__new__"].__func__
        STAND_INS[real] = class_like(real, draft.__bases__, members, final=final)
        return STAND_INS[real]

    return remake


class _Blank:
    """An argument that nothing can be done with."""


def raise_if_miscalled(real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise Python's own error for a wrong number or name of arguments. The real arguments never reach `real`."""
    try:
        real(*[_Blank() for _ in args], **dict.fromkeys(kwargs, _Blank()))
    except Exception as error:
        if type(error) is TypeError and _Blank.__name__ not in str(error):
            raise TypeError(*error.args) from None


class _Guarded(metaclass=StandInType):
    __slots__ = ("_guard", "_leading", "_real")

    def __init__(self, real: Any, guard: Callable[..., Any], leading: tuple[Any, ...]) -> None:
        self._real, self._guard, self._leading = real, guard, leading

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._guard(*self._leading, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and not error.__traceback__.tb_next:  # The guard did not even start.
                raise_if_miscalled(self._real, args, kwargs)
            raise

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return getattr(self._real, name)
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return repr(self._real)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Guarded) and bool(self._real == other._real)

    def __hash__(self) -> int:
        return hash(self._real)

    def __copy__(self, memo: object = None) -> "_Guarded":
        return self

    __deepcopy__ = __copy__


@functools.cache
def _guarded_class(kind: type) -> Any:
    members: dict[str, Any] = {"__doc__": property(lambda self: self._real.__doc__)}
    if kind in (MethodDescriptorType, WrapperDescriptorType):  # In a class, these become methods.
        members["__get__"] = lambda self, instance, owner=None: self if instance is None else MethodType(self, instance)
    return class_like(kind, (_Guarded,), members, final=True)


def callable_like(real: Any, guard: Callable[..., Any], *leading: Any) -> Any:
    """What looks like `real`, and calls `guard` with the `leading` arguments and then its own."""
    if type(real) is FunctionType and type(guard) is FunctionType and not leading:
        for label in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(guard, label, getattr(real, label))
        return guard
    return _guarded_class(type(real))(real, guard, leading)  # type: ignore[arg-type]


def like_those_of(module: object, stand_ins: dict[str, Any]) -> dict[str, Any]:
    """Disguise each function as the module's own of that name. Names that this Python lacks are left out."""
    return {
        name: callable_like(getattr(module, name), value) if type(value) is FunctionType else value
        for name, value in stand_ins.items()
        if hasattr(module, name)
    }

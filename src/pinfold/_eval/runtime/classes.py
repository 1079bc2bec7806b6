"""Making classes: `class`, `type(name, bases, members)`, and stand-ins for classes that must not be used directly.

A class is a capability: whoever holds `io.FileIO` can open any file, and whoever holds `type` can make a class that no
check has seen. So the source never gets the real `type`, and `type(value)` gives the real class only if the source
could have reached it anyway. Otherwise it gives an inert class, which can be compared and named but not called.

Each new class passes two checks just before Python makes it: `check_bases` on its bases and metaclass, and `_seal` on
its members. Both see the final values, because hooks of the source's run until that moment.
"""

import abc
import builtins
import functools
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

from pinfold._eval.budgets.budget import allocate, reserve, timed_turns
from pinfold._eval.disguises import REAL_CLASSES, STAND_INS, StandInType, class_like
from pinfold._eval.permissions import Permissions
from pinfold._eval.reports import refusal
from pinfold._eval.runtime import attribute_groups
from pinfold._eval.runtime.modules import Modules
from pinfold._eval.runtime.ownership import ADOPTER, Adopter, adopt, is_own, source_frame
from pinfold._policy.language.eval_rules import is_magic

# Attributes of these objects are looked up on some other object, which would escape being judged.
FORWARDERS: tuple[type, ...] = (types.GenericAlias, types.MethodType, vars(typing)["_BaseGenericAlias"])
_UNSAFE_BASES = (type, super, types.ModuleType, *FORWARDERS)
# A metaclass sees a class's members and annotations, and may evaluate them, so only these are run.
METACLASSES: set[type] = {
    type,
    abc.ABCMeta,
    StandInType,
    type(typing.Protocol),
    *(vars(typing)[name] for name in ("NamedTupleMeta", "_TypedDictMeta", "_AnyMeta")),
}


class _Metaclass(type):
    """The type of stand-ins that cannot be subclassed."""


def checked_class(real: Any, check: Callable[..., int]) -> type:
    """Return a stand-in that makes real instances, once `check` has priced the arguments."""

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        size = check(*args, **kwargs)
        return allocate(size, real, *args, **kwargs) if cls is stand_in else real.__new__(cls, *args, **kwargs)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        reserve(check(*args, **kwargs))
        real.__init__(self, *args, **kwargs)

    members = {"__new__": __new__, **({"__init__": __init__} if "__init__" in vars(real) else {})}
    stand_in: type = class_like(real, (real,), members)
    STAND_INS[real] = stand_in
    return stand_in


@functools.lru_cache(256)
def _inert(real: type) -> type:
    """A class to compare, name and test against, but not to call or subclass."""

    class Inert(_Metaclass):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, real)

        def __call__(cls, *args: Any, **keywords: Any) -> Any:
            raise refusal(real.__name__, "the source was given an instance of this class, but not the class")

    return Inert(real.__name__, (), {"__module__": real.__module__, "__qualname__": real.__qualname__})


def check_bases(bases: tuple[Any, ...], metaclass: Any = type) -> None:
    for base in bases:
        if not issubclass(type(base), type):
            raise TypeError("bases must be types")
        is_field = attribute_groups.class_name(base) == "dataclasses.Field"  # `dataclass` pastes its name into code.
        if is_field or issubclass(base, _UNSAFE_BASES) or isinstance(base, _Metaclass):
            raise refusal(base.__name__, "evaluated source may not subclass it")
    for each in (metaclass, *map(type, bases)):
        if not any(each is known for known in METACLASSES):
            raise refusal(getattr(each, "__name__", "metaclass"), "this metaclass is not known to be safe")


class _MeteredMember:
    """With `__next__ = int`, C would iterate for ever and never enter a function of the source's."""

    def __init__(self, member: Any) -> None:
        self._member = member

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        next(timed_turns())
        bind = getattr(type(self._member), "__get__", None)
        return bind(self._member, instance, owner) if bind else self._member


def as_member(name: str, value: Any) -> Any:
    """What a class of the source's holds for this value."""
    if name not in ("__next__", "__getitem__") or value is None:
        return value
    return value if type(value) is types.FunctionType and is_own(value) else _MeteredMember(value)


def _seal(members: dict[str, Any]) -> None:
    """Judge the members of a class that is about to be made."""
    for name in members.keys() & {"__class__", "__dict__"}:  # Guards and libraries believe what these say.
        raise refusal(name, "a class of the source's may not define it")
    if "__slots__" in members:
        slots = members["__slots__"]
        if type(slots) not in (str, tuple, list, dict):
            slots = members["__slots__"] = tuple(slots)
        for name in [slots] if type(slots) is str else slots:
            if type(name) is not str:
                raise TypeError("__slots__ items must be strings")
            if is_magic(name) and name not in ("__dict__", "__weakref__"):
                raise refusal(name, "it may not be a slot")
    for name in members.keys() & {"__next__", "__getitem__"}:
        members[name] = as_member(name, members[name])


class _Statement:
    """The metaclass that Python gets for one `class` statement. It sees the very bases and members that are used."""

    def __init__(self, metaclass: Any) -> None:
        self._metaclass = metaclass

    def __prepare__(self, name: str, bases: tuple[Any, ...], /, **keywords: Any) -> Any:
        check_bases(bases, self._metaclass)
        self._metaclass, members, _ = types.prepare_class(name, bases, {**keywords, "metaclass": self._metaclass})
        return members

    def __call__(self, name: str, bases: tuple[Any, ...], members: dict[str, Any], /, **keywords: Any) -> Any:
        _seal(members)
        return self._metaclass(name, bases, members, **keywords)


class ClassMaker:
    """The builtins `type` and `__build_class__` of one language."""

    def __init__(self, permissions: Permissions, modules: Modules) -> None:
        self._permissions, self._modules = permissions, modules
        self.type = self._metaclass(type)
        self.abstract = self._metaclass(abc.ABCMeta)

    def check_members(self, names: Iterable[Any]) -> None:
        for name in names:
            if type(name) is not str:
                raise TypeError("the names of a class's members must be strings")
            if is_magic(name):
                self._permissions.require("eval-magic", name)

    def visible(self, cls: type) -> Any:
        """The class as the source may hold it."""
        if issubclass(cls, type):
            return self.abstract if cls is abc.ABCMeta else self.type
        if cls in STAND_INS or is_own(cls) or not self._modules.has_allowlist(str(cls.__module__)):
            return STAND_INS.get(cls, cls)
        stand_in = self._modules.stand_ins_of(cls.__module__).get(cls.__name__)
        return stand_in if isinstance(stand_in, type) and cls not in REAL_CLASSES else cls

    def class_of_value(self, cls: Any) -> Any:
        """What `type(value)` gives. A file of the caller's must not bring along the class that opens any other."""
        cls = REAL_CLASSES.get(cls, cls)
        if is_own(cls) or issubclass(cls, (type, BaseException)) or cls in STAND_INS or attribute_groups.is_listed(cls):
            return self.visible(cls)
        module = sys.modules.get(cls.__module__.partition(".")[0])
        if module is builtins:
            reachable = cls.__name__ in vars(builtins)
        else:
            reachable = module is not None and self._modules.exposes(module, cls.__name__)
        if reachable:
            return self.visible(cls)
        frame = source_frame()
        if frame and any(cls is each for scope in (frame.f_globals, frame.f_builtins) for each in [*scope.values()]):
            return cls
        return _inert(cls)

    def build(self, body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
        chosen = keywords.pop("metaclass", self.type)
        statement = _Statement(type if chosen is self.type else abc.ABCMeta if chosen is self.abstract else chosen)
        return adopt(builtins.__build_class__(body, name, *bases, metaclass=statement, **keywords))

    def _metaclass(self, real: type) -> Any:
        maker = self

        class Meta(_Metaclass):
            def __instancecheck__(cls, instance: object) -> bool:
                return issubclass(type(instance), real)

            def __subclasscheck__(cls, subclass: type) -> bool:
                return subclass is cls or issubclass(subclass, real)

            def __getitem__(cls, item: Any) -> Any:
                return types.GenericAlias(cls, item)

            def __call__(cls, *args: Any, **keywords: Any) -> Any:
                if len(args) == 1 and not keywords:
                    return maker.class_of_value(type(args[0]))
                if len(args) != 3 or type(args[1]) is not tuple or not isinstance(args[2], dict):
                    raise TypeError("type() takes 1 argument, or a name, a tuple of bases and a dict")
                members = dict(args[2])
                maker.check_members(members)
                check_bases(args[1])
                _seal(members)
                return adopt(real(args[0], args[1], {ADOPTER: Adopter(), **members}, **keywords))

        return Meta(real.__name__, (), {"__module__": real.__module__})

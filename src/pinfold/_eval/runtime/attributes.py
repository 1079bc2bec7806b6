"""Every attribute that the source reads or writes, however it is spelled, is judged here.

The dot, `getattr`, format fields, `attrgetter` and the library's helpers all end in `Attributes.read` or
`Attributes.write`. A read has three steps:

1. Locate the class that defines the attribute, without running any of the source's code. The verdict belongs to that
   class, so a subclass of the source's own gains nothing.
2. Judge the name: what the source defined is open, and all else needs a rule or an attribute group.
3. Vet the value. A class that has a stand-in becomes the stand-in, a module must be open, frames and code are refused,
   and a method that can do unbounded work comes back bound to its guard from `budgets.methods`.

A write is allowed only on the source's own objects, which `ownership` tracks.

Judging is slow, so verdicts that hold for a whole class are kept: `direct` for methods of built-in classes, and the
shortcuts of `ownership` for the source's classes. Rewritten code tests these sets inline and then uses the plain dot.
"""

import enum
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    ModuleType,
    TracebackType,
    WrapperDescriptorType,
)
from typing import Any

from pinfold._eval.budgets import methods
from pinfold._eval.budgets.budget import allocate
from pinfold._eval.budgets.iterators import meter
from pinfold._eval.disguises import STAND_INS, StandInType, callable_like
from pinfold._eval.permissions import Permissions
from pinfold._eval.reports import refusal
from pinfold._eval.runtime import attribute_groups
from pinfold._eval.runtime.classes import FORWARDERS, ClassMaker, as_member
from pinfold._eval.runtime.formatting import format_fields, format_size, formatter_class
from pinfold._eval.runtime.modules import Modules
from pinfold._eval.runtime.ownership import INERT_BASES, SOURCE_MADE, is_own, is_own_class, judged, note_own_attribute
from pinfold._eval.runtime.records import fields_of
from pinfold._policy.language.eval_rules import ATTRIBUTE_GROUPS, SEALED, is_magic

_LABELS = frozenset(["__name__", "__qualname__", "__doc__", "__module__", "__class__"])
# These change their receiver or give out something mutable, so the receiver must be the source's own.
_OWN_RECEIVER = frozenset(
    "__init__ __post_init__ __init_subclass__ __setattr__ __delattr__ __annotations__ __slots__ __all__ __notes__ "
    "__defaults__ __kwdefaults__ add_note with_traceback".split()
)
# These reach into some other object, so the source must have written them.
_OWN_METHOD = frozenset("__get__ __set__ __delete__ __set_name__ __getattr__".split())
_NEVER_WRITTEN = frozenset(["__class__", "__dict__", "__new__"])
_PATTERN_DATA = frozenset("flags groupindex groups pattern".split())
_UNBOUND = (FunctionType, MethodDescriptorType, WrapperDescriptorType)
_INTERNALS = (FrameType, CodeType, TracebackType, CellType)
_MAX_FIELDS = 1024


def exact_name(name: object) -> str:
    """A subclass of `str` could show one name to the check and another to Python."""
    if not issubclass(type(name), str):
        raise TypeError(f"attribute name must be string, not '{type(name).__name__}'")
    return str.__str__(name)


def _instance_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _locate(value: Any, name: str) -> tuple[Any, type | None]:
    """Return the object that the attribute belongs to, and the class that defines it, if one does.

    None of the source's code runs here, so the answer holds for a read that follows at once.
    """
    kind = type(value)
    classes = kind.__mro__
    if kind is super:
        start, end, value = value.__thisclass__, value.__self_class__, value.__self__
        if value is None or not is_own_class(start):
            raise refusal("super", "it may only skip a class of the source's own")
        classes = end.__mro__[end.__mro__.index(start) + 1 :]
    elif issubclass(kind, type):
        classes = value.__mro__ + classes
    owner = next((cls for cls in classes if name in vars(cls)), None)
    if owner and kind is not super and not issubclass(kind, type) and (entries := _instance_dict(value)):
        if set(map(type, entries)) == {str} and name in entries:
            if not any("__set__" in vars(cls) for cls in type(vars(owner)[name]).__mro__):
                return value, None  # The instance's own entry comes first.
    return value, owner


def _is_hidden(owner: type | None, name: str) -> bool:
    """A stand-in keeps the real thing in a private slot."""
    return name[:1] == "_" and type(owner) is StandInType and not is_magic(name) and not is_own_class(owner)


def _is_plainly_pythons(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    forwards = package == "weakref" or "__getattr__" in vars(cls)
    return type(cls) is StandInType or (package in sys.stdlib_module_names and not forwards)


def _has_key(value: Any, name: str) -> bool:
    kind = type(value)
    return (
        (kind is dict or (not is_own_class(kind) and issubclass(kind, Mapping))) and name in value and name[:2] != "__"
    )


class Attributes:
    def __init__(self, permissions: Permissions, modules: Modules) -> None:
        self.permissions, self._modules = permissions, modules
        self.classes = ClassMaker(permissions, modules)
        self._allowed = permissions.rules.allowed["eval-attribute"]
        self._denied_groups = ATTRIBUTE_GROUPS & permissions.rules.denied["eval-attribute"].keys()
        self.reads_keys = "dict-keys" in self._allowed - self._denied_groups
        self._reads_fields = "record-fields" in self._allowed - self._denied_groups
        self._fields: set[tuple[type, str]] = set()  # The fields of records that have been found open.
        self.formatter = formatter_class(self.read)
        self._guards: dict[tuple[str, str], methods.Guard] = {
            **methods.GUARDS,
            ("builtins.str", "format"): self._format,
            ("builtins.str", "format_map"): lambda _, text, names, /: format_fields(self.formatter, text, (), names),
        }
        # For each method of the builtin classes, those that need no further judging, and those that need a guard.
        self.direct: dict[str, set[type]] = {}
        self._guarded: dict[tuple[type, str], methods.Guard] = {}
        for cls in attribute_groups.BUILTIN_CLASSES:
            for name in dir(cls):
                if name[0] != "_":
                    self._remember(cls, name)
        guarded = {name for _, name in self._guarded}
        self.inlined = frozenset(name for name, classes in self.direct.items() if classes and name not in guarded)

    def _remember(self, cls: type, name: str) -> None:
        direct = self.direct.setdefault(name, set())
        owner = next(each for each in cls.__mro__ if name in vars(each))
        groups = attribute_groups.groups_of(owner, name)
        denial = self.permissions.rules.deny("eval-attribute", name, implied=bool(groups & self._allowed))
        if not denial and not groups & self._denied_groups:
            if guard := self._guards.get((attribute_groups.class_name(owner), name)):
                self._guarded[cls, name] = guard
            else:
                direct.add(cls)

    def _format(self, method: Any, template: str, /, *args: Any, **kwargs: Any) -> Any:
        size = format_size(template, (*args, *kwargs.values()))
        if size is None:
            return format_fields(self.formatter, template, args, kwargs)
        return allocate(size, method, *args, **kwargs)

    def may_open(self, attribute: str) -> bool:
        """Whether some object could have this attribute open without a rule that names it."""
        if self._has_open_ended_names:
            return attribute not in SEALED
        classes = [cls for cls in attribute_groups.BUILTIN_CLASSES if hasattr(cls, attribute)]
        return any(attribute_groups.groups_of(cls, attribute) & self._allowed for cls in classes)

    @property
    def _has_open_ended_names(self) -> bool:
        groups = ("library-methods", "date-methods", "read-only-methods", "record-fields", "dict-keys")
        return not self._allowed.isdisjoint(groups) or self.permissions.rules.deny("eval-syntax", "ClassDef") is None

    # Reading

    def read(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in self.direct.get(name, ()):
            return getattr(value, name)
        if guard := self._guarded.get((kind, name)):
            return callable_like(method := getattr(value, name), guard, method, value)
        if issubclass(kind, ModuleType) and not (name[:2] == "__" and is_magic(name)):
            return self._modules.read(value, name, self.vet)
        if (value if issubclass(kind, type) else kind, name) in judged:
            found = getattr(value, name)
            if type(found) not in _UNBOUND or is_own(found):
                return self.vet(found)
        if (kind, name) in self._fields:
            return self.vet(getattr(value, name))
        if self.reads_keys and _has_key(value, name) and not hasattr(kind, name):
            return self.read_key(value, name)
        receiver, owner = self._judge(value, name)
        if name == "__dict__":
            return self.variables(receiver)
        if name == "__new__" and owner in STAND_INS:  # A real instance must not lead around its class's stand-in.
            return STAND_INS[owner].__new__
        if name == "__class_getitem__" and not issubclass(type(receiver), type):
            raise refusal(name, "through an instance it would give the class")
        if is_own(receiver) and _locate(value, name)[1] is not owner:  # Judging can run the source's hooks.
            raise refusal(name, "it changed while it was being read")
        found = getattr(value, name)
        if name == "__class__" and issubclass(type(found), type):
            return self.classes.class_of_value(found)
        if name == "__annotations__":
            self._require_own(receiver, name)
            return dict(found)  # `dataclass` pastes its keys into code, so they must not change once checked.
        if name in _OWN_RECEIVER and not (type(found) in _UNBOUND and issubclass(type(receiver), type)):
            self._require_own(receiver, name)
        if name in self._fields_of(receiver) and not issubclass(kind, type) and len(self._fields) < _MAX_FIELDS:
            self._fields.add((kind, name))
        if owner is None or is_own(found):
            return self.vet(found)
        guard = None if is_own_class(owner) else self._guard_of(owner, name)
        static = isinstance(vars(owner)[name], staticmethod)
        if type(found) in _UNBOUND and issubclass(type(receiver), type) and not static:
            return self._unbound(found, owner, name, guard)
        if guard:
            return callable_like(found, guard, found, receiver)
        if attribute_groups.is_plain_member(kind, owner, name) and not is_own_class(kind):
            self.direct.setdefault(name, set()).add(kind)
        return self.vet(found)

    def read_key(self, value: Any, name: str) -> Any:
        """Under `dict-keys`. Where nothing is called a key comes first, so that `order.items` is not the method."""
        if not _has_key(value, name):
            return self.read(value, name)
        self.permissions.require("eval-attribute", name, implied=True)
        return self.vet(value[name])

    def _is_implied(self, receiver: Any, owner: type | None, name: str) -> bool:
        """Whether the attribute is open without a rule that names it."""
        kind = type(receiver)
        if is_own(receiver) if owner is None else is_own_class(owner):
            return True
        if name[:1] != "_" and any(owner in cls.__mro__ for cls in SOURCE_MADE.intersection(kind.__mro__)):
            return True
        definer = owner or (receiver if issubclass(kind, type) else kind)
        return bool(attribute_groups.groups_of(definer, name) & self._allowed) or name in self._fields_of(receiver)

    def _fields_of(self, value: Any) -> frozenset[str]:
        return fields_of(value) if self._reads_fields and not is_own(value) else frozenset()

    def _require_open(self, receiver: Any, owner: type | None, name: str) -> None:
        for group in self._denied_groups and self._denied_groups & attribute_groups.groups_of(owner or object, name):
            self.permissions.require("eval-attribute", group)
        self.permissions.require("eval-attribute", name, implied=self._is_implied(receiver, owner, name))

    def _raise_if_missing(self, value: Any, name: str) -> None:
        """Which attributes Python's own objects have is no secret. Those of the caller's classes are not told."""
        classes = value.__mro__ if issubclass(type(value), type) else type(value).__mro__
        if self._fields_of(value) or all(_is_plainly_pythons(cls) for cls in classes):
            getattr(value, name)

    def _judge(self, value: Any, name: str) -> tuple[Any, type | None]:
        receiver, owner = _locate(value, name)
        kind, own = type(receiver), is_own(receiver)
        if attribute_groups.is_sealed(owner or kind, name) or (issubclass(kind, FORWARDERS) and name not in _LABELS):
            raise refusal(name, f"no rule opens this attribute of {kind.__name__!r} objects")
        # `functools.wraps` copies every attribute of what it wraps.
        if not own and name not in _LABELS and {name, "__wrapped__"} <= _instance_dict(receiver).keys():
            raise refusal(name, "it was copied from a wrapped object")
        own_attribute = own if owner is None else is_own_class(owner)
        if owner is None and not own and name not in _instance_dict(receiver):
            self._raise_if_missing(receiver, name)
        if _is_hidden(owner, name):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        if is_magic(name):
            self.permissions.require("eval-magic", name)
            if name in _OWN_METHOD and not own_attribute and not (own and kind is FunctionType):
                raise refusal(name, "it may only be used where the source has defined it")
        else:
            self._require_open(receiver, owner, name)
            if own_attribute and own and kind is not FunctionType:
                note_own_attribute(receiver, name)
        return receiver, owner

    def _guard_of(self, owner: type, name: str) -> methods.Guard | None:
        if name in ("__setattr__", "__delattr__"):
            return self._guard_write
        if attribute_groups.class_name(owner) == "re.Pattern":
            return (
                self._pattern_guard(name)
                if owner is re.Pattern and name[0] != "_" and name not in _PATTERN_DATA
                else None
            )
        return self._guards.get((attribute_groups.class_name(owner), name))

    def _pattern_guard(self, name: str) -> methods.Guard:
        """Sends the methods of a pattern that the caller compiled to the engine that can be stopped."""
        stoppable = self._modules.stand_ins_of("re")["compile"]
        return lambda _, pattern, /, *args, **kwargs: getattr(stoppable(pattern), name)(*args, **kwargs)

    def _guard_write(self, method: Any, receiver: Any, name: object, /, *args: Any) -> Any:
        name = exact_name(name)
        self.check_write(receiver, name)
        return method(name, *args)

    def _unbound(self, function: Any, owner: type, name: str, guard: methods.Guard | None) -> Callable[..., Any]:
        """A method taken from its class would work on any object that has the right attributes."""

        def method(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
            if owner not in type(receiver).__mro__:
                kind = type(receiver).__name__
                raise TypeError(
                    f"descriptor {name!r} for {owner.__name__!r} objects doesn't apply to a {kind!r} object"
                )
            if name in _OWN_RECEIVER:
                self._require_own(receiver, name)
            if guard:
                return guard(functools.partial(function, receiver), receiver, *args, **kwargs)
            return function(receiver, *args, **kwargs)

        if guard is None and name not in _OWN_RECEIVER and type(function) is not FunctionType:
            return function  # type: ignore[no-any-return]  # C checks the receiver's type itself.
        return callable_like(function, method)  # type: ignore[no-any-return]

    def _require_own(self, receiver: Any, name: str) -> None:
        fresh_error = name in ("add_note", "with_traceback", "__notes__") and isinstance(receiver, BaseException)
        if not is_own(receiver) and not fresh_error:
            raise refusal(name, "it could change an object that the source did not define")

    def vet(self, value: Any) -> Any:
        """Judge a value that was reached through an attribute."""
        kind = type(value)
        if issubclass(kind, type):
            return self.classes.visible(value)
        if issubclass(kind, ModuleType):
            self._modules.require_reachable(value)
        elif issubclass(kind, _INTERNALS):
            raise refusal(kind.__name__, "it is one of the interpreter's internals, which no rule opens")
        elif kind is MappingProxyType:  # `proxy == other` hands the dictionary behind it to `other.__eq__`.
            return MappingProxyType(dict(value))
        return meter(value) if kind is range else value

    def is_readable(self, value: Any, name: str) -> bool:
        """For listings, which leave out what is closed and report nothing."""
        if type(name) is not str or is_magic(name):
            return False
        if issubclass(type(value), ModuleType):
            return self._modules.exposes(value, name)
        receiver, owner = _locate(value, name)
        if _is_hidden(owner, name) or self._denied_groups & attribute_groups.groups_of(owner or object, name):
            return False
        implied = self._is_implied(receiver, owner, name)
        learnable = self.permissions.learning and not self.permissions.rules.forbidding("eval-attribute", name)
        return learnable or self.permissions.rules.deny("eval-attribute", name, implied=implied) is None

    def variables(self, value: Any) -> dict[str, Any]:
        """`vars(value)`: the real dictionary of a plain instance of the source's, else a copy of what is open."""
        classes = type(value).__mro__
        plain = all(is_own_class(cls) or cls in INERT_BASES or cls.__module__ == "builtins" for cls in classes)
        if plain and is_own_class(classes[0]) and not self.permissions.rules.denied["eval-attribute"]:
            return _instance_dict(value)
        return {name: self.read(value, name) for name in list(vars(value)) if self.is_readable(value, name)}

    def check_pattern(self, value: Any, name: str) -> None:
        """A class pattern reads the attribute itself, so nothing may need to stand in for it."""
        if not issubclass(type(value), (type, ModuleType, super)) and not is_magic(name):
            owner = self._judge(value, name)[1]
            if owner is None or is_own_class(owner):
                # An earlier part of the pattern could remove it, and so uncover what it shadows.
                owner = next((cls for cls in type(value).__mro__ if name in vars(cls) and not is_own_class(cls)), None)
                if owner is None:
                    return
                self._require_open(value, owner, name)
            found = getattr(value, name, None) if attribute_groups.is_listed(owner) else None
            if not (name in _OWN_RECEIVER or self._guard_of(owner, name)) and self.vet(found) is found:
                return
        raise refusal(name, "a class pattern cannot read this attribute; use a guard with the dot")

    # Writing

    def check_write(self, value: Any, name: str) -> None:
        kind = type(value)
        if name == "default_factory" and issubclass(kind, defaultdict) and _locate(value, name)[1] is defaultdict:
            self._judge(value, name)  # Whoever may call its methods may change it.
            return
        if not is_own(value):
            raise refusal(
                name, f"attributes of {kind.__name__!r} objects that the source did not define cannot be written"
            )
        if name in _NEVER_WRITTEN or (issubclass(kind, enum.EnumType) and name[:1] == "_"):
            raise refusal(name, "it cannot be written")
        if is_magic(name):
            self.permissions.require("eval-magic", name)
        elif issubclass(kind, type):
            self.permissions.require("eval-attribute", name, implied=True)
        else:
            owner = _locate(value, name)[1]
            if owner and not is_own_class(owner) and hasattr(type(vars(owner)[name]), "__set__"):
                self._judge(value, name)  # A foreign base acts on what is written.
            self.permissions.require("eval-attribute", name, implied=True)
            if is_own_class(kind):
                note_own_attribute(value, name)

    def write(self, value: Any, name: object, new: Any, /) -> None:
        name = exact_name(name)
        self.check_write(value, name)
        setattr(value, name, as_member(name, new) if issubclass(type(value), type) else new)

    def delete(self, value: Any, name: object, /) -> None:
        name = exact_name(name)
        self.check_write(value, name)
        delattr(value, name)

"""`enum`, with a metaclass that judges each new enumeration before `Enum` sets attributes on its members."""

import enum
import functools
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.classes import METACLASSES, check_bases
from pinfold._eval.runtime.ownership import adopt, is_own
from pinfold._policy.language.eval_rules import is_magic


def _is_library_new(member: Any) -> bool:
    function = member.__func__ if type(member) is staticmethod else member
    if type(function) is FunctionType:
        return function.__code__.co_name == "__new__" and not is_own(function)
    return type(function) is BuiltinFunctionType and function.__name__ == "__new__"


class _EnumType(enum.EnumType):
    def __new__(cls, name: str, bases: tuple[type, ...], members: Any, **options: Any) -> Any:
        check_bases(bases)
        for namespace in (members, *(vars(each) for base in bases for each in base.__mro__)):
            # Enum sets attributes on whatever `__new__` returns.
            if not _is_library_new(namespace.get("__new__", object.__new__)) or "__new_member__" in members:
                raise refusal("__new__", "an enumeration of the source's may not define it; use __init__")
        return super().__new__(cls, name, bases, members, **options)

    def __call__(cls, value: Any, *args: Any, **options: Any) -> Any:
        if cls._member_map_ or not (args or "names" in options):
            return super().__call__(value, *args, **options)
        names = args[0] if args else options.pop("names")
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        items = list(names.items() if isinstance(names, Mapping) else names)
        items = [item if isinstance(item, str) else tuple(item) for item in items]
        for item in items:
            name = item if isinstance(item, str) else item[0]
            if type(name) is not str or is_magic(name) or name[:1] == "_":
                raise refusal(str(name), "it is not a plain member name")
        return adopt(super().__call__(value, items, **{"module": "__main__", **options}))


METACLASSES.add(_EnumType)


@functools.cache
def _enums() -> dict[str, Any]:
    def derive(name: str, *stand_ins: type) -> Any:
        bases = (*stand_ins, getattr(enum, name))
        members = enum.EnumType.__prepare__(name, bases)
        members["__module__"] = "enum"
        return enum.EnumType.__new__(_EnumType, name, bases, members)

    plain = derive("Enum")
    flag = derive("Flag", plain)
    return {
        "Enum": plain,
        "Flag": flag,
        "IntEnum": derive("IntEnum", plain),
        "StrEnum": derive("StrEnum", plain),
        "IntFlag": derive("IntFlag", flag),
    }


def enum_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return _enums()

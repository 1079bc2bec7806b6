"""The fields that a class of the caller's declares, which the group `record-fields` opens.

Each test rests on something that only the library in question sets, so a class of the source's cannot pass for one.
"""

import collections
import enum
import sys
from collections.abc import Iterable
from typing import Any

_TUPLE_FIELD = type(vars(collections.namedtuple("Sample", "field"))["field"])


def _declared(cls: Any) -> Iterable[str]:
    if issubclass(cls, enum.Enum):
        return "name", "value"
    if issubclass(cls, tuple):
        members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        return [name for name, value in members.items() if type(value) is _TUPLE_FIELD]
    if any("__dataclass_fields__" in vars(base) for base in cls.__mro__):
        import dataclasses

        return [field.name for field in dataclasses.fields(cls)]
    for module, table in (("pydantic", "model_fields"), ("pydantic", "__fields__"), ("pydantic.v1", "__fields__")):
        model = getattr(sys.modules.get(f"{module}.main"), "BaseModel", None)
        if model in cls.__mro__ and hasattr(cls, table):
            return list(getattr(cls, table))
    return ()


def fields_of(value: object) -> frozenset[str]:
    """Those of a record, or the members of an enumeration. A name that begins with an underscore stays private."""
    kind = type(value)
    names = value.__members__ if issubclass(kind, enum.EnumType) else _declared(kind)  # type: ignore[attr-defined]
    return frozenset(name for name in names if name[:1] != "_")

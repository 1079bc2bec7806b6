"""`dataclasses`, which pastes the names of fields into code that it runs, and reads attributes for its caller."""

import functools
import importlib.util
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any
from unicodedata import normalize

from pinfold._eval.budgets.budget import current
from pinfold._eval.disguises import callable_like
from pinfold._eval.library.copies import guarded_copy_module
from pinfold._eval.library.objects import MAX_FIELDS
from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.ownership import adopt, is_own, is_own_class, require_own


def _check_field(cls: type, name: Any) -> None:
    """Each name is pasted into generated code, and read from the class."""
    if type(name) is not str or not name.isidentifier() or name != normalize("NFKC", name) or name.startswith("__"):
        raise refusal(str(name), "it is not a plain field name")
    definer = next((base for base in cls.__mro__ + type(cls).__mro__ if name in vars(base)), cls)
    if not is_own_class(definer):
        raise refusal(name, "a field may not take its default from a class that the source did not define")


@functools.cache
def _private_dataclass() -> Any:
    """`dataclass`, with the two steps replaced in which it would evaluate text that a class can supply."""
    import dataclasses
    import inspect

    def signature(cls: type, **options: Any) -> object:
        init = vars(cls).get("__init__")
        is_generated = type(init) is FunctionType and init.__code__.co_filename == "<string>" and not vars(init)
        return inspect.signature(MethodType(init, cls), **options) if init and is_generated else ""

    class Docstring:  # From 3.15 a dataclass's docstring is made when it is read.
        def __get__(self, instance: object, cls: type) -> str:
            forward = importlib.import_module("annotationlib").Format.FORWARDREF
            return cls.__name__ + str(signature(cls, annotation_format=forward)).replace(" -> None", "")

    def get_field(cls: type, name: Any, *details: Any) -> Any:
        _check_field(cls, name)  # Only now: the source's hooks can change the annotations until the last moment.
        return vars(dataclasses)["_get_field"](cls, name, *details)

    namespace = vars(dataclasses) | {"inspect": SimpleNamespace(**vars(inspect) | {"signature": signature})}
    namespace.update(_get_field=get_field, _auto_docstring=Docstring())
    for name in ("dataclass", "_process_class"):
        real = namespace[name]
        namespace[name] = FunctionType(real.__code__, namespace, name, real.__defaults__)
        namespace[name].__kwdefaults__ = real.__kwdefaults__
    return namespace["dataclass"]


def dataclasses_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import copy
    import dataclasses
    import inspect

    read, process = attributes.read, _private_dataclass()

    def dataclass(cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return callable_like(dataclasses.dataclass(**options), lambda cls: dataclass(cls, **options))
        require_own(cls, "dataclass")
        if len(annotations_of(cls)) > MAX_FIELDS:
            raise ValueError(f"a dataclass may have at most {MAX_FIELDS} fields")
        return adopt(process(cls, **options))

    def annotations_of(cls: type) -> dict[str, Any]:
        try:
            return dict(inspect.get_annotations(cls))
        except NameError:  # From 3.14, a class may name itself in its annotations.
            module = importlib.import_module("annotationlib")
            return dict(module.get_annotations(cls, format=module.Format.FORWARDREF))

    def convert(value: Any, make: Callable[[list[tuple[str, Any]]], Any]) -> Any:
        current().check()
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return make([(each.name, convert(read(value, each.name), make)) for each in dataclasses.fields(value)])
        if type(value) in (list, tuple):
            return type(value)([convert(each, make) for each in value])
        if isinstance(value, dict):
            return {convert(key, make): convert(each, make) for key, each in value.items()}
        return guarded_copy_module().deepcopy(value)

    def fields(value: Any) -> Any:
        found = dataclasses.fields(value)
        if not is_own(value):
            for each in found:
                attributes.permissions.require("eval-attribute", each.name)
        return tuple(map(copy.copy, found))  # `dataclass` renames a field that it is given as a default.

    def asdict(obj: Any, *, dict_factory: Any = dict) -> Any:
        fields(obj)
        return convert(obj, dict_factory)

    def astuple(obj: Any, *, tuple_factory: Any = tuple) -> Any:
        fields(obj)
        return convert(obj, lambda pairs: tuple_factory([value for _, value in pairs]))

    def replace(obj: Any, /, **changes: Any) -> Any:
        require_own(obj, "dataclasses.replace")
        return dataclasses.replace(obj, **changes)

    return {"dataclass": dataclass, "fields": fields, "asdict": asdict, "astuple": astuple, "replace": replace}

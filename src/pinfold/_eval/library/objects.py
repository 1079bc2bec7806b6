"""Stand-ins for helpers that read, copy or write attributes for their caller."""

import abc
import collections
import enum
import functools
import importlib.util
import typing
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any
from unicodedata import normalize

from pinfold._eval.budgets.budget import current
from pinfold._eval.budgets.iterators import timed_loop
from pinfold._eval.budgets.text_sizes import shown
from pinfold._eval.disguises import callable_like
from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.classes import METACLASSES, check_bases
from pinfold._eval.runtime.ownership import adopt, is_own, is_own_class
from pinfold._policy.language.eval_rules import is_magic

_MAX_FIELDS = 1000  # Each field becomes generated code.


def _require_own(value: Any, helper: str) -> None:
    if not is_own(value):
        raise refusal(helper, "it may only be applied to a class, an instance or a function of the source's own")


def _for_own(decorator: Any) -> Callable[[Any], Any]:
    """For a decorator that sets attributes on its argument."""

    def guarded(value: Any, /) -> Any:
        if type(value) not in (staticmethod, classmethod):  # Marking one of these changes nothing that is shared.
            _require_own(value, decorator.__name__)
        return decorator(value)

    return guarded


def abc_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return {"ABCMeta": attributes.classes.abstract, "abstractmethod": _for_own(abc.abstractmethod)}


def typing_stand_ins(attributes: Attributes) -> dict[str, Any]:
    markers = [name for name in ("final", "override", "runtime_checkable") if hasattr(typing, name)]

    def named_tuple(*args: Any, **kwargs: Any) -> Any:
        return adopt(vars(typing)["NamedTuple"](*args, **kwargs))

    vars(named_tuple)["__mro_entries__"] = lambda bases: vars(typing)["NamedTuple"].__mro_entries__(
        tuple(typing.NamedTuple if base is named_tuple else base for base in bases)
    )

    def vetted(value: Any) -> Any:
        """An alias holds real classes, such as `type`. A `Callable` has a list of them."""
        return [*map(attributes.vet, value)] if type(value) is list else attributes.vet(value)

    return {
        **{name: _for_own(getattr(typing, name)) for name in markers},
        "assert_never": lambda arg, /: typing.assert_never(shown(arg)),
        "get_args": lambda tp: tuple(map(vetted, typing.get_args(tp))),
        "get_origin": lambda tp: vetted(typing.get_origin(tp)),
        "NamedTuple": named_tuple,
        "overload": lambda function, /: function,  # The real one keeps every function in a table of the host's.
    }


def collections_stand_ins(attributes: Attributes) -> dict[str, Any]:
    def namedtuple(typename: str, field_names: Any, **options: Any) -> Any:
        names = field_names.replace(",", " ").split() if isinstance(field_names, str) else list(field_names)
        if len(names) > _MAX_FIELDS:
            raise ValueError(f"a named tuple may have at most {_MAX_FIELDS} fields")
        names = [str.__str__(str(name)) for name in names]
        return adopt(collections.namedtuple(str.__str__(str(typename)), names, **{"module": "__main__", **options}))

    return {"namedtuple": namedtuple}


def functools_stand_ins(attributes: Attributes) -> dict[str, Any]:
    def update_wrapper(wrapper: Any, wrapped: Any, assigned: Any = None, updated: Any = None) -> Any:
        _require_own(wrapper, "functools.wraps")
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if (assigned is None or name in assigned) and isinstance(label := getattr(wrapped, name, None), str):
                setattr(wrapper, name, label)
        for name in assigned or ():
            if name not in functools.WRAPPER_ASSIGNMENTS:
                attributes.write(wrapper, name, attributes.read(wrapped, str.__str__(name)))
        if type(wrapped) is FunctionType and is_own(wrapped) and (updated is None or "__dict__" in updated):
            for name, value in attributes.variables(wrapped).items():
                attributes.write(wrapper, name, value)
            if type(wrapper) is FunctionType:
                vars(wrapper)["__wrapped__"] = wrapped  # For the caller's `inspect.signature`.
        return wrapper

    def wraps(wrapped: Any, assigned: Any = None, updated: Any = None) -> Callable[[Any], Any]:
        return lambda wrapper: update_wrapper(wrapper, wrapped, assigned, updated)

    def reduce(function: Any, iterable: Any, /, *args: Any, **kwargs: Any) -> Any:
        return functools.reduce(function, timed_loop(iterable), *args, **kwargs)

    return {
        "update_wrapper": update_wrapper,
        "wraps": wraps,
        "reduce": reduce,
        "total_ordering": _for_own(functools.total_ordering),
    }


@functools.cache
def _private_copy_module() -> Any:
    """`copy` writes the state onto whatever a `__new__` returns, which could be an object of the caller's."""
    spec: Any = importlib.util.find_spec("copy")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    reconstruct = module._reconstruct

    def checked(original: Any, memo: Any, make: Any, *parts: Any) -> Any:
        def make_same_kind(*args: Any) -> Any:
            current().check()
            made = make(*args)
            if type(made) is not type(original) and any(part is not None for part in parts[1:]):
                if not is_own_class(type(made)):
                    raise refusal("copy", "copying an object gave one of some other class")
            return made

        return reconstruct(original, memo, make_same_kind, *parts)

    def find_hook(value: Any, name: str, *default: Any) -> Any:
        # The memo holds the private state of everything copied so far, and any hook may lead to the source.
        hook = getattr(value, name, *default)
        return (lambda memo: hook({})) if hook and name == "__deepcopy__" else hook

    def set_slot(value: Any, name: str, new: Any) -> None:
        if type(name) is not str or is_magic(name):
            raise refusal("copy", "the state of an object names a special attribute")
        setattr(value, name, new)

    vars(module).update(_reconstruct=checked, getattr=find_hook, setattr=set_slot)
    return module


def copy_stand_ins(attributes: Attributes) -> dict[str, Any]:
    module = _private_copy_module()

    def deepcopy(x: Any, memo: Any = None) -> Any:
        # A memo of the source's could swap the private parts of what is copied.
        return module.deepcopy(x)

    return {"copy": module.copy, "deepcopy": deepcopy, "Error": module.Error}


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
        _require_own(cls, "dataclass")
        if len(_annotations(cls)) > _MAX_FIELDS:
            raise ValueError(f"a dataclass may have at most {_MAX_FIELDS} fields")
        return adopt(process(cls, **options))

    def _annotations(cls: type) -> dict[str, Any]:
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
        return _private_copy_module().deepcopy(value)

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
        _require_own(obj, "dataclasses.replace")
        return dataclasses.replace(obj, **changes)

    return {"dataclass": dataclass, "fields": fields, "asdict": asdict, "astuple": astuple, "replace": replace}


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

"""Replacing the few functions that raise no audit event, unnoticed and for good.

`replace` puts a `Disguise` in the place of a function, in its module and in the module that re-exports it. The disguise
calls our replacement, and has the original's name, signature, pickling and `repr`.

A patch must also reach a module that is imported later, reloaded, or made a second time, and it must not depend on
`sys.meta_path`, which programs edit. So `on_load` registers it by the module's name, and we stand in for the one
function through which importlib creates and runs every module.
"""

import sys
from _thread import get_ident

from pinfold._python.hook import hide_frames, on

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, TypeVar

    Function = Callable[..., Any]
    AnyFunction = TypeVar("AnyFunction", bound=Function)

# Modules that copy a C module's functions, and may have been loaded before the guards.
_FACADES = {
    "_ctypes": "ctypes",
    "_pickle": "pickle",
    "_posixsubprocess": "subprocess",
    "_signal": "signal",
    "_socket": "socket",
    "_thread": "threading",
    "posix": "os",
}
_SUPPORT_SETS = ("supports_dir_fd", "supports_effective_ids", "supports_fd", "supports_follow_symlinks")
_NEEDED_AT_EXIT = "_io _socket _thread builtins errno fcntl marshal os pinfold stat sys time".split()
_MODULE = type(sys)
_EXTERNAL = sys.modules["_frozen_importlib_external"]

_patches: "dict[str, list[Callable[[ModuleType], object]]]" = {}
retried: dict[str, list[str]] = {}  # By module, the functions that are called again after EINTR.
_kept_for_exit: "dict[str, ModuleType]" = {}
_keywords_by_thread: "dict[int, dict[str, object]]" = {}


class Disguise:
    """Calls a replacement, and answers every other question as the original would. It never binds as a method."""

    __slots__ = ("__call__", "__weakref__", "_original")

    def __init__(self, original: "Function", replacement: "Function") -> None:
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "__call__", replacement)

    def __getattribute__(self, name: str) -> object:
        if name in ("__call__", "__reduce__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        return getattr(_original_of(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_original_of(self), name, value)

    def __repr__(self) -> str:
        return repr(_original_of(self))

    def __reduce_ex__(self, protocol: object = None) -> str:
        return str(_original_of(self).__name__)

    __reduce__ = __reduce_ex__


_original_of: "Callable[[Disguise], Function]" = vars(Disguise)["_original"].__get__


def checked(original: "Function", check: "Callable[..., object]") -> "Function":
    """A replacement that calls `check` with the same arguments first."""

    def replacement(*args: object, **kwargs: object) -> object:
        try:
            check(*args, **kwargs)
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return replacement


def around(original: "Function", body: "Function") -> "Function":
    """A replacement that calls `body(original, ...)`."""

    def replacement(*args: object, **kwargs: object) -> object:
        try:
            return body(original, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return replacement


def retrying(original: "Function") -> "Function":
    """A replacement that calls the function again if a signal has interrupted it. The signal's handler runs between."""

    def replacement(*args: object, **kwargs: object) -> object:
        try:
            while True:
                try:
                    return original(*args, **kwargs)
                except InterruptedError:
                    continue
        except BaseException as error:
            hide_frames(error)
            raise

    replacement.__name__ = original.__name__
    return replacement


def add_retries(module: "ModuleType") -> None:
    for name in retried[module.__name__]:
        replace(module, name, lambda inner: inner)


def noting_keywords(original: "Function", implied: "dict[str, object]") -> "Function":
    """A replacement for a function whose audit event leaves out its keyword arguments. `keywords` then has them."""

    def replacement(*args: object, **kwargs: object) -> object:
        try:
            if not (kwargs or implied or _keywords_by_thread):
                return original(*args)
            thread = get_ident()
            outer = _keywords_by_thread.get(thread)  # A signal handler or a `__fspath__` may run inside another call.
            _keywords_by_thread[thread] = kwargs | implied
            try:
                return original(*args, **kwargs)
            finally:
                if outer is None:
                    del _keywords_by_thread[thread]
                else:
                    _keywords_by_thread[thread] = outer
        except BaseException as error:
            hide_frames(error)
            raise

    return replacement


def keywords() -> "dict[str, object]":
    return _keywords_by_thread.get(get_ident(), {})


def replace(module: "ModuleType", name: str, make: "Callable[..., Function]", *details: object) -> None:
    """Put `make(original, *details)` in the place of a function, if this module has it and it is not yet replaced."""
    original = vars(module).get(name)
    if original is None or type(original) is Disguise:
        return
    inner = retrying(original) if name in retried.get(module.__name__, ()) else original
    wrapper = vars(module)[name] = Disguise(original, make(inner, *details))
    facade = getattr(sys.modules.get(_FACADES.get(module.__name__, "")), "__dict__", {})
    for alias in (name, "_" + name):
        if facade.get(alias) is original:
            facade[alias] = wrapper
    if module.__name__ == "posix":
        for key in _SUPPORT_SETS:
            if original in facade.get(key, ()):
                facade[key].remove(original)
                facade[key].add(wrapper)


def on_load(name: str, patch: "Callable[[ModuleType], object]") -> None:
    """Patch a module now if it is loaded, and whenever it is loaded again. `patch` may see one module many times."""
    _patches.setdefault(name, []).append(patch)
    if name in sys.modules:
        patch(sys.modules[name])


def patch_again(module: object) -> None:
    if isinstance(module, _MODULE):
        for patch in _patches.get(vars(module).get("__name__", ""), ()):
            patch(module)


def as_import_machinery(function: "AnyFunction") -> "AnyFunction":
    """Mark a function so that tracebacks, `warnings` and `logging` skip its frame, as they skip importlib's."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


@as_import_machinery
def _call_with_frames_removed(function: "Function", /, *args: "Any", **kwargs: object) -> object:
    """Stands in for the function through which importlib creates and runs modules. Tracebacks go by its name."""
    result = function(*args, **kwargs)
    subject = args[-1] if args else None
    if type(subject) is dict:  # exec(code, namespace)
        subject = sys.modules.get(subject.get("__name__", ""))
    patch_again(subject if isinstance(subject, _MODULE) else result)
    return result


def _create_builtin(original: "Function", spec: object) -> object:
    module = original(spec)
    patch_again(module)
    return module


def _find_own_module(arguments: "tuple[Any, ...]") -> None:
    """Guards load parts of Pinfold late, which must work with `sys.meta_path` emptied, by the program or at exit."""
    if arguments[0].partition(".")[0] == "pinfold" and _EXTERNAL.PathFinder not in (sys.meta_path or ()):
        if sys.meta_path is None:  # `__del__` methods still run after the interpreter has dropped all modules.
            sys.modules.update(_kept_for_exit)
        _own_module(arguments[0])


def _own_module(name: str) -> "ModuleType | None":
    parent_name, _, child = name.rpartition(".")
    if sys.modules.get(name) is None and parent_name and (parent := _own_module(parent_name)):
        if type(known := vars(parent).get(child)) is _MODULE and known.__name__ == name:
            sys.modules[name] = known
            return known
        stem = name.replace(".", "/").replace("pinfold", sys.modules["pinfold"].__path__[0], 1)
        for file in filter(_EXTERNAL._path_isfile, (f"{stem}/__init__.py", f"{stem}.py")):
            setattr(parent, child, _EXTERNAL._bootstrap._load(_EXTERNAL.spec_from_file_location(name, file)))
    return sys.modules.get(name)


def install() -> None:
    on("import", _find_own_module)
    for name in _NEEDED_AT_EXIT:
        on_load(name, lambda module, name=name: _kept_for_exit.update({name: module}))  # type: ignore[misc]
    on_load("_frozen_importlib", _patch_importlib)
    on_load("importlib._bootstrap", _patch_importlib)  # Its name once `importlib` is imported.
    on_load("_imp", lambda module: replace(module, "create_builtin", around, _create_builtin))


def _patch_importlib(module: "ModuleType") -> None:
    vars(module)["_call_with_frames_removed"] = _call_with_frames_removed

"""Whose code is running in a frame: the program's, a library's or Pinfold's.

Imports and `eval` need a rule only when the program asks for them, and what Pinfold calls for itself needs none. The
owner of a frame is found from where its file lies. But `co_filename` is whatever `compile` was told, and `__file__` can
be assigned, so the frame's globals must also be those of the module that it claims to be. Code made from a string has
no file, and belongs to whoever runs it. In doubt, code is the program's, which has the fewest exemptions.

The guards' own frames stand between a call and its check. They only pass the call on, so `caller` skips them.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

PROGRAM, LIBRARY, PINFOLD = "program", "library", "pinfold"

# Modules whose job is to run their caller's code. What they run is the program's.
RUNNERS = frozenset(
    "_pyrepl bdb cProfile code codeop doctest importlib _frozen_importlib pdb profile runpy timeit trace".split()
)

_IMPORT_SYSTEM = (
    "_frozen_importlib_external importlib._bootstrap_external zipimport importlib.metadata importlib_metadata".split()
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + "/"
_GUARD_PACKAGES = tuple(f"{__package__}{name}" for name in ("", ".calls", ".files", ".imports", ".network"))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_PACKAGE_DIRECTORIES = ("/site-packages", "/dist-packages")
# What `site` put on the path, before the program could change it.
_INSTALLED = tuple(entry + "/" for entry in sys.path if entry.endswith(_PACKAGE_DIRECTORIES))
_LIBRARIES = (_STANDARD_LIBRARY, *_INSTALLED, *(entry + "/" for entry in sys.path if entry.endswith("/lib-dynload")))
_READABLE = (*_LIBRARIES, _PACKAGE)


def add_libraries(directories: list[str]) -> None:
    """Installed packages stay libraries under another interpreter, as pip does when it fills a new environment."""
    global _LIBRARIES
    _LIBRARIES = tuple(
        dict.fromkeys((*_LIBRARIES, *(path + "/" for path in directories if path.endswith(_PACKAGE_DIRECTORIES))))
    )


def is_installed(path: str) -> bool:
    """Whether a path, as it is spelled, lies in the standard library, the installed packages or Pinfold."""
    return path.startswith(_READABLE) and ".." not in path


def kind_of_file(path: object) -> str:
    if not isinstance(path, str) or "/../" in path:
        return PROGRAM
    if path.startswith(_PACKAGE):
        return PINFOLD
    if "/.packages/" in path and (directory := workspace()) and path.startswith(directory + "/.packages/"):
        return LIBRARY  # What `Interpreter.install` has added.
    return LIBRARY if path.startswith(_LIBRARIES) or path.startswith("<frozen ") else PROGRAM


def workspace() -> str:
    """The working directory of an `Interpreter`'s code, or "". Reading it so is not taken for the program's read."""
    return os.fsdecode(getattr(os.environ, "_data", {}).get(b"PINFOLD_WORKSPACE", b""))


def kind(frame: "FrameType") -> str:
    """PROGRAM, LIBRARY (the standard library, installed packages and code that they generate) or PINFOLD."""
    namespace, code = frame.f_globals, frame.f_code
    by_file = kind_of_file(code.co_filename)
    if by_file is not PROGRAM:
        if code is _AS_PROGRAM:
            return PROGRAM
        if namespace.get("__package__") in _GUARD_PACKAGES and _is_guard_code(code):
            return PINFOLD
        # A module may have left sys.modules, or put another object in its place.
        if _is_module(namespace) or getattr(namespace.get("__spec__"), "origin", "") in (code.co_filename, "frozen"):
            return by_file
        return _kind_of_generated(frame) if by_file is LIBRARY else PROGRAM
    if code.co_filename.endswith(".py"):
        return PROGRAM
    return _kind_of_generated(frame)


def _is_module(namespace: "dict[str, Any]") -> bool:
    name = namespace.get("__name__")
    return isinstance(name, str) and getattr(sys.modules.get(name), "__dict__", None) is namespace


def _kind_of_generated(frame: "FrameType") -> str:
    """Code made from a string belongs to whoever runs it or, if it is a function, to the module that it lives in."""
    namespace, parent = frame.f_globals, frame.f_back
    if namespace.get("__name__") in ("__main__", "__mp_main__"):
        return PROGRAM
    if frame.f_code.co_name != "<module>":
        return LIBRARY if _is_module(namespace) and kind_of_file(namespace.get("__file__")) is LIBRARY else PROGRAM
    if _is_module(namespace) and kind_of_file(namespace.get("__file__")) is PROGRAM:
        return PROGRAM
    parent = outside_guards(parent)
    if parent is None or package_of(parent) in RUNNERS:
        return PROGRAM
    return LIBRARY if kind(parent) is LIBRARY else PROGRAM


def module_of(frame: "FrameType") -> str:
    return str(frame.f_globals.get("__name__"))


def function_of(frame: "FrameType") -> str:
    return f"{module_of(frame)}.{frame.f_code.co_qualname}"


def package_of(frame: "FrameType") -> str:
    return module_of(frame).partition(".")[0]


def outside_guards(frame: "FrameType | None") -> "FrameType | None":
    """The first frame from this one outwards that is not a guard's: guards only pass calls on."""
    while frame and is_guard(frame):
        frame = frame.f_back
    return frame


def is_guard(frame: "FrameType") -> bool:
    """Not by sys.modules: a guard that the program took out of it would pass for Pinfold making its own call."""
    return frame.f_globals.get("__package__") in _GUARD_PACKAGES and _is_guard_code(frame.f_code)


def _is_guard_code(code: "CodeType") -> bool:
    return code is not _AS_PROGRAM and code.co_filename.startswith((_PACKAGE, "<frozen "))


def caller() -> "FrameType | None":
    """The frame that made the call being judged. None if the interpreter itself did."""
    return outside_guards(sys._getframe(1))


def is_import_system(frame: "FrameType | None") -> bool:
    """Whether this code searches sys.path, for modules or for the entry points of packages."""
    while frame and package_of(frame) == "zipfile":
        frame = frame.f_back
    return frame is not None and module_of(frame) in _IMPORT_SYSTEM


def is_program(frame: "FrameType | None") -> bool:
    return frame is not None and kind(frame) is PROGRAM


def call_as_program(function: "Callable[..., Any]", /, *args: object, **kwargs: object) -> "Any":
    """Call what a user handed to Pinfold. Even a builtin such as `os.fork` is then judged as the program's call."""
    return function(*args, **kwargs)


_AS_PROGRAM = call_as_program.__code__


def who() -> str:
    """Where the program is and which library it went through: "report.py:6, through pandas"."""
    frame, library, installed = caller(), "", ""
    while frame:
        owner = kind(frame)
        if owner is PROGRAM and frame.f_code is not _AS_PROGRAM:
            place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            return f"{place}, through {library}" if library else place
        package = package_of(frame)
        if package in ("__main__", "__mp_main__"):  # A library run with -m.
            package = str(getattr(frame.f_globals.get("__spec__"), "name", package)).partition(".")[0]
        if owner is LIBRARY and package not in RUNNERS and not package.startswith("_frozen"):
            library = package
            installed = installed if package in sys.stdlib_module_names else package
        frame = frame.f_back
    return installed or library  # Every thread begins in `threading`, which tells the reader nothing.

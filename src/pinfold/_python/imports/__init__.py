"""Imports, judged by who asks: the program's own need a rule, and a library's come with it.

No audit event marks the import of a module that is already loaded, so the ways in are wrapped: `__import__`, the
function behind `importlib.import_module`, and `module_from_spec`. None depends on `sys.meta_path`. A lazy
import is judged at its statement, through the filter that CPython has for those.

A library may also import one of the program's own modules, as Django does its settings. That needs no rule in itself,
but the source is readable only if a rule names the module. importlib would take an unreadable module for a missing one,
so its search is wrapped too.
"""

import os
import sys

from pinfold._python import callers, wrapping
from pinfold._python.hook import hide_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType, ModuleType
    from typing import Any

    from pinfold._policy import Policy
    from pinfold._python.wrapping import Function
    from pinfold._session import Session

_IMPORTING_FOR_CALLER = ("importlib", "importlib._bootstrap", "_frozen_importlib", "importlib.util", "pkgutil")
# How multiprocessing starts its helper interpreters: a library's code, though it runs as `-c`.
_HELPER_COMMANDS = ("from multiprocessing.", "import sys; from multiprocessing.")
_HELPER_IMPORTS = ("sys", "multiprocessing.forkserver", "multiprocessing.resource_tracker", "multiprocessing.spawn")
_MAX_HOOKS = 4
_NO_GLOBALS: dict[str, object] = {}
# What pytest adds to each module whose assertions it rewrites, under a name that no source can spell.
_PYTEST_IMPORTS, _PYTEST_MARK = ("builtins", "_pytest.assertion.rewrite"), "@py_builtins"


def install(session: "Session") -> None:
    policy = session.policy
    if policy.learning or not policy.import_rule("*"):
        guard = _ImportGuard(session)
        wrapping.on_load("builtins", lambda module: wrapping.replace(module, "__import__", guard.wrap_import))
        for name in ("_frozen_importlib", "importlib._bootstrap", "importlib.util"):
            wrapping.on_load(name, guard.patch_importlib)
        if hasattr(sys, "set_lazy_imports_filter"):
            guard.filter_lazy_imports(sys)
    if sys.version_info >= (3, 15):
        hint = "_find_incompatible_extension_module"
        wrapping.on_load("traceback", lambda module: wrapping.replace(module, hint, wrapping.around, _if_listable))
    if not policy.learning:
        for name in ("_frozen_importlib", "importlib._bootstrap"):
            wrapping.on_load(name, lambda module: wrapping.replace(module, "_find_spec", _wrap_search, session))


def _if_listable(original: "Function", module: str) -> object:
    """`traceback` lists all of `sys.path` for a hint about a missing module, and would fail at a refusal."""
    try:
        return original(module)
    except OSError:
        return None


def _wrap_search(original: "Function", session: "Session") -> "Function":
    @wrapping.as_import_machinery
    def _find_spec(name: "Any", path: "Any", target: object = None) -> object:
        spec = original(name, path, target)
        if type(name) is str and _can_be_a_file(name) and (source := _own_source(name, path, spec)):
            from pinfold._python.imports import refusals

            # `importlib.util.find_spec` only asks, and its caller expects no exception.
            is_import = sys._getframe(1).f_code.co_name == "_find_and_load_unlocked"
            if is_import and session.asks and refusals.ask_for_source(session, name, source, spec is not None):
                spec = original(name, path, target)
                source = _own_source(name, path, spec)
            if (error := refusals.for_unreadable(session, name, source, is_found=spec is not None)) and is_import:
                raise error
        return spec

    return _find_spec


def _can_be_a_file(module: str) -> bool:
    """With a NUL or a lone surrogate, looking for the file would raise ValueError. Python finds no such module."""
    try:
        return b"\0" not in os.fsencode(module) and "/" not in module
    except UnicodeEncodeError:
        return False


def _own_source(name: str, path: "Any", spec: "Any") -> str:
    """The file or directory outside the installation that plain Python would import under this name, if any."""
    if spec is not None:
        origin = getattr(spec, "origin", None) if getattr(spec, "has_location", False) else None
        return origin if type(origin) is str and not callers.is_installed(origin) else ""
    for entry in sys.path if path is None else path:
        if type(entry) is str and not callers.is_installed(entry + "/"):
            stem = os.path.join(entry, name.rpartition(".")[2])
            for source in (stem + "/__init__.py", stem + ".py", stem + "/"):
                if os.access(source, os.F_OK):
                    return source
    return ""


class _OpenToAll(dict[str, bool]):
    """Whether a rule covers a module, so that it does not matter who asks. Finding out costs two audit events."""

    def __init__(self, policy: "Policy") -> None:
        self.policy = policy

    def __missing__(self, module: str) -> bool:
        answer = self[module] = not self.policy.learning and self.policy.import_rule(module) is not None
        return answer


class _ImportGuard:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self.policy = session.policy
        # Library namespaces by file name, to spare their many imports a closer look.
        self.libraries: dict[str, object] = {}

    def wrap_import(self, original: "Function") -> "Function":
        libraries, get_frame, open_to_all = self.libraries, sys._getframe, _OpenToAll(self.policy)

        @wrapping.as_import_machinery
        def __import__(
            name: "Any", globals: "Any" = _NO_GLOBALS, locals: "Any" = None, fromlist: "Any" = (), level: "Any" = 0
        ) -> object:
            try:
                if type(name) is str and type(level) is int and not level and open_to_all[name]:
                    return original(name, globals, locals, fromlist, level)
                frame = get_frame().f_back
                if frame is None or libraries.get(frame.f_code.co_filename) is frame.f_globals is globals:
                    return original(name, globals, locals, fromlist, level)
                if not self.needs_rule(frame):
                    frame = None if globals is frame.f_globals else _behind_hook(frame, globals)
                    if frame is None or not self.needs_rule(frame):
                        return original(name, globals, locals, fromlist, level)
                if not isinstance(name, str) or not isinstance(level, int) or _is_injected(frame, name):
                    return original(name, globals, locals, fromlist, level)
                if _is_lazy_import_of_library(frame, globals):
                    return original(name, globals, locals, fromlist, level)
                if _is_from_c(frame, globals, locals, fromlist):
                    original(name, globals, locals, fromlist, level)
                    return None  # C takes the module from sys.modules. Python code that poses as C gets nothing.
                module = self.judge(_absolute(name, globals, level), fromlist or ())
                result = original(name, globals, locals, fromlist, level)
                self.learn(module)
                return result
            except BaseException as error:
                hide_frames(error)
                raise
            finally:
                frame = None  # An exception's traceback must not keep the caller's variables alive.

        return __import__

    def patch_importlib(self, module: "ModuleType") -> None:
        wrapping.replace(module, "_gcd_import", self.wrap_import_module)
        wrapping.replace(module, "module_from_spec", self.wrap_module_from_spec)

    def wrap_import_module(self, original: "Function") -> "Function":
        @wrapping.as_import_machinery
        def _gcd_import(name: "Any", package: "Any" = None, level: "Any" = 0) -> object:
            try:
                module = ""
                if isinstance(name, str) and self.needs_rule(_asker(sys._getframe().f_back)):
                    module = self.judge(_absolute(name, {"__package__": package}, level), ())
                result = original(name, package, level)
                self.learn(module)
                return result
            except BaseException as error:
                hide_frames(error)
                raise

        return _gcd_import

    def wrap_module_from_spec(self, original: "Function") -> "Function":
        @wrapping.as_import_machinery
        def module_from_spec(spec: "Any") -> object:
            try:
                # Loading a file of the program's own by its path is a read, and is judged as one.
                if callers.is_program(sys._getframe().f_back) and (
                    not spec.has_location or callers.kind_of_file(spec.origin) is callers.LIBRARY
                ):
                    self.learn(self.judge(spec.name if spec.origin else "", ()))
                return original(spec)
            except BaseException as error:
                hide_frames(error)
                raise

        return module_from_spec

    def filter_lazy_imports(self, module: "Any") -> None:
        """The program's own filter, if it sets one, is asked after ours."""
        own_filter = [module.get_lazy_imports_filter()]

        def judge_statement(importer: str, name: str, fromlist: "Sequence[str] | None") -> object:
            try:
                if self.needs_rule(sys._getframe(1)):
                    from pinfold._python.imports import refusals

                    if not refusals.is_absent(self.session, name):  # Else it fails at its first use, if there is one.
                        self.learn(self.judge(name, fromlist or ()))
                return own_filter[0] is None or own_filter[0](importer, name, fromlist)
            except BaseException as error:
                hide_frames(error)
                raise

        def set_filter(original: "Function", chosen: object) -> None:
            original(chosen)  # It refuses what is not callable.
            own_filter[0] = chosen
            original(judge_statement)

        module.set_lazy_imports_filter(judge_statement)
        wrapping.replace(module, "set_lazy_imports_filter", wrapping.around, set_filter)
        wrapping.replace(module, "get_lazy_imports_filter", wrapping.around, lambda original: own_filter[0])

    def needs_rule(self, frame: "FrameType | None") -> bool:
        if frame is None:
            return False
        if callers.kind(frame) is callers.PROGRAM:
            return True
        file, namespace = frame.f_code.co_filename, frame.f_globals
        # Not `callers`, one of whose functions stands for the program.
        if (file == namespace.get("__file__") or file.startswith("<frozen ")) and namespace is not vars(callers):
            self.libraries[file] = namespace
        return False

    def judge(self, module: str, names: "Sequence[object]") -> str:
        """Raise unless the module is allowed, or each name that is taken from it is an allowed submodule."""
        if module and self.policy.deny_import(module):
            from pinfold._python.imports import refusals

            if not _can_be_a_file(top := module.partition(".")[0]) and top not in sys.modules:
                raise ModuleNotFoundError(f"No module named {top!r}", name=top)
            if error := refusals.for_import(self.session, module, names):
                raise error
        return module

    def learn(self, module: str) -> None:
        if module and self.policy.learning:
            from pinfold._python import denials

            denials.learn("import", module)


def _absolute(name: str, namespace: object, level: int) -> str:
    """The full name of the module, or "" if the import is malformed and about to fail by itself."""
    name = str.__str__(name)
    if level <= 0:
        return name
    if not isinstance(namespace, dict):
        return ""
    package = namespace.get("__package__")
    if package is None:
        package = getattr(namespace.get("__spec__"), "parent", None)
    if package is None:
        package = str(namespace.get("__name__", ""))
        package = package if "__path__" in namespace else package.rpartition(".")[0]
    parts = package.rsplit(".", level - 1) if isinstance(package, str) and package else []
    return "" if len(parts) < level else f"{parts[0]}.{name}".rstrip(".")


def _asker(frame: "FrameType | None") -> "FrameType | None":
    """Who wants the module. None where importlib fetches the package above, or a name from, one already judged."""
    if frame and frame.f_globals is vars(wrapping):
        return None
    while frame and frame.f_globals.get("__name__") in _IMPORTING_FOR_CALLER and not callers.is_program(frame):
        frame = frame.f_back
    return frame


def _is_from_c(frame: "FrameType", globals: object, locals: object, fromlist: object) -> bool:
    """Whether a C function such as `datetime.strptime` imports for itself. It has no frame, but a fixed signature."""
    return (
        type(fromlist) is list
        and not fromlist
        and globals is locals is frame.f_globals
        and not {"__import__", "globals"}.issubset(frame.f_code.co_names)
    )


def _is_lazy_import_of_library(frame: "FrameType", namespace: object) -> bool:
    """A lazy import takes place in the frame that first uses its name, which may be the program's."""
    return (
        namespace is not frame.f_globals
        and type(namespace) is dict
        and "__import__" not in frame.f_code.co_names
        and any(type(value).__name__ == "lazy_import" for value in tuple(namespace.values()))
    )


def _behind_hook(frame: "FrameType", namespace: object) -> "FrameType | None":
    """A library may have put its own `__import__` in front of ours. It passes on the globals of who really asks."""
    outer = frame.f_back if namespace is not _NO_GLOBALS else None
    for _ in range(_MAX_HOOKS):
        if outer is None or outer.f_globals is namespace:
            return outer
        outer = outer.f_back
    return None


def _is_injected(frame: "FrameType", name: str) -> bool:
    """Whether a library wrote this import into what counts as the program's code."""
    if name in _PYTEST_IMPORTS:
        return _PYTEST_MARK in frame.f_code.co_names
    return (
        name in _HELPER_IMPORTS
        and frame.f_code.co_filename == "<string>"
        and any(word.startswith(_HELPER_COMMANDS) for word in sys.orig_argv)
    )

"""Loads Pinfold's own modules from their bytecode, without the import system's search.

That search is half of what a small module costs, and a start needs some fifty. This only saves time: a module whose
bytecode is missing or stale is imported as usual.
"""

import _imp
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType

# What each process needs at its start.
_RULES = "_errors _policy.rule _policy.policy _policy/ _policy.files _session"
FOR_LAUNCHER = (
    f"{_RULES} _policy.syntax _policy.keys _policy.parser _policy.call_table _host.links _host/ _host.system "
    "_host.programs _host.placing _confine.folder _confine.preparation"
)
FOR_SUPERVISOR = (
    f"{_RULES} _policy.call_table _kernel/ _kernel.syscalls _kernel.raw _kernel.landlock _kernel.procfs "
    "_kernel.namespaces _kernel.seccomp _confine.folder _confine.inside _confine.providers _confine.tree _confine.loop "
    "_confine.context _confine.plan _confine.view _confine.supervisor"
)
FOR_PROGRAM = (
    f"{_RULES} _host.links _host/ _guards/ _guards.hook _guards.wrapping _guards.callers _guards.calls "
    "_guards.dynamic_code _guards.environment _guards.files _guards.imports"
)

_ROOT = os.path.dirname(os.path.dirname(__file__))
_machinery = sys.modules["_frozen_importlib_external"]
_ModuleSpec = sys.modules["_frozen_importlib"].ModuleSpec


def preload(names: str) -> None:
    """`names` are below `pinfold`, each after those that it imports. A package is written `name/`."""
    if sys.flags.optimize or sys.pycache_prefix:
        return
    found = [(name.rstrip("/"), name.endswith("/"), _read(name)) for name in names.split()]
    if not all(code for _, _, code in found):
        return
    # Packages first, so that their modules have a home; each runs at its own place in the order.
    new = {name: _register(name, is_package) for name, is_package, _ in found if is_package and _is_absent(name)}
    for name, is_package, code in found:
        if code and (name in new or _is_absent(name)):
            exec(code, vars(new.get(name) or _register(name, is_package)))


def _is_absent(name: str) -> bool:
    return f"pinfold.{name}" not in sys.modules


def _stem(name: str, is_package: bool) -> str:
    return f"{_ROOT}/pinfold/{name.replace('.', '/')}{'/__init__' if is_package else ''}"


def _read(name: str) -> "CodeType | None":
    folder, _, last = _stem(name.rstrip("/"), name.endswith("/")).rpartition("/")
    try:
        source = os.stat(f"{folder}/{last}.py")
        descriptor = os.open(f"{folder}/__pycache__/{last}.{sys.implementation.cache_tag}.pyc", os.O_RDONLY)
        try:
            data = os.read(descriptor, os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    stamp = (int(source.st_mtime) & 0xFFFFFFFF).to_bytes(4, "little") + source.st_size.to_bytes(4, "little")
    if data[:16] != _machinery.MAGIC_NUMBER + bytes(4) + stamp:  # PEP 552
        return None
    code: CodeType = marshal.loads(data[16:])
    _imp._fix_co_filename(code, f"{folder}/{last}.py")  # type: ignore[attr-defined]
    return code


def _register(name: str, is_package: bool) -> "ModuleType":
    full_name, file = f"pinfold.{name}", _stem(name, is_package) + ".py"
    parent, _, last = full_name.rpartition(".")
    module = sys.modules[full_name] = type(sys)(full_name)
    module.__loader__ = _machinery.SourceFileLoader(full_name, file)
    module.__spec__ = _ModuleSpec(full_name, module.__loader__, origin=file, is_package=is_package)
    module.__file__, module.__package__ = file, full_name if is_package else parent
    if is_package:
        module.__path__ = module.__spec__.submodule_search_locations = [os.path.dirname(file)]
    setattr(sys.modules[parent], last, module)
    return module

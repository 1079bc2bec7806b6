"""Finds the source files of the local modules that a policy names."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

SUFFIXES = (".py", ".pyc", ".so")


def is_bytecode_cache(path: str) -> bool:
    """`__pycache__`, or a file of the import system's in it. Others keep files there too, as numba does."""
    directory, _, name = path.rpartition("/")
    return name == "__pycache__" or (directory.endswith("/__pycache__") and ".pyc." in name + ".")


def find(roots: list[str], modules: list[str]) -> "Iterator[tuple[str, bool]]":
    """Each source file and directory (then with True) of the modules, and of the packages above them."""
    for module in modules:
        if module == "*":
            for root in roots:
                yield from _walk(root, packages_only=True)
            continue
        names = module.removesuffix(".*").split(".")
        if not all(name.isidentifier() for name in names):
            continue
        for root in [*roots, *_editable_roots(names[0])]:
            yield from _module(root, names)


def _module(directory: str, names: list[str]) -> "Iterator[tuple[str, bool]]":
    base = f"{directory}/{names[0]}"
    found = [*_files(directory, names[0])]
    if os.path.isdir(base):
        inner = [*_module(base, names[1:]), *_files(base, "__init__")] if names[1:] else [*_walk(base)]
        found += inner
    if found:
        yield directory, True
        yield from found


def _files(directory: str, name: str) -> "Iterator[tuple[str, bool]]":
    import _imp

    for suffix in (".py", ".pyc", *_imp.extension_suffixes()):
        if os.access(f"{directory}/{name}{suffix}", os.F_OK):
            yield f"{directory}/{name}{suffix}", False
    cached = f"{directory}/__pycache__/{name}.{sys.implementation.cache_tag}.pyc"
    if os.access(cached, os.F_OK):
        yield cached, False


def _walk(directory: str, packages_only: bool = False) -> "Iterator[tuple[str, bool]]":
    """Sources only: a package's directory may also hold data and secrets, and those need a rule."""
    found = []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.endswith(SUFFIXES):
                    found.append((entry.path, False))
                elif entry.name.isidentifier() and entry.is_dir(follow_symlinks=False):
                    if not packages_only or entry.name == "__pycache__" or os.path.exists(entry.path + "/__init__.py"):
                        found += _walk(entry.path)
    except OSError:
        return
    if found:
        yield directory, True
        yield from found


def _editable_roots(name: str) -> list[str]:
    """setuptools installs some editable projects through a finder, not through `sys.path`."""
    roots = []
    for finder in sys.meta_path:
        if getattr(finder, "__module__", "").startswith("__editable__"):
            spec = finder.find_spec(name, None)
            if spec and spec.origin:
                directory = os.path.dirname(spec.origin)
                roots.append(os.path.dirname(directory) if spec.submodule_search_locations else directory)
    return roots

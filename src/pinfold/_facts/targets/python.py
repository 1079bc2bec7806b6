"""Finds another CPython's installation from its files, as the interpreter's own start-up would."""

import os

from pinfold._facts.programs import is_python_name, listing
from pinfold._facts.python_installation import PythonInstallation

OLDEST_GUARDED = (3, 11)
_MAX_FILE = 1 << 20


class OtherPython(PythonInstallation):
    version: tuple[int, ...]
    environment: str | None  # The directory of the virtual environment, if it is one.
    home: str  # The directory in which it looks for its base.


def installation(executable: str) -> OtherPython | None:
    """None unless it is a CPython with a standard library. `executable` is absolute, and may be a link."""
    real = os.path.realpath(executable)
    if not is_python_name(os.path.basename(real)):
        return None
    environment = os.path.dirname(os.path.dirname(executable))
    lines = [line.partition("=") for line in _lines(environment + "/pyvenv.cfg")]
    settings = {key.strip().lower(): value.strip() for key, _, value in lines}
    home = settings.get("home") or os.path.dirname(real)
    stated = settings.get("version_info") or settings.get("version") or ""
    names = [os.path.basename(real), "python" + ".".join(stated.split(".")[:2])]
    found = _standard_library(home, names) or _standard_library(os.path.dirname(real), names)
    if not found:
        return None
    base, directory = found
    name = os.path.basename(directory)
    prefixes = [environment, base] if settings else [base]
    shares_packages = not settings or settings.get("include-system-site-packages", "").lower() == "true"
    own_packages = [f"{prefix}/lib/{name}/site-packages" for prefix in prefixes[: 2 if shares_packages else 1]]
    user_base = os.path.abspath(os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local"))
    user_packages = f"{user_base}/lib/{name}/site-packages"
    has_user_packages = shares_packages and os.path.isdir(user_packages) and not os.environ.get("PYTHONNOUSERSITE")
    python = OtherPython(
        executable=executable,
        standard_library=directory,
        prefixes=prefixes,
        site_packages=own_packages + [user_packages] * has_user_packages,
        user_base=user_base if has_user_packages else None,
        variables={"PYTHONUSERBASE": user_base} if has_user_packages else {},  # HOME is about to change.
    )
    python.version, python.environment, python.home = _version(name), environment if settings else None, home
    return python


def editable_roots(site_packages: str, modules: set[str]) -> list[tuple[str, str]]:
    """Each (file, directory that it adds to the import path). setuptools' finders add one only for the `modules`."""
    found = []
    for name in sorted(listing(site_packages)):
        file = f"{site_packages}/{name}"
        if name.endswith(".pth"):
            lines = [line.rstrip() for line in _lines(file) if not line.startswith(("#", "import ", "import\t"))]
            found += [(file, os.path.join(site_packages, line)) for line in lines if line]
        elif name.startswith("__editable__") and name.endswith("_finder.py"):
            found += [(file, os.path.dirname(path)) for module, path in _mapping(file) if module in modules]
    return [(file, root) for file, root in found if os.path.isdir(root)]


def entry_modules(script: str) -> list[str]:
    """What a console script, as pip or uv writes it, imports in order to call its entry point. Else nothing."""
    lines = _lines(script)
    if not 0 < len(lines) < 20 or not lines[-1].strip().startswith("sys.exit("):
        return []
    names = [line.split()[1] for line in lines if line.startswith(("import ", "from ")) and line.split()[1:]]
    return [name.partition(".")[0] for name in names if all(map(str.isidentifier, name.split(".")))]


def _standard_library(start: str, names: list[str]) -> tuple[str, str] | None:
    """The real prefix at or above `start`, and the standard library in it. `names` may tell the version."""
    wanted = next((name.rstrip("dm") for name in names if _version(name)), None)
    prefix = os.path.realpath(start)
    while True:
        for library in ("lib", "lib64"):
            candidates = [wanted] if wanted else filter(_version, listing(f"{prefix}/{library}"))
            for directory in (f"{prefix}/{library}/{name}" for name in candidates):
                if os.path.isfile(directory + "/os.py"):
                    return prefix, directory
        if prefix == "/":
            return None
        prefix = os.path.dirname(prefix)


def _version(name: str) -> tuple[int, ...]:
    numbers = name.removeprefix("python").rstrip("dmt").split(".")
    is_version = name.startswith("python") and len(numbers) == 2 and all(n.isdecimal() and len(n) < 4 for n in numbers)
    return tuple(map(int, numbers)) if is_version else ()


def _mapping(finder: str) -> list[tuple[str, str]]:
    import ast

    text = next((line.partition("=")[2] for line in _lines(finder) if line.startswith("MAPPING")), "")
    try:
        return [(name, path) for name, path in ast.literal_eval(text.strip()).items() if path.startswith("/")]
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError, RecursionError):
        return []


def _lines(path: str) -> list[str]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        return [line for line in os.fsdecode(file.read(_MAX_FILE)).splitlines() if line and "\0" not in line]

"""Grants what a command or another Python needs in order to start, and no more than its files can be trusted with.

A file that the policy lets the program write may have been written by the run before. So what such a file names is
granted only if it is exposed already, or is a binary on PATH. One exception is needed, since a project's virtual
environment is often writable and always points outside: it may name any real Python installation, which is software
and no data. A link inside an installation is never followed out of it.

Where a command cannot start without something that is not believed, it is refused, with the way round.
"""

import os

from pinfold._errors import SandBoxError
from pinfold._facts import programs, system_paths
from pinfold._facts.links import resolve
from pinfold._facts.targets import elf
from pinfold._facts.targets.python import editable_roots
from pinfold._policy.decisions.files import Purpose, is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold._facts.grant_list import GrantList
    from pinfold._facts.targets.python import OtherPython


def add_scripts(found: "GrantList", scripts: "Sequence[str]", executable: str) -> None:
    """Each script names the next in its #! line, and the last names `executable`."""
    for directory in system_paths.PROGRAM_DIRECTORIES:
        found.resolve(directory)  # For the links, such as /bin, by which it would start other programs.
    for script, interpreter in zip(scripts, [*scripts[1:], executable], strict=False):
        _add_file(found, script)
        directory = os.path.dirname(interpreter)
        # A script on PATH may be the user's own, with a secret in it.
        is_on_path = interpreter == executable and directory in programs.path_directories()
        is_usual = is_on_path or directory in system_paths.PROGRAM_DIRECTORIES or found.is_exposed(resolve(directory))
        if found.is_writable(resolve(script)) and not is_usual:
            raise SandBoxError(
                f"the policy lets {script!r} be rewritten, so its #! line is not trusted to name {interpreter!r}; "
                f"if that is the right interpreter, expose {directory!r}"
            )


def add_binary(found: "GrantList", executable: str, library_path: list[str]) -> None:
    _add_file(found, executable)
    add_libraries(found, executable, library_path)


def add_libraries(found: "GrantList", executable: str, library_path: list[str]) -> None:
    believed = {os.path.realpath(executable)}
    for user, library in elf.libraries(executable, library_path):
        if user in believed and not found.is_writable(resolve(user)) and not found.may_be_planted(library):
            believed.add(library)
            if found.is_installed(resolve(library)):
                found.resolve(library)  # For the links that lead there.
            else:
                found.grant(library, "read", Purpose.COMMAND_LIBRARIES)


def add_python(found: "GrantList", python: "OtherPython", modules: set[str]) -> list[str]:
    """The target's own interpreter. Returns the directories of its editable installs."""
    if doubt := _doubt_about(found, python):
        raise SandBoxError(f"cannot use {python.executable!r}: {doubt}")
    roots = [
        root
        for directory in python.site_packages
        for file, root in editable_roots(directory, modules)
        if not (found.is_writable(resolve(file)) or found.may_be_planted(file)) or found.is_exposed(resolve(root))
    ]
    add_libraries(found, python.executable, [])
    # It is read-only even in a writable project, as our own is. A rule for the environment itself lets pip work there.
    own = resolve(python.prefixes[0])
    is_opened = any(is_within(path, own) for path, access in found.exposed.items() if access == "write")
    for path, purpose in _add_installation(found, python):
        if not is_opened:
            found.protect(path, purpose)
    return roots


def add_allowed_python(found: "GrantList", python: "OtherPython") -> None:
    """One that an `exec` rule names."""
    if not _doubt_about(found, python):
        _add_installation(found, python)


def _add_file(found: "GrantList", path: str) -> None:
    if found.may_be_planted(os.path.abspath(path)):
        raise SandBoxError(
            f"{path!r} is a link that the policy lets be changed, and it leads out of the exposed paths; "
            f"if it is right, run {resolve(path)!r} itself, or expose it"
        )
    found.grant(path, "read", Purpose.COMMAND)
    # npm puts what a package requires beside it or below it.
    above, separator, _ = resolve(path).partition("/node_modules/")
    if separator and not found.is_installed(above):
        found.grant(above + separator, "read", Purpose.COMMAND_PACKAGES)


def _doubt_about(found: "GrantList", python: "OtherPython") -> str:
    environment, base = python.environment, python.prefixes[-1]
    if not any(is_within(resolve(python.executable), resolve(prefix)) for prefix in python.prefixes):
        return f"it leads to {resolve(python.executable)!r}, which is not in its installation {base!r}"
    if not is_within(resolve(python.standard_library + "/os.py"), base):
        return f"its standard library leads out of its installation {base!r}"
    if not is_within(resolve(python.prefixes[0] + "/bin"), resolve(python.prefixes[0])):
        return f"its directory bin leads out of {python.prefixes[0]!r}"
    if environment and found.may_be_planted(environment):
        return f"the policy lets the link {environment!r} be changed; if it is right, name {resolve(environment)!r}"
    # These are the files by which a directory passes for an installation.
    marks = {base: python.standard_library + "/os.py"} | (
        {environment: environment + "/pyvenv.cfg"} if environment else {}
    )
    for prefix, mark in marks.items():
        if found.is_writable(resolve(mark)) and not found.is_exposed(resolve(prefix)):
            return f"the policy lets {mark!r} be rewritten; expose {prefix!r} too, or no part of it"
    return ""


def _add_installation(found: "GrantList", python: "OtherPython") -> list[tuple[str, str]]:
    parts = [
        (path, purpose)
        for path, purpose in python.parts()
        if (owner := _prefix_of(path, python)) and is_within(resolve(path), resolve(owner))
    ]
    for path, purpose in parts:
        found.grant(path, "read", purpose)
    found.grant(python.executable, "read", Purpose.INTERPRETER)
    if is_within(resolve(python.home), python.prefixes[-1]):
        found.resolve(python.home)  # For the links that lead there.
    # Debian's leads into /etc.
    if resolve(customize := python.standard_library + "/sitecustomize.py").startswith("/etc/python3"):
        found.grant(customize, "read", Purpose.STANDARD_LIBRARY)
    return [*parts, (python.prefixes[0] + "/bin", Purpose.INTERPRETER)]


def _prefix_of(path: str, python: "OtherPython") -> str | None:
    owners = [prefix for prefix in (*python.prefixes, python.user_base) if prefix and is_within(path, prefix)]
    return max(owners, key=len, default=None)

"""Finds the files that an `exec=` rule names, and those that the kernel needs in order to start them."""

import os
import sys

from pinfold._facts.links import resolve
from pinfold._facts.system_paths import PROGRAM_DATA, PROGRAM_DIRECTORIES, PROGRAM_HELPERS
from pinfold._policy.rule import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from pinfold._policy import Policy

_PT_INTERP = 3
MAX_SHEBANGS = 4  # As in the kernel.


def find(name: str, python: str = sys.executable) -> list[str]:
    """A path as it is; a bare name wherever PATH or the system's directories have it. "python" is the target's."""
    if "/" in name:
        return [name]
    found = on_path(name)[:1] + _search(name, PROGRAM_DIRECTORIES)
    versioned = (
        f"python3.{sys.version_info.minor}" if python == sys.executable else os.path.basename(os.path.realpath(python))
    )
    if python and name in ("python", "python3", versioned):
        found.insert(0, python)
    return list(dict.fromkeys(found))


def bare_name(path: str, spellings: "Iterable[str]") -> str:
    """A name for a rule that finds this program here, and so is likely to find it on another host. "" if none does."""
    if path == resolve(sys.executable):
        return "python"
    for name in map(os.path.basename, (*spellings, "sh", path)):
        if name and path in map(resolve, find(name)):
            return quote(name)
    return ""


def on_path(name: str) -> list[str]:
    return _search(name, path_directories())


def path_directories() -> list[str]:
    return [directory for directory in os.environ.get("PATH", os.defpath).split(":") if directory[:1] == "/"]


def is_python_name(name: str) -> bool:
    return name.startswith("python") and not name[len("python") :].strip("0123456789.dmt")


def search_path(policy: "Policy", python: str) -> str:
    """A PATH for a sandbox that is given none, on which the allowed programs are found."""
    names = [rule.value for rule in policy.rules_for("exec") if "/" not in rule.value]
    directories = [os.path.dirname(path) for name in names for path in find(name, python)[:1]]
    return ":".join(dict.fromkeys([*directories, *PROGRAM_DIRECTORIES[:3]]))


def startable_later() -> list[str]:
    """What Landlock must allow from the start, so that a run that asks can be granted an installed program.

    Of Python's own directory only the programs: its `activate` scripts are a common place for secrets.
    """
    own = os.path.dirname(sys.executable)
    paths = [
        *PROGRAM_DIRECTORIES,
        *PROGRAM_HELPERS,
        PROGRAM_DATA,
        *filter(_is_program, (f"{own}/{n}" for n in os.listdir(own))),
    ]
    return [path for path in dict.fromkeys(map(resolve, paths)) if os.path.exists(path)]


def interpreters(program: str) -> list[str]:
    """The programs that a script's `#!` line starts, directly or through `env`."""
    found: list[str] = []
    for _ in range(MAX_SHEBANGS):
        head = read_part(program)
        words = os.fsdecode(head[2:].partition(b"\n")[0].partition(b"\0")[0]).split() if head[:2] == b"#!" else []
        if not words or not words[0].startswith("/"):
            break
        program = words[0]
        found.append(program)
        if program.endswith("/env"):
            found += [path for word in words[1:3] if "/" not in word and word[0] != "-" for path in find(word)]
    return [path for path in found if _is_program(path)]


def loader(program: str) -> str | None:
    """The dynamic loader that a 64-bit ELF program asks for. Every start needs this, so it avoids `targets.elf`."""
    head = read_part(program)
    if head[:5] != b"\x7fELF\x02":
        return None

    def number(at: int, size: int) -> int:
        return int.from_bytes(head[at : at + size], "little")

    table, entry_size = number(32, 8), number(54, 2)
    for index in range(number(56, 2)):
        entry = table + index * entry_size
        if number(entry, 4) == _PT_INTERP:
            path = os.fsdecode(read_part(program, number(entry + 8, 8)).partition(b"\0")[0])
            is_loader = path.startswith("/") and _is_program(path) and read_part(path).startswith(b"\x7fELF")
            return path if is_loader else None
    return None


def _search(name: str, directories: list[str] | tuple[str, ...]) -> list[str]:
    return [f"{directory}/{name}" for directory in directories if _is_program(f"{directory}/{name}")]


def _is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def listing(directory: str) -> list[str]:
    """The names in a directory, or none."""
    try:
        return os.listdir(directory)
    except OSError:
        return []


def read_part(path: str, offset: int = 0) -> bytes:
    """Up to a page of a file, or nothing."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        return os.pread(descriptor, 4096, offset)
    except (OSError, OverflowError):
        return b""
    finally:
        os.close(descriptor)

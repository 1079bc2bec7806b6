"""Finds a command as a shell would, and follows its `#!` lines as the kernel and `env` would.

The launcher then starts the last interpreter itself. So a script needs no right to start programs merely to begin, and
a Python is given the Python layer whatever options its `#!` line has.
"""

import os

from pinfold._errors import SandBoxError
from pinfold._facts.programs import MAX_SHEBANGS, read_part
from pinfold._facts.targets import elf

_MAX_LINE = 255  # As in the kernel.
# pip and uv write this where the interpreter's path is long, has a space, or may move.
_THROUGH_SHELL = b"#!/bin/sh\n'''exec' "
_OWN_DIRECTORY = '"$(dirname -- "$(realpath -- "$0")")"/'


class Command:
    """`arguments` are those of `executable`, a binary. `scripts` lead to it, each by its `#!` line to the next."""

    def __init__(self, words: list[str]) -> None:
        self.arguments = list(words)
        self.scripts: list[str] = []
        self.executable = _find(words[0], "")
        while not (head := read_part(self.executable)).startswith(elf.MAGIC):
            if len(self.scripts) > MAX_SHEBANGS:
                raise SandBoxError(f"cannot run {words[0]!r}: its #! lines lead from script to script without an end")
            script, start = self.executable, _interpreter(self.executable, head)
            self.scripts.append(script)
            self.arguments[:1] = [*start, script]
            self.executable = _find(start[0], f", which the #! line of {script!r} names")
        binary = elf.Binary(self.executable)
        if not binary.is_native:
            raise SandBoxError(
                f"cannot run {self.executable!r}: its format is not that of a 64-bit program for this CPU"
            )
        if binary.loader and not os.path.exists(binary.loader):
            raise SandBoxError(f"cannot run {self.executable!r}: its loader {binary.loader!r} is not on this host")


def _find(name: str, named_by: str) -> str:
    candidates = [name] if "/" in name else [os.path.join(each or ".", name) for each in os.get_exec_path() if name]
    files = [path for path in candidates if os.path.isfile(path)]
    path = next((path for path in files if os.access(path, os.X_OK)), None)
    if path and os.access(path, os.R_OK):
        return path
    if path:
        reason = f"{path!r} is not readable, so nothing can tell what it needs"
    elif files:
        reason = f"{files[0]!r} is not executable; `chmod +x` makes it so"
    elif "/" in name:
        reason = "it is a directory" if os.path.isdir(name) else "there is no such file"
    else:
        reason = "it is not found on PATH" + f"; did you mean './{name}'?" * os.path.isfile(name)
    raise SandBoxError(f"cannot run {name!r}{named_by}: {reason}")


def _interpreter(script: str, head: bytes) -> list[str]:
    """The words that come before the script's path."""
    line = os.fsdecode(head[:_MAX_LINE].partition(b"\n")[0].partition(b"\0")[0])
    words = line[2:].split(None, 1)
    if line.startswith("\ufeff#!"):
        raise SandBoxError(f"cannot run {script!r}: a byte-order mark stands before its #! line; save it without one")
    if not line.startswith("#!") or not words:
        raise SandBoxError(f"cannot run {script!r}: its format is unknown: it is no binary, and has no #! line")
    if line.endswith("\r"):
        raise SandBoxError(f"cannot run {script!r}: its #! line ends in CR LF; save it with Unix line endings")
    if head.startswith(_THROUGH_SHELL) and (python := _behind_shell(script, head)):
        return python
    interpreter, argument = words[0], "".join(words[1:]).strip()
    if os.path.basename(interpreter) == "env":
        started = argument[2:].split() if argument.startswith("-S") else [argument]
        # What only `env` understands is left to it. It then needs an exec rule for the program that it starts.
        if any(started) and started[0][0] != "-" and "=" not in started[0] and set(argument).isdisjoint("$\\'\"#"):
            return started
    return [interpreter if "/" in interpreter else "./" + interpreter, *filter(None, [argument])]


def _behind_shell(script: str, head: bytes) -> list[str]:
    import shlex

    line = os.fsdecode(head.removeprefix(_THROUGH_SHELL).partition(b"\n")[0])
    line = line.replace(_OWN_DIRECTORY, shlex.quote(os.path.dirname(os.path.realpath(script)) + "/"))
    try:
        words = shlex.split(line)
    except ValueError:
        return []
    return words[:-2] if words[-2:] == ["$0", "$@"] and words[0].startswith("/") and "\0" not in line else []

"""The `pinfold` and `python-sb` commands. This module only dispatches, so that `pinfold run` starts quickly."""

import sys

from pinfold import __version__
from pinfold._errors import SandBoxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PORTABLE = ("init", "check", "explain", "diff")
_CANNOT_START = 125
_READER_GONE = 141  # What a shell reports of a program that SIGPIPE ended.
# Each command: the module with its `main(arguments)`, and its line in the help.
_COMMANDS = {
    "run": ("run", "run a Python program under a policy"),
    "exec": ("exec", "run any command under a policy"),
    "learn": ("run", "run a trusted program and write the rules that it needs"),
    "init": ("init", "write a commented policy that documents every key"),
    "check": ("check", "show a policy's errors, risky grants and effective rights"),
    "explain": ("explain", "say whether the policy allows one action, and why"),
    "diff": ("diff", "show the rights gained and lost between two policies"),
    "doctor": ("doctor", "show what this host can enforce"),
    "mcp": ("mcp", "serve MCP, with a tool that runs Python under a policy"),
}


def main(arguments: list[str] | None = None) -> int:
    return _quietly(lambda: _command(*(sys.argv[1:] if arguments is None else arguments)))


def python_sb() -> int:
    return _quietly(lambda: _dispatch("run", sys.argv[1:], {"python_sb": True}))


def _quietly(command: "Callable[[], int]") -> int:
    """End without a traceback when the reader of the output has gone, as in `pinfold check | head`."""
    try:
        try:
            return command()
        finally:
            if sys.stdout:  # None if it was closed before the start.
                sys.stdout.flush()
    except OSError as error:
        import errno
        import os

        if error.errno != errno.EPIPE and (sys.platform, error.errno, error.filename) != ("win32", errno.EINVAL, None):
            raise
        for descriptor in (1, 2):  # Python flushes both once more as it ends.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return _READER_GONE


def _command(command: str = "", *rest: str) -> int:
    if command in ("--version", "-V"):
        print(f"pinfold {__version__}")
        return 0
    if command in ("--help", "-h", "help"):
        print(_usage())
        return 0
    if command not in _COMMANDS:
        print(_unknown(command) + _usage(), file=sys.stderr)
        return 2
    return _dispatch(_COMMANDS[command][0], list(rest), {"learn": True} if command == "learn" else {})


def _dispatch(module: str, arguments: list[str], options: dict[str, bool]) -> int:
    try:
        if sys.platform == "win32" and module not in _PORTABLE:
            raise SandBoxError(
                f"nothing can be confined on Windows; use WSL 2. These commands work here: {', '.join(_PORTABLE)}"
            )
        status: int = __import__(f"pinfold._cli.{module}", fromlist=["main"]).main(arguments, **options)
    except SandBoxError as error:
        print(f"pinfold: {error}", file=sys.stderr)
        return _CANNOT_START
    return status


def _usage() -> str:
    commands = "".join(f"  {name:9}{summary}\n" for name, (_, summary) in _COMMANDS.items())
    return f"usage: pinfold COMMAND [ARGUMENT ...]\n\n{commands}\n`pinfold COMMAND --help` describes a command."


def _unknown(command: str) -> str:
    from pinfold._policy.language.syntax import suggest

    if not command:
        return ""
    hint = f"; did you mean 'pinfold run {command}'?" if command.endswith(".py") else suggest(command, list(_COMMANDS))
    return f"pinfold: unknown command {command!r}{hint}\n"

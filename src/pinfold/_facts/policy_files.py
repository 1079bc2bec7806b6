"""Gives the parser what it needs from this host: policy files, the working directory and environment variables."""

import os

from pinfold._errors import ConfigSyntaxError
from pinfold._policy.language.parser import MAX_SIZE, Parser, PolicyData
from pinfold._policy.rule import DEFAULT_FILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_BUILT_IN = "python-import=@stdlib\npython-api=ALLOW:threads"


def read_text(text: str) -> PolicyData:
    return parser_in(_working_directory()).add_text(text, "<policy>").finish()


def read_file(path: str | None, overrides: "Sequence[str]", missing_ok: bool) -> PolicyData:
    """Without a path: ./.py-sandboxes, else the built-in policy."""
    parser = parser_in(_working_directory())
    is_absent = path is None and not os.path.lexists(DEFAULT_FILE)
    # It counts as a source even when missing, so that confined code cannot plant one for the next run.
    parser.add_file(DEFAULT_FILE if path is None else path, missing_ok=missing_ok or is_absent)
    if is_absent and not missing_ok:
        parser.add_text(_BUILT_IN, "built-in policy")
    return parser.finish(overrides)


def extend(base: PolicyData, overrides: "Sequence[str]") -> PolicyData:
    return Parser(base, os.environ, _read).finish(overrides)


def parser_in(directory: str) -> Parser:
    return Parser(((), directory, (), False), os.environ, _read)


def _working_directory() -> str:
    try:
        return os.getcwd()
    except OSError as error:
        raise ConfigSyntaxError(f"cannot find the working directory: {error.strerror}") from None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(MAX_SIZE + 1)

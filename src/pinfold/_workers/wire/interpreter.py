"""The requests that only an `Interpreter` sends.

Each is answered by a `RESULT` that holds the fields of an `Outcome`, also if the code failed. The code's calls of tools
are the protocol's callbacks. Several may be open at once, and the worker gives its answer only when none is.
"""

from typing import Any, NamedTuple

WITHDRAW = ""  # As the name in a callback: the open call of that number is no longer wanted. It still gets one reply.
PACKAGES = ".packages"  # The directory of a workspace that packages are installed in.
MAX_OUTPUTS = 1000  # Things displayed in one run.


class Parameter(NamedTuple):
    name: str
    kind: int  # As in `inspect.Parameter`.
    default: str | None  # A literal, or "..." for a value that stays in the application.
    annotation: str | None  # Only to be shown.


class Tool(NamedTuple):
    name: str
    is_async: bool
    doc: str | None
    parameters: tuple[Parameter, ...] | None  # None if the function has no signature.
    returns: str | None


class Run(NamedTuple):
    """Run source as a notebook runs a cell. The pickle holds the inputs."""

    source: str
    tools: list[Tool]
    is_watched: bool  # Then no output waits for the end of its line.


class StopThreads(NamedTuple):
    """Follows a request that was interrupted. The value says whether the code's threads have stopped too."""


class Enter(NamedTuple):
    """The first request to a worker. It is sent again when packages have been installed."""

    workspace: str | None


class Execute(NamedTuple):
    """Run a command. The value is its status (None if its time ran out), stdout, stderr, and whether they were cut."""

    arguments: list[str]
    stdin: bytes
    directory: str | None
    environment: dict[str, str]
    seconds: float | None
    max_output: int


class Freeze(NamedTuple):
    """Fork a copy that becomes a fork server on the descriptor that comes along, and replies there when it is ready.

    The value says whether polars has started threads, without which it cannot work in the copy.
    """


class Save(NamedTuple):
    """Pickle the variables, in pieces, to the callback "write". The value names those that were left out."""


class Load(NamedTuple):
    """Unpickle variables from what the callback "read" gives."""


class Outcome(NamedTuple):
    value: Any
    value_text: str | None  # The code's own repr of the value, where the application's could differ.
    failure: dict[str, Any] | None  # The description of an exception.
    denials: list[tuple[str, ...]]
    outputs: list[dict[str, str | bytes]]
    is_cut: bool  # Some outputs were left out.

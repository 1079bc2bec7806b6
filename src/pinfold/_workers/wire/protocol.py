"""The conversation between the application (the host) and the processes of a sandbox (the guests).

# The processes

The first process of a sandbox is a *fork server*. It gets one `Setup`, imports what that names, and answers. From then
on it takes only `Command`s, and forks a *worker* for each `FORK`. A worker has a socket of its own, its *channel*, and
a pipe each for stdout and stderr. So output streams while the code runs, that of native code and child processes too.

What a worker does is up to its *service*: a module of `guest` with a function `serve(worker)`, which maps each type of
request to a handler. A new kind of worker is a new service with its own request types, and changes nothing here.

# One exchange

    host                                   worker
    a request        ------------------->
                     <-------------------  LOG, any number of times
                     <-------------------  CALLBACK number n, any number of times
    Callback... n    ------------------->  one reply to each, in any order
                     <-------------------  RESULT, ERROR or YIELD: exactly one, which ends the exchange

Apart from `Cancel`, the next request follows the final answer. The host ends a worker gently by closing its half of the
channel: the worker then exits as a script does. A request may carry descriptors. That lets a worker fork a copy of
itself which becomes a fork server on a new channel, so that further workers start from its state.

# Who believes whom

The two directions have different formats, because trust goes one way.

- The guest believes the host. A request is a pickled named tuple of built-in values, which cannot fail to load. The
  program's own objects follow as a second pickle, so that an error in loading them is an ordinary `ERROR`.
- The host believes no guest. Untrusted code shares a process with the worker and a sandbox with the fork server, so it
  can send any bytes at any time. An answer is therefore data in the sense of `format.py`, and the host checks its
  shape before use. Every wait has a deadline. An answer that is malformed, or out of place, ends the worker.
- A `Command` is a request that a fork server may ignore. What must happen for certain is done by the supervisor.
"""

import enum
import struct
from typing import Any, NamedTuple

CHANNEL = 3  # The descriptor on which a guest finds its channel.

Levels = dict[str, int]  # Of the application's loggers, by name.
SourceLines = dict[int, str]
ModuleHeader = dict[str, Any]  # A module's __name__, __file__, __package__ and __path__.


class Setup(NamedTuple):
    """The first request to a sandbox."""

    service: str
    path: list[str]
    preload: list[str]
    # A host that is itself confined cannot pass descriptors. Its workers take turns on the first channel instead.
    shares_channel: bool = False


class Command(enum.IntEnum):
    """An order to a fork server about one worker, which the host names by a number. The reply is one integer."""

    FORK = 0  # Comes with the worker's channel, stdout and stderr. The reply is 0 or an errno.
    INTERRUPT = 1
    END = 2  # The reply is the worker's exit status, as a returncode.


COMMAND = struct.Struct("<BQ")
REPLY = struct.Struct("<i")


class Cancel(NamedTuple):
    """Cancels the coroutine that a worker is waiting for, if there is one. It gets no answer of its own."""


class Define(NamedTuple):
    """Run top-level statements of one of the application's modules. The result is a list of fingerprints."""

    header: ModuleHeader
    statements: list[tuple[bytes, SourceLines]]  # Marshalled code.
    refused: set[str]  # The `@sandbox` functions among them that have another policy.
    left_out: set[str]  # Globals that the application has, and that no statement sets.
    report: list[str]  # The globals to report on, each with a plain and a deep fingerprint.
    in_depth: list[str]  # For the others, the plain one stands for both.
    levels: Levels


class Load(NamedTuple):
    """Unpickle a function, which runs the imports that it needs. With a `key`, keep it for later calls."""

    key: int | None
    levels: Levels


class Call(NamedTuple):
    """Call a function. The pickle is (function, args, kwargs), where a `key` takes the function's place."""

    key: int | None
    levels: Levels


class Initialize(NamedTuple):
    """A `Call` whose result stays inside."""

    levels: Levels


class RunTask(NamedTuple):
    """A `Call` after which the worker exits."""

    levels: Levels


class Iterate(NamedTuple):
    """A `Call` of a generator function. The answer is `YIELD` for as long as the generator goes on."""

    key: int | None
    levels: Levels


class SendToGenerator(NamedTuple):
    """The pickle is the value."""


class ThrowIntoGenerator(NamedTuple):
    """The pickle is the exception."""


class CloseGenerator(NamedTuple):
    pass


class Evaluate(NamedTuple):
    """One evaluation of `eval-isolation=process`. The pickle holds the names."""

    policy: Any
    source: str
    profile: str
    mode: str
    max_alloc: int


class CallbackReturned(NamedTuple):
    """The pickle is the value. An async tool's value comes as data instead, in the form of an answer."""

    number: int


class CallbackRaised(NamedTuple):
    number: int
    description: dict[str, Any]


class CallbackInterrupted(NamedTuple):
    """The exchange ran out of time."""

    number: int


class Answer(enum.IntEnum):
    """The kind of a message from a worker, which says what its value is."""

    RESULT = 0  # Whatever the request asked for.
    ERROR = 1  # The description of an exception.
    YIELD = 2  # An item of a generator.
    LOG = 3  # The fields of a `LogRecord`. From an evaluation, printed text.
    CALLBACK = 4  # The fields of a `Callback`.


class Callback(NamedTuple):
    """A worker's call of a function that the application has offered to it."""

    number: int
    name: str
    args: tuple[Any, ...]
    kwargs: dict[Any, Any]


class Handled(enum.IntEnum):
    """Whether handlers in the worker have had a log record."""

    NOT = 0
    ELSEWHERE = 1
    ON_THE_CONSOLE = 2


class LogRecord(NamedTuple):
    logger: str
    level: int
    path: str
    line: int
    function: str
    message: str
    traceback: str
    extra: dict[str, Any]  # Its values are of the types in LOG_EXTRA_TYPES.
    handled: int


LOG_EXTRA_TYPES = (type(None), bool, int, float, str)


class Unpacking:
    """Stands in a pickle for the module `guest.unpacking`, which the host names but does not import."""

"""What to run, and how it ended, as the launcher and the supervisor tell each other. Both are trusted."""

import marshal
import os

from pinfold._errors import SandBoxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from pinfold._errors import Denial
    from pinfold._os.launcher.packages import Keeper
    from pinfold._os.target import Target
    from pinfold._policy import Policy

TIMED_OUT = 124
CANNOT_START = 125
OVER_LIMIT = 137  # As a shell shows SIGKILL.
NO_MORE_PROCESSES = (
    "cannot start a process (EAGAIN): this user or control group has as many as it may; see `ulimit -u` and pids.max"
)
READY = b"\0"  # From the launcher: it could now clean up after the supervisor.
# The supervisor answers a connection to this Unix socket by starting a sandbox without rights.
RIGHTLESS_NAME = b"\0pinfold-rightless"


def say(message: str) -> None:
    try:
        os.write(2, f"pinfold: {message}\n".encode(errors="backslashreplace"))
    except OSError:
        pass


def why_not_started(error: Exception) -> str:
    """Takes a SandBoxError or an OSError."""
    if isinstance(error, BlockingIOError):
        return NO_MORE_PROCESSES
    return str(error) if isinstance(error, SandBoxError) else f"cannot start: {error}"


def frame(message: "Any") -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(4, "little") + data


def read_frame(descriptor: int) -> "Any":
    """None at the end of the stream."""
    data = b""
    size = 4
    while len(data) < size:
        try:
            chunk = os.read(descriptor, size - len(data))
        except ConnectionError:
            chunk = b""
        if not chunk:
            return None
        data += chunk
        if len(data) == 4:
            size += int.from_bytes(data, "little")
    return marshal.loads(data[4:])


class Package:
    """Says that a job is an isolated package's, and what it takes over from the program that the user started."""

    def __init__(self, name: str, family: "Policy", protected: list[str]) -> None:
        self.name = name
        self.family = family  # That program's policy.
        self.protected = protected  # Its records, and the policy files that its next run would read.


class Job:
    """What the user or the application asked for."""

    def __init__(
        self,
        policy: "Policy",
        target: "Target",
        *,
        audit_log: str | None = None,
        learn_file: str | None = None,
        environment: dict[str, str] | None = None,
        descriptors: "Sequence[int]" = (),
        package: "Package | None" = None,
        asks: bool = False,
    ) -> None:
        """`environment` is given to the program on top of what the policy forwards.

        The program inherits `descriptors`, besides the standard streams. If the job `asks`, a refusal becomes a
        question: to the application if it has one, and otherwise on the terminal.
        """
        self.policy = policy.for_learning() if learn_file and not policy.learning else policy
        self.target = target
        self.audit_log = audit_log
        self.learn_file = learn_file
        self.environment = environment or {}
        self.descriptors = descriptors
        self.package = package
        self.asks = asks


class PreparedJob:
    """A job with all of its paths and environment variables worked out. Builtins only, so that `vars` can be sent."""

    keeper: "Keeper | None" = None  # Set in the supervisor, if the policy isolates packages.

    def __init__(
        self,
        *,
        rules: "tuple[Any, Any]",
        run_directory: str,
        executable: str,
        command: list[str],
        descriptors: list[int],
        environment: dict[str, str],
        executables: list[str],
        import_roots: list[str],
        audit_log: str | None,
        learn_file: str | None,
        package: str = "",
        for_keeper: "tuple[Any, ...]" = (),
        asks: bool = False,
    ) -> None:
        self.rules = rules  # The policy and its file rules, for `_session.unpack`.
        self.run_directory = run_directory
        self.executable = executable
        self.command = command  # All of its arguments, from the name that it is called by.
        self.descriptors = descriptors
        self.environment = environment
        self.executables = executables  # What the kernel must execute besides the granted programs.
        self.import_roots = import_roots
        self.audit_log = audit_log
        self.learn_file = learn_file
        self.package = package  # The modules, if the job is an isolated package's.
        self.for_keeper = for_keeper
        self.asks = asks


class Outcome:
    def __init__(self, status: int, denial: "Denial | None" = None) -> None:
        """`status` is negative for a signal, as in `subprocess`. `denial` is the limit that ended the run, if any."""
        self.status = status
        self.denial = denial

"""What to run, and how it ended."""

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from pinfold._errors import Denial
    from pinfold._policy import Policy

TIMED_OUT = 124
CANNOT_START = 125
OVER_LIMIT = 137  # As a shell shows SIGKILL.
READY = b"\0"  # From the launcher: it could now clean up after the supervisor.
# The supervisor answers a connection to this Unix socket by starting a sandbox without rights.
RIGHTLESS_NAME = b"\0pinfold-rightless"


def say(message: str) -> None:
    try:
        os.write(2, f"pinfold: {message}\n".encode(errors="backslashreplace"))
    except OSError:
        pass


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


class Job:
    def __init__(
        self,
        policy: "Policy",
        arguments: list[str],
        *,
        audit_log: str | None = None,
        learn_file: str | None = None,
        sources: "Sequence[str]" = (),
        modules: "Sequence[str]" = (),
        import_roots: "Sequence[str]" = (),
        environment: dict[str, str] | None = None,
        control: int | None = None,
        application: int = 0,
    ) -> None:
        """`arguments` are those of `python`. With `control`, the job serves the process `application`."""
        self.policy = policy.for_learning() if learn_file and not policy.learning else policy
        self.arguments = arguments
        self.audit_log = audit_log
        self.learn_file = learn_file
        self.sources = sources
        self.modules = modules
        self.import_roots = import_roots
        self.environment = environment or {}
        self.control = control
        self.application = application


class Outcome:
    def __init__(self, status: int, denial: "Denial | None" = None) -> None:
        """`status` is negative for a signal, as in `subprocess`. `denial` is the limit that ended the run, if any."""
        self.status = status
        self.denial = denial

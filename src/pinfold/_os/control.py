"""The control socket between an application and its sandbox's supervisor.

Both ends are outside the sandbox, so it may carry marshalled data. The application sends one request, then orders of
one byte. The supervisor sends STARTED, DONE after each order but CLOSE, DENIED for each call that it refuses, and
ENDED with the outcome. One that a template has forked first sends FORKED.

An application that is to be asked sends a second socket after its request. On that the supervisor sends the number of
each question with its denial, or with None once it has given up, and the application sends an ANSWER.
"""

import os
import sys
from _struct import Struct

from pinfold._os.job import frame
from pinfold._os.python_command import calling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from pinfold._policy import Policy

WORKER_MODULE = "pinfold._workers.guest.main"
CHANNEL = 3  # The descriptor on which the program serves the application.
SWEEP, RESTART_CPU_COUNT, COUNT_PROCESSES, CLOSE = b"s", b"r", b"n", b"c"
PACKAGES = "packages"  # In the run directory: the socket of the keeper of isolated packages.
TEMPLATE_READY, MAX_TEMPLATE_ANSWER = b"\0", 4096  # Any other answer is the reason why it cannot start.
FORKED, STARTED, DONE, DENIED, ENDED = "forked", "started", "done", "denied", "ended"
ANSWER = Struct("<cI")  # One of these kinds, and the question's number. RENEW says that a new run begins.
YES, NO, NO_ANSWER, RENEW = b"y", b"n", b"-", b"r"


class Application:
    """The process that a sandbox serves, as the supervisor knows it."""

    def __init__(self, pid: int, control: int) -> None:
        self.pid = pid
        self.control = control


def launcher_command(control_descriptor: int, channel_descriptor: int) -> list[str]:
    return _command("pinfold._os.launcher.for_application", f"serve({control_descriptor}, {channel_descriptor})")


def template_command(descriptor: int, preload: "Sequence[str]") -> list[str]:
    return _command("pinfold._os.launcher.template_process", f"serve({descriptor}, {os.getpid()}, {list(preload)!a})")


def _command(module: str, call: str) -> list[str]:
    return [sys.executable, "-I" if sys.flags.isolated else "-P", "-c", calling(module, call)]


def describe_job(
    policy: "Policy",
    arguments: list[str],
    *,
    modules: "Sequence[str]" = (),
    import_roots: "Sequence[str]" = (),
    environment: "Mapping[str, str] | None" = None,
    learn_file: str | None = None,
    asks: bool = False,
) -> tuple[object, ...]:
    """As builtins, for `for_application.job_of`."""
    target = arguments, list(modules), list(import_roots)
    return policy.to_data(), *target, dict(environment or {}), learn_file, asks


def launcher_request(job: tuple[object, ...]) -> bytes:
    return frame((os.getpid(), job))

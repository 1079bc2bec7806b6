"""Does a step of a sandbox's start in a short-lived fork, so that the memory which the step uses goes with it.

That saves a twentieth of what a sandbox keeps. But a fork takes time in proportion to the size of the process, so only
a template that has preloaded nothing asks for it. Everywhere else the step is simply called.
"""

import os
import sys

from pinfold._errors import SandBoxError
from pinfold._os.job import NO_MORE_PROCESSES, frame, read_frame, why_not_started

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

is_worthwhile = False


def work_aside(step: "Callable[[], T]") -> "T":
    """Returns the step's result, which must consist of builtins. Its SandBoxError or OSError becomes a SandBoxError."""
    if not is_worthwhile:
        return step()
    answer, answer_end = os.pipe()
    try:
        try:
            if (pid := os.fork()) == 0:
                _answer(step, answer_end)
        finally:
            os.close(answer_end)
        message = read_frame(answer)
    except BlockingIOError:
        raise SandBoxError(NO_MORE_PROCESSES) from None
    finally:
        os.close(answer)
    os.waitpid(pid, 0)
    if not isinstance(message, tuple):
        raise SandBoxError(message or "a process that prepares the sandbox died")
    result: T = message[0]
    return result


def _answer(step: "Callable[[], object]", descriptor: int) -> None:
    try:
        with open(descriptor, "wb") as pipe:
            try:
                pipe.write(frame((step(),)))
            except (SandBoxError, OSError) as error:
                pipe.write(frame(why_not_started(error)))
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(0)

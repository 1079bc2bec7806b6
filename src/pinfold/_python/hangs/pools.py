"""Two stand-ins for functions of `multiprocessing.pool`."""

import sys

from pinfold._errors import SandBoxError
from pinfold._python import callers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._python.wrapping import Function


def worker(original: "Function", tasks: "Any", results: "Any", initializer: "Any" = None, *rest: "Any") -> None:
    """A pool replaces a worker whose initializer fails, again and again. So a refusal there fails each task instead."""
    refused: list[SandBoxError] = []

    def initialize(*arguments: object) -> None:
        try:
            callers.call_as_program(initializer, *arguments)
        except SandBoxError as error:
            refused.append(error)
            raise

    try:
        original(tasks, results, initializer and initialize, *rest)
    except SandBoxError:
        if not refused:
            raise
        for job, index, *_ in iter(tasks.get, None):
            results.put((job, index, (False, refused[0])))


def get_context(original: "Function", /, *method: object) -> object:
    """A pool of threads takes one lock from its context. Except under "fork", that would start a helper process."""
    frame = sys._getframe(2)  # Past the wrapper.
    is_of_threads = isinstance(frame.f_locals.get("self"), frame.f_globals.get("ThreadPool", ()))
    return original("fork") if is_of_threads else original(*method)

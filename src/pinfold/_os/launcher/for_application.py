"""The start of a launcher that an application has executed, for a sandbox that cannot be forked from a template."""

import os

from pinfold._os.control import CHANNEL, Application
from pinfold._os.job import Job, read_frame
from pinfold._os.launcher import main

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def serve(control: int, channel: int) -> "NoReturn":
    # In a supervisor's session, a sandbox without rights would have the terminal on which that one asks.
    if os.getsid(0) != os.getpid():
        os.setsid()
    control, channel = _above_channel(control), _above_channel(channel)
    os.dup2(channel, CHANNEL)
    os.close(channel)
    request = read_frame(control)
    if request is None:
        os._exit(0)
    application, job = request
    main.run(lambda: job_of(job), Application(application, control))


def job_of(described: "tuple[Any, ...]") -> Job:
    """Takes what `control.describe_job` made."""
    from pinfold._facts.python_installation import this_python
    from pinfold._os.target import PythonTarget
    from pinfold._policy import Policy

    policy, arguments, modules, import_roots, environment, learn_file, asks = described
    target = PythonTarget(this_python(), arguments, modules=modules, import_roots=import_roots)
    return Job(Policy.from_data(policy), target, environment=environment, learn_file=learn_file, asks=asks)


def _above_channel(descriptor: int) -> int:
    if descriptor > CHANNEL:
        return descriptor
    from fcntl import F_DUPFD, fcntl

    return fcntl(descriptor, F_DUPFD, CHANNEL + 1)

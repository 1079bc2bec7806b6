"""The start of a launcher that an application has executed, for `Interpreter`, `Executor` or `@sandbox`."""

import os

from pinfold._os.control import CHANNEL, Application
from pinfold._os.job import Job, read_frame
from pinfold._os.launcher import main

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def serve(control: int, channel: int) -> "NoReturn":
    control, channel = _above_channel(control), _above_channel(channel)
    os.dup2(channel, CHANNEL)
    os.close(channel)
    request = read_frame(control)
    if request is None:
        os._exit(0)
    pid, policy, (arguments, modules, import_roots), environment, learn_file, working_directory = request
    if working_directory:
        os.chdir(working_directory)

    def make_job() -> Job:
        from pinfold._facts.python_installation import this_python
        from pinfold._os.target import PythonTarget
        from pinfold._policy import Policy

        target = PythonTarget(this_python(), arguments, modules=modules, import_roots=import_roots)
        return Job(Policy.from_data(policy), target, environment=environment, learn_file=learn_file)

    main.run(make_job, Application(pid, control))


def _above_channel(descriptor: int) -> int:
    if descriptor > CHANNEL:
        return descriptor
    from fcntl import F_DUPFD, fcntl

    return fcntl(descriptor, F_DUPFD, CHANNEL + 1)

"""The first process of a sandbox. It runs no code of the program's but preloaded modules, and forks the workers."""

import _signal as signal
import gc
import os
import sys
import types

from pinfold._workers.guest.ending import Ending
from pinfold._workers.guest.fork_server import ForkServer
from pinfold._workers.guest.link import Link
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_description import describe
from pinfold._workers.wire.protocol import CHANNEL, Answer, Setup

_READY = encode(Answer.RESULT, None)


def main() -> None:
    os.set_inheritable(CHANNEL, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # What the application blocks or ignores would be inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    link = Link()
    setup: Setup = link.receive()[0]
    sys.path[:] = setup.path
    sys.argv[:] = [""]
    sys.modules["__main__"] = types.ModuleType("__main__")
    worker = Worker(link)
    try:
        for module in (*setup.preload, setup.service):
            __import__(module)
        if prepare := getattr(sys.modules[setup.service], "prepare", None):
            prepare()
    except BaseException as error:
        link.send(Answer.ERROR, describe(error))
        return
    link.write(_READY)
    sys.stdout.flush()
    sys.stderr.flush()
    ending = Ending(setup.preload)
    gc.freeze()  # A collection in a worker would otherwise copy every page.
    if setup.shares_channel:
        _fork_one_after_another()
    elif not ForkServer(link).serve():
        return
    worker.adopt_process()
    sys.modules[setup.service].serve(worker)
    worker.close_loop()
    ending.finish()


def _fork_one_after_another() -> None:
    """Returns in each new worker. The first one that fails ends the sandbox."""
    while pid := os.fork():
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            os._exit(status if status > 0 else 128 - status)


if __name__ == "__main__":
    main()

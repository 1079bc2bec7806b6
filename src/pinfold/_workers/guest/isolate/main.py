"""The one process in the sandbox of a package that an `isolate=` rule names.

Its arguments come from the keeper: the rule's modules, and the directories in which the program's own modules lie.
"""

import os
import sys
import types

from pinfold._session import LENT_PACKAGES, current
from pinfold._workers.guest.isolate.service import serve
from pinfold._workers.guest.link import Link
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire.protocol import CHANNEL


def main() -> None:
    os.set_inheritable(CHANNEL, False)
    for stream in (1, 2):
        os.dup2(CHANNEL + stream, stream)
        os.close(CHANNEL + stream)
    session = current()
    assert session
    modules, *roots = sys.argv[1:]
    sys.path[:0] = [root for root in roots if root not in sys.path]
    if os.path.isdir(libraries := session.directory + LENT_PACKAGES):
        sys.path.append(libraries)
    sys.argv[:] = [""]
    sys.modules["__main__"] = types.ModuleType("__main__")
    worker = Worker(Link())
    worker.adopt_process()
    serve(worker, modules.split(","))


if __name__ == "__main__":
    main()

"""Confines part of a program: `sandbox`, `Interpreter` and `Executor`, all on one mechanism.

    host/    runs in the application, and reads hostile bytes
    guest/   runs in the sandbox, and is untrusted
    wire/    is what both need: the protocol, and how values and exceptions become data

`host` and `guest` never import each other. Start with `wire/protocol.py`. A program may use `@sandbox` and `sandboxes`
on either side, so `decorator.py` and `blocks.py` check their arguments and then hand over to one half or the other.

Names load on first use, because the sandbox imports this package too.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pinfold._workers.blocks import run as run
    from pinfold._workers.blocks import sandboxes as sandboxes
    from pinfold._workers.decorator import sandbox as sandbox
    from pinfold._workers.host.executor import Executor as Executor
    from pinfold._workers.host.interpreter import AsyncInterpreter as AsyncInterpreter
    from pinfold._workers.host.interpreter import Interpreter as Interpreter
    from pinfold._workers.host.interpreter import RunResult as RunResult
    from pinfold._workers.host.isolate import isolate as isolate
else:
    _HOMES = {
        "AsyncInterpreter": "host.interpreter",
        "Executor": "host.executor",
        "Interpreter": "host.interpreter",
        "RunResult": "host.interpreter",
        "isolate": "host.isolate",
        "run": "blocks",
        "sandbox": "decorator",
        "sandboxes": "blocks",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(name)
        return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)

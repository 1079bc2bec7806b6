"""Confines part of a program: `sandbox`, `Interpreter` and `Executor`, all on one mechanism.

    the application  --pickle-->  a worker, forked from a confined template process
                     <--data----

In the application: decorator, scopes, interpreter, executor and isolated use pool and processes, and pack code with
shipping and outline. In the sandbox: template, worker, unpacking and notebook. On both sides: wire, failures and logs.
Everything in the sandbox is untrusted, the template included.

Names load on first use, because the template imports this package too.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pinfold._workers.host.decorator import sandbox as sandbox
    from pinfold._workers.host.executor import Executor as Executor
    from pinfold._workers.host.interpreter import AsyncInterpreter as AsyncInterpreter
    from pinfold._workers.host.interpreter import Interpreter as Interpreter
    from pinfold._workers.host.interpreter import RunResult as RunResult
    from pinfold._workers.host.scopes import run as run
    from pinfold._workers.host.scopes import sandboxes as sandboxes
else:
    _HOMES = {
        "AsyncInterpreter": "interpreter",
        "Executor": "executor",
        "Interpreter": "interpreter",
        "RunResult": "interpreter",
        "run": "scopes",
        "sandbox": "decorator",
        "sandboxes": "scopes",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(name)
        return getattr(__import__(f"{__name__}.host.{_HOMES[name]}", fromlist=[name]), name)

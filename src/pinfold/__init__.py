"""Pinfold runs Python under a short, deny-by-default policy.

This file lists the whole public interface, with `pinfold.integrations`. Names load on first use, because every
confined interpreter imports this package before the program starts.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._errors import ConfigSyntaxError as ConfigSyntaxError
    from pinfold._errors import Denial as Denial
    from pinfold._errors import EvalInterrupted as EvalInterrupted
    from pinfold._errors import EvalSyntaxRejected as EvalSyntaxRejected
    from pinfold._errors import RuleApiPermissionError as RuleApiPermissionError
    from pinfold._errors import RuleEvalPermissionError as RuleEvalPermissionError
    from pinfold._errors import RuleFileNotFoundError as RuleFileNotFoundError
    from pinfold._errors import RuleModuleNotFoundError as RuleModuleNotFoundError
    from pinfold._errors import RulePermissionError as RulePermissionError
    from pinfold._errors import RuleSocketConnectionRefusedError as RuleSocketConnectionRefusedError
    from pinfold._errors import SandBoxBaseExceptionError as SandBoxBaseExceptionError
    from pinfold._errors import SandBoxCrashError as SandBoxCrashError
    from pinfold._errors import SandBoxError as SandBoxError
    from pinfold._errors import SandBoxProtocolError as SandBoxProtocolError
    from pinfold._errors import SandBoxTimeoutError as SandBoxTimeoutError
    from pinfold._errors import sandbox_denials as sandbox_denials
    from pinfold._evaluation import Evaluator as Evaluator
    from pinfold._evaluation import guarded_eval as guarded_eval
    from pinfold._os.launcher.template import Template as Template
    from pinfold._policy import Policy as Policy
    from pinfold._session import is_in_sandbox as is_in_sandbox
    from pinfold._workers.blocks import run as run
    from pinfold._workers.blocks import sandboxes as sandboxes
    from pinfold._workers.decorator import sandbox as sandbox
    from pinfold._workers.host.executor import Executor as Executor
    from pinfold._workers.host.interpreter import AsyncInterpreter as AsyncInterpreter
    from pinfold._workers.host.interpreter import Interpreter as Interpreter
    from pinfold._workers.host.interpreter import RunResult as RunResult
    from pinfold._workers.host.isolate import isolate as isolate

__version__ = "0.1.0"

_HOMES = {
    "AsyncInterpreter": "_workers.host.interpreter",
    "ConfigSyntaxError": "_errors",
    "Denial": "_errors",
    "EvalInterrupted": "_errors",
    "EvalSyntaxRejected": "_errors",
    "Evaluator": "_evaluation",
    "Executor": "_workers.host.executor",
    "Interpreter": "_workers.host.interpreter",
    "Policy": "_policy",
    "RuleApiPermissionError": "_errors",
    "RuleEvalPermissionError": "_errors",
    "RuleFileNotFoundError": "_errors",
    "RuleModuleNotFoundError": "_errors",
    "RulePermissionError": "_errors",
    "RuleSocketConnectionRefusedError": "_errors",
    "RunResult": "_workers.host.interpreter",
    "SandBoxBaseExceptionError": "_errors",
    "SandBoxCrashError": "_errors",
    "SandBoxError": "_errors",
    "SandBoxProtocolError": "_errors",
    "SandBoxTimeoutError": "_errors",
    "Template": "_os.launcher.template",
    "guarded_eval": "_evaluation",
    "is_in_sandbox": "_session",
    "isolate": "_workers.host.isolate",
    "run": "_workers.blocks",
    "sandbox": "_workers.decorator",
    "sandbox_denials": "_errors",
    "sandboxes": "_workers.blocks",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # Type checkers must not accept every misspelled name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pinfold' has no attribute {name!r}")
        if _HOMES[name].startswith(("_workers", "_os")) and __import__("sys").platform == "win32":
            return __import__("pinfold._facts.windows", fromlist=["refusing"]).refusing(name)
        value = globals()[name] = getattr(__import__(f"pinfold.{_HOMES[name]}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

"""Pinfold's exceptions, and the `Denial` that explains each refusal.

Most classes load on first use: making them would cost each run half a millisecond, on both sides of the exec.
"""

from pinfold._denial import ConfigSyntaxError as ConfigSyntaxError
from pinfold._denial import Denial as Denial
from pinfold._denial import SandBoxError as SandBoxError
from pinfold._denial import printable as printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._error_kinds import EvalInterrupted as EvalInterrupted
    from pinfold._error_kinds import EvalSyntaxRejected as EvalSyntaxRejected
    from pinfold._error_kinds import RuleApiPermissionError as RuleApiPermissionError
    from pinfold._error_kinds import RuleEvalPermissionError as RuleEvalPermissionError
    from pinfold._error_kinds import RuleFileNotFoundError as RuleFileNotFoundError
    from pinfold._error_kinds import RuleModuleNotFoundError as RuleModuleNotFoundError
    from pinfold._error_kinds import RulePermissionError as RulePermissionError
    from pinfold._error_kinds import RuleSocketConnectionRefusedError as RuleSocketConnectionRefusedError
    from pinfold._error_kinds import SandBoxBaseExceptionError as SandBoxBaseExceptionError
    from pinfold._error_kinds import SandBoxCrashError as SandBoxCrashError
    from pinfold._error_kinds import SandBoxProtocolError as SandBoxProtocolError
    from pinfold._error_kinds import SandBoxTimeoutError as SandBoxTimeoutError
    from pinfold._error_kinds import either as either
    from pinfold._error_kinds import restore_either as restore_either
    from pinfold._error_kinds import sandbox_denials as sandbox_denials

if not TYPE_CHECKING:  # Type checkers must not accept every misspelled name.

    def __getattr__(name: str) -> object:
        if name.startswith("_"):  # Each `from` import asks for `__path__`.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pinfold import _error_kinds

        return getattr(_error_kinds, name)

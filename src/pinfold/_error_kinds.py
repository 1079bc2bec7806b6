"""The exceptions that only a denial or a failed call needs. Import them from `_errors`."""

import errno
import sys

from pinfold._denial import Denial, SandBoxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container


class _Refusal:
    """Comes first among the bases, before the builtin's own way to print and pickle."""

    denial: Denial

    def __str__(self) -> str:
        return str(self.denial)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.denial,), self.__dict__


class _RuleOSError(_Refusal, OSError, SandBoxError):
    denial: Denial
    _ERRNO = errno.EACCES

    def __init__(self, denial: Denial) -> None:
        OSError.__init__(self, self._ERRNO, str(denial))
        self.denial = denial
        if denial.action in ("read", "write", "exec"):
            self.filename = denial.target


class RulePermissionError(_RuleOSError, PermissionError):
    """The policy does not allow this access to a file, a program or a port."""

    __module__ = "pinfold"


class RuleFileNotFoundError(_RuleOSError, FileNotFoundError):
    """The policy hides this file."""

    __module__ = "pinfold"
    _ERRNO = errno.ENOENT


class RuleSocketConnectionRefusedError(_RuleOSError, ConnectionRefusedError):
    """The policy does not allow this connection or lookup."""

    __module__ = "pinfold"
    _ERRNO = errno.ECONNREFUSED


class RuleApiPermissionError(_RuleOSError, PermissionError):
    """The policy does not allow this sensitive call."""

    __module__ = "pinfold"
    _ERRNO = errno.EPERM


class RuleEvalPermissionError(_RuleOSError, PermissionError):
    """Evaluated source reached for something that the eval keys do not open."""

    __module__ = "pinfold"
    _ERRNO = errno.EPERM


class RuleModuleNotFoundError(_Refusal, ModuleNotFoundError, SandBoxError):
    """The policy does not allow this import."""

    __module__ = "pinfold"
    denial: Denial

    def __init__(self, denial: Denial) -> None:
        ModuleNotFoundError.__init__(self, str(denial), name=denial.target)
        self.denial = denial

    if sys.version_info >= (3, 15):

        def __getattribute__(self, attribute: str) -> object:
            """Given a module's name, `traceback` would put its own guess in the place of our message."""
            if attribute == "name" and sys._getframe(1).f_globals.get("__name__") == "traceback":
                return None
            return super().__getattribute__(attribute)


class _NotMissing(type):
    """For a class that `except RuleFileNotFoundError` catches and `except FileNotFoundError` does not."""

    def mro(cls) -> list[type]:
        return [base for base in super().mro() if base is not FileNotFoundError]


_combined: dict[tuple[type, type, bool], type[OSError]] = {}


def either(first: type[OSError], second: type[OSError], is_visible: bool = False) -> type[OSError]:
    """A class that looks like `first` and is also caught as `second`, where another host might raise either.

    A file that `is_visible` must not pass for missing with code that knows only the builtin exceptions.
    """
    key = first, second, is_visible
    if key not in _combined:
        members: dict[str, object] = {
            "__module__": first.__module__,
            "__reduce__": lambda error: (_unpickle_either, (key, error.denial), vars(error)),
            "_stands_in": True,  # So that a search by name finds `first`.
            **({"_ERRNO": errno.EACCES} if is_visible else {}),
        }
        _combined[key] = (_NotMissing if is_visible else type)(first.__name__, (first, second), members)
    return _combined[key]


def _unpickle_either(key: tuple[type[OSError], type[OSError], bool], denial: Denial) -> OSError:
    return either(*key)(denial)


def restore_either(cls: type, lineage: "Container[tuple[str, str]]") -> type:
    """The class that `either` made of `cls` in another process, given the (module, name) of each of its bases."""
    for other in (RuleFileNotFoundError, RulePermissionError):
        if issubclass(cls, _RuleOSError) and not issubclass(cls, other) and ("pinfold", other.__name__) in lineage:
            return either(cls, other, ("builtins", "FileNotFoundError") not in lineage)
    return cls


class EvalSyntaxRejected(SandBoxError, SyntaxError):
    """Source was refused before it ran. `denials` holds each violation."""

    __module__ = "pinfold"

    def __init__(self, message: str, denials: tuple[Denial, ...] = ()) -> None:
        SyntaxError.__init__(self, message)
        self.denials = tuple(denials)
        self.denial = self.denials[0] if self.denials else None

    def __str__(self) -> str:
        # SyntaxError would append a file and a line to the last suggested rule.
        return str(self.msg) if self.denials else SyntaxError.__str__(self)


class EvalInterrupted(SandBoxError):
    """Evaluated source ran past one of its budgets."""

    __module__ = "pinfold"

    def __init__(self, cause: Denial | str = "") -> None:
        super().__init__(cause)
        self.denial = cause if isinstance(cause, Denial) else None


class SandBoxProtocolError(SandBoxError):
    """A sandbox sent something that is not valid data, or a value cannot cross to it or from it."""

    __module__ = "pinfold"


class SandBoxBaseExceptionError(SandBoxError):
    """Confined code raised `SystemExit`, `KeyboardInterrupt` or their kin, which must not end the caller."""

    __module__ = "pinfold"


class SandBoxTimeoutError(TimeoutError, SandBoxError):
    """A call into a sandbox ran past its time limit."""

    __module__ = "pinfold"


class SandBoxCrashError(SandBoxError):
    """The process that ran a call died."""

    __module__ = "pinfold"


def sandbox_denials(exception: BaseException) -> list[str]:
    """Return the denials behind an exception as "ExceptionName: message", innermost first.

    The list is empty for an ordinary error, so a caller can tell a refusal that a library has wrapped from a fault.
    """
    found: list[str] = []
    seen: set[int] = set()
    pending: list[object] = [exception]
    while pending:
        current = pending.pop()
        if not isinstance(current, BaseException) or id(current) in seen:
            continue
        seen.add(id(current))
        if isinstance(current, (EvalSyntaxRejected, EvalInterrupted)) or (
            isinstance(current, SandBoxError) and current.denial
        ):
            found.append(f"{type(current).__name__}: {current}")
        # An exception from another process has lost its chain, and carries the chain's denials instead.
        found += reversed(getattr(current, "__sandbox_denials__", ()))
        pending += (current.__context__, current.__cause__, *current.args)
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions
    return list(dict.fromkeys(reversed(found)))

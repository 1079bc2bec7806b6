"""Pinfold's exceptions, and the `Denial` that explains each refusal."""

import errno

_VERBS = {"connect": "connect to", "listen": "listen on", "lookup": "look up", "env": "read the variable"}


def printable(text: str) -> str:
    """Escape what a terminal or a line-based log would act on."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class Denial:
    """One refused action: what was tried, why it was refused, and the policy line that would allow it."""

    __module__ = "pinfold"
    _FIELDS = ("action", "target", "reason", "suggestion", "rule", "origin")
    __slots__ = _FIELDS
    action: str
    target: str
    reason: str
    suggestion: str
    rule: str
    origin: str

    def __init__(
        self, action: str, target: str, reason: str, suggestion: str = "", rule: str = "", origin: str = ""
    ) -> None:
        for name, value in zip(self._FIELDS, (action, target, reason, suggestion, rule, origin), strict=True):
            if not isinstance(value, str):
                raise TypeError(f"a denial's {name} must be a str, not {type(value).__name__}")
            object.__setattr__(self, name, value)

    def to_data(self) -> tuple[str, str, str, str, str, str]:
        return self.action, self.target, self.reason, self.suggestion, self.rule, self.origin

    def with_target(self, target: str) -> "Denial":
        return Denial(self.action, target, self.reason, self.suggestion, self.rule, self.origin)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Denial cannot be changed")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("a Denial cannot be changed")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Denial) and self.to_data() == other.to_data()

    def __hash__(self) -> int:
        return hash(self.to_data())

    def __reduce__(self) -> tuple[object, ...]:
        return Denial, self.to_data()

    def __repr__(self) -> str:
        return f"Denial{self.to_data()!r}"

    def __str__(self) -> str:
        text = printable(f"cannot {_VERBS.get(self.action, self.action)} '{self.target}': {self.reason}")
        return f"{text}\n  to allow it, add: {printable(self.suggestion)}" if self.suggestion else text


class SandBoxError(RuntimeError):
    """The base of every exception that Pinfold raises."""

    __module__ = "pinfold"
    denial: Denial | None = None


class ConfigSyntaxError(SandBoxError):
    """A policy is invalid. `errors` holds each mistake, with its file and line."""

    __module__ = "pinfold"

    def __init__(self, *errors: str) -> None:
        super().__init__(*errors)
        self.errors = [printable(error) for error in errors]

    def __str__(self) -> str:
        if len(self.errors) == 1:
            return self.errors[0]
        return "\n  ".join([f"the policy has {len(self.errors)} errors:", *self.errors])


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

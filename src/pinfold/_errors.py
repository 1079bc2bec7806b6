"""Pinfold's exceptions, and the `Denial` that explains each refusal.

Most classes load on first use: making them would cost each run half a millisecond, on both sides of the exec.
"""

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


if not TYPE_CHECKING:  # Type checkers must not accept every misspelled name.

    def __getattr__(name: str) -> object:
        if name.startswith("_"):  # Each `from` import asks for `__path__`.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pinfold import _error_kinds

        return getattr(_error_kinds, name)

"""`Denial`, which explains each refusal, and the two exceptions that every run needs. Import them from `_errors`."""

_VERBS = {
    "connect": "connect to",
    "listen": "listen on",
    "lookup": "look up",
    "env": "read the variable",
    "http": "send",
}


def verb_of(action: str) -> str:
    return _VERBS.get(action, action)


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
        attempt = f"cannot {verb_of(self.action)} '{self.target}'"
        text = printable(f"{'a limit was reached' if self.action == 'limit' else attempt}: {self.reason}")
        return f"{text}\n  to allow it, add: {printable(self.suggestion)}" if self.suggestion else text


def with_remark(denial: Denial, remark: str) -> Denial:
    return Denial(denial.action, denial.target, denial.reason + remark, denial.suggestion, denial.rule, denial.origin)


def with_suggestion(denial: Denial, suggestion: str) -> Denial:
    return Denial(denial.action, denial.target, denial.reason, suggestion, denial.rule, denial.origin)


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

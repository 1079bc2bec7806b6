"""Where denials and learned rules go. Inside a sandbox the Python layer attaches itself here."""

from collections.abc import Callable

from pinfold._errors import Denial, RuleEvalPermissionError

on_denial: list[Callable[[Denial], object]] = []
on_learned: list[Callable[[str], object]] = []


def record(denial: Denial) -> Denial:
    for listener in on_denial:
        listener(denial)
    return denial


def learn(rule: str) -> None:
    for listener in on_learned:
        listener(rule)


def refusal(target: str, reason: str) -> RuleEvalPermissionError:
    """The error for something that no eval key opens."""
    return RuleEvalPermissionError(record(Denial("eval", target, reason)))

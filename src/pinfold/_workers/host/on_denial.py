"""Calls an application's `on_denial`, and remembers its answers for all the sandboxes of one object."""

import inspect
import warnings
from collections.abc import Awaitable, Callable
from typing import Any

from pinfold._errors import Denial, SandBoxError
from pinfold._policy import Policy
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions.questions import SECONDS_TO_ANSWER
from pinfold._workers.host.deadlines import Expired, deadline
from pinfold._workers.host.event_loops import wait_on
from pinfold._workers.host.questions import Decide

OnDenial = Callable[[Denial], bool | Awaitable[bool | None] | None]


def decider(on_denial: OnDenial, policy: Policy, find_loop: Callable[[], Any]) -> Decide | None:
    """None if nothing is to be asked. `find_loop` gives the event loop for an async function."""
    if not callable(on_denial):
        raise TypeError("on_denial must be a function that takes a Denial, and returns True to grant its suggestion")
    if policy.locked or policy.learning or not capabilities_of(policy).confines:
        return None
    if not capabilities_of(policy).has_kernel:
        raise SandBoxError(f"on_denial needs a kernel provider, and os-sandbox={policy.provider} is none")
    answers: dict[str, bool] = {}

    def decide(denial: Denial, is_moot: Callable[[], bool]) -> bool | None:
        if denial.suggestion not in answers:
            answer = _call(on_denial, denial, find_loop, is_moot)
            if answer is not None and not is_moot():
                answers[denial.suggestion] = answer
        return answers.get(denial.suggestion)

    return decide


def _call(
    on_denial: OnDenial, denial: Denial, find_loop: Callable[[], Any], is_moot: Callable[[], bool]
) -> bool | None:
    until = deadline(SECONDS_TO_ANSWER)
    try:
        answer: object = on_denial(denial)
        if inspect.isawaitable(answer):
            answer = wait_on(find_loop(), answer, until, is_moot)
    except Expired:
        return None
    except Exception as error:
        _warn(f"on_denial raised {type(error).__name__}: {error}")
        return None
    if answer is not None and not isinstance(answer, bool):  # Such as the text "no", which is true.
        _warn(f"on_denial returned an object of type {type(answer).__name__} in place of True or False")
    return None if answer is None else answer is True


def _warn(text: str) -> None:
    warnings.warn(f"pinfold: {text}, which counts as no", RuntimeWarning, stacklevel=1)

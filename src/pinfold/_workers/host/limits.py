"""A call's time limit, and the errors that say which limit ended it."""

from pinfold._errors import Denial, SandBoxCrashError, SandBoxError, SandBoxTimeoutError
from pinfold._policy import Policy


def time_limit(policy: Policy, timeout: float | None) -> float | None:
    """A timeout may shorten `limit-time`, never lengthen it."""
    limit = policy.limit("limit-time")
    return timeout if limit is None else limit if timeout is None else min(limit, timeout)


def timeout_error(policy: Policy, seconds: float | None) -> SandBoxError:
    rule = policy.rule_for("limit-time")
    if rule and rule.number == seconds:
        error = SandBoxTimeoutError(f"the call was stopped after {seconds:g} s by '{rule.text}' ({rule.origin})")
        error.denial = rule.refuse("limit", "time")
        return error
    return SandBoxTimeoutError(
        "the call was cancelled" if seconds is None else f"the call took more than {seconds:g} s"
    )


def limit_error(denial: Denial) -> SandBoxCrashError:
    error = SandBoxCrashError(f"the call was stopped by '{denial.rule}' ({denial.origin})")
    error.denial = denial
    return error

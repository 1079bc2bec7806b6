"""A call's time limit, and the errors that say which limit ended it."""

import errno
import os

from pinfold._errors import Denial, SandBoxCrashError, SandBoxError, SandBoxTimeoutError
from pinfold._policy import Policy

_KEYS_BY_ERRNO = {
    errno.EAGAIN: ("limit-processes", "limit-threads"),
    errno.EFBIG: ("limit-file-size",),
    errno.EMFILE: ("limit-open-files",),
    errno.ENOMEM: ("limit-memory",),
    errno.ENOSPC: ("limit-disk",),
}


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


def start_error(policy: Policy, number: int) -> SandBoxError:
    """`number` is the errno of a fork server that could not start a worker."""
    if rules := _rules(policy, _KEYS_BY_ERRNO.get(number, ())):
        cause = f"; {rules} also counts the process that starts the workers"
    else:
        cause = "; the host has reached its limit on processes" if number == errno.EAGAIN else ""
    return SandBoxError(f"cannot start a worker: {os.strerror(number)}{cause}")


def name_limit(error: Exception, policy: Policy) -> None:
    """The kernel enforces some limits with an ordinary error, which does not say that a rule is behind it."""
    keys: tuple[str, ...] = ()
    if isinstance(error, OSError) and isinstance(error.errno, int):
        keys = _KEYS_BY_ERRNO.get(error.errno, ())
    elif isinstance(error, MemoryError):
        keys = _KEYS_BY_ERRNO[errno.ENOMEM]
    elif type(error) is RuntimeError and error.args[:1] == ("can't start new thread",):
        keys = _KEYS_BY_ERRNO[errno.EAGAIN]
    if rules := _rules(policy, keys):
        error.add_note(f"the sandbox may have reached {rules}")


def _rules(policy: Policy, keys: tuple[str, ...]) -> str:
    return " or ".join(f"'{rule.text}' ({rule.origin})" for key in keys if (rule := policy.rule_for(key)))

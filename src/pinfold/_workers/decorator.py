"""`@sandbox`. In the application it makes a function call a worker. In a sandbox the function is simply called."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, overload

from pinfold._policy import Policy
from pinfold._session import current
from pinfold._workers.wire.arguments import PolicyLike, check_timeout

F = TypeVar("F", bound=Callable[..., Any])


@overload
def sandbox(function: F, /, *, policy: PolicyLike | None = None, timeout: float | None = None) -> F: ...
@overload
def sandbox(*, policy: PolicyLike | None = None, timeout: float | None = None) -> Callable[[F], F]: ...
def sandbox(function: Any = None, /, *, policy: PolicyLike | None = None, timeout: float | None = None) -> Any:
    """Make a plain, async or generator function run in a confined worker.

    Without `policy` it has that of the enclosing `with sandboxes()`, else ./.py-sandboxes, else the built-in one.
    `timeout` is in seconds, for each call or for each step of a generator.
    """
    check_timeout(timeout)
    if policy is not None and not isinstance(policy, Policy):
        policy = os.path.abspath(policy)
    if function is None:
        return functools.partial(sandbox, policy=policy, timeout=timeout)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(sandbox(function.__func__, policy=policy, timeout=timeout))
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"@sandbox takes a function, not {function!r}; a policy is given as @sandbox(policy=...)")
    name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "<unnamed>")
    is_named = "<" not in name[1] and not hasattr(function, "__sandbox__") and not inspect.ismethod(function)
    if current():
        from pinfold._workers.guest import nesting

        return nesting.decorate(function, name if is_named else None, policy)
    from pinfold._workers.host.functions import wrappers

    return wrappers.decorate(function, name if is_named else None, policy, timeout)

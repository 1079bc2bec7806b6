"""Which policy applies: the one that is given, else that of the enclosing `with sandboxes()`, else a file's."""

import contextvars
import os
from collections.abc import Sequence
from typing import Any, Self

from pinfold._errors import SandBoxError
from pinfold._policy import DEFAULT_FILE, Policy, quote, select_policy
from pinfold._policy.language.values import says_never
from pinfold._session import current
from pinfold._workers.host.functions.pool import Pool
from pinfold._workers.wire.arguments import PolicyLike, calling_module, refuse_nesting

_entered: contextvars.ContextVar[tuple["Scope", ...]] = contextvars.ContextVar("sandboxes", default=())
_open: list["Scope"] = []  # In all threads, as a new thread does not inherit its parent's context.


class Scope:
    """One `with sandboxes()` block."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.is_open = False
        self.outer: tuple[Scope, ...] = ()

    def start(self) -> None:
        try:
            self.pool.start()
        except BaseException:
            self.pool.close(graceful=False)
            raise

    def publish(self) -> Self:
        self.is_open, self.outer = True, tuple(scope for scope in _entered.get() if scope.is_open)
        _entered.set((*self.outer, self))
        _open.append(self)
        return self

    def withdraw(self) -> Pool:
        _open.remove(self)
        self.is_open = False
        _entered.set(tuple(scope for scope in _entered.get() if scope.is_open))
        return self.pool


def enclosing_pool() -> Pool | None:
    for scope in reversed(_entered.get()):
        if scope.is_open:
            return scope.pool
    if not (scopes := _open.copy()):
        return None
    *others, last = scopes
    if any(other not in last.outer and other.pool.policy != last.pool.policy for other in others):
        raise SandBoxError(
            "several `with sandboxes()` blocks with different policies are open, and this thread is in none of "
            "them: give the function a policy, or start the thread with contextvars.copy_context().run"
        )
    return last.pool


def choose_policy(
    policy: PolicyLike | None, rules: Sequence[str] = (), *, caller: dict[str, Any] | None = None
) -> Policy:
    """With `learn=FILE` among its rules, the result is a learning policy. `caller` is the asking module's globals."""
    if policy is not None and not isinstance(policy, Policy | str | os.PathLike):
        raise TypeError(f"policy must be a Policy or a path, not {type(policy).__name__}")
    name = DEFAULT_FILE if policy is None else policy
    if isinstance(name, str) and (own := _file_of_package(name, calling_module() if caller is None else caller)):
        policy, rules = own, [f"learn={quote(own)}" if rule == f"learn={name}" else rule for rule in rules]
    learns = any(rule.startswith("learn=") and not says_never(rule.removeprefix("learn=")) for rule in rules)
    chosen = select_policy(policy, rules, missing_ok=learns)
    return chosen.for_learning() if chosen.learn_file and not chosen.learning else chosen


def _file_of_package(name: str, caller: dict[str, Any]) -> str | None:
    """A package may ship a policy. A bare file name is looked for from the caller up to its top-level package."""
    package, directory = caller.get("__package__"), caller.get("__file__")
    if package and isinstance(directory, str) and os.sep not in name:
        for _ in package.split("."):
            directory = os.path.dirname(os.path.abspath(directory))
            if os.path.lexists(path := os.path.join(directory, name)):
                return path
    return None


def policy_for_new_sandbox(policy: PolicyLike | None, what: str) -> Policy:
    if current():
        refuse_nesting(f"{what} needs a sandbox of its own")
    pool = enclosing_pool() if policy is None else None
    return pool.policy if pool else choose_policy(policy)

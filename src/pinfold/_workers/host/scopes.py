"""Which policy applies: the one that is given, else that of the enclosing `with sandboxes()`, else a file's."""

import contextvars
import os
import threading
from collections.abc import Sequence
from typing import Self

from pinfold._errors import SandBoxError
from pinfold._policy import Policy, select_policy
from pinfold._session import current
from pinfold._workers.host.pool import Pool
from pinfold._workers.wire.arguments import PolicyLike, refuse_nesting

_entered: contextvars.ContextVar[tuple["Scope", ...]] = contextvars.ContextVar("sandboxes", default=())
_open: list["Scope"] = []  # In all threads, as a new thread does not inherit its parent's context.
_lock = threading.Lock()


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
        with _lock:
            _open.append(self)
        return self

    def withdraw(self) -> Pool:
        with _lock:
            _open.remove(self)
            self.is_open = False
        _entered.set(tuple(scope for scope in _entered.get() if scope.is_open))
        return self.pool


def enclosing_pool() -> Pool | None:
    for scope in reversed(_entered.get()):
        if scope.is_open:
            return scope.pool
    with _lock:
        if not _open:
            return None
        *others, last = _open
        if any(other not in last.outer and other.pool.policy != last.pool.policy for other in others):
            raise SandBoxError(
                "several `with sandboxes()` blocks with different policies are open, and this thread is in none of "
                "them: give the function a policy, or start the thread with contextvars.copy_context().run"
            )
        return last.pool


def choose_policy(policy: PolicyLike | None, rules: Sequence[str] = ()) -> Policy:
    """With `learn=FILE` among its rules, the result is a learning policy."""
    if policy is not None and not isinstance(policy, Policy | str | os.PathLike):
        raise TypeError(f"policy must be a Policy or a path, not {type(policy).__name__}")
    learns = any(rule.startswith("learn=") and rule != "learn=false" for rule in rules)
    chosen = select_policy(policy, rules, missing_ok=learns)
    return chosen.for_learning() if chosen.learn_file and not chosen.learning else chosen


def policy_for_new_sandbox(policy: PolicyLike | None, what: str) -> Policy:
    if current():
        refuse_nesting(f"{what} needs a sandbox of its own")
    pool = enclosing_pool() if policy is None else None
    return pool.policy if pool else choose_policy(policy)

"""`sandboxes` and `run`: the block that gives its policy to everything that names none."""

import contextvars
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pinfold._errors import SandBoxError
from pinfold._policy import DEFAULT_FILE, Policy, select_policy
from pinfold._session import current
from pinfold._workers.guest.unpacking import refuse_nesting

if TYPE_CHECKING:
    from pinfold._workers.host.pool import Pool

T = TypeVar("T")
PolicyLike = Policy | str | os.PathLike[str]

_entered: contextvars.ContextVar[tuple["sandboxes", ...]] = contextvars.ContextVar("sandboxes", default=())
_open: list["sandboxes"] = []  # In all threads, as a new thread does not inherit its parent's context.
_lock = threading.Lock()


def enclosing_pool() -> "Pool | None":
    for scope in reversed(_entered.get()):
        if scope._pool:
            return scope._pool
    with _lock:
        if not _open:
            return None
        *others, last = _open
        if any(other not in last._outer and other._policy != last._policy for other in others):
            raise SandBoxError(
                "several `with sandboxes()` blocks with different policies are open, and this thread is in none of "
                "them: give the function a policy, or start the thread with contextvars.copy_context().run"
            )
        return last._pool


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


def is_current_policy(policy: PolicyLike) -> bool:
    """Whether this process is confined by just that policy. Its file is usually not readable from inside."""
    session = current()
    assert session
    own = session.policy
    if isinstance(policy, Policy):
        return policy.rules is own.rules or {rule.meaning for rule in policy.rules} == {r.meaning for r in own.rules}
    is_widened = any(rule.origin == "command line" and rule.key not in ("os-sandbox", "learn") for rule in own.rules)
    return own.sources[:1] == (os.path.abspath(policy),) and not is_widened


class sandboxes:
    """A block, plain or async, in which `@sandbox` functions without a policy of their own run under this one.

    `init_fn` runs in each worker before its first call. `sandboxes_config` is a `Policy`, a file, or a folder with a
    `.py-sandboxes`. `envs` replaces `os.environ` as the source of `env=` rules. Each further keyword is a rule, with
    `_` for `-`: `os_sandbox="landlock"`, `expose_ro=["./a", "./b"]`, `learn=".py-sandboxes"`.
    """

    def __init__(
        self,
        init_fn: Callable[[], object] | None = None,
        sandboxes_config: PolicyLike | None = None,
        *,
        envs: Mapping[str, str] | None = None,
        python_args: Sequence[str] | None = None,
        graceful_shutdown: bool = True,
        **rules: object,
    ) -> None:
        if "policy" in rules and sandboxes_config is None:  # The name that the rest of the interface uses.
            sandboxes_config = rules.pop("policy")  # type: ignore[assignment]
        if init_fn is not None and not callable(init_fn):
            raise TypeError("init_fn must be callable; a policy is the second argument, or sandboxes_config=")
        if isinstance(python_args, str):
            raise TypeError('python_args must be a list, such as ["-X", "dev"]')
        if isinstance(sandboxes_config, str | os.PathLike) and os.path.isdir(sandboxes_config):
            sandboxes_config = os.path.join(sandboxes_config, DEFAULT_FILE)
        self._init_fn = init_fn
        self._config = sandboxes_config
        self._envs = None if envs is None else dict(envs)
        self._python_args = tuple(python_args or ())
        self._graceful = graceful_shutdown
        self._rules = [rule for key, value in rules.items() for rule in _as_rules(key, value)]
        self._policy: Policy | None = None
        self._pool: Pool | None = None
        self._outer: tuple[sandboxes, ...] = ()

    def __enter__(self) -> Self:
        if current():
            if isinstance(started := self._start_inside(), Coroutine):
                import asyncio

                asyncio.run(started)
        else:
            self._publish(self._start())
        return self

    def __exit__(self, *exception: object) -> None:
        if pool := self._withdraw():
            pool.close(self._graceful)

    async def __aenter__(self) -> Self:
        if current():
            if isinstance(started := self._start_inside(), Awaitable):
                await started
        else:
            from pinfold._workers.host.threads import in_thread

            self._publish(await in_thread(self._start))
        return self

    async def __aexit__(self, *exception: object) -> None:
        if pool := self._withdraw():
            from pinfold._workers.host.threads import in_thread

            await in_thread(pool.close, self._graceful)

    def _start_inside(self) -> object:
        """The whole program is confined already, so functions are simply called."""
        has_rules = any(not rule.startswith(("os-sandbox=", "py-sandbox=", "learn=")) for rule in self._rules)
        if has_rules or (self._config is not None and not is_current_policy(self._config)):
            refuse_nesting("this `with sandboxes()` block has a policy of its own")
        return self._init_fn() if self._init_fn else None

    def _start(self) -> "Pool":
        from pinfold._workers.host.pool import Pool

        if self._pool:
            raise SandBoxError("this `sandboxes()` is open already")
        self._policy = choose_policy(self._config, self._rules)
        pool = Pool(self._policy, self._init_fn, self._python_args, self._envs)
        try:
            pool.start()
        except BaseException:
            pool.close(graceful=False)
            raise
        return pool

    def _publish(self, pool: "Pool") -> None:
        self._pool, self._outer = pool, tuple(scope for scope in _entered.get() if scope._pool)
        _entered.set((*self._outer, self))
        with _lock:
            _open.append(self)

    def _withdraw(self) -> "Pool | None":
        with _lock:
            if self in _open:
                _open.remove(self)
            pool, self._pool = self._pool, None
        _entered.set(tuple(scope for scope in _entered.get() if scope._pool))
        return pool


def _as_rules(key: str, value: object) -> list[str]:
    values = value if isinstance(value, list | tuple | set | frozenset) else [] if value is None else [value]
    return [f"{key.replace('_', '-')}={_as_text(item)}" for item in values]


def _as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        from pinfold._policy import quote

        return quote(os.fspath(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def run(
    main: Coroutine[Any, Any, T],
    *,
    init_fn: Callable[[], object] | None = None,
    sandboxes_config: PolicyLike | None = None,
    envs: Mapping[str, str] | None = None,
    python_args: Sequence[str] | None = None,
    graceful_shutdown: bool = True,
    **rules: object,
) -> T:
    """`asyncio.run(main)` inside `async with sandboxes(...)`. `main` itself is not confined."""
    import asyncio

    if not asyncio.iscoroutine(main):
        raise ValueError(f"a coroutine was expected, such as main(), not {main!r}")

    async def within_scope() -> T:
        async with sandboxes(
            init_fn, sandboxes_config, envs=envs, python_args=python_args, graceful_shutdown=graceful_shutdown, **rules
        ):
            return await main

    try:
        return asyncio.run(within_scope())
    finally:
        main.close()

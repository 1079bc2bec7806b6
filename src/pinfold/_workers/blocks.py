"""`sandboxes` and `run`: the block that gives its policy to everything that names none."""

import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pinfold._errors import SandBoxError
from pinfold._policy import DEFAULT_FILE
from pinfold._session import current
from pinfold._workers.wire.arguments import PolicyLike, calling_module

if TYPE_CHECKING:
    from pinfold._workers.host.scopes import Scope

T = TypeVar("T")


class sandboxes:
    """A block, plain or async, in which `@sandbox` functions without a policy of their own run under this one.

    `init_fn` runs in each worker before its first call. `sandboxes_config` is a `Policy`, a file, or a directory with a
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
        self._caller = calling_module()
        self._init_fn = init_fn
        self._config = sandboxes_config
        self._envs = None if envs is None else dict(envs)
        self._python_args = tuple(python_args or ())
        self._graceful = graceful_shutdown
        self._rules = [rule for key, value in rules.items() for rule in _as_rules(key, value)]
        self._scope: Scope | None = None

    def __enter__(self) -> Self:
        if not current():
            scope = self._make_scope()
            scope.start()
            self._scope = scope.publish()
        elif isinstance(started := self._enter_inside(), Coroutine):
            import asyncio

            asyncio.run(started)
        return self

    def __exit__(self, *exception: object) -> None:
        scope, self._scope = self._scope, None
        if scope:
            scope.withdraw().close(self._graceful)

    async def __aenter__(self) -> Self:
        if not current():
            from pinfold._workers.host.deadlines import in_thread

            scope = self._make_scope()
            await in_thread(scope.start)
            self._scope = scope.publish()
        elif isinstance(started := self._enter_inside(), Awaitable):
            await started
        return self

    async def __aexit__(self, *exception: object) -> None:
        scope, self._scope = self._scope, None
        if scope:
            from pinfold._workers.host.deadlines import in_thread

            await in_thread(scope.withdraw().close, self._graceful)

    def _enter_inside(self) -> object:
        from pinfold._workers.guest import nesting

        return nesting.enter_block(self._init_fn, self._config, self._rules)

    def _make_scope(self) -> "Scope":
        from pinfold._workers.host.functions.pool import Pool
        from pinfold._workers.host.scopes import Scope, choose_policy

        if self._scope:
            raise SandBoxError("this `sandboxes()` is open already")
        policy = choose_policy(self._config, self._rules, caller=self._caller)
        return Scope(Pool(policy, self._init_fn, self._python_args, self._envs))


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

    async def within(block: sandboxes) -> T:
        async with block:
            return await main

    try:
        options: dict[str, Any] = {
            "envs": envs,
            "python_args": python_args,
            "graceful_shutdown": graceful_shutdown,
            **rules,
        }
        return asyncio.run(within(sandboxes(init_fn, sandboxes_config, **options)))
    finally:
        main.close()

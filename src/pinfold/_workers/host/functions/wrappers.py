"""What a `@sandbox` function is in the application: a wrapper that sends each call to a pool."""

import functools
import inspect
import itertools
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from pinfold._errors import SandBoxError
from pinfold._policy import Policy
from pinfold._workers.host.functions.pool import Call, Pool
from pinfold._workers.host.scopes import choose_policy, enclosing_pool
from pinfold._workers.host.shipping.outline import sandboxed, source_of

_keys = itertools.count()
_pools: weakref.WeakValueDictionary[Policy, Pool] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def decorate(
    function: Callable[..., Any], name: tuple[str, str] | None, policy: Policy | str | None, timeout: float | None
) -> Callable[..., Any]:
    """`name` is the function's module and qualified name, if those lead to it."""
    entry = _Sandboxed(function, policy, timeout)
    if name:
        if name[0] in sys.modules:
            source_of(sys.modules[name[0]])
        entries = sandboxed.setdefault(name[0], {})
        if name[1] not in entries or entries[name[1]].function is not function:  # The definition's own comes first.
            entries[name[1]] = entry
    return entry.wrapper


class _Sandboxed:
    def __init__(self, function: Callable[..., Any], policy: Policy | str | None, timeout: float | None) -> None:
        self.function = function
        self._policy = policy
        self._pool: Pool | None = None
        self._call = functools.partial(Call, function, next(_keys), timeout)
        self.wrapper: Callable[..., Any] = functools.wraps(function)(self._make_wrapper())
        self.wrapper.__sandbox__ = self  # type: ignore[attr-defined]

    def may_run_under(self, policy: Policy) -> bool:
        try:
            return self._policy is None or self._find_pool().policy == policy
        except SandBoxError:
            return False

    def _find_pool(self) -> Pool:
        if self._policy is None and (pool := enclosing_pool()):
            return pool
        if self._pool is None:
            policy = choose_policy(self._policy, caller=getattr(self.function, "__globals__", {}))
            with _lock:  # Functions with the same policy share their workers, and so their module's state.
                self._pool = _pools.get(policy) or _pools.setdefault(policy, Pool(policy))
        return self._pool

    def _make_wrapper(self) -> Callable[..., Any]:
        def plain(*args: Any, **kwargs: Any) -> Any:
            return self._find_pool().call(self._call(args, kwargs))

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from self._find_pool().iterate(self._call(args, kwargs)))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await self._find_pool().call_async(self._call(args, kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            pool = self._find_pool()
            items = pool.iterate(self._call(args, kwargs), has_turn=True)
            step: list[Any] = [items.send, None]
            while found := await pool.in_turn(_advance, *step):
                try:
                    step = [items.send, (yield found[0])]
                except Exception as error:
                    step = [items.throw, error]
                except BaseException:
                    await pool.in_turn(items.close)
                    raise

        if inspect.isasyncgenfunction(self.function):
            return async_generator
        if inspect.iscoroutinefunction(self.function):
            return coroutine
        return generator if inspect.isgeneratorfunction(self.function) else plain


def _advance(method: Callable[[Any], Any], argument: object) -> tuple[Any, ...]:
    try:
        return (method(argument),)
    except StopIteration:
        return ()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)

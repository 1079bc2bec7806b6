"""`@sandbox`. A worker imports this module too, so what only the application needs is loaded late."""

import functools
import inspect
import itertools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar, overload

from pinfold._errors import SandBoxError
from pinfold._policy import Policy
from pinfold._session import current
from pinfold._workers.guest import unpacking
from pinfold._workers.host.limits import check_timeout
from pinfold._workers.host.scopes import PolicyLike, choose_policy, enclosing_pool, is_current_policy

if TYPE_CHECKING:
    from pinfold._workers.host.pool import Pool

F = TypeVar("F", bound=Callable[..., Any])

_keys = itertools.count()
_pools: "weakref.WeakValueDictionary[Policy, Pool]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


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
        if is_named:
            unpacking.undecorated[name] = function
        return unpacking.nested(function, policy is not None and not is_current_policy(policy))
    entry = _Sandboxed(function, policy, timeout)
    if is_named:
        from pinfold._workers.host.shipping import sandboxed

        entries = sandboxed.setdefault(name[0], {})
        if name[1] not in entries or entries[name[1]].function is not function:  # The definition's own comes first.
            entries[name[1]] = entry
    return entry.wrapper


class _Sandboxed:
    def __init__(self, function: Callable[..., Any], policy: Policy | str | None, timeout: float | None) -> None:
        from pinfold._workers.host.pool import Call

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

    def _find_pool(self) -> "Pool":
        if self._policy is None and (pool := enclosing_pool()):
            return pool
        if self._pool is None:
            from pinfold._workers.host.pool import Pool

            policy = choose_policy(self._policy)
            with _lock:  # Functions with the same policy share their workers, and so their module's state.
                self._pool = _pools.get(policy) or _pools.setdefault(policy, Pool(policy))
        return self._pool

    def _make_wrapper(self) -> Callable[..., Any]:
        def plain(*args: Any, **kwargs: Any) -> Any:
            return self._find_pool().call(self._call(args, kwargs))

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from self._find_pool().iterate(self._call(args, kwargs)))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            from pinfold._workers.host.threads import in_thread

            return await in_thread(self._find_pool().call, self._call(args, kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            from pinfold._workers.host.threads import in_thread

            items = self._find_pool().iterate(self._call(args, kwargs))
            step: list[Any] = [items.send, None]
            while found := await in_thread(_advance, *step):
                try:
                    step = [items.send, (yield found[0])]
                except Exception as error:
                    step = [items.throw, error]
                except BaseException:
                    await in_thread(items.close)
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

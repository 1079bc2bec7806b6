"""Keeps the source's functions, generators and coroutines under a budget, whoever runs them and whenever.

Outside an evaluation each call gets a fresh budget. A generator or coroutine gets one for its whole life, whose clock
stands still while it is suspended.
"""

import functools
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from time import monotonic
from types import AsyncGeneratorType
from typing import Any

from pinfold._errors import EvalInterrupted
from pinfold._eval.budgets.budget import Budget, state
from pinfold._eval.budgets.limits import Limits
from pinfold._eval.budgets.memory import Memory

_GENERATOR, _COROUTINE, _ASYNC_GENERATOR = 0x20, 0x80, 0x200  # The flags of a code object.


def make_enter(limits: Limits) -> Callable[[], Budget]:
    """Return what a function calls first. It must lower `depth` on its way out, and end the budget at zero."""

    def enter() -> Budget:
        budget = state.budget
        if not budget.depth:
            return Budget(limits).begin()
        budget.descend(budget.depth + 1)
        return budget

    return enter


class _Stepper:
    """Steps one generator or coroutine."""

    def __init__(self, enter: Callable[[], Budget]) -> None:
        self._enter = enter
        self._own: Budget | None = None
        self._memory: Memory | None = None
        self._paused = 0.0

    def _resume(self) -> Budget:
        budget = self._own
        if budget is None:
            self._own = self._enter()
            return self._own
        budget.started += monotonic() - self._paused
        budget.memory = self._memory
        budget.meter().measure(counted=False)
        self._paused = monotonic()
        budget.check()
        return budget.begin()

    def _pause(self, budget: Budget) -> None:
        self._memory = budget.meter()
        self._memory.measure()
        self._paused = monotonic()
        budget.end()

    def drive(self, inner: Any) -> Generator[Any, Any, Any]:
        send = step = inner.send
        enter, value = self._enter, None
        while True:
            try:
                budget = enter() if state.budget.depth else self._resume()
                try:
                    item = step(value)
                finally:
                    budget.depth -= 1
                    if not budget.depth:
                        self._pause(budget)
            except StopIteration as stop:
                return stop.value
            except EvalInterrupted:
                if isinstance(value, GeneratorExit) and state.budget.denial:
                    return None  # The interruption is already on its way out, and is dropping this generator.
                raise
            try:
                step, value = send, (yield item)
            except BaseException as error:
                if isinstance(error, GeneratorExit) and budget is not state.budget and budget is not self._own:
                    raise  # Its evaluation is over, and the clean-up must not spend the budget of another.
                step, value = inner.throw, error

    async def drive_async(self, inner: Any) -> AsyncGenerator[Any, Any]:
        step, value = inner.asend, None
        while True:
            try:
                item = await _Awaitable(self.drive(step(value)))
            except StopAsyncIteration:
                return
            try:
                step, value = inner.asend, (yield item)
            except BaseException as error:
                step, value = inner.athrow, error


class _Awaitable:
    def __init__(self, steps: Generator[Any, Any, Any]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._steps


def proceed() -> None:
    """Called wherever the source could go on after an exception. It raises again if a budget is spent."""
    budget = state.budget
    if isinstance(sys.exception(), GeneratorExit) or not budget.depth:
        frame = sys._getframe(1)
        suspends = frame.f_code.co_flags & (_GENERATOR | _COROUTINE | _ASYNC_GENERATOR)
        # The collector closes a forgotten generator directly, outside its budget. Its clean-up code does not run.
        collected = suspends and not (frame.f_back and frame.f_back.f_code is _Stepper.drive.__code__)
        if collected or budget.denial or not budget.depth:
            raise GeneratorExit
    if budget.denial:
        budget.stop(budget.denial)


def guard_generator(enter: Callable[[], Budget], inner: Any) -> Any:
    stepper = _Stepper(enter)
    outer: Any = stepper.drive_async(inner) if isinstance(inner, AsyncGeneratorType) else stepper.drive(inner)
    outer.__name__, outer.__qualname__ = inner.__name__, inner.__qualname__
    return outer


def guard_function(enter: Callable[[], Budget], function: Any) -> Any:
    """Wrap what cannot hold a `try` around its body: a lambda, or a function that is suspended."""
    flags = function.__code__.co_flags
    if flags & (_GENERATOR | _ASYNC_GENERATOR):
        return functools.update_wrapper(lambda *a, **k: guard_generator(enter, function(*a, **k)), function)
    if flags & _COROUTINE:

        async def wait(*args: Any, **kwargs: Any) -> Any:
            return await _Awaitable(_Stepper(enter).drive(function(*args, **kwargs)))

        return functools.update_wrapper(wait, function)

    def call(*args: Any, **kwargs: Any) -> Any:
        budget = state.budget
        depth = budget.depth
        if depth and monotonic() < budget.next_check and depth < budget.ceiling:
            budget.depth = depth + 1
        else:
            budget = enter()
        try:
            return function(*args, **kwargs)
        finally:
            budget.depth = depth
            if not depth:
                budget.end()

    # A lambda has nothing else to copy, and is made too often for `update_wrapper`.
    call.__name__, call.__qualname__, call.__module__ = function.__name__, function.__qualname__, function.__module__
    vars(call)["__wrapped__"] = function
    return call


def is_wrapper(function: Any) -> bool:
    return function.__globals__ is globals()

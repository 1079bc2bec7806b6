"""What one evaluation has spent: time, turns of loops, depth of calls, and memory.

The code itself asks at each turn and call. There is no signal and no watchdog thread, so budgets work on any thread and
never interrupt the caller's own code. Each thread has one current budget, `state.budget`.

- Turns come from the dispenser, an iterator that a loop is zipped with. It hands out batches from C, and Python runs
  only to refill it.
- Reading the clock costs as much as a simple turn. Code that only does arithmetic therefore reads it once in a stride
  of several turns or calls, and all other code each time. A stride shrinks to one whenever a measurement falls due.
- Memory is measured every millisecond. An operation that could allocate much more in one step calls `reserve` first.

Once a budget has stopped, every later question to it raises again, which is why the source cannot swallow its
interruption.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, repeat, starmap, takewhile
from operator import gt
from time import monotonic
from typing import Any, NoReturn, TypeVar

from pinfold._errors import Denial, EvalInterrupted
from pinfold._eval import reports
from pinfold._eval.budgets.limits import BITS_IN_A_SECOND, Limits
from pinfold._eval.budgets.memory import Memory
from pinfold._policy import Policy
from pinfold._policy.language.eval_rules import AGENT_LIMITS, EvalRules

T = TypeVar("T")

SMALL = 1024  # Bytes. Smaller results are left to the periodic measurement.
_INTERVAL = 0.001  # Seconds between measurements. Little can be allocated in that time, beyond one operation.
MAX_STRIDE = 32  # Turns or calls that plain arithmetic may take between two looks at the clock.
_CLOCK = starmap(monotonic, repeat(()))


class Budget:
    __slots__ = """
        ceiling credit denial depth drawn limits memory next_check previous redo sources started stride timed turns undo
    """.split()
    previous: "Budget"
    drawn: int
    sources: tuple[Iterator[Any], ...]
    timed: Iterator[Any]

    def __init__(self, limits: Limits, redo: Callable[[], object] | None = None) -> None:
        self.limits = limits
        self.started = self.next_check = monotonic()
        self.next_check += _INTERVAL
        self.depth = 0  # Zero while the budget is not in use.
        self.ceiling = limits.call_depth
        self.credit = 0  # Calls left in the present stride.
        self.stride = 1
        self.denial: Denial | None = None
        self.memory: Memory | None = None
        self.turns: Iterator[Any] | None = None
        # A library that changes a setting of the thread puts it back with `undo`, which returns the next `redo`.
        self.undo: Callable[[], Callable[[], object]] | None = None
        self.redo = redo

    def begin(self) -> "Budget":
        self.previous = state.budget
        self.depth = 1
        state.budget = self
        if self.redo:
            self.redo()
        return self

    def end(self) -> None:
        self.depth = self.credit = 0
        state.budget = self.previous
        self.memory = None
        if self.undo:
            undo, self.undo = self.undo, None
            self.redo = undo()

    def stop(self, denial: Denial) -> NoReturn:
        if self.denial is None:
            self.denial = reports.record(denial)
        self.next_check = self.credit = 0
        raise EvalInterrupted(self.denial)

    def exceed(self, key: str, amount: float, what: str) -> None:
        denial = self.denial or self.limits.passed(key, amount, what)
        if denial:
            self.stop(denial)

    # Time

    def check(self) -> None:
        """Look at the clock and, once in a while, at the memory."""
        now = monotonic()
        if now <= self.next_check:
            return
        if self.denial:
            self.stop(self.denial)
        if now - self.started > self.limits.timeout:
            self.exceed("eval-timeout", now - self.started, f"it has run for {now - self.started:.2f} s")
        self.meter().measure()
        self._fit(0)
        self.next_check = monotonic() + _INTERVAL
        self.stride = 1

    def next_stride(self, longest: int = MAX_STRIDE) -> int:
        """Strides grow only while they are quick: arithmetic on large values is slow, and keeps them short."""
        stride = self.stride
        if stride >= longest:
            return longest
        self.stride = 2 * stride
        return stride

    def descend(self, depth: int) -> None:
        """Enter a call at this depth, and give credit for more, but never for so many that they pass the ceiling."""
        if monotonic() > self.next_check:
            self.check()
        if depth > self.ceiling:
            calls = self.limits.call_depth + 1
            self.exceed("eval-max-call-depth", calls, f"its calls nest {calls} deep")
            self.ceiling += self.limits.call_depth - calls + 1  # A learning run has raised the limit.
        self.depth = depth
        credit = (MAX_STRIDE if self.stride >= MAX_STRIDE else self.next_stride()) - 1
        self.credit = credit if depth + credit <= self.ceiling else self.ceiling - depth

    def time_left(self) -> float:
        return self.limits.timeout - (monotonic() - self.started)

    def expect_seconds(self, seconds: float, what: str) -> None:
        """Refuse work that cannot be interrupted and would overrun."""
        if seconds > self.limits.timeout:
            self.exceed("eval-timeout", seconds, what)
        self.check()

    def expect_bits(self, bits: float) -> None:
        bits = int(min(bits, 2**62))
        self.reserve(bits // 8)
        self.expect_seconds((bits / BITS_IN_A_SECOND) ** 2, f"an integer of {bits:,} bits takes too long to work on")

    # Memory

    def meter(self) -> Memory:
        if self.memory is None:
            self.memory = Memory()
        return self.memory

    def reserve(self, size: int) -> None:
        """Call this before allocating `size` bytes."""
        if size > SMALL:
            self.credit = 0
            self.check()
            self._fit(size)

    def _fit(self, size: int) -> None:
        memory = self.meter()
        if memory.used + size > self.limits.alloc:
            memory.sweep()
            memory.measure(thorough=True)
            needed = min(memory.used + size, 2**62)
            if needed > self.limits.alloc:
                self.exceed("eval-max-alloc", needed, f"it needs {needed:,} bytes")

    def made(self, value: T, size: int) -> T:
        if size > SMALL:
            self.meter().hold(value, size)
        return value

    # Iterations

    def dispenser(self) -> Iterator[Any]:
        """An endless iterator that yields one true value for each turn, and raises when none is left.

        `timed` is the same, and also reads the clock at each turn. Both run in C between refills.
        """
        if self.turns is None:
            self.drawn = 0
            # `chain` drops a source that has raised. Keep it alive for other threads, and never let a loop just end.
            self.sources = iter(self._refill, None), iter(self._pulse, None)
            turns, pulse = (chain(chain.from_iterable(each), iter(self._broken, None)) for each in self.sources)
            self.turns, self.timed = turns, compress(turns, pulse)
        return self.turns

    def spend(self, turns: int) -> None:
        """Charge for turns that a library is about to take."""
        self.dispenser()
        self.drawn += max(turns, 0)
        if self.drawn > self.limits.iterations:
            self.exceed("eval-max-iterations", self.drawn, f"it needs at least {self.drawn:,} iterations")

    def stretches(self, numbers: range, longest: int) -> Iterator[Iterable[int]]:
        """A range in pieces, each paid for in advance, so that a loop over them runs as fast as in plain Python."""
        turns, limit = self.dispenser(), self.limits.iterations
        start, step, left = numbers.start, numbers.step, len(numbers)
        while left >= longest and self.drawn + longest <= limit:
            if monotonic() > self.next_check:
                self.check()
            count = longest if self.stride >= longest else self.next_stride(longest)
            self.drawn += count
            left -= count
            yield range(start, start := start + count * step, step)
        yield compress(range(start, numbers.stop, step), turns)

    def _refill(self) -> Iterator[bool]:
        running = state.budget
        if running.depth and running is not self:  # An iterator from an earlier evaluation spends the present one's.
            return map(next, [running.dispenser()])
        if running.depth and monotonic() > self.next_check:
            self.check()
        batch = MAX_STRIDE if self.stride >= MAX_STRIDE else self.next_stride()
        if self.drawn + batch > self.limits.iterations:
            batch = max(1, self.limits.iterations - self.drawn)
        self.drawn += batch
        if self.drawn > self.limits.iterations:
            self.spend(0)
        return repeat(True, batch)

    def _pulse(self) -> Iterator[Any]:
        running = state.budget
        if running.depth:
            running.check()
        return takewhile(partial(gt, running.next_check), _CLOCK) if running.depth else repeat(True, 1)

    def _broken(self) -> NoReturn:
        self.stop(Denial("eval", "the source", "it went on after an error had interrupted its loop"))


# A guarded builtin that the caller took out of an evaluation is held to these.
_DETACHED_RULES = EvalRules(Policy(rules=(), directory=""))
_DETACHED_RULES.limits = dict(AGENT_LIMITS)
_DETACHED = Limits(_DETACHED_RULES)


class _State(threading.local):
    budget = Budget(_DETACHED)  # Never begun: it stands for "no evaluation".


state = _State()


def current() -> Budget:
    budget = state.budget
    return budget if budget.depth else Budget(_DETACHED)


def reserve(size: int) -> None:
    if size > SMALL:
        current().reserve(size)


def allocate(size: int, make: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `make`, whose result will take `size` bytes."""
    if size <= SMALL:
        return make(*args, **kwargs)
    budget = current()
    budget.reserve(size)
    return budget.made(make(*args, **kwargs), size)


def turns() -> Iterator[Any]:
    budget = state.budget
    return (budget.depth and budget.turns) or current().dispenser()


def timed_turns() -> Iterator[Any]:
    budget = state.budget
    if not (budget.depth and budget.turns):
        budget = current()
        budget.dispenser()
    return budget.timed

"""Runs source in `__main__`, as a notebook runs a cell."""

import __future__

import ast
import io
import linecache
import types
import weakref
from collections.abc import Awaitable
from typing import Any

from pinfold._workers.guest.interpreter import magics

_FUTURES = __future__.annotations.compiler_flag  # The only one that still changes anything.
_COROUTINE = 0x80  # The flag of code that has an `await` at its top level.
_SECONDS_TO_UNWIND = 0.1


class Cells:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self.count = 0
        self.futures = 0  # The flags of the `from __future__` imports so far.
        self._watchers: dict[str, dict[int, object]] = {}  # By file name, a weak reference to each living code object.
        self._loop: Any = None

    @property
    def file_names(self) -> list[str]:
        """Of the runs whose code is still in use."""
        return list(self._watchers)

    def run(self, source: str) -> object:
        """Returns the value of the last expression."""
        self.count += 1
        name = f"<run {self.count}>"
        pieces = self._compile(source, name)
        self.keep_source(name, source, pieces)
        if any(code.co_flags & _COROUTINE for code in pieces):
            return self._wait_for(self._run_on_loop(pieces))
        value = None
        for code in pieces:
            value = eval(code, self._namespace)
        return value

    def _compile(self, source: str, name: str) -> list[types.CodeType]:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        try:
            tree = compile(source, name, "exec", ast.PyCF_ONLY_AST | self.futures, True)
        except SyntaxError as error:
            if (translated := magics.translate(source, error)) is None:
                raise
        else:
            translated = None
        if translated is not None:
            tree = compile(translated, name, "exec", ast.PyCF_ONLY_AST | self.futures, True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        pieces = []
        if tree.body:
            pieces.append(compile(tree, name, "exec", flags | self.futures, True))
            self.futures |= pieces[0].co_flags & _FUTURES
        if last:
            pieces.append(compile(ast.Expression(last.value), name, "eval", flags | self.futures, True))
        return pieces

    def keep_source(self, name: str, source: str, codes: list[types.CodeType]) -> None:
        """Tracebacks and `inspect` need it until the last of its code is gone."""
        codes = list(codes)
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]

        def forget(watcher: object) -> None:
            del watchers[id(watcher)]
            if not watchers:
                del self._watchers[name]
                linecache.cache.pop(name, None)

        if codes:
            watchers = self._watchers.setdefault(name, {})
            watchers.update((id(watcher), watcher) for watcher in [weakref.ref(code, forget) for code in codes])
            # As in a file: Python 3.11 puts its carets in the wrong column under a line that has no ending.
            lines = io.StringIO(source.removesuffix("\n") + "\n", newline=None).readlines()
            linecache.cache[name] = (len(source), None, lines, name)

    async def _run_on_loop(self, pieces: list[types.CodeType]) -> object:
        value = None
        for code in pieces:
            value = eval(code, self._namespace)
            if code.co_flags & _COROUTINE:
                value = await value
        return value

    def _wait_for(self, awaitable: Awaitable[object]) -> object:
        """All on one event loop, so that what one run opens the next can use."""
        import asyncio
        import selectors

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())  # Forks would share an epoll's state.
        asyncio.set_event_loop(self._loop)
        task = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # It was interrupted, and must not go on during the next run.
                self._loop.run_until_complete(asyncio.wait([task], timeout=_SECONDS_TO_UNWIND))

    def renew_loop(self) -> None:
        """After a fork, which shares the loop's socket for wake-ups and lacks its threads. Its tasks go on."""
        if self._loop is not None and not self._loop.is_closed():
            self._loop._close_self_pipe()
            self._loop._make_self_pipe()
            self._loop._default_executor = None

    def close_loop(self) -> None:
        """As at the end of `asyncio.run`."""
        if self._loop is not None and not self._loop.is_closed():
            import asyncio

            with asyncio.Runner(loop_factory=lambda: self._loop):
                pass

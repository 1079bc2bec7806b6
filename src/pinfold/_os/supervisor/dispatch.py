"""Takes each trapped system call from the kernel, and gives it to its handler.

A handler works in three steps. It copies the call's arguments out of the program's memory, once. It describes the
operation on that copy to the `Judge`. Then it performs the call itself, on the same copy, so that nothing which the
program changes meanwhile can matter. It lets the kernel continue a call only where Landlock refuses whatever rewritten
arguments could gain, or where all that matters is in registers, which the caller cannot change.

A handler is imported and made at its first call, since most runs need few of them.
"""

import select

from pinfold._os import filter
from pinfold._os.linux.notify import TrappedCall, attempt, prefer_same_processor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.job import PreparedJob
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.asking.asker import Asker
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.files.paths import PathResolver
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.limits.enforcement import Limits
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.socket_calls import SocketCalls
    from pinfold._os.supervisor.records import Records
    from pinfold._policy.decisions import Rules

    Handler = Callable[[TrappedCall], None]


class Dispatcher:
    def __init__(
        self,
        listener: int,
        job: "PreparedJob",
        rules: "Rules",
        plan: "Plan",
        loop: "Loop",
        tree: "ConfinedTree",
        limits: "Limits | None",
        records: "Records",
        asker: "Asker | None",
    ) -> None:
        self._listener = listener
        self._job = job
        self._rules = rules
        self._plan = plan
        self._loop = loop
        self._tree = tree
        self._limits = limits
        self._records = records
        self._asker = asker
        self._socket_calls: SocketCalls | None = None
        self._handlers: dict[str, Handler] = dict.fromkeys(filter.COUNTED_CALLS, limits.handle) if limits else {}
        prefer_same_processor(listener)
        loop.watch(listener, self._on_call)

    def _on_call(self, events: int) -> None:
        if not events & select.POLLIN:
            self._loop.forget(self._listener)
            return
        try:
            call = TrappedCall(self._listener)
        except (FileNotFoundError, InterruptedError):
            return
        attempt(call, self._handlers.get(call.name) or self._handle_first)

    def _handle_first(self, call: TrappedCall) -> None:
        names, handler = self._make_handler(call.name)
        self._handlers |= dict.fromkeys(names, handler)
        self._handlers[call.name](call)

    def _make_handler(self, name: str) -> "tuple[tuple[str, ...], Handler]":
        from pinfold._os.supervisor.files.paths import PathResolver
        from pinfold._os.supervisor.judge import Judge

        plan, loop, tree, limits = self._plan, self._loop, self._tree, self._limits
        judge = Judge(self._rules, self._records, self._asker)
        paths = PathResolver(self._rules.files, self._job.run_directory)
        if name in filter.OPEN_CALLS:
            from pinfold._os.supervisor.files.opening import Opening

            opening = Opening(judge, paths, plan, loop, limits, tree.program, self._job.import_roots)
            if self._asker:
                from pinfold._os.supervisor.asking.requests import Requests

                opening.requests = Requests(
                    judge, self._asker, paths, self._job.run_directory, lambda: self._sockets(judge, paths).destinations
                )
            return filter.OPEN_CALLS, opening.handle
        if name in filter.DIRECTORY_CALLS:
            from pinfold._os.supervisor.files.directory_ops import DirectoryOps

            return filter.DIRECTORY_CALLS, DirectoryOps(judge, paths, loop, limits).handle
        if name in filter.METADATA_CALLS:
            from pinfold._os.supervisor.files.metadata import Metadata

            return filter.METADATA_CALLS, Metadata(judge, paths, limits).handle
        if name in filter.STAT_CALLS:
            from pinfold._os.supervisor.files.stat_probes import StatProbes

            return filter.STAT_CALLS, StatProbes(judge, paths, plan.host.nearby, self._job.import_roots).handle
        if name in filter.PROCESS_CALLS:
            from pinfold._os.supervisor.processes import Processes

            return filter.PROCESS_CALLS, Processes(judge, paths, tree, plan.runs_programs).handle
        return filter.SOCKET_CALLS, self._sockets(judge, paths).handle

    def _sockets(self, judge: "Judge", paths: "PathResolver") -> "SocketCalls":
        if self._socket_calls is None:
            from pinfold._os.supervisor.network.socket_calls import SocketCalls

            self._socket_calls = SocketCalls(judge, paths, self._plan, self._loop, self._tree, self._limits)
        return self._socket_calls

"""Takes up an operation that the Python layer is about to refuse.

The Python layer opens a path that spells the operation, and reads the reply from the descriptor that it gets. Any
confined code can do that, and gains no more than by trying the operation: it is judged here from the start.
"""

import errno
import os

from pinfold._facts.answers import about_files
from pinfold._os.linux.notify import TrappedCall, fail
from pinfold._os.linux.raw import AT_FDCWD
from pinfold._policy.decisions import Deny, questions
from pinfold._policy.decisions.file_operations import IsOwnSocket
from pinfold._policy.decisions.network_operations import Bind, Connect, Listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.asking.asker import Asker
    from pinfold._os.supervisor.files.paths import PathResolver
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.network.destinations import Destinations
    from pinfold._policy.decisions import Allow, Fact, Operation


class _OutOfReach(Exception):
    pass


class Requests:
    def __init__(
        self,
        judge: "Judge",
        asker: "Asker",
        paths: "PathResolver",
        run_directory: str,
        destinations: "Callable[[], Destinations]",
    ) -> None:
        self.prefix = run_directory + questions.PATH
        self._judge = judge
        self._asker = asker
        self._paths = paths
        self._destinations = destinations

    def handle(self, call: TrappedCall, text: str) -> None:
        try:
            operation, who, spelling = questions.decode(
                text[len(self.prefix) :], lambda path: self._resolve(call, path)
            )
        except _OutOfReach as obstacle:
            _reply(call, questions.NOT_ASKED + questions.not_during_a_run(str(obstacle)))
            return
        except (TypeError, LookupError):
            raise fail(errno.EINVAL) from None
        if isinstance(operation, Connect | Bind | Listen):
            self._on_address(call, operation, who, spelling)
        else:
            _answer(call, self._judge.settle(call, operation, _fetch, who=who, spelling=spelling))

    def _on_address(self, call: TrappedCall, operation: "Operation", who: str, spelling: str) -> None:
        from pinfold._os.supervisor.network.destinations import LookupNeeded

        destinations = self._destinations()
        try:
            _answer(call, self._judge.settle(call, operation, destinations.fetcher(call), who=who, spelling=spelling))
        except LookupNeeded as needed:
            destinations.retry_after(needed, call, lambda call: self._on_address(call, operation, who, spelling))

    def _resolve(self, call: TrappedCall, path: str) -> str:
        """The reply must not tell whether the host has a path that a mount namespace hides."""
        if not path.startswith("/") or os.path.normpath(path) != path:
            raise fail(errno.EINVAL)
        obstacle = self._asker.obstacle_at(path)
        if not obstacle:
            path = self._paths.resolve(call, AT_FDCWD, path, follow_last=False).path
            obstacle = self._asker.obstacle_at(path)
        if obstacle:
            raise _OutOfReach(obstacle)
        return path


def _fetch(fact: "Fact") -> object:
    return False if isinstance(fact, IsOwnSocket) else about_files(fact)


def _answer(call: TrappedCall, answer: "Allow | Deny") -> None:
    _reply(call, questions.remark_in(answer.denial) if isinstance(answer, Deny) else questions.ALLOWED)


def _reply(call: TrappedCall, text: str) -> None:
    reading, writing = os.pipe()
    try:
        os.write(writing, os.fsencode(text)[: questions.MAX_REPLY])
        call.answer_with(reading, True)
    finally:
        os.close(reading)
        os.close(writing)

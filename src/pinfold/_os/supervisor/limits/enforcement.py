"""The `limit-*` keys, for the whole tree.

Resource limits of the kernel count one process, and some do not bind root. So the supervisor counts, many times a
second. Memory can pass its limit by what the tree can touch between two counts.
"""

import errno
import os
import sys
import time

from pinfold._errors import Denial, SandBoxError
from pinfold._os.job import OVER_LIMIT, TIMED_OUT, Outcome
from pinfold._os.linux import procfs
from pinfold._os.plan import limits_of
from pinfold._os.supervisor.limits.meters import SECONDS_BETWEEN_CPU_COUNTS, CpuMeter, MemoryMeter, living_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.child.last_steps import Recipe
    from pinfold._os.linux.notify import TrappedCall
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.records import Records
    from pinfold._policy import Policy

_COUNTED = ("limit-cpu", "limit-memory", "limit-processes", "limit-open-files")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.05
_BYTES_A_SECOND = 4e9  # How fast a program is assumed to be able to fill memory.
_SECONDS_FOR_A_FORK = 1.0
_MAX_WATCHED_FILES = 4096


class Limits:
    def __init__(self, policy: "Policy", run_directory: str, loop: "Loop", records: "Records", is_served: bool) -> None:
        self._policy = policy
        self._loop = loop
        self._records = records
        self.hit: dict[str, Denial] = {}
        self._amounts = limits_of(policy)
        if is_served:  # The application applies these two to each call.
            self._amounts.pop("limit-time", None)
            self._amounts.pop("limit-output", None)
        for key in _COUNTED:
            if key in self._amounts and sys.platform != "linux":
                raise SandBoxError(f"{key} cannot be enforced on {sys.platform}: remove it, or run on Linux")
        self._cpu = CpuMeter()
        self._memory = MemoryMeter(run_directory)
        self._forking: dict[int, tuple[float, set[bytes]]] = {}
        self._written: dict[str, None] = {}

    def prepare(self, recipe: "Recipe") -> None:
        for key, name in (("limit-open-files", "RLIMIT_NOFILE"), ("limit-file-size", "RLIMIT_FSIZE")):
            if key in self._amounts:
                recipe.resource_limits[name] = min(int(self._amounts[key]), sys.maxsize)
        if "limit-output" in self._amounts:
            from pinfold._os.supervisor.limits.output import Output

            self._output = Output(int(self._amounts["limit-output"]), recipe)

    def start(self, tree: "ConfinedTree") -> None:
        self._tree = tree
        loop = self._loop
        if "limit-time" in self._amounts:
            loop.later(self._amounts["limit-time"], lambda: self._end("limit-time", "time", TIMED_OUT))
        if "limit-output" in self._amounts:
            self._output.start(lambda: loop.from_thread(lambda: self._end("limit-output", "output")))
            self._loop.at_close.append(self._finish_output)
        if "limit-file-size" in self._amounts:
            self._loop.at_close.append(self._look_for_full_files)
        if any(key in self._amounts for key in _COUNTED):
            loop.later(_SHORTEST_PAUSE, self._count)

    def handle(self, call: "TrappedCall") -> None:
        if call.name == "exit_group":
            self._cpu.note_exit(procfs.status(call.thread, "Tgid"))
        elif call.name == "memfd_create":  # Callers fall back to a temporary file.
            raise self._refusal("limit-memory", "a memfd, which cannot be counted,", errno.ENOSYS)
        elif call.name == "mmap":
            if call.arguments[1] > self._amounts["limit-memory"]:
                raise self._refusal("limit-memory", "a shared mapping", errno.ENOMEM)
            self._memory.note_shared_mapping(call.arguments[1])
        else:
            if "limit-processes" in self._amounts:
                self._admit_fork(call.thread)
            self._cpu.note_fork()
        call.proceed()

    def admit_open(self) -> None:
        if "limit-open-files" in self._amounts and self._open_files() >= self._amounts["limit-open-files"]:
            raise self._refusal("limit-open-files", "another open file", errno.EMFILE)

    def admit_shared_zeros(self) -> None:
        if "limit-memory" in self._amounts:
            raise self._refusal(
                "limit-memory", "a writable mapping of /dev/zero, which cannot be counted,", errno.EACCES
            )

    def admit_size(self, size: int) -> None:
        if size > self._amounts.get("limit-file-size", size):
            raise self._refusal("limit-file-size", "a larger file", errno.EFBIG)

    def note_written(self, path: str) -> None:
        if "limit-file-size" in self._amounts:
            self._written[path] = None
            if len(self._written) > _MAX_WATCHED_FILES:
                del self._written[next(iter(self._written))]

    def restart_cpu_count(self) -> None:
        if "limit-cpu" in self._amounts:
            self._cpu.restart(procfs.descendants(os.getpid()))

    def _count(self) -> None:
        amounts, pause = self._amounts, _LONGEST_PAUSE
        everyone = procfs.descendants(os.getpid())
        if "limit-cpu" in amounts:
            if self._cpu.seconds(everyone) > amounts["limit-cpu"]:
                self._end("limit-cpu", "CPU time", TIMED_OUT)
            pause = SECONDS_BETWEEN_CPU_COUNTS
        if "limit-memory" in amounts:
            counted = [pid for pid in everyone if pid != self._tree.parent]
            room = amounts["limit-memory"] - self._memory.bytes_used(counted, amounts["limit-memory"])
            if room < 0:
                self._end("limit-memory", "memory")
            pause = min(pause, max(room / _BYTES_A_SECOND, _SHORTEST_PAUSE))
        if "limit-processes" in amounts and len(self._tree.members_with_rightless()) > amounts["limit-processes"]:
            self._end("limit-processes", "processes")
        if "limit-open-files" in amounts and self._open_files() > amounts["limit-open-files"]:
            self._end("limit-open-files", "open files")
        self._loop.later(pause, self._count)

    def _open_files(self) -> int:
        return sum(len(procfs.listdir(f"/proc/{living_thread(pid)}/fd")) for pid in self._tree.members_with_rightless())

    def _admit_fork(self, thread: int) -> None:
        """A fork that was let through counts from that moment, not from when its child appears."""

        def children_of(parent: int) -> set[bytes]:
            return set(procfs.read(f"/proc/{parent}/task/{parent}/children").split())

        def is_under_way(other: int, since: float, before: set[bytes]) -> bool:
            is_running = procfs.stat(other)[:1] in ([b"R"], [b"D"])
            return is_running and children_of(other) <= before and time.monotonic() - since < _SECONDS_FOR_A_FORK

        self._forking = {
            other: state for other, state in self._forking.items() if other != thread and is_under_way(other, *state)
        }
        if len(self._tree.members_with_rightless()) + len(self._forking) >= self._amounts["limit-processes"]:
            raise self._refusal("limit-processes", "another process", errno.EAGAIN)
        self._forking[thread] = (time.monotonic(), children_of(thread))

    def _finish_output(self) -> None:
        outcome = self._loop.outcome
        if self._output.finish(patiently=outcome is not None and outcome.denial is None and outcome.status >= 0):
            self._loop.outcome = None if outcome and outcome.denial is None else outcome
            self._end("limit-output", "output")

    def _look_for_full_files(self) -> None:
        """The kernel refuses the write itself, and tells only the program."""
        for path in self._written:
            if os.path.isfile(path) and os.path.getsize(path) == self._amounts["limit-file-size"]:
                self._refusal("limit-file-size", "a larger file", errno.EFBIG)
                return

    def _end(self, key: str, what: str, status: int = OVER_LIMIT) -> None:
        if self._loop.outcome is None:
            self._loop.end(Outcome(status, self._hit(key, f"the program was ended: its {what} passed")))

    def _refusal(self, key: str, what: str, number: int) -> OSError:
        return OSError(number, self._hit(key, f"{what} was refused by").reason)

    def _hit(self, key: str, what: str) -> Denial:
        rule = self._policy.rule_for(key)
        assert rule is not None
        denial = Denial("limit", key, f"{what} '{rule.text}' ({rule.origin})", "", rule.text, rule.origin)
        self.hit[key] = denial
        self._records.add(self._tree.program, "limit", key, "", denial)
        return denial

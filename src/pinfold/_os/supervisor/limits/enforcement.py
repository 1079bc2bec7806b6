"""The `limit-*` keys, for the whole tree.

The kernel's resource limits count one process, and some do not bind root. So the supervisor keeps these itself, in two
ways. What is asked for in a trapped call, such as a process, a thread or a new file, is refused there, and the program
goes on. What grows without a call, such as memory or a file's length, is counted many times a second, and ends the run.
That can pass its limit by what the tree adds between two counts.

Counting stops while the tree sleeps, and `activity` starts it again.
"""

import errno
import os
import stat
import sys
import time

from pinfold._errors import Denial, SandBoxError
from pinfold._os.job import OVER_LIMIT, TIMED_OUT, Outcome
from pinfold._os.linux import procfs
from pinfold._os.plan import limits_of
from pinfold._os.supervisor.limits.activity import ActivityAlarm, cpu_times
from pinfold._os.supervisor.limits.file_ledger import ENTRY_BYTES, FileLedger
from pinfold._os.supervisor.limits.meters import SECONDS_BETWEEN_CPU_COUNTS, CpuMeter, MemoryMeter, living_thread
from pinfold._os.supervisor.limits.tasks import TaskCounter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from pinfold._os.child.last_steps import Recipe
    from pinfold._os.linux.notify import TrappedCall
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.records import Records
    from pinfold._policy import Policy
    from pinfold._policy.capabilities import Capabilities

    T = TypeVar("T")

_COUNTED = ("limit-cpu", "limit-memory", "limit-processes", "limit-threads", "limit-open-files", "limit-disk")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.05
# The kernel checks CPU timers only at its ticks, and code could run between them. So a sleeping tree's clocks are read.
_SECONDS_BETWEEN_GLANCES = 2
_BYTES_A_SECOND = 4e9  # How fast a program is assumed to be able to fill memory or the page cache.
_MAX_WATCHED_FILES = 4096
_CLONE_THREAD = 0x10000


class Limits:
    def __init__(
        self, policy: "Policy", provider: "Capabilities", loop: "Loop", records: "Records", is_served: bool
    ) -> None:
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
        if "limit-disk" in self._amounts and not provider.has_kernel:
            raise SandBoxError(f"limit-disk cannot be enforced under os-sandbox={provider.name}: remove one of the two")
        self._cpu = CpuMeter()
        self._ledger: FileLedger | None = None
        self._written: dict[str, None] = {}
        self._redirected: list[int] = []
        self._open_files_at_most: int | None = None
        self._last_fork = 0.0
        self._cpu_times: dict[int, int] = {}  # When the last whole count began.
        self._is_asleep = False
        self._turn = 0  # A timer of an earlier turn does nothing.

    def prepare(self, recipe: "Recipe") -> None:
        for key, name in (("limit-open-files", "RLIMIT_NOFILE"), ("limit-file-size", "RLIMIT_FSIZE")):
            if key in self._amounts:
                recipe.resource_limits[name] = min(int(self._amounts[key]), sys.maxsize)
        if "limit-file-size" in self._amounts:
            self._redirected = [os.dup(stream) for stream in (1, 2) if stat.S_ISREG(os.fstat(stream).st_mode)]
        if "limit-output" in self._amounts:
            from pinfold._os.supervisor.limits.output import Output

            self._output = Output(int(self._amounts["limit-output"]), recipe)

    def start(self, tree: "ConfinedTree", plan: "Plan | None") -> None:
        loop = self._loop
        self._tree, self._tasks = tree, TaskCounter(tree)
        if "limit-time" in self._amounts:
            loop.later(self._amounts["limit-time"], lambda: self._end("limit-time", "time", TIMED_OUT))
        if "limit-output" in self._amounts:
            self._output.start(lambda: loop.from_thread(lambda: self._end("limit-output", "output")))
            loop.at_close.append(self._finish_output)
        if "limit-file-size" in self._amounts:
            loop.at_close.append(self._look_for_full_files)
        if plan and plan.keeps_file_ledger:
            self._ledger = FileLedger(tree.members)
            loop.at_close.append(self._finish_disk)
        if any(key in self._amounts for key in _COUNTED):
            self._memory = MemoryMeter(bool(plan and plan.can_borrow))
            self._alarm = ActivityAlarm(loop, self._wake)
            self._after(_SHORTEST_PAUSE, self._count)

    # What is asked for in a trapped call

    def handle(self, call: "TrappedCall") -> None:
        self._wake()
        if call.name == "exit_group":
            self._cpu.note_exit(procfs.status(call.thread, "Tgid"))
        elif call.name == "memfd_create":  # Callers fall back to a temporary file.
            raise self._refusal("limit-memory", "a memfd, which cannot be counted,", errno.ENOSYS)
        elif call.name == "mmap":
            if call.arguments[1] > self._amounts["limit-memory"]:
                raise self._refusal("limit-memory", "a shared mapping", errno.ENOMEM)
            self._memory.note_shared_mapping(call.arguments[1])
        elif call.name == "setsockopt":
            self._memory.buffers.note_resized()
        elif call.name in ("fallocate", "ftruncate"):  # They add any amount at once.
            end = call.arguments[2] + call.arguments[3] if call.name == "fallocate" else call.arguments[1]
            if end < 2**63:
                self.admit_size(end, _length_of(f"/proc/{call.thread}/fd/{call.arguments[0] & 0xFFFFFFFF}"))
        else:
            self._admit_clone(call.thread, call.name == "clone" and bool(call.arguments[0] & _CLONE_THREAD))
        call.proceed()

    def admit_open(self) -> None:
        limit = self._amounts.get("limit-open-files")
        if limit is None:
            return
        if self._open_files_at_most is None or self._open_files_at_most >= limit:
            self._open_files_at_most = self._open_files()
        if self._open_files_at_most >= limit:
            raise self._refusal("limit-open-files", "another open file", errno.EMFILE)
        self._open_files_at_most += 1

    def admit_shared_zeros(self) -> None:
        if "limit-memory" in self._amounts:
            what = "a writable mapping of /dev/zero, which cannot be counted,"
            raise self._refusal("limit-memory", what, errno.EACCES)

    def admit_size(self, size: int, present: int) -> None:
        if size > self._amounts.get("limit-file-size", size):
            raise self._refusal("limit-file-size", "a larger file", errno.EFBIG)
        if size > present and self._ledger:
            self._ledger.settle()
            self._admit_bytes(size - present, "a larger file")

    def change_names(self, paths: "tuple[str, ...]", change: "Callable[[], T]", *, adds: bool) -> "T":
        """Carries out a change that may make, remove or open for writing what these resolved paths name."""
        if self._ledger is None:
            return change()
        self._wake()
        if adds:
            self._admit_bytes(ENTRY_BYTES, "another file")
        return self._ledger.around(paths, change)

    def note_resizing(self, descriptor: int) -> None:
        """For a file that is about to change its length without a name being opened."""
        if self._ledger:
            self._ledger.hold(descriptor, is_new=False)

    def admit_attribute(self, descriptor: int, size: int) -> None:
        if self._ledger:
            self._admit_bytes(size, "an extended attribute")
            self._ledger.hold(descriptor, is_new=False)
            self._ledger.charge(os.fstat(descriptor).st_dev, size)

    def note_written(self, path: str) -> None:
        if "limit-file-size" in self._amounts:
            self._written[path] = None
            if len(self._written) > _MAX_WATCHED_FILES:
                del self._written[next(iter(self._written))]

    def _admit_bytes(self, amount: int, what: str) -> None:
        ledger, limit = self._ledger, self._amounts.get("limit-disk", float("inf"))
        amount += 2 * ENTRY_BYTES  # The file system rounds up, and the directory may grow. That must not end the run.
        if ledger and (ledger.added + amount > limit or ledger.is_full):
            ledger.settle()
            if ledger.added + amount > limit:
                raise self._refusal("limit-disk", what, errno.ENOSPC)
            if ledger.is_full:
                key = "limit-disk" if "limit-disk" in self._amounts else "limit-memory"
                raise self._refusal(key, "another file, with too many open for writing to count,", errno.EMFILE)

    def _admit_clone(self, caller: int, is_thread: bool) -> None:
        amounts = self._amounts
        if "limit-threads" in amounts and not self._tasks.admit_thread(caller, amounts["limit-threads"]):
            raise self._refusal("limit-threads", "another thread" if is_thread else "another process", errno.EAGAIN)
        if is_thread:
            return
        if "limit-processes" in amounts and not self._tasks.admit_process(caller, amounts["limit-processes"]):
            raise self._refusal("limit-processes", "another process", errno.EAGAIN)
        self._cpu.note_fork()
        self._open_files_at_most, self._last_fork = None, time.monotonic()

    # What the application orders

    def restart_cpu_count(self) -> None:
        if "limit-cpu" in self._amounts:
            self._cpu.restart(self._tree.counted())

    def restart_disk_count(self) -> None:
        if self._ledger:
            self._ledger.restart()

    # What is counted

    def _count(self) -> None:
        started, everyone = time.monotonic(), self._tree.counted()
        if not self._memory.buffers.is_midway:
            before, self._cpu_times = self._cpu_times, cpu_times(everyone)
            if self._cpu_times == before and self._alarm.arm(before):
                self._is_asleep = True
                self._after(_SECONDS_BETWEEN_GLANCES, self._glance)
                return
        pause = min(self._count_cpu(everyone), self._count_bytes(everyone))
        self._count_tasks_and_files()
        # However much there is to count, half of our time is left for trapped calls.
        self._after(max(pause, time.monotonic() - started), self._count)

    def _glance(self) -> None:
        if cpu_times(list(self._cpu_times)) == self._cpu_times:
            self._after(_SECONDS_BETWEEN_GLANCES, self._glance)
        else:
            self._wake()

    def _wake(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            self._alarm.disarm()
            self._after(_SHORTEST_PAUSE, self._count)

    def _after(self, seconds: float, step: "Callable[[], None]") -> None:
        turn = self._turn = self._turn + 1
        self._loop.later(seconds, lambda: step() if turn == self._turn else None)

    def _count_cpu(self, everyone: list[int]) -> float:
        """Each of these returns how soon it must count again."""
        if "limit-cpu" not in self._amounts:
            return _LONGEST_PAUSE
        if self._cpu.seconds(everyone) > self._amounts["limit-cpu"]:
            self._end("limit-cpu", "CPU time", TIMED_OUT)
        # A short-lived child can take its time with it, unless it is seen.
        return SECONDS_BETWEEN_CPU_COUNTS if time.monotonic() - self._last_fork < 1 else _LONGEST_PAUSE

    def _count_bytes(self, everyone: list[int]) -> float:
        rooms = [float("inf")]
        if self._ledger:
            self._ledger.settle()
        if self._ledger and "limit-disk" in self._amounts:
            rooms.append(self._amounts["limit-disk"] - self._ledger.added)
            if rooms[-1] < 0:
                self._end("limit-disk", "files")
        if "limit-memory" in self._amounts:
            limit = self._amounts["limit-memory"] - (self._ledger.added_in_memory if self._ledger else 0)
            rooms.append(limit - self._memory.bytes_used([pid for pid in everyone if pid != self._tree.parent], limit))
            if rooms[-1] < 0:
                self._end("limit-memory", "memory")
            elif self._memory.buffers.is_midway:
                return _SHORTEST_PAUSE
        return min(max(min(rooms) / _BYTES_A_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _count_tasks_and_files(self) -> None:
        """These are refused when they are asked for. This catches what a race, or a call that is not trapped, adds."""
        amounts = self._amounts
        if "limit-processes" in amounts and self._tasks.processes() > amounts["limit-processes"]:
            self._end("limit-processes", "processes")
        if "limit-threads" in amounts and self._tasks.threads() > amounts["limit-threads"]:
            self._end("limit-threads", "threads")
        if "limit-open-files" in amounts:
            self._open_files_at_most = self._open_files()
            if self._open_files_at_most > amounts["limit-open-files"]:
                self._end("limit-open-files", "open files")

    def _open_files(self) -> int:
        members = self._tree.members_with_rightless()
        return sum(len(procfs.listdir(f"/proc/{living_thread(pid)}/fd")) for pid in members)

    # The end

    def has_output_for_terminal(self) -> bool:
        return "limit-output" in self._amounts and self._output.is_due_on_terminal()

    def _finish_output(self) -> None:
        outcome = self._loop.outcome
        if self._output.finish(patiently=outcome is not None and outcome.denial is None and outcome.status >= 0):
            self._end_after_all("limit-output", "output")

    def _finish_disk(self) -> None:
        if self._ledger and "limit-disk" in self._amounts:
            self._ledger.settle()
            if self._ledger.added > self._amounts["limit-disk"]:
                self._end_after_all("limit-disk", "files")

    def _look_for_full_files(self) -> None:
        """The kernel refuses the write itself, and tells only the program. It may be to a redirected stream."""
        streams = (f"/proc/self/fd/{descriptor}" for descriptor in self._redirected)
        if any(_length_of(path) == self._amounts["limit-file-size"] for path in (*self._written, *streams)):
            self._refusal("limit-file-size", "a larger file", errno.EFBIG)

    def _end_after_all(self, key: str, what: str) -> None:
        """The program has passed a limit and ended before that was seen."""
        if self._loop.outcome and self._loop.outcome.denial is None:
            self._loop.outcome = None
        self._end(key, what)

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


def _length_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0

"""The `limit-*` keys, for the whole tree.

Resource limits of the kernel count one process, and some do not bind root. So the supervisor counts, many times a
second. Memory can pass its limit by what the tree can touch between two counts.
"""

import errno
import os
import sys
import time

from pinfold._confine.job import OVER_LIMIT, TIMED_OUT, Outcome
from pinfold._confine.plan import limits_of
from pinfold._errors import Denial, SandBoxError
from pinfold._kernel import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._confine.context import Context
    from pinfold._confine.inside import Recipe
    from pinfold._kernel.notify import Call

_COUNTED = ("limit-cpu", "limit-memory", "limit-processes", "limit-open-files")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.05
_BYTES_A_SECOND = 4e9  # How fast a program is assumed to be able to fill memory.
_SECONDS_FOR_A_FORK = 1.0
_MAX_WATCHED_FILES = 4096


class Limits:
    def __init__(self, context: "Context") -> None:
        self._context = context
        self._amounts = limits_of(context.policy)
        if context.job.control is not None:  # The application applies these two to each call.
            self._amounts.pop("limit-time", None)
            self._amounts.pop("limit-output", None)
        for key in _COUNTED:
            if key in self._amounts and sys.platform != "linux":
                raise SandBoxError(f"{key} cannot be enforced on {sys.platform}: remove it, or run on Linux")
        self._ticks: dict[tuple[int, bytes], int] = {}
        self._ticks_of_the_dead = 0
        self._cpu_before = 0.0
        self._forking: dict[int, tuple[float, set[bytes]]] = {}
        self._largest_shared_mapping = 0
        self._written: dict[str, None] = {}
        self._temp_is_memory = "limit-memory" in self._amounts and _is_in_memory(context.folder)

    def prepare(self, recipe: "Recipe") -> None:
        for key, name in (("limit-open-files", "RLIMIT_NOFILE"), ("limit-file-size", "RLIMIT_FSIZE")):
            if key in self._amounts:
                recipe.resource_limits[name] = min(int(self._amounts[key]), sys.maxsize)
        if "limit-output" in self._amounts:
            from pinfold._confine.output import Output

            self._output = Output(int(self._amounts["limit-output"]), recipe)

    def start(self) -> None:
        loop = self._context.loop
        if "limit-time" in self._amounts:
            loop.later(self._amounts["limit-time"], lambda: self._end("limit-time", "time", TIMED_OUT))
        if "limit-output" in self._amounts:
            self._output.start(lambda: loop.from_thread(lambda: self._end("limit-output", "output")))
            self._context.at_close.append(self._finish_output)
        if "limit-file-size" in self._amounts:
            self._context.at_close.append(self._look_for_full_files)
        if any(key in self._amounts for key in _COUNTED):
            loop.later(_SHORTEST_PAUSE, self._count)

    def handle(self, call: "Call") -> None:
        if call.name == "exit_group":
            self._cpu_seconds([procfs.status(call.thread, "Tgid")], is_whole_tree=False)
        elif call.name == "memfd_create":  # Callers fall back to a temporary file.
            raise self._refusal("limit-memory", "a memfd, which cannot be counted,", errno.ENOSYS)
        elif call.name == "mmap":
            if call.arguments[1] > self._amounts["limit-memory"]:
                raise self._refusal("limit-memory", "a shared mapping", errno.ENOMEM)
            self._largest_shared_mapping = max(self._largest_shared_mapping, call.arguments[1])
        else:
            self._admit_fork(call.thread)
        call.proceed()

    def admit_open(self) -> None:
        if "limit-open-files" in self._amounts and self._open_files() >= self._amounts["limit-open-files"]:
            raise self._refusal("limit-open-files", "another open file", errno.EMFILE)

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
            self._cpu_before = self._cpu_seconds(procfs.descendants(os.getpid()))

    def _count(self) -> None:
        amounts, pause = self._amounts, _LONGEST_PAUSE
        everyone = procfs.descendants(os.getpid())
        if "limit-cpu" in amounts and self._cpu_seconds(everyone) - self._cpu_before > amounts["limit-cpu"]:
            self._end("limit-cpu", "CPU time", TIMED_OUT)
        if "limit-memory" in amounts:
            room = amounts["limit-memory"] - self._memory([pid for pid in everyone if self._is_counted(pid)])
            if room < 0:
                self._end("limit-memory", "memory")
            pause = min(pause, max(room / _BYTES_A_SECOND, _SHORTEST_PAUSE))
        if "limit-processes" in amounts and len(self._context.members()) > amounts["limit-processes"]:
            self._end("limit-processes", "processes")
        if "limit-open-files" in amounts and self._open_files() > amounts["limit-open-files"]:
            self._end("limit-open-files", "open files")
        self._context.loop.later(pause, self._count)

    def _is_counted(self, pid: int) -> bool:
        return pid != self._context.first_process

    def _cpu_seconds(self, pids: list[int], is_whole_tree: bool = True) -> float:
        """The larger of two counts: one misses children that nobody waits for, the other those that die unseen."""
        ticks = {}
        with_children = 0
        for pid in pids:
            if fields := procfs.stat(pid):
                user, system, children_user, children_system = map(int, fields[11:15])
                ticks[pid, fields[19]] = user + system
                with_children += user + system + children_user + children_system
        if is_whole_tree:
            for process in [process for process in self._ticks if process not in ticks]:
                if procfs.stat(process[0])[19:20] != [process[1]]:
                    self._ticks_of_the_dead += self._ticks.pop(process)
        self._ticks |= ticks
        reaped_by_us = sum(os.times()[2:4])
        tick = 1 / os.sysconf("SC_CLK_TCK")
        return max(with_children * tick + reaped_by_us, (sum(self._ticks.values()) + self._ticks_of_the_dead) * tick)

    def _memory(self, pids: list[int]) -> int:
        """Pages that only the end of the program would free. Those of mapped files on disk are not among them."""
        shared = _size_of_tree(self._context.folder) if self._temp_is_memory else 0
        threads = [_living_thread(pid) for pid in pids]
        if self._largest_shared_mapping:
            # One mapped page keeps a whole object alive, and /proc does not say how large that is.
            lines = [line for thread in threads for line in procfs.read(f"/proc/{thread}/maps").splitlines()]
            objects = {line.split()[4] for line in lines if line.endswith(b" /dev/zero (deleted)")}
            shared += len(objects) * self._largest_shared_mapping
        resident = [_kilobytes(f"/proc/{thread}/status", "RssAnon", "VmSwap", "VmPTE") for thread in threads]
        if len(pids) > 1 and shared + 1024 * sum(resident) > self._amounts["limit-memory"]:
            # Forked processes share pages. Dividing them is slow, so it waits until it matters.
            resident = [
                _kilobytes(f"/proc/{thread}/status", "VmPTE") + divided if divided else whole
                for thread, whole in zip(threads, resident, strict=True)
                for divided in [_kilobytes(f"/proc/{thread}/smaps_rollup", "Pss_Anon", "SwapPss")]
            ]
        return shared + 1024 * sum(resident)

    def _open_files(self) -> int:
        return sum(len(procfs.entries(f"/proc/{_living_thread(pid)}/fd")) for pid in self._context.members())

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
        if len(self._context.members()) + len(self._forking) >= self._amounts["limit-processes"]:
            raise self._refusal("limit-processes", "another process", errno.EAGAIN)
        self._forking[thread] = (time.monotonic(), children_of(thread))

    def _finish_output(self) -> None:
        outcome = self._context.outcome
        if self._output.finish(patiently=outcome is not None and outcome.denial is None and outcome.status >= 0):
            self._context.outcome = None if outcome and outcome.denial is None else outcome
            self._end("limit-output", "output")

    def _look_for_full_files(self) -> None:
        """The kernel refuses the write itself, and tells only the program."""
        for path in self._written:
            if os.path.isfile(path) and os.path.getsize(path) == self._amounts["limit-file-size"]:
                self._refusal("limit-file-size", "a larger file", errno.EFBIG)
                return

    def _end(self, key: str, what: str, status: int = OVER_LIMIT) -> None:
        if self._context.outcome is None:
            self._context.end(Outcome(status, self._hit(key, f"the program was ended: its {what} passed")))

    def _refusal(self, key: str, what: str, number: int) -> OSError:
        return OSError(number, self._hit(key, f"{what} was refused by").reason)

    def _hit(self, key: str, what: str) -> Denial:
        rule = self._context.policy.rule_for(key)
        assert rule is not None
        denial = Denial("limit", key, f"{what} '{rule.text}' ({rule.origin})", "", rule.text, rule.origin)
        self._context.limits_hit[key] = denial
        if self._context.records:
            self._context.records.add(self._context.program, "limit", key, "", denial)
        return denial


def _living_thread(pid: int) -> int:
    """Once a process's first thread has exited, /proc shows its memory and descriptors only under the others."""
    if procfs.stat(pid)[:1] != [b"Z"]:
        return pid
    return next((int(name) for name in procfs.entries(f"/proc/{pid}/task") if int(name) != pid), pid)


def _kilobytes(path: str, *names: str) -> int:
    text = procfs.read(path)
    try:
        return sum(procfs.field(text, name) for name in names)
    except ProcessLookupError:
        return 0


def _is_in_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    number = b" %d:%d " % (os.major(device), os.minor(device))
    return any(number in line and b" - tmpfs " in line for line in procfs.read("/proc/self/mountinfo").splitlines())


def _size_of_tree(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
            except OSError:
                continue
    return total

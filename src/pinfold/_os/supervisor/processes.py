"""New programs, and calls that name another process: signals, priorities and resource limits."""

import errno
import os

from pinfold._errors import Denial
from pinfold._os.filter import TUNING_CALLS
from pinfold._os.linux import procfs
from pinfold._os.linux.notify import Call, fail, signed
from pinfold._os.linux.raw import AT_FDCWD
from pinfold._os.supervisor.files.paths import Place, is_visible

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.context import Context


class Processes:
    def __init__(self, context: "Context") -> None:
        self._context = context

    def handle(self, call: Call) -> None:
        if call.name.startswith("exec"):
            self._execute(call)
            return
        if call.name == "setpgid":
            self._join_group(call, signed(call.arguments[1]))
            return
        target = signed(call.arguments[TUNING_CALLS.get(call.name, 0)])
        if call.name == "kill" and target <= 0:
            self._signal_many(call, target, signed(call.arguments[1]))
        elif target <= 0 or self._is_member(target):
            call.proceed()  # The id is in a register, and only `kill` takes a negative one.
        else:
            denial = Denial("signal", f"process {target}", "it is outside the sandbox, which no rule changes")
            raise self._context.denied(call, denial, errno.EPERM)

    def _execute(self, call: Call) -> None:
        context = self._context
        folder, address = (AT_FDCWD, call.arguments[0]) if call.name == "execve" else call.arguments[:2]
        place = Place(context, call, folder, call.read_text(address) or f"/proc/self/fd/{signed(folder)}", True)
        if not place.exists and not place.descriptor:
            raise fail(errno.ENOENT)  # A search along PATH goes on.
        if denial := context.files.deny_exec(place.path):
            is_seen = place.descriptor or is_visible(context, place.path)
            raise context.denied(call, denial, errno.EACCES if is_seen else errno.ENOENT)
        # Without any grant the answer cannot depend on the path, so rewriting it gains nothing.
        if not context.plan.runs_programs:
            raise fail(errno.EACCES)
        if os.access(place.path, os.X_OK):
            context.allowed(call, "exec", place.path, place.text)
        call.proceed()  # Landlock lets only the granted files be executed.

    def _join_group(self, call: Call, group: int) -> None:
        members = self._context.members()
        if group > 0 and group not in members and not any(procfs.stat(pid)[2:3] == [b"%d" % group] for pid in members):
            raise fail(errno.EPERM)
        call.proceed()

    def _is_member(self, thread: int) -> bool:
        context = self._context
        pid = procfs.status(thread, "Tgid")
        while pid > 1 and pid not in context.siblings:
            pid = procfs.status(pid, "PPid")
            if pid == context.first_process:
                return True
        return False

    def _signal_many(self, call: Call, target: int, number: int) -> None:
        """A group may hold the launcher and the user's other processes. Only its confined members get the signal."""
        sender = procfs.status(call.thread, "Tgid")
        members = self._context.members()
        if target == -1:
            chosen = [pid for pid in members if pid != sender]
        else:
            group = procfs.stat(sender)[2:3] if target == 0 else [b"%d" % -target]
            chosen = [pid for pid in members if procfs.stat(pid)[2:3] == group]
        if not chosen:
            raise fail(errno.ESRCH)
        for pid in sorted(chosen, key=lambda pid: pid == sender):
            try:
                os.kill(pid, number)
            except ProcessLookupError:
                continue
        call.answer()

"""New programs, and calls that name another process or group: signals, priorities, limits and the foreground."""

import errno
import os

from pinfold._errors import Denial
from pinfold._facts.answers import about_files
from pinfold._os.filter import TUNING_CALLS
from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import AT_FDCWD
from pinfold._policy.decisions.file_operations import FILE, Execute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.files.paths import PathResolver
    from pinfold._os.supervisor.judge import Judge


class Processes:
    def __init__(self, judge: "Judge", paths: "PathResolver", tree: "ConfinedTree", runs_programs: bool) -> None:
        self._judge = judge
        self._paths = paths
        self._tree = tree
        self._runs_programs = runs_programs

    def handle(self, call: TrappedCall) -> None:
        if call.name.startswith("exec"):
            self._execute(call)
            return
        if call.name == "setpgid":
            self._join_group(call, signed(call.arguments[1]))
            return
        if call.name == "ioctl":
            self._choose_foreground(call)
            return
        target = signed(call.arguments[TUNING_CALLS.get(call.name, 0)])
        if call.name == "kill" and target <= 0:
            self._signal_many(call, target, signed(call.arguments[1]))
        elif target <= 0 or self._tree.has_member(target):
            call.proceed()  # The id is in a register, and only `kill` takes a negative one.
        else:
            denial = Denial("signal", f"process {target}", "it is outside the sandbox, which no rule changes")
            raise self._judge.refusal(call, denial, errno.EPERM)

    def _execute(self, call: TrappedCall) -> None:
        directory, address = (AT_FDCWD, call.arguments[0]) if call.name == "execve" else call.arguments[:2]
        text = call.read_text(address) or f"/proc/self/fd/{signed(directory)}"
        program = self._paths.resolve(call, directory, text, follow_last=True)
        if not program.exists and not program.descriptor:
            raise fail(errno.ENOENT)  # A search along PATH goes on.
        # What runs from a descriptor exists, although it may have no name.
        fetch = (lambda fact: FILE) if program.descriptor else about_files
        self._judge.admit(call, Execute(program.path), fetch, spelling=program.text)
        # Without any grant the answer cannot depend on the path, so rewriting it gains nothing.
        if not self._runs_programs:
            raise fail(errno.EACCES)
        if os.access(program.path, os.X_OK):
            self._judge.record_success(call, "exec", program.path, program.text, program.given)
        call.proceed()  # Landlock lets only the granted files be executed.

    def _choose_foreground(self, call: TrappedCall) -> None:
        """TIOCSPGRP works only on the terminal of the caller's session. In ours, it would take that from the shell."""
        session = os.getsid(call.thread)
        call.confirm()
        if session == os.getsid(0):
            raise fail(errno.ENOTTY)
        call.proceed()  # A session that the program has made, which it can never leave for ours again.

    def _join_group(self, call: TrappedCall, group: int) -> None:
        members = self._tree.members()
        if group > 0 and group not in members and not any(procfs.stat(pid)[2:3] == [b"%d" % group] for pid in members):
            raise fail(errno.EPERM)
        call.proceed()

    def _signal_many(self, call: TrappedCall, target: int, number: int) -> None:
        """A group may hold the launcher and the user's other processes. Only its confined members get the signal."""
        sender = procfs.status(call.thread, "Tgid")
        members = self._tree.members()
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

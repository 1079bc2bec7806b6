"""Answers trapped system calls.

Each handler copies the arguments once, decides on its copy, and performs the call on that copy. It lets the kernel
continue a call only where Landlock refuses whatever rewritten arguments could gain, or where all that matters is in
registers, which the caller cannot change.
"""

import errno
import select

from pinfold._errors import SandBoxError
from pinfold._os.filter import ENTRY_CALLS, METADATA_CALLS, SIGNAL_CALLS, TUNING_CALLS
from pinfold._os.linux import procfs
from pinfold._os.linux.notify import Call, prefer_same_processor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.context import Context

# Each module is imported at its first call: most runs need few of them.
_HANDLERS = {
    ("files.opening", "Opening"): "open openat creat",
    ("files.directory_ops", "Entries"): ENTRY_CALLS,
    ("files.metadata", "Metadata"): METADATA_CALLS,
    ("processes", "Processes"): f"execve execveat setpgid {SIGNAL_CALLS} {' '.join(TUNING_CALLS)}",
    ("network.socket_calls", "Network"): "socket bind listen connect sendto sendmsg sendmmsg",
}
_COUNTED_CALLS = ("clone", "fork", "vfork", "mmap", "memfd_create", "exit_group")


class Dispatcher:
    def __init__(self, context: "Context", listener: int) -> None:
        self._context = context
        self._listener = listener
        self._handlers: dict[str, Callable[[Call], None]] = {}
        if context.limits:
            self._handlers = dict.fromkeys(_COUNTED_CALLS, context.limits.handle)
        prefer_same_processor(listener)

    def admit_program(self) -> None:
        """The first exec is Pinfold's own, of the interpreter. No confined code has run before it."""
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            try:
                call = Call(self._listener)
                if call.name == "execve":
                    self._context.program = call.thread
                    if self._context.plan.namespaced:
                        self._context.first_process = int(procfs.stat(call.thread)[1])
                call.proceed()
            except FileNotFoundError:
                continue
            if call.name == "execve":
                self._context.loop.watch(self._listener, self._on_call)
                return
        raise SandBoxError("the sandbox's first process died")

    def _on_call(self, events: int) -> None:
        if not events & select.POLLIN:
            self._context.loop.forget(self._listener)
            return
        try:
            call = Call(self._listener)
        except (FileNotFoundError, InterruptedError):
            return
        attempt(call, self._handlers.get(call.name) or self._load)

    def _load(self, call: Call) -> None:
        for (module, name), calls in _HANDLERS.items():
            if call.name in calls.split():
                handler = getattr(__import__(f"{__package__}.{module}", fromlist=[name]), name)(self._context)
                self._handlers |= dict.fromkeys(calls.split(), handler.handle)
        self._handlers[call.name](call)


def attempt(call: Call, step: "Callable[[Call], None]") -> None:
    """Runs a step of a handler. An error becomes the call's answer, so that no failure lets a call through."""
    try:
        step(call)
    except (OSError, OverflowError, ValueError) as error:
        try:
            call.refuse(getattr(error, "errno", None) or errno.EINVAL)
        except FileNotFoundError:
            pass  # The caller has gone.

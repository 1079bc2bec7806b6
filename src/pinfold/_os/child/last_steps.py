"""The last steps before the program: they run in its own process, and end in its exec, or in a call of it.

Until then they talk to the supervisor over `channel`, in packets whose first byte is one of the kinds below.
The supervisor sends one packet: the seccomp filter.
"""

import _signal
import errno
import marshal
import os
import stat
from fcntl import F_GETFL, fcntl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from pinfold._os.linux.landlock import Ruleset
    from pinfold._session import Session

    ForkedProgram = Callable[[dict[str, str], Session], NoReturn]

LISTENER = b"L"  # With the seccomp listener attached.
FAILED = b"F"  # With the reason.
NO_NAMESPACES = b"N"  # With the reason. Nothing has run, so another provider may be tried.
STATUS = b"S"  # From process 1, with the program's wait status.
CLOSED = -1
_MAX_FILTER = 4096 * 8


class Recipe:
    """Unless the program is a fork, it holds only builtins, so that it can also cross bubblewrap's exec."""

    def __init__(
        self,
        executable: str,
        command: list[str],
        environment: dict[str, str],
        blocked_signals: list[int],
        forked_program: "ForkedProgram | None" = None,
    ) -> None:
        self.executable = executable
        self.command = command
        self.environment = environment
        self.blocked_signals = blocked_signals
        self.forked_program = forked_program  # From a template: it is called in place of executing the command.
        self.session: Session | None = None  # For that call.
        self.redirections: dict[int, int] = {}
        self.resource_limits: dict[str, int] = {}
        # The kernel base, which the providers `subprocess` and `none` leave out.
        self.abi = 0
        self.rights: dict[str, int] = {}
        self.traps_sends = False


def become_program(recipe: Recipe, channel: int) -> "NoReturn":
    try:
        for number, descriptor in recipe.redirections.items():
            os.dup2(descriptor, number)
        if recipe.forked_program:
            _require_one_thread(channel)
        if recipe.abi:
            _confine(recipe, channel)
        if recipe.resource_limits:
            _limit_resources(recipe.resource_limits)
        if recipe.forked_program and recipe.session:
            _shed_as_an_exec_would(recipe)
            recipe.forked_program(recipe.environment, recipe.session)
        if _signal.getsignal(_signal.SIGINT) != _signal.SIG_IGN:
            _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and a command would inherit that.
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, recipe.blocked_signals)
        os.execve(recipe.executable, recipe.command, recipe.environment)
    except BaseException as error:
        give_up(channel, FAILED, f"cannot start {recipe.executable}: {error}")


def _require_one_thread(channel: int) -> None:
    """Landlock and seccomp bind only the thread that applies them, and no exec will end the others."""
    if os.stat("/proc/self/task").st_nlink != 3:  # Two links, and one for each thread.
        reason = "a package that the template has preloaded starts a thread in each fork, which cannot be confined"
        give_up(channel, FAILED, f"{reason}; import that package with Interpreter(preload=...) instead")


def _shed_as_an_exec_would(recipe: Recipe) -> None:
    from pinfold._os.linux import procfs, raw

    if recipe.abi:
        # The thread that handed the listener over has no filter.
        while recipe.traps_sends and procfs.status(os.getpid(), "Threads") > 1:
            os.sched_yield()
        try:
            raw.syscall("execve", 0, 0, 0)  # It fails, but the supervisor decides every call after the first one.
        except OSError:
            pass
    # Among them are the seccomp listener and the supervisor's own sockets.
    raw.close_all_from(max(2, *recipe.redirections) + 1)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, recipe.blocked_signals)


def give_up(channel: int, kind: bytes, reason: str) -> "NoReturn":
    try:
        os.write(channel, kind + os.fsencode(reason))
    finally:
        os._exit(1)


def be_first_process(recipe: Recipe, channel: int) -> "NoReturn":
    """Process 1 of a namespace: it reaps, and when it exits the kernel kills all the others."""
    try:
        program = os.fork()
        if program == 0:
            become_program(recipe, channel)
        for descriptor in (0, 1, 2, *recipe.redirections.values()):
            os.closerange(descriptor, descriptor + 1)
        while True:
            pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
            if pid == program:
                os.write(channel, STATUS + b"%d" % status)
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    os._exit(0)
    except BaseException as error:
        give_up(channel, FAILED, f"cannot start a process: {error}")


def after_bubblewrap(recipe_file: int, channel: int) -> "NoReturn":
    recipe = Recipe("", [], {}, [])
    with open(recipe_file, "rb") as file:
        vars(recipe).update(marshal.load(file))
    if recipe.redirections[2] == CLOSED:
        del recipe.redirections[2]
        os.dup2(os.open(os.devnull, os.O_RDWR), 2, inheritable=False)
    for descriptor in (channel, *recipe.redirections.values()):
        os.set_inheritable(descriptor, False)
    be_first_process(recipe, channel)


def _confine(recipe: Recipe, channel: int) -> None:
    from pinfold._os.linux import landlock, raw

    raw.syscall("prctl", raw.PR_SET_PDEATHSIG, _signal.SIGKILL)
    ruleset = landlock.Ruleset(recipe.abi)
    # Left open in the supervisor: /proc makes a new inode, without our rule, once nobody holds the old one.
    held: list[int] = []
    for path, rights in recipe.rights.items():
        try:
            is_own = path == "/proc/self" or path.startswith("/proc/self/")
            place = os.open(path, os.O_PATH) if is_own else raw.open_without_links(path, os.O_PATH)
        except (FileNotFoundError, PermissionError):
            continue
        ruleset.allow(place, rights)
        if path.startswith("/proc/") and len(held) < 64:
            held.append(place)
        else:
            os.close(place)
    _allow_standard_streams(ruleset)
    raw.drop_privileges()
    ruleset.enforce()
    _install_filter(recipe, channel, held)


def _allow_standard_streams(ruleset: "Ruleset") -> None:
    """So that /dev/stdout opens again, for no more than the stream is open for already."""

    from pinfold._os.linux.landlock import READ_FILE, TRUNCATE, WRITE_FILE

    for descriptor in range(3):
        flags = fcntl(descriptor, F_GETFL)
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) or flags & os.O_PATH:
            continue
        reading = 0 if flags & os.O_WRONLY else READ_FILE
        writing = WRITE_FILE | TRUNCATE if flags & (os.O_WRONLY | os.O_RDWR) else 0
        try:
            ruleset.allow(descriptor, reading | writing)
        except OSError as error:
            if error.errno != errno.EBADFD:  # A pipe or socket, which needs no rule.
                raise


def _install_filter(recipe: Recipe, channel: int, held: list[int]) -> None:
    import _socket

    from pinfold._os.linux import seccomp

    def hand_over() -> None:
        descriptors = b"".join(descriptor.to_bytes(4, "little") for descriptor in held)
        sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, channel)
        try:
            sender.sendmsg([LISTENER], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
        except OSError:
            os._exit(1)
        sender.detach()

    program = os.read(channel, _MAX_FILTER)
    if not program:
        os._exit(1)  # The supervisor has died.
    send = _on_unfiltered_thread(hand_over) if recipe.traps_sends else hand_over
    try:
        held.insert(0, seccomp.install(program))
    except OSError as error:
        cause = "another supervisor already watches this process" if error.errno == errno.EBUSY else str(error)
        remedy = "start Pinfold outside other sandboxes, and on WSL2 without mirrored networking"
        give_up(channel, FAILED, f"cannot install the seccomp filter: {cause}; {remedy}")
    send()


def _on_unfiltered_thread(action: "Callable[[], None]") -> "Callable[[], None]":
    """Nobody could answer a trapped sendmsg yet. A thread that starts before the filter is free, until the exec."""
    import _thread

    asked, done = _thread.allocate_lock(), _thread.allocate_lock()
    asked.acquire()
    done.acquire()

    def wait_and_act() -> None:
        asked.acquire()
        action()
        done.release()

    def ask() -> None:
        asked.release()
        done.acquire()

    _thread.start_new_thread(wait_and_act, ())
    return ask


def _limit_resources(limits: dict[str, int]) -> None:
    import resource

    for name, amount in limits.items():
        which = getattr(resource, name)
        hard = resource.getrlimit(which)[1]
        amount = amount if hard == resource.RLIM_INFINITY else min(amount, hard)
        resource.setrlimit(which, (amount, amount))

"""`open`: performed by the supervisor where the policy allows what Landlock could not be told.

Landlock stands behind every open that is let continue. So this handler refuses nothing that Landlock would allow,
except while learning or asking. It adds the rights that the plan could not give to Landlock, and it records.
"""

import errno
import os
import select
import stat
import sys

from pinfold._facts.answers import about_files
from pinfold._facts.links import resolve
from pinfold._os.linux import landlock, procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import AT_FDCWD, open_without_links, syscall
from pinfold._os.plan import WRITING_FLAGS, Plan
from pinfold._os.providers.host_facts import is_replaced
from pinfold._os.supervisor.files.paths import PathResolver, ResolvedPath, installed_prefixes, open_exactly, take_umask
from pinfold._os.supervisor.files.terminals import Terminals
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Open
from pinfold._policy.decisions.files import Grant, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from pinfold._os.supervisor.asking.requests import Requests
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.limits.enforcement import Limits
    from pinfold._os.supervisor.loop import Loop

_UNNAMED = os.O_TMPFILE & ~os.O_DIRECTORY
# openat2 refuses the flags that open ignores.
_KNOWN_FLAGS = WRITING_FLAGS | os.O_EXCL | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_NOFOLLOW
_KNOWN_FLAGS |= os.O_NOATIME | os.O_TMPFILE
_MAX_REMEMBERED = 256
_MAX_QUICKLY_CHECKED = 8


class Opening:
    def __init__(
        self,
        judge: "Judge",
        paths: PathResolver,
        plan: Plan,
        loop: "Loop",
        limits: "Limits | None",
        program: int,
        import_roots: "Sequence[str]",
    ) -> None:
        self._judge = judge
        self._paths = paths
        self._plan = plan
        self._loop = loop
        self._limits = limits
        self._program = program
        self._terminals = Terminals(judge)
        self.requests: Requests | None = None  # In a run that asks.
        # By working directory, text and flags: allowed names without links. Opening one fails if a link has appeared.
        self._opened_before: dict[tuple[str, str, int] | None, str] = {}
        self._import_roots = {resolve(root or ".") for root in (*import_roots, *sys.path)}
        self._held_by_inode = {grant.path: grant for grant in plan.held_by_inode}
        self._installed = installed_prefixes(judge.rules.files)
        if judge.is_recording:
            # A link may lead out of these, which a record must show. Python's own modules are too many to check.
            self._installed = tuple(path for path in self._installed if "python" in path or "pinfold" in path)

    def handle(self, call: TrappedCall) -> None:
        if call.name == "openat":
            directory, address, flags, mode = call.arguments[:4]
        elif call.name == "open":
            directory, (address, flags, mode) = AT_FDCWD, call.arguments[:3]
        else:
            directory, flags, (address, mode) = AT_FDCWD, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, call.arguments[:2]
        if self._landlock_is_enough(flags):
            call.proceed()
            return
        if self._limits:
            self._limits.admit_open()
        text = call.read_text(address)
        if not flags & WRITING_FLAGS and text.startswith(self._installed) and "/../" not in text:
            call.proceed()  # The bulk of all opens.
            return
        if self.requests and text.startswith(self.requests.prefix):
            self.requests.handle(call, text)
            return
        is_plain = signed(directory) == AT_FDCWD and not (self._judge.is_recording or self._limits)
        asked = ("" if text[:1] == "/" else os.readlink(f"/proc/{call.thread}/cwd"), text, flags) if is_plain else None
        if asked in self._opened_before:
            try:
                self._open(call, self._opened_before[asked], flags, mode)
                return
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
                del self._opened_before[asked]
        keeps_last_link = flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL)
        found = self._paths.resolve(call, directory, text, not keeps_last_link or text.endswith("/"))
        if (terminal := self._terminals.open(call, found.path, flags)) is not None:
            _hand_over(call, terminal, flags)
            return
        creates, exclusive = bool(flags & os.O_CREAT), bool(flags & os.O_EXCL)
        operation = Open(found.path, writes=bool(flags & WRITING_FLAGS), creates=creates, exclusive=exclusive)
        if self.requests and not found.descriptor and not self._is_search_for_modules(found.path, flags):
            answer = self._judge.settle(call, operation, about_files)
        else:
            answer = self._judge.rules.settle(operation, about_files)
        if isinstance(answer, Deny):
            self._refuse(call, found, answer, flags)
        elif self._grant(call, found, flags, mode) and asked:
            if found.path == f"{asked[0]}/{text.removeprefix('./').removeprefix('/')}":
                if len(self._opened_before) >= _MAX_REMEMBERED:
                    self._opened_before.clear()
                self._opened_before[asked] = found.path

    def _landlock_is_enough(self, flags: int) -> bool:
        """Whether the call was trapped only in case the host has replaced an exposed path, and it has not."""
        plan = self._plan
        if plan.decides_every_open or flags & plan.decided_open_flags or _truncates_unseen(flags):
            return False
        return len(plan.held_by_inode) <= _MAX_QUICKLY_CHECKED and not any(map(self._is_replaced, plan.held_by_inode))

    def _is_replaced(self, grant: Grant) -> bool:
        return is_replaced(grant, self._plan.host)

    def _landlock_allows(self, path: str, flags: int) -> bool:
        held = (self._held_by_inode[place] for place in lineage(path) if place in self._held_by_inode)
        return self._plan.landlock_allows(path, _rights_for(flags)) and not any(map(self._is_replaced, held))

    def _grant(self, call: TrappedCall, found: ResolvedPath, flags: int, mode: int) -> bool:
        """Returns whether the supervisor opened it by its name, as it would the next time."""
        path = found.path
        if self._judge.is_recording and not found.descriptor:
            self._record(call, found, flags)
        if flags & WRITING_FLAGS and self._limits:
            self._limits.note_written(path)
            if path == "/dev/zero" and flags & os.O_RDWR:
                self._limits.admit_shared_zeros()
        if _truncates_unseen(flags):
            self._open(call, path, flags, mode)
        elif path == "/proc" or path.startswith("/proc/"):
            self._open_in_proc(call, found, flags)
        elif self._landlock_allows(path, flags) and not found.is_redirected:
            call.proceed()
        else:
            self._open(call, path + "/" * (found.text.endswith(("/", "/.")) and path != "/"), flags, mode)
            return True
        return False

    def _refuse(self, call: TrappedCall, found: ResolvedPath, answer: Deny, flags: int) -> None:
        if not found.descriptor and not self._is_search_for_modules(found.path, flags):
            self._judge.record_denial(call, answer)
        if answer.is_hidden or _truncates_unseen(flags) or (self._plan.learning and not answer.fails_anyway):
            raise fail(answer.errno)
        if self._plan.asks and self._plan.landlock_allows(found.path, _rights_for(flags)):
            raise fail(answer.errno)  # One of the programs that a yes could allow.
        call.proceed()  # Landlock or the mount namespace refuses it, with the error that an untrapped call would get.

    def _is_search_for_modules(self, path: str, flags: int) -> bool:
        """The import system lists each of its roots, and does without those that it cannot."""
        return not flags & WRITING_FLAGS and path in self._import_roots

    def _record(self, call: TrappedCall, found: ResolvedPath, flags: int) -> None:
        path = found.path

        def record(action: str, detail: str = "") -> None:
            self._judge.record_success(call, action, path, detail, found.given)

        if not found.exists:
            if flags & os.O_CREAT and os.access(os.path.dirname(path), os.W_OK):
                record("write", "create")
        elif flags & WRITING_FLAGS:
            if os.access(path, os.W_OK):
                record("write")
        elif os.access(path, os.R_OK):
            if os.path.isdir(path):
                record("list", "" if flags & os.O_DIRECTORY else "as a file")
            else:
                record("read")

    def _open_in_proc(self, call: TrappedCall, found: ResolvedPath, flags: int) -> None:
        """Landlock's rule on /proc/self covers the first process. The others get their own directory from us."""
        is_own = (found.path + "/").startswith("/proc/self/")
        process = procfs.status(call.thread, "Tgid") if is_own else 0
        is_covered = process == self._program or "/proc" in self._plan.rights
        if not is_own or is_covered or found.descriptor or flags & WRITING_FLAGS:
            call.proceed()
            return
        # In a namespace the caller's /proc is another one, with its own numbers.
        root = os.open(f"/proc/{call.thread}/root/proc", os.O_PATH)
        try:
            name = f"{procfs.status(call.thread, 'NStgid')}{found.path.removeprefix('/proc/self')}"
            opened = open_without_links(name, flags & _KNOWN_FLAGS & ~_UNNAMED, directory=root)
        finally:
            os.close(root)
        _hand_over(call, opened, flags)

    def _open(self, call: TrappedCall, path: str, flags: int, mode: int) -> None:
        if flags & (os.O_CREAT | _UNNAMED):
            take_umask(call)
        else:
            mode = 0

        def open_now() -> int:
            # A FIFO or a device could make us wait.
            return open_exactly(path, flags & _KNOWN_FLAGS | os.O_NONBLOCK | os.O_NOCTTY, mode & 0o7777)

        def open_and_count(limits: "Limits") -> int:
            adds = bool(flags & _UNNAMED or (flags & os.O_CREAT and not os.path.lexists(path)))
            opened = limits.change_names((path,), open_now, adds=adds)
            limits.note_resizing(opened)  # With O_TMPFILE it has no name.
            return opened

        try:
            opened = open_and_count(self._limits) if self._limits and flags & WRITING_FLAGS else open_now()
        except OSError as error:
            if error.errno != errno.ENXIO or flags & os.O_NONBLOCK or not stat.S_ISFIFO(os.lstat(path).st_mode):
                raise
            self._wait_for_reader(call, open_now, flags)
            return
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_NONBLOCK) or not stat.S_ISFIFO(os.fstat(opened).st_mode):
            _hand_over(call, opened, flags)
        else:
            self._wait_for_writer(call, opened, flags)

    def _wait_for_reader(self, call: TrappedCall, open_now: "Callable[[], int]", flags: int) -> None:
        from pinfold._os.supervisor.waiting import keep_trying

        def try_once() -> bool:
            try:
                _hand_over(call, open_now(), flags)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return False
            return True

        keep_trying(self._loop, call, try_once, lambda: None)

    def _wait_for_writer(self, call: TrappedCall, fifo: int, flags: int) -> None:
        from pinfold._os.supervisor.waiting import is_ready, keep_trying

        def try_once() -> bool:
            if not is_ready(fifo, select.POLLIN) and not _has_writer(fifo):
                return False
            _hand_over(call, os.dup(fifo), flags)
            return True

        keep_trying(self._loop, call, try_once, lambda: os.close(fifo), (fifo, select.POLLIN))


def _has_writer(fifo: int) -> bool:
    """`tee` looks into a pipe without taking from it, and reports the end of one that nobody writes to."""
    scratch = os.pipe()
    try:
        return syscall("tee", fifo, scratch[1], 1, os.SPLICE_F_NONBLOCK) > 0
    except BlockingIOError:
        return True
    finally:
        os.close(scratch[0])
        os.close(scratch[1])


def _truncates_unseen(flags: int) -> bool:
    """Before ABI 3 Landlock takes this for a read, so the kernel must never continue it."""
    return flags & (os.O_TRUNC | os.O_WRONLY | os.O_RDWR) == os.O_TRUNC


def _rights_for(flags: int) -> int:
    if flags & WRITING_FLAGS:
        return landlock.READ_FILE | landlock.WRITE
    return landlock.READ_DIR if flags & os.O_DIRECTORY else landlock.READ_FILE


def _hand_over(call: TrappedCall, opened: int, flags: int) -> None:
    try:
        if not flags & os.O_NONBLOCK:
            os.set_blocking(opened, True)
        call.answer_with(opened, bool(flags & os.O_CLOEXEC))
    finally:
        os.close(opened)

"""`open`: performed by the supervisor where the policy allows what Landlock could not be told."""

import errno
import os
import select
import stat
import sys

from pinfold._facts.links import resolve
from pinfold._os.linux import landlock, procfs
from pinfold._os.linux.notify import Call, fail, signed
from pinfold._os.linux.raw import AT_FDCWD, open_without_links, syscall
from pinfold._os.plan import WRITING_FLAGS
from pinfold._os.supervisor.files.paths import Place, open_exactly, take_umask

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._errors import Denial
    from pinfold._os.supervisor.context import Context

_UNNAMED = os.O_TMPFILE & ~os.O_DIRECTORY
# openat2 refuses the flags that open ignores.
_KNOWN_FLAGS = WRITING_FLAGS | os.O_EXCL | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_NOFOLLOW
_KNOWN_FLAGS |= os.O_NOATIME | os.O_TMPFILE
_MAX_REMEMBERED = 256
_MACHINERY = ("the standard library", "installed packages", "Pinfold", "the interpreter")


class Opening:
    def __init__(self, context: "Context") -> None:
        self._context = context
        # By working directory, text and flags: allowed names without links. Opening one fails if a link has appeared.
        self._opened_before: dict[tuple[str, str, int] | None, str] = {}
        self._import_roots = {resolve(root or ".") for root in (*context.import_roots, *sys.path)}
        folders = [grant for grant in context.files.grants if grant.kind == "directory"]
        self._installed = tuple(grant.path + "/" for grant in folders if grant.purpose in _MACHINERY)
        if context.records:
            # A link may lead out of these, which a record must show. Python's own modules are too many to check.
            self._installed = tuple(path for path in self._installed if "python" in path or "pinfold" in path)

    def handle(self, call: Call) -> None:
        context = self._context
        if call.name == "openat":
            folder, address, flags, mode = call.arguments[:4]
        elif call.name == "open":
            folder, (address, flags, mode) = AT_FDCWD, call.arguments[:3]
        else:
            folder, flags, (address, mode) = AT_FDCWD, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, call.arguments[:2]
        if context.limits:
            context.limits.admit_open()
        text = call.read_text(address)
        is_writing = bool(flags & WRITING_FLAGS)
        if not is_writing and text.startswith(self._installed) and "/../" not in text:
            call.proceed()  # The bulk of all opens.
            return
        is_plain = signed(folder) == AT_FDCWD and not (context.records or context.limits)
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
        place = Place(context, call, folder, text, not keeps_last_link or text.endswith("/"))
        path = place.path
        denial = self._decide(path, flags)
        if denial:
            self._refuse(call, place, denial, flags)
            return
        if context.records and not place.descriptor:
            self._record(call, place, flags)
        if is_writing and context.limits:
            context.limits.note_written(path)
            if path == "/dev/zero" and flags & os.O_RDWR:
                context.limits.admit_shared_zeros()
        if _truncates_unseen(flags):
            self._open(call, path, flags, mode)
        elif path == "/proc" or path.startswith("/proc/"):
            self._open_in_proc(call, place, flags)
        elif context.plan.landlock_allows(path, _rights_for(flags)) and not place.is_redirected:
            call.proceed()
        else:
            self._open(call, path + "/" * (text.endswith(("/", "/.")) and path != "/"), flags, mode)
            if asked and path == f"{asked[0]}/{text.removeprefix('./').removeprefix('/')}":
                if len(self._opened_before) >= _MAX_REMEMBERED:
                    self._opened_before.clear()
                self._opened_before[asked] = path

    def _decide(self, path: str, flags: int) -> "Denial | None":
        files = self._context.files
        if flags & WRITING_FLAGS:
            return files.deny_write(path)
        return files.deny_list(path) if flags & os.O_DIRECTORY else files.deny_read(path)

    def _refuse(self, call: Call, place: Place, denial: "Denial", flags: int) -> None:
        context, path = self._context, place.path
        is_hidden = context.files.is_hidden(path)
        number = errno.ENOENT if is_hidden else errno.EACCES
        is_real = place.exists or flags & os.O_CREAT
        if is_real and not place.descriptor and not self._is_machinery(path, flags):
            context.denied(call, denial, number)
        if is_hidden or _truncates_unseen(flags) or (is_real and context.policy.learning):
            raise fail(number)
        call.proceed()  # Landlock or the view refuses it, with the error that an untrapped call would get.

    def _is_machinery(self, path: str, flags: int) -> bool:
        """The import system lists its roots and caches bytecode, and does without either."""
        return "/__pycache__/" in path if flags & WRITING_FLAGS else path in self._import_roots

    def _record(self, call: Call, place: Place, flags: int) -> None:
        path = place.path
        if self._is_machinery(path, flags):
            return
        if not place.exists:
            if flags & os.O_CREAT and os.access(os.path.dirname(path), os.W_OK):
                self._context.allowed(call, "write", path, "create")
        elif flags & WRITING_FLAGS:
            if os.access(path, os.W_OK):
                self._context.allowed(call, "write", path)
        elif os.access(path, os.R_OK):
            if os.path.isdir(path):
                self._context.allowed(call, "list", path, "" if flags & os.O_DIRECTORY else "as a file")
            else:
                self._context.allowed(call, "read", path)

    def _open_in_proc(self, call: Call, place: Place, flags: int) -> None:
        """Landlock's rule on /proc/self covers the first process. The others get their own folder from us."""
        is_own = (place.path + "/").startswith("/proc/self/")
        process = procfs.status(call.thread, "Tgid") if is_own else 0
        is_covered = process == self._context.program or "/proc" in self._context.plan.rights
        if not is_own or is_covered or place.descriptor or flags & WRITING_FLAGS:
            call.proceed()
            return
        # In a namespace the caller's /proc is another one, with its own numbers.
        root = os.open(f"/proc/{call.thread}/root/proc", os.O_PATH)
        try:
            name = f"{procfs.status(call.thread, 'NStgid')}{place.path.removeprefix('/proc/self')}"
            opened = open_without_links(name, flags & _KNOWN_FLAGS & ~_UNNAMED, folder=root)
        finally:
            os.close(root)
        _hand_over(call, opened, flags)

    def _open(self, call: Call, path: str, flags: int, mode: int) -> None:
        if flags & (os.O_CREAT | _UNNAMED):
            take_umask(call)
        else:
            mode = 0

        def open_now() -> int:
            # A FIFO or a device could make us wait.
            return open_exactly(path, flags & _KNOWN_FLAGS | os.O_NONBLOCK | os.O_NOCTTY, mode & 0o7777)

        try:
            opened = open_now()
        except OSError as error:
            if error.errno != errno.ENXIO or flags & os.O_NONBLOCK or not stat.S_ISFIFO(os.lstat(path).st_mode):
                raise
            self._wait_for_reader(call, open_now, flags)
            return
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_NONBLOCK) or not stat.S_ISFIFO(os.fstat(opened).st_mode):
            _hand_over(call, opened, flags)
        else:
            self._wait_for_writer(call, opened, flags)

    def _wait_for_reader(self, call: Call, open_now: "Callable[[], int]", flags: int) -> None:
        from pinfold._os.supervisor.waiting import keep_trying

        def try_once() -> bool:
            try:
                _hand_over(call, open_now(), flags)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return False
            return True

        keep_trying(self._context.loop, call, try_once, lambda: None)

    def _wait_for_writer(self, call: Call, fifo: int, flags: int) -> None:
        from pinfold._os.supervisor.waiting import is_ready, keep_trying

        def try_once() -> bool:
            if not is_ready(fifo, select.POLLIN) and not _has_writer(fifo):
                return False
            _hand_over(call, os.dup(fifo), flags)
            return True

        keep_trying(self._context.loop, call, try_once, lambda: os.close(fifo), (fifo, select.POLLIN))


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


def _hand_over(call: Call, opened: int, flags: int) -> None:
    try:
        if not flags & os.O_NONBLOCK:
            os.set_blocking(opened, True)
        call.answer_with(opened, bool(flags & os.O_CLOEXEC))
    finally:
        os.close(opened)

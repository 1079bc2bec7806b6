"""Files: each audit event that names a path is resolved and put to the file rules.

With the kernel behind it, this guard only explains, so it may remember its answers: a stale one costs no more than the
explanation. Alone, it resolves every path afresh.
"""

import errno
import os
import sys
from _thread import get_ident

from pinfold._facts.links import follow, own_link
from pinfold._python import callers, hook, wrapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

    from pinfold._errors import Denial
    from pinfold._python.wrapping import Function
    from pinfold._session import Session

    Arguments = tuple[Any, ...]
    Rule = Callable[[str], Denial | None]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ONLY_A_NAME = getattr(os, "O_PATH", 0)
_NAMELESS = ("/proc/self/fd/", "/memfd:")  # Where /dev/stdout and its kin lead for a pipe, a socket or memory.
_IMPORT_SYSTEM = (
    "_frozen_importlib_external importlib._bootstrap_external zipimport importlib.metadata importlib_metadata".split()
)
_STREAMS = {
    path: number
    for number, name in enumerate(("stdin", "stdout", "stderr"))
    for path in (f"/dev/{name}", f"/dev/fd/{number}", f"/proc/self/fd/{number}")
}
_PREDICATES = [getattr(test, "__code__", None) for test in (os.path.exists, os.path.isfile, os.path.isdir)]
_MAX_REMEMBERED = 4096
_access, _getcwd = os.access, os.getcwd

databases: list[str] = []  # The last that SQLite opened for writing. Its errors name no file.


def exists(path: str) -> bool:
    return _access(path, os.F_OK, follow_symlinks=False)


def sees_all_files(session: "Session") -> bool:
    """In a mount namespace, a path outside the policy looks missing whether or not the host has it."""
    return not session.provider.has_namespaces


def is_import_system(frame: "FrameType | None") -> bool:
    """Whether this code searches sys.path, for modules or for the entry points of packages."""
    while frame and callers.package_of(frame) == "zipfile":
        frame = frame.f_back
    return frame is not None and callers.module_of(frame) in _IMPORT_SYSTEM


def text_of(path: "Any") -> str:
    """A plain str: a subclass could answer differently each time that it is asked."""
    return path if type(path) is str else str.__str__(os.fsdecode(path))


def locate(path: "Any", dir_fd: int | None = None, last: bool = True) -> str:
    """The absolute path, links resolved, of a path or a descriptor. "" if the call is about to fail by itself."""
    try:
        if isinstance(path, int):
            return _path_of_descriptor(path)
        text = text_of(path)
        if not text or "\0" in text:
            return ""
        if text[0] == "/":
            return follow(text, own_link, last)
        return follow(text, own_link, last, _getcwd() if dir_fd is None or dir_fd < 0 else _path_of_descriptor(dir_fd))
    except (OSError, TypeError):
        return ""


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    os.fstat(descriptor)
    return follow(f"/proc/self/fd/{descriptor:d}", own_link)


def _is_open_for(descriptor: int, flags: int) -> bool:
    """A standard stream may be opened again by name, wherever it leads, for the access that it already has."""
    import fcntl

    try:
        held = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:
        return False
    wanted = flags & os.O_ACCMODE or (os.O_RDWR if flags & _WRITING else os.O_RDONLY)
    return not held & _ONLY_A_NAME and held & os.O_ACCMODE in (wanted, os.O_RDWR)


class FileGuard:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self.rules = session.files
        self.learning = session.policy.learning
        self.readable: set[object] = set()
        self.writable: set[object] = set()
        self.dir_fds: dict[int, int] = {}  # By thread, during an os.open: its audit event leaves the descriptor out.

    def judge(self, rule: "Rule", action: str, given: object, path: str, detail: str = "") -> bool:
        """Raise unless `rule` allows the path. True if the answer may be remembered."""
        if not path or path.startswith(_NAMELESS):
            return False
        denial = rule(path)
        if denial and (action != "read" or path.endswith(".pyc")) and is_import_system(callers.caller()):
            # Its search for modules and its bytecode caches. No denial to report, and it may be loading our own code.
            raise PermissionError(errno.EACCES, denial.reason, path)
        if denial or (self.learning and not self.rules.is_always_granted(path, write=action == "write")):
            from pinfold._python.files import file_reports

            if denial:
                file_reports.refuse(self.session, denial, given, path, detail)
                return False
            return file_reports.learn(self.session, action, path, detail)
        return True

    def forget(self, _: object = None) -> None:
        self.readable.clear()
        self.writable.clear()

    def on_open(self, arguments: "Arguments") -> None:
        given, mode, flags = arguments
        known = self.writable if flags & _WRITING else self.readable
        if type(given) is str:
            if given in known and not self.dir_fds:
                return
            if known is self.readable and callers.is_installed(given):
                return
            if given in _STREAMS and _is_open_for(_STREAMS[given], flags):
                return
        elif isinstance(given, int):
            return
        dir_fd = self.dir_fds.get(get_ident()) if mode is None else None
        only_new = flags & os.O_CREAT and flags & os.O_EXCL
        path = locate(given, dir_fd, last=not (flags & os.O_NOFOLLOW or only_new))
        if mode is None and flags & _ONLY_A_NAME:
            self.judge(self.deny_hidden, "read", given, path, "probe")
            return
        if known is self.writable:
            detail = "create" if flags & os.O_CREAT else ""
            lasting = self.judge(self.rules.deny_write, "write", given, path, detail)
        else:
            lasting = self.judge(self.rules.deny_list, "read", given, path)  # For a file, that is deny_read.
        if lasting and self.session.kernel and dir_fd is None and type(given) is str and not flags & os.O_NOFOLLOW:
            if len(known) >= _MAX_REMEMBERED:
                known.clear()
            known.add(given)

    def deny_hidden(self, path: str) -> "Denial | None":
        return self.rules.deny_read(path) if self.rules.is_hidden(path) else None

    def on_list(self, arguments: "Arguments") -> None:
        given = "." if arguments[0] is None else arguments[0]
        if not isinstance(given, int) and not (type(given) is str and callers.is_installed(given + "/")):
            self.judge(self.rules.deny_list, "list", given, locate(given))

    def on_chdir(self, arguments: "Arguments") -> None:
        self.judge(self.deny_hidden, "read", arguments[0], locate(arguments[0]), "probe")
        if self.learning:
            from pinfold._python.files import stat_probes

            stat_probes.report(callers.caller(), arguments[0])
        self.forget()

    def on_mkdir(self, arguments: "Arguments") -> None:
        given, _, dir_fd = arguments
        path = locate(given, dir_fd, last=False)
        if not exists(path) or self.rules.is_hidden(path):  # Otherwise it is a FileExistsError, as makedirs expects.
            self.judge(self.rules.deny_mkdir, "write", given, path, "mkdir")

    def on_remove(self, arguments: "Arguments") -> None:
        given, dir_fd = arguments
        self.judge(self.rules.deny_change, "write", given, locate(given, dir_fd, last=False), "remove")
        self.forget()

    def on_rename(self, arguments: "Arguments") -> None:
        source, target, source_fd, target_fd = arguments
        old, new = locate(source, source_fd, last=False), locate(target, target_fd, last=False)
        self.judge(self.rules.deny_move, "write", source, old, "remove")
        self.judge(self.rules.deny_move, "write", target, new, "create")
        if own_link(old) is not None:
            self.judge(self.rules.deny_redirect, "write", target, new, "create")
        elif self.rules.has_ignores and old and new:
            from pinfold._python.files import hiding

            self.judge(lambda _: hiding.deny_uncovering(self.rules, old, new), "write", source, old, "remove")
        self.forget()

    def on_link(self, arguments: "Arguments") -> None:
        source, target, source_fd, target_fd = arguments
        for last in (False, True):  # The event does not say whether a link in last place is followed.
            self.judge(self.rules.deny_move, "write", source, locate(source, source_fd, last))
        self.judge(self.rules.deny_write, "write", target, locate(target, target_fd, last=False), "create")
        self.forget()

    def on_symlink(self, arguments: "Arguments") -> None:
        _, given, dir_fd = arguments
        self.judge(self.rules.deny_link, "write", given, locate(given, dir_fd, last=False), "create")
        self.forget()

    def on_truncate(self, arguments: "Arguments") -> None:
        if not isinstance(arguments[0], int):  # A descriptor was judged when it was opened for writing.
            self.judge(self.rules.deny_write, "write", arguments[0], locate(arguments[0]))

    def on_change(self, given: object, dir_fd: int | None = None) -> None:
        """Modes, owners, times and attributes. No event says whether a link or its target is meant."""
        path = locate(given, dir_fd, last=False)
        if own_link(path) is None or self.rules.deny_write(path):
            self.judge(self.rules.deny_change, "write", given, locate(given, dir_fd))
        elif not self.session.kernel and exists(target := locate(given, dir_fd)):
            self.judge(self.rules.deny_change, "write", given, target)

    def on_database(self, arguments: "Arguments") -> None:
        from pinfold._python.files import file_reports

        given, writes = file_reports.database_file(text_of(arguments[0]))
        path = locate(given)
        if exists(path):
            self.judge(self.rules.deny_read, "read", given, path)
        if writes and path:
            databases[:] = [path]
        # Where the kernel refuses to write, SQLite falls back to reading. Alone, this guard cannot make it do so.
        if writes and not (self.session.kernel and exists(path)):
            self.judge(self.rules.deny_write, "write", given, path, "create")

    def wrap_open(self, original: "Function") -> "Function":
        def replacement(path: object, flags: object, mode: object = 0o777, *, dir_fd: "Any" = None) -> object:
            try:
                if dir_fd is None:
                    return original(path, flags, mode)
                self.dir_fds[get_ident()] = dir_fd.__index__() if hasattr(dir_fd, "__index__") else -1
                try:
                    return original(path, flags, mode, dir_fd=dir_fd)
                finally:
                    self.dir_fds.pop(get_ident(), None)
            except BaseException as error:
                hook.hide_frames(error)
                raise

        return replacement

    def wrap_stat(self, original: "Function") -> "Function":
        """Where paths outside the policy do not exist, code that looks before it opens fails here."""
        if self.learning:
            from pinfold._python.files import stat_probes

            return stat_probes.watch(original)
        if sees_all_files(self.session):
            return original

        def replacement(*args: "Any", **kwargs: "Any") -> object:
            try:
                try:
                    return original(*args, **kwargs)
                except FileNotFoundError:
                    last = original.__name__ == "stat" and kwargs.get("follow_symlinks", True)
                    refusal = self.explain_missing(args[0] if args else kwargs["path"], kwargs.get("dir_fd"), last)
                    if refusal is None:
                        raise
                raise refusal
            except BaseException as error:
                refusal = None  # No cycle through this frame.
                hook.hide_frames(error)
                raise

        return replacement

    def explain_missing(self, given: object, dir_fd: int | None, last: bool) -> OSError | None:
        if type(given) is str and callers.is_installed(given):
            return None
        frame = callers.caller()
        if is_import_system(frame) or (frame and frame.f_code in _PREDICATES):
            return None  # Nobody would see the explanation.
        from pinfold._python.files import file_reports

        return file_reports.explain_missing(self.session, given, locate(given, dir_fd, last))

    def check_node(self, path: object = "", *_: object, dir_fd: int | None = None, **__: object) -> None:
        self.judge(self.rules.deny_write, "write", path, locate(path, dir_fd, last=False), "create")

    def patch(self, module: "ModuleType") -> None:
        wrapping.replace(module, "open", self.wrap_open)
        wrapping.replace(module, "mkfifo", wrapping.checked, self.check_node)
        wrapping.replace(module, "mknod", wrapping.checked, self.check_node)
        if (self.learning or not sees_all_files(self.session)) and not self.rules.has_ignores:  # Else `hiding` does.
            wrapping.replace(module, "stat", self.wrap_stat)
            wrapping.replace(module, "lstat", self.wrap_stat)


def install(session: "Session") -> None:
    guard = FileGuard(session)
    handlers: dict[str, Callable[[Arguments], object]] = {
        "open": guard.on_open,
        "os.listdir os.scandir": guard.on_list,
        "os.chdir": guard.on_chdir,
        "os.mkdir": guard.on_mkdir,
        "os.remove os.rmdir": guard.on_remove,
        "os.rename": guard.on_rename,
        "os.link": guard.on_link,
        "os.symlink": guard.on_symlink,
        "os.truncate": guard.on_truncate,
        "os.chmod os.chown os.utime": lambda arguments: guard.on_change(arguments[0], arguments[-1]),
        "os.chflags os.setxattr os.removexattr": lambda arguments: guard.on_change(arguments[0]),
        "sqlite3.connect": guard.on_database,
    }
    for events, handler in handlers.items():
        for event in events.split():
            hook.on(event, handler)
    wrapping.on_load("posix", guard.patch)
    if session.files.has_ignores:
        from pinfold._python.files import hiding

        hiding.install(guard)

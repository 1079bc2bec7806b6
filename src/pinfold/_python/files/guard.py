"""Describes each file operation of the program to the policy, and acts on the answer.

An audit event comes before its operation, with the arguments as the program gave them. The guard resolves them to a
path, asks for a decision, and raises if that is a refusal. `refusals` chooses the exception, and `learning` reports
what was allowed in a learning run.

With a kernel behind it, the guard only explains. It may then remember answers, since a stale one costs no more than the
explanation. It remembers names that were opened and directories in which everything is allowed, both as the program
spells them, and forgets them when a link, a rename or a `chdir` may have changed their meaning. With no kernel behind
it, it resolves every path afresh.
"""

import errno
import os
import sys

from pinfold._facts.links import own_link
from pinfold._policy.decisions import Deny, suggestions  # noqa: F401  # Loaded late, its own bytecode could be refused.
from pinfold._policy.decisions import file_operations as operations
from pinfold._python import callers, wrapping
from pinfold._python.files.locating import ONLY_A_NAME, WRITING, decide, exists, is_open_for, locate, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pinfold._policy.decisions import Operation
    from pinfold._session import Session

    Arguments = tuple[Any, ...]

_NAMELESS = ("/proc/self/fd/", "/memfd:")  # Where /dev/stdout and its kin lead for a pipe, a socket or memory.
_STREAMS = {
    path: number
    for number, name in enumerate(("stdin", "stdout", "stderr"))
    for path in (f"/dev/{name}", f"/dev/fd/{number}", f"/proc/self/fd/{number}")
}
_MAX_REMEMBERED = 4096


class Named:
    """One path argument of a call. `path` is "" if there is nothing to decide, or the call is about to fail anyway."""

    __slots__ = ("dir_fd", "given", "path")

    def __init__(self, given: object, dir_fd: "Any" = None, *, follows: bool = True) -> None:
        self.given = given
        self.dir_fd = None if dir_fd == -1 else dir_fd
        path = locate(given, self.dir_fd, follows)
        self.path = "" if path.startswith(_NAMELESS) else path


class FileGuard:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self.learning = session.policy.learning
        self.readable: set[object] = set()
        self.writable: set[object] = set()
        self.is_wholly_writable: dict[str, bool] = {}
        self.last_database = ""  # The last that SQLite opened for writing. Its errors name no file.
        self.handlers: dict[str, Callable[[Arguments], None]] = {
            "open": self.on_open,
            "os.listdir": self.on_list,
            "os.scandir": self.on_list,
            "os.chdir": self.on_chdir,
            "os.mkdir": self.on_mkdir,
            "os.remove": self.on_remove,
            "os.rmdir": self.on_remove,
            "os.rename": self.on_rename,
            "os.link": self.on_link,
            "os.symlink": self.on_symlink,
            "os.truncate": self.on_truncate,
            "os.chmod": self.on_change_at,
            "os.chown": self.on_change_at,
            "os.utime": self.on_change_at,
            "os.chflags": self.on_change,
            "os.setxattr": self.on_change,
            "os.removexattr": self.on_change,
            "sqlite3.connect": self.on_database,
        }

    # Asking, and acting on the answer

    def require(self, operation: "Operation", *names: Named) -> bool:
        """Raise if the operation is refused. False if the decision is left to the kernel or to the call itself."""
        if not names[-1].path:
            return False
        answer = decide(self.session.rules, operation)
        if not isinstance(answer, Deny):
            return True
        denial = answer.denial
        if (denial.action != "read" or denial.target.endswith(".pyc")) and callers.is_import_system(callers.caller()):
            # Its bytecode caches. There is nothing to report, and it may be loading our own code.
            raise PermissionError(errno.EACCES, denial.reason, denial.target)
        from pinfold._python.files import refusals

        given = next((name.given for name in names if name.path == denial.target), denial.target)
        refusals.refuse(self.session, operation, answer, given)
        return False

    def learn(self, action: str, name: Named, detail: str = "") -> bool:
        """Report an allowed access of a learning run. True if the same access need not be looked at again."""
        if not (self.learning and name.path) or self.session.files.is_always_granted(name.path, action == "write"):
            return True
        from pinfold._python.files import learning

        return learning.report_access(self.session, action, name.path, detail, _spelling(name))

    def write(self, operation: "Callable[[str], Operation]", name: Named, detail: str = "") -> None:
        if self.require(operation(name.path), name):
            self.learn("write", name, detail)

    def forget(self) -> None:
        self.readable.clear()
        self.writable.clear()
        self.is_wholly_writable.clear()

    def is_in_writable_tree(self, given: object) -> bool:
        """Whether the kernel allows all that can be done to this name, short of following it if it is a link."""
        if type(given) is not str or self.learning or not self.session.kernel or given.endswith(("/", "..")):
            return False
        directory = given[: given.rfind("/") + 1]
        answer = self.is_wholly_writable.get(directory)
        if answer is None:
            if len(self.is_wholly_writable) >= _MAX_REMEMBERED:
                self.is_wholly_writable.clear()
            path = locate(directory or ".")
            answer = self.is_wholly_writable[directory] = bool(path) and self.session.files.is_wholly_writable(path)
        return answer

    # Audit events

    def on_open(self, arguments: "Arguments") -> None:
        given, mode, flags = arguments
        known = self.writable if flags & WRITING else self.readable
        dir_fd = wrapping.keywords().get("dir_fd") if mode is None else None  # Only `os.open` has no mode.
        if type(given) is str:
            if dir_fd is None and given in known:
                return
            if known is self.readable and callers.is_installed(given):
                return
            if dir_fd is None and self.is_in_writable_tree(given) and own_link(given) is None:
                return
            if given in _STREAMS and is_open_for(_STREAMS[given], flags):
                return
        elif isinstance(given, int):
            return
        creates = bool(flags & os.O_CREAT)
        name = Named(given, dir_fd, follows=not (flags & os.O_NOFOLLOW or (creates and flags & os.O_EXCL)))
        if mode is None and flags & ONLY_A_NAME:
            self.require(operations.Stat(name.path), name)
            return
        is_multiplexer = name.path in ("/dev/ptmx", "/dev/pts/ptmx")  # In a container, the first links to the second.
        if is_multiplexer or (name.path.startswith("/dev/pts/") and self.session.kernel):
            return  # A new terminal needs no rule, and the supervisor knows which ones are the program's own.
        writes = known is self.writable
        operation = operations.Open(name.path, writes=writes, creates=creates, exclusive=bool(flags & os.O_EXCL))
        is_settled = self.require(operation, name) and self.learn(
            "write" if writes else "read", name, "create" if creates else ""
        )
        if is_settled and self.session.kernel and dir_fd is None and type(given) is str and not flags & os.O_NOFOLLOW:
            if len(known) >= _MAX_REMEMBERED:
                known.clear()
            known.add(given)

    def on_list(self, arguments: "Arguments") -> None:
        given = "." if arguments[0] is None else arguments[0]
        if isinstance(given, int) or (type(given) is str and callers.is_installed(given + "/")):
            return
        name = Named(given)
        if self.require(operations.Open(name.path), name):
            self.learn("list", name)

    def on_chdir(self, arguments: "Arguments") -> None:
        self.before_stat(Named(arguments[0]), "chdir")
        self.forget()

    def on_mkdir(self, arguments: "Arguments") -> None:
        given, _, dir_fd = arguments
        name = Named(given, dir_fd, follows=False)
        if self.require(operations.MakeDirectory(name.path), name) and self.learning and not exists(name.path):
            self.learn("write", name, "mkdir")

    def on_remove(self, arguments: "Arguments") -> None:
        given, dir_fd = arguments
        if dir_fd != -1 or not self.is_in_writable_tree(given):
            self.write(operations.Change, Named(given, dir_fd, follows=False), "remove")

    def on_rename(self, arguments: "Arguments") -> None:
        source, target, source_fd, target_fd = arguments
        old, new = Named(source, source_fd, follows=False), Named(target, target_fd, follows=False)
        if old.path and self.require(operations.Rename(old.path, new.path), old, new):
            self.learn("write", old, "remove")
            self.learn("write", new, "create")
        self.forget()

    def on_link(self, arguments: "Arguments") -> None:
        source, target, source_fd, target_fd = arguments
        # Before 3.14, CPython on Linux follows a link only when a directory descriptor makes it call `linkat`.
        can_follow = sys.version_info >= (3, 14) or sys.platform != "linux" or (source_fd, target_fd) != (-1, -1)
        old, new = Named(source, source_fd, follows=can_follow and _follows()), Named(target, target_fd, follows=False)
        if self.require(operations.Link(old.path, new.path), old, new):
            self.learn("write", old)
            self.learn("write", new, "create")
        self.forget()

    def on_symlink(self, arguments: "Arguments") -> None:
        _, given, dir_fd = arguments
        self.write(operations.MakeSymlink, Named(given, dir_fd, follows=False), "create")
        self.forget()

    def on_truncate(self, arguments: "Arguments") -> None:
        if not isinstance(arguments[0], int):  # A descriptor was judged when it was opened for writing.
            self.write(operations.Change, Named(arguments[0]))

    def on_change(self, arguments: "Arguments") -> None:
        self.write(operations.Change, Named(arguments[0], follows=_follows()))

    def on_change_at(self, arguments: "Arguments") -> None:
        self.write(operations.Change, Named(arguments[0], arguments[-1], follows=_follows()))

    def on_database(self, arguments: "Arguments") -> None:
        given, writes = _database_file(text_of(arguments[0]))
        name = Named(given)
        if writes and name.path and self.session.asks:  # One question, and not one for reading and one for writing.
            from pinfold._python import asking

            asking.request(self.session, operations.Open(name.path, creates=True))
        if exists(name.path) and self.require(operations.Open(name.path), name):
            self.learn("read", name)
        if writes and name.path:
            self.last_database = name.path
        # Where the kernel refuses to write, SQLite falls back to reading. Alone, this guard cannot make it do so.
        if writes and not (self.session.kernel and exists(name.path)):
            self.write(lambda path: operations.Open(path, creates=True), name, "create")

    # Functions that raise no event

    def on_make_node(self, path: object = "", *_: object, dir_fd: object = None, **__: object) -> None:
        self.write(operations.MakeNode, Named(path, dir_fd, follows=False), "create")

    def on_stat(self, path: object, dir_fd: object, follows: bool) -> None:
        if not (isinstance(path, int) or (type(path) is str and callers.is_installed(path + "/"))):
            self.before_stat(Named(path, dir_fd, follows=follows))

    def before_stat(self, name: Named, detail: str = "") -> None:
        if self.session.files.is_hidden(name.path):  # What a mount namespace hides is explained afterwards.
            self.require(operations.Stat(name.path), name)
        if self.learning and not isinstance(name.given, int):
            from pinfold._python.files import learning

            learning.report_stat(name.path, detail, _spelling(name))

    def explain_absence(self, given: object, dir_fd: object, follows: bool) -> OSError | None:
        """For a `stat` that found nothing. It is not reported: most are probes, and other providers let them pass."""
        path = "" if isinstance(given, int) else Named(given, dir_fd, follows=follows).path
        if not (path and isinstance(answer := decide(self.session.rules, operations.Stat(path)), Deny)):
            return None
        from pinfold._python.files import refusals

        error = refusals.exception_for(answer, given)
        error.filename = os.fspath(given)  # type: ignore[call-overload]
        return error


def _follows() -> bool:
    """Whether the running call follows a link in last place. Its audit event does not say."""
    return bool(wrapping.keywords().get("follow_symlinks", True))


def _spelling(name: Named) -> str:
    return text_of(name.given) if name.dir_fd is None and not isinstance(name.given, int) else ""


def _database_file(database: str) -> tuple[str, bool]:
    """The file that SQLite opens for this name ("" if none), and whether it asks to write."""
    if not database.startswith("file:"):
        return "" if database == ":memory:" else database, True
    from urllib.parse import parse_qsl, unquote, urlsplit

    address = urlsplit(database)
    mode = dict(parse_qsl(address.query)).get("mode")
    return "" if mode == "memory" or address.path == ":memory:" else unquote(address.path), mode != "ro"

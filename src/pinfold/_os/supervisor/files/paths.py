"""Finds what a path in a trapped call names, and opens exactly that.

The program can change any link or directory that it may write to, at any moment. So it is not enough to check a path
and then use it. A path is first resolved, one name at a time, to a name without links, and the rules are asked about
that name. The name is then opened with RESOLVE_NO_SYMLINKS, which fails if a link has appeared anywhere in it. Whatever
changes meanwhile, the name that was decided is the one that is acted on.

The supervisor resolves in its own mount namespace, where every path means what it does on the host. Two places mean
something else to the program. /dev/shm is turned to the sandbox's own directory. /proc/self is read from the caller's
directory in /proc, no other process's links are followed, and nothing in /proc is ever opened by name.
"""

import errno
import os

from pinfold._facts.links import follow
from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import AT_FDCWD, open_without_links
from pinfold._policy.decisions.files import Purpose, is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy.decisions.files import FileRules

AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = 0x100, 0x1000
_OWN = "/proc/self/"
_DELETED = " (deleted)"
_INSTALLED = (*Purpose.OF_PYTHON, Purpose.PINFOLD)


class ResolvedPath:
    """A resolved path, and what was seen on the way to it."""

    __slots__ = ("_missing", "_shared_memory", "_thread", "descriptor", "given", "is_redirected", "path", "text")

    def __init__(self, call: TrappedCall, directory: int, text: str, follow_last: bool, shared_memory: str) -> None:
        self._shared_memory = shared_memory
        self._thread = call.thread
        self._missing: tuple[str, int] | None = None
        self.text = text
        self.given = text if text[:1] == "/" or signed(directory) == AT_FDCWD else ""
        self.descriptor = ""  # The caller's descriptor, if the path led through /proc/self/fd.
        self.is_redirected = False  # It led through /dev/shm, which for the kernel is another directory.
        if not text:
            raise fail(errno.ENOENT)
        start = ""
        if text[0] != "/":
            start = self._directory(signed(directory))
            call.confirm()
            if start.startswith(("/dev/shm", "/proc/")):
                start, text = "", f"{start}/{text}"
        self.path = follow(text, self._read_link, follow_last, start)
        if self._missing and not is_within(self.path, self._missing[0]):
            raise fail(self._missing[1])  # As in "absent/../file".

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.path)

    @property
    def dots(self) -> str:
        """The path's last name, if that is one dot or two."""
        last = self.text.rstrip("/").rpartition("/")[2]
        return last if last in (".", "..") else ""

    def open_parent(self) -> tuple[int, str]:
        """The directory that holds it, and its name there. A trailing slash is kept, for the kernel to judge."""
        parent, _, name = self.path.rpartition("/")
        if not name or self.dots:
            raise fail(errno.EEXIST if self.exists else errno.ENOENT)
        return open_exactly(parent or "/", os.O_PATH | os.O_DIRECTORY), name + "/" * self.text.endswith("/")

    def _directory(self, number: int) -> str:
        try:
            path = os.readlink(f"/proc/{self._thread}/" + ("cwd" if number == AT_FDCWD else f"fd/{number}"))
        except FileNotFoundError:
            raise fail(errno.EBADF) from None
        if path[0] != "/":
            raise fail(errno.ENOTDIR)
        return path

    def _read_link(self, path: str) -> str | None:
        if path.startswith("/proc/"):
            return self._read_proc_link(path)
        if path == "/dev/shm" and self._shared_memory:
            self.is_redirected = True
            return self._shared_memory
        try:
            return os.readlink(path)
        except OSError as error:
            if error.errno != errno.EINVAL and not self._missing:
                self._missing = (path, error.errno or errno.ENOENT)
            return None

    def _read_proc_link(self, path: str) -> str | None:
        """Our /proc/self is not the caller's, and links of other processes are not ours to follow for it."""
        if not path.startswith(_OWN):
            name = path[len("/proc/") :]
            is_own = name == "thread-self" or (name.isdecimal() and name == str(procfs.status(self._thread, "NStgid")))
            return "self" if is_own else "self/mounts" if name == "mounts" else None
        name = path[len(_OWN) :]
        try:
            target = os.readlink(f"/proc/{self._thread}/{name}")
        except OSError:
            return None
        if name.startswith("fd/"):
            self.descriptor = name[len("fd/") :]
        # A pipe or a deleted file has no name to go on with.
        return target if target[0] == "/" and not target.endswith(_DELETED) else None


class PathResolver:
    def __init__(self, files: "FileRules", run_directory: str) -> None:
        self._shared_memory = run_directory + "/shm" if files.is_always_granted("/dev/shm", write=True) else ""

    def resolve(self, call: TrappedCall, directory: int, text: str, follow_last: bool) -> ResolvedPath:
        return ResolvedPath(call, directory, text, follow_last, self._shared_memory)

    def hold(self, call: TrappedCall, directory: int, text: str | None, follow_last: bool) -> tuple[int, str]:
        """An O_PATH descriptor for a path, or for `directory` itself without one, and its name: "" if it has none."""
        if text is not None:
            found = self.resolve(call, directory, text, follow_last or text.endswith("/"))
            if not (follow_last and found.path == f"{_OWN}fd/{found.descriptor}"):
                only_directories = os.O_DIRECTORY if text.endswith("/") else 0
                return open_exactly(found.path, os.O_PATH | os.O_NOFOLLOW | only_directories), found.path
            directory = int(found.descriptor)
        try:
            name = "cwd" if signed(directory) == AT_FDCWD else f"fd/{signed(directory)}"
            held = os.open(f"/proc/{call.thread}/{name}", os.O_PATH)
        except FileNotFoundError:
            raise fail(errno.EBADF) from None
        try:
            call.confirm()
            return self._name_held(call, held)
        finally:
            os.close(held)

    def _name_held(self, call: TrappedCall, held: int) -> tuple[int, str]:
        facts, path = os.fstat(held), os.readlink(own_name(held))
        if path.startswith(("pipe:", "socket:")) or (path.startswith("/memfd:") and facts.st_nlink == 0):
            return os.dup(held), ""
        if path[0] != "/":
            raise fail(errno.EPERM)
        # The name came from the caller's mount namespace. It counts only if it is this very file in ours.
        path = self.resolve(call, AT_FDCWD, path, follow_last=False).path
        if path.endswith(_DELETED) and not os.path.lexists(path):
            return os.dup(held), path.removesuffix(_DELETED)
        named = open_exactly(path, os.O_PATH | os.O_NOFOLLOW)
        if not os.path.samestat(facts, os.fstat(named)):
            os.close(named)
            raise fail(errno.EPERM)
        return named, path


def installed_prefixes(files: "FileRules") -> tuple[str, ...]:
    """How the paths of Python's own files begin. They are the bulk of all paths, and always readable."""
    return tuple(
        grant.path + "/" for grant in files.grants if grant.kind == "directory" and grant.purpose in _INSTALLED
    )


def open_exactly(path: str, flags: int, mode: int = 0) -> int:
    # There the supervisor could see what the sandbox must not: its own variables, for one.
    if path == "/proc" or path.startswith("/proc/"):
        raise fail(errno.EACCES)
    return open_without_links(path, flags, mode)


def own_name(descriptor: int) -> str:
    """A path to what our descriptor holds. If that is a link, the path ends at the link itself."""
    return f"/proc/self/fd/{descriptor}"


def take_umask(call: TrappedCall) -> None:
    os.umask(procfs.status(call.thread, "Umask", 8))

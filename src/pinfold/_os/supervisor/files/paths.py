"""Finds what a path in a trapped call names, and opens exactly that.

A path is first resolved to a name without links, and the policy is asked about that name. It is then opened in a way
that fails at any link. So whatever changes meanwhile, the name that was decided is the one that is acted on.
"""

import errno
import os

from pinfold._facts.links import follow
from pinfold._os.linux import procfs
from pinfold._os.linux.notify import Call, fail, signed
from pinfold._os.linux.raw import AT_FDCWD, open_without_links
from pinfold._policy.decisions.files import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.context import Context

AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = 0x100, 0x1000
_OWN = "/proc/self/"
_DELETED = " (deleted)"


class Place:
    """A resolved path, and what was seen on the way to it."""

    __slots__ = ("_context", "_missing", "_thread", "descriptor", "is_redirected", "path", "text")

    def __init__(self, context: "Context", call: Call, folder: int, text: str, follow_last: bool) -> None:
        self._context = context
        self._thread = call.thread
        self._missing: tuple[str, int] | None = None
        self.text = text
        self.descriptor = ""  # The caller's descriptor, if the path led through /proc/self/fd.
        self.is_redirected = False  # It led through /dev/shm, which for the kernel is another folder.
        if not text:
            raise fail(errno.ENOENT)
        start = ""
        if text[0] != "/":
            start = self._folder(signed(folder))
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
        """The folder that holds it, and its name there. A trailing slash is kept, for the kernel to judge."""
        parent, _, name = self.path.rpartition("/")
        if not name or self.dots:
            raise fail(errno.EEXIST if self.exists else errno.ENOENT)
        return open_exactly(parent or "/", os.O_PATH | os.O_DIRECTORY), name + "/" * self.text.endswith("/")

    def _folder(self, number: int) -> str:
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
        if path == "/dev/shm" and self._context.files.is_always_granted(path, write=True):
            self.is_redirected = True
            return self._context.folder + "/shm"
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


def open_exactly(path: str, flags: int, mode: int = 0) -> int:
    # There the supervisor could see what the sandbox must not: its own variables, for one.
    if path == "/proc" or path.startswith("/proc/"):
        raise fail(errno.EACCES)
    return open_without_links(path, flags, mode)


def hold(context: "Context", call: Call, folder: int, text: str | None, follow_last: bool) -> tuple[int, str]:
    """An O_PATH descriptor for a path, or for `folder` itself without one, and its name: "" if it has none."""
    if text is not None:
        place = Place(context, call, folder, text, follow_last or text.endswith("/"))
        if not (follow_last and place.path == f"{_OWN}fd/{place.descriptor}"):
            only_folders = os.O_DIRECTORY if text.endswith("/") else 0
            return open_exactly(place.path, os.O_PATH | os.O_NOFOLLOW | only_folders), place.path
        folder = int(place.descriptor)
    try:
        name = "cwd" if signed(folder) == AT_FDCWD else f"fd/{signed(folder)}"
        held = os.open(f"/proc/{call.thread}/{name}", os.O_PATH)
    except FileNotFoundError:
        raise fail(errno.EBADF) from None
    try:
        call.confirm()
        facts, path = os.fstat(held), os.readlink(own_name(held))
        if path.startswith(("pipe:", "socket:")) or (path.startswith("/memfd:") and facts.st_nlink == 0):
            return os.dup(held), ""
        if path[0] != "/":
            raise fail(errno.EPERM)
        # The name came from the caller's view. It counts only if it is this very file in ours.
        path = Place(context, call, AT_FDCWD, path, False).path
        if path.endswith(_DELETED) and not os.path.lexists(path):
            return os.dup(held), path.removesuffix(_DELETED)
        named = open_exactly(path, os.O_PATH | os.O_NOFOLLOW)
        if not os.path.samestat(facts, os.fstat(named)):
            os.close(named)
            raise fail(errno.EPERM)
        return named, path
    finally:
        os.close(held)


def is_visible(context: "Context", path: str) -> bool:
    """Whether the program may know that it exists. If not, our errors must not tell."""
    files = context.files
    if files.is_hidden(path):
        return False
    if not context.plan.namespaced or files.deny_read(path) is None:
        return True
    return any(is_within(place, path) for place in (files.directory, *(grant.path for grant in files.grants)))


def own_name(descriptor: int) -> str:
    """A path to what our descriptor holds. If that is a link, the path ends at the link itself."""
    return f"/proc/self/fd/{descriptor}"


def take_umask(call: Call) -> None:
    os.umask(procfs.status(call.thread, "Umask", 8))

"""`ignore=`: hidden names look missing. `stat` raises no audit event, and no hook can shorten a listing."""

from pinfold._policy.decisions.file_operations import Stat
from pinfold._python import callers, wrapping
from pinfold._python.files.guard import Named
from pinfold._python.files.locating import locate, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    from pinfold._python.files.guard import FileGuard
    from pinfold._python.wrapping import Function


class ScandirIterator:
    """What `os.scandir` returns, less the hidden entries."""

    __module__ = "posix"
    __slots__ = ("_entries", "_is_hidden")

    def __init__(self, entries: "Any", is_hidden: "Callable[[Any], bool]") -> None:
        self._entries = entries
        self._is_hidden = is_hidden

    def __iter__(self) -> "ScandirIterator":
        return self

    def __next__(self) -> object:
        for entry in self._entries:
            if not self._is_hidden(entry.name):
                return entry
        raise StopIteration

    def __enter__(self) -> "ScandirIterator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


def patch(module: "ModuleType", guard: "FileGuard") -> None:
    """`stat` and `lstat` have traps of their own."""
    session = guard.session

    def hidden(path: object, dir_fd: object, follows: object) -> "Named | None":
        if isinstance(path, int) or (type(path) is str and callers.is_installed(path + "/")):
            return None
        name = Named(path, dir_fd, follows=bool(follows))
        return name if name.path and session.files.is_hidden(name.path) else None

    def check(
        path: object = "", *_: object, dir_fd: object = None, follow_symlinks: object = True, **__: object
    ) -> None:
        if name := hidden(path, dir_fd, follow_symlinks):
            guard.require(Stat(name.path), name)

    def check_link(path: object = "", *_: object, dir_fd: object = None, **__: object) -> None:
        check(path, dir_fd=dir_fd, follow_symlinks=False)

    def access(original: "Function", *args: "Any", **kwargs: "Any") -> bool:
        path = args[0] if args else kwargs.get("path")
        return original(*args, **kwargs) and not hidden(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))

    def name_test(*args: object, path: object = None) -> "Callable[[Any], bool] | None":
        """Tells the hidden names of the directory that these arguments name. None if it can hold none."""
        given = args[0] if args else path
        prefix = locate("." if given is None else given).rstrip("/") + "/"
        return None if callers.is_installed(prefix) else lambda name: session.files.is_hidden(prefix + text_of(name))

    def listdir(original: "Function", *args: object, **kwargs: object) -> "Any":
        names, hides = original(*args, **kwargs), name_test(*args, **kwargs)
        return [name for name in names if not hides(name)] if hides else names

    def scandir(original: "Function", *args: object, **kwargs: object) -> object:
        entries, hides = original(*args, **kwargs), name_test(*args, **kwargs)
        return ScandirIterator(entries, hides) if hides else entries

    wrapping.replace(module, "readlink", wrapping.checked, check_link)
    for name in ("statx", "statvfs", "pathconf", "getxattr", "listxattr"):
        wrapping.replace(module, name, wrapping.checked, check)
    for body in (access, listdir, scandir):
        wrapping.replace(module, body.__name__, wrapping.around, body)

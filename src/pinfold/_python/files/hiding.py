"""`ignore=`: hidden names look missing. `stat` raises no audit event, and no hook can shorten a listing."""

import os

from pinfold._errors import Denial
from pinfold._python import callers, wrapping
from pinfold._python.files import locate, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    from pinfold._policy.decisions.files import FileRules
    from pinfold._python.files import FileGuard
    from pinfold._python.wrapping import Function

_scandir = os.scandir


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


def install(guard: "FileGuard") -> None:
    rules = guard.rules

    def is_hidden(path: object, dir_fd: "Any", last: bool) -> str:
        if isinstance(path, int) or (type(path) is str and callers.is_installed(path)):
            return ""
        found = locate(path, dir_fd, last)
        return found if found and rules.is_hidden(found) else ""

    def check(
        path: object = "", *_: object, dir_fd: object = None, follow_symlinks: object = True, **__: object
    ) -> None:
        guard.judge(rules.deny_read, "read", path, is_hidden(path, dir_fd, bool(follow_symlinks)), "probe")

    def check_link(path: object = "", *_: object, dir_fd: object = None, **__: object) -> None:
        check(path, dir_fd=dir_fd, follow_symlinks=False)

    def access(original: "Function", *args: "Any", **kwargs: "Any") -> bool:
        path = args[0] if args else kwargs.get("path")
        return original(*args, **kwargs) and not is_hidden(
            path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True)
        )

    def name_test(*args: object, path: object = None) -> "Callable[[Any], bool] | None":
        """Tells the hidden names of the folder that these arguments name. None if it can hold none."""
        given = args[0] if args else path
        folder = locate("." if given is None else given).rstrip("/")
        return None if callers.is_installed(folder + "/") else lambda name: rules.is_hidden(f"{folder}/{text_of(name)}")

    def listdir(original: "Function", *args: object, **kwargs: object) -> "Any":
        names, hides = original(*args, **kwargs), name_test(*args, **kwargs)
        return [name for name in names if not hides(name)] if hides else names

    def scandir(original: "Function", *args: object, **kwargs: object) -> object:
        entries, hides = original(*args, **kwargs), name_test(*args, **kwargs)
        return ScandirIterator(entries, hides) if hides else entries

    def patch(module: "ModuleType") -> None:
        wrapping.replace(module, "stat", lambda original: wrapping.checked(guard.wrap_stat(original), check))
        wrapping.replace(module, "lstat", lambda original: wrapping.checked(guard.wrap_stat(original), check_link))
        wrapping.replace(module, "readlink", wrapping.checked, check_link)
        for name in ("statvfs", "pathconf", "getxattr", "listxattr"):
            wrapping.replace(module, name, wrapping.checked, check)
        for body in (access, listdir, scandir):
            wrapping.replace(module, body.__name__, wrapping.around, body)

    wrapping.on_load("posix", patch)


def deny_uncovering(rules: "FileRules", old: str, new: str) -> Denial | None:
    """Whether renaming a folder would bring something hidden below it into view."""
    pending = [""] if os.path.isdir(old) else []
    while pending:
        below = pending.pop()
        with _scandir(old + below) as entries:
            for entry in entries:
                name = f"{below}/{entry.name}"
                if denial := rules.deny_read(old + name) if rules.is_hidden(old + name) else None:
                    if not rules.is_hidden(new + name):
                        reason = f"it holds what is hidden by '{denial.rule}' ({denial.origin})"
                        return Denial("write", old, reason, "", denial.rule, denial.origin)
                elif entry.is_dir(follow_symlinks=False):
                    pending.append(name)
    return None

"""Follows symbolic links by name."""

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MAX_LINKS, MAX_LENGTH = 40, 4096  # As in the kernel.
_readlink = os.readlink


def follow(path: str, read_link: "Callable[[str], str | None]", last: bool = True, start: str = "") -> str:
    """Resolve `path` from the resolved directory `start`. `last` says whether a link in last place is followed."""
    resolved = "" if path.startswith("/") else start.rstrip("/")
    pending = path.split("/")
    pending.reverse()
    links = 0
    while pending:
        name = pending.pop()
        if name in (".", ".."):
            read_link(resolved + "/.")  # No link, but the reader may want to know whether this is a directory.
            resolved = resolved.rpartition("/")[0] if name == ".." else resolved
        elif name:
            candidate = f"{resolved}/{name}"
            if len(candidate) >= MAX_LENGTH:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path)
            target = read_link(candidate) if last or any(pending) else None
            if target is None:
                resolved = candidate
                continue
            links += 1
            if links > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            if target.startswith("/"):
                resolved = ""
            pending.extend(reversed(target.split("/")))
    return resolved or "/"


def own_link(path: str) -> str | None:
    """Where a link leads for this process. Its own directory in /proc is always called /proc/self."""
    if path.startswith("/proc/"):
        if path == "/proc/self":
            return None
        if path in ("/proc/thread-self", f"/proc/{os.getpid()}"):
            return "self"
    try:
        return _readlink(path)
    except (OSError, ValueError):
        return None


def resolve(path: str) -> str:
    """As `os.path.realpath`, but it keeps /proc/self."""
    if os.name == "nt":
        from pinfold._facts import windows

        return windows.resolve(path)
    start = "" if path.startswith("/") else os.getcwd()
    try:
        return follow(path, own_link, start=start)
    except OSError:  # A loop, or too long: nothing can be opened through it, so any name will do.
        return os.path.normpath(os.path.join(start, path))


def trace(path: str) -> tuple[str, list[str]]:
    """Where the path leads, or "" if it is a loop or too long, and the links on the way."""
    links = []

    def read_link(candidate: str) -> str | None:
        target = own_link(candidate)
        if target is not None:
            links.append(candidate)
        return target

    try:
        return follow(path, read_link, start="" if path.startswith("/") else os.getcwd()), links
    except OSError:
        return "", links


def home() -> str:
    if os.name == "nt":
        from pinfold._facts import windows

        return windows.home()
    return os.environ.get("HOME", "").rstrip("/")

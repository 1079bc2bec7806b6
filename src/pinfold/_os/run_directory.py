"""The run directory: Pinfold's files for one run, with the program's temporary directory inside."""

import os

from pinfold._errors import SandBoxError
from pinfold._os.job import say


def choose(preferred: str | None = None) -> str:
    """A new path. It is known before the supervisor starts, so that whoever outlives the other can remove it."""
    bases = (os.path.realpath(base) for base in (preferred or os.environ.get("TMPDIR"), "/tmp", "/var/tmp") if base)
    return os.path.join(next(filter(_is_usable, bases), os.path.realpath("/tmp")), f"pinfold-{os.urandom(6).hex()}")


def _is_usable(base: str) -> bool:
    """/dev/shm is replaced inside."""
    return not base.startswith("/dev/shm") and os.path.isdir(base) and os.access(base, os.W_OK | os.X_OK)


def create(directory: str) -> None:
    try:
        for path in (directory, f"{directory}/tmp", f"{directory}/shm"):
            os.mkdir(path, 0o700)
            os.chmod(path, 0o700)  # Whatever the umask is.
        os.mkfifo(f"{directory}/reports", 0o600)
        os.chmod(f"{directory}/reports", 0o600)
    except OSError as error:
        raise SandBoxError(f"cannot make {directory}: {error.strerror}; set TMPDIR to a writable directory") from None


def remove(directory: str) -> None:
    if os.path.realpath(directory) != directory:
        return  # Never made; or someone outside has put a link in its place.
    try:
        empty(directory)
        os.rmdir(directory)
    except FileNotFoundError:
        pass
    except OSError as error:
        say(f"cannot remove {directory}: {error.strerror}")


def empty(directory: str) -> None:
    """Confined code chose the depth and the modes, so this lifts subdirectories to the top and never descends."""
    while entries := _listing(directory):
        for path, is_directory in entries:
            if not is_directory:
                os.unlink(path)
                continue
            for inner, inner_is_directory in _listing(path):
                if inner_is_directory:
                    os.chmod(inner, 0o700)
                    os.rename(inner, f"{directory}/{os.urandom(8).hex()}")
                else:
                    os.unlink(inner)
            os.rmdir(path)


def _listing(directory: str) -> list[tuple[str, bool]]:
    os.chmod(directory, 0o700)
    with os.scandir(directory) as entries:
        return [(entry.path, entry.is_dir(follow_symlinks=False)) for entry in entries]

"""The run folder: Pinfold's files for one run, with the program's temporary directory inside."""

import os

from pinfold._errors import SandBoxError
from pinfold._os.job import say


def choose(name: str) -> str:
    """The launcher and the supervisor each work it out, so that either can remove it without a word from the other."""
    # /dev/shm is replaced inside.
    bases = [
        base for base in (os.environ.get("TMPDIR"), "/tmp", "/var/tmp") if base and not base.startswith("/dev/shm")
    ]
    usable = (base for base in bases if os.path.isdir(base) and os.access(base, os.W_OK | os.X_OK))
    return os.path.join(os.path.realpath(next(usable, "/tmp")), name)


def create(folder: str) -> None:
    try:
        for path in (folder, f"{folder}/tmp", f"{folder}/shm"):
            os.mkdir(path, 0o700)
        os.mkfifo(f"{folder}/reports", 0o600)
    except OSError as error:
        raise SandBoxError(f"cannot make {folder}: {error.strerror}; set TMPDIR to a writable folder") from None


def remove(folder: str) -> None:
    if os.path.realpath(folder) != folder:
        return  # Never made; or someone outside has put a link in its place.
    try:
        empty(folder)
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError as error:
        say(f"cannot remove {folder}: {error.strerror}")


def empty(folder: str) -> None:
    """Confined code chose the depth and the modes, so this lifts subfolders to the top and never descends."""
    while entries := _listing(folder):
        for path, is_folder in entries:
            if not is_folder:
                os.unlink(path)
                continue
            for inner, inner_is_folder in _listing(path):
                if inner_is_folder:
                    os.chmod(inner, 0o700)
                    os.rename(inner, f"{folder}/{os.urandom(8).hex()}")
                else:
                    os.unlink(inner)
            os.rmdir(path)


def _listing(folder: str) -> list[tuple[str, bool]]:
    os.chmod(folder, 0o700)
    with os.scandir(folder) as entries:
        return [(entry.path, entry.is_dir(follow_symlinks=False)) for entry in entries]

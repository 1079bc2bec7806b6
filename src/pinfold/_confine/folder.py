"""The run folder: Pinfold's files for one run, with the program's temporary directory inside."""

import os

from pinfold._confine.job import say
from pinfold._errors import SandBoxError


def choose(name: str) -> str:
    candidates = [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp"]
    for base in candidates:
        # /dev/shm is replaced inside.
        if base and os.path.isdir(base) and os.access(base, os.W_OK | os.X_OK) and not base.startswith("/dev/shm"):
            return os.path.join(os.path.realpath(base), name)
    raise SandBoxError("no folder for temporary files is writable: set TMPDIR to one")


def create(folder: str) -> None:
    for path in (folder, f"{folder}/tmp", f"{folder}/shm"):
        os.mkdir(path, 0o700)
    os.mkfifo(f"{folder}/reports", 0o600)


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

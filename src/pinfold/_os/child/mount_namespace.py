"""Builds a `MountLayout`, in process 1 of the new namespaces."""

import os

from pinfold._os.linux import namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.mount_layout import MountLayout
    from pinfold._policy.decisions.files import FileRules


def build(layout: "MountLayout", root: str) -> None:
    namespaces.mount_empty(root)
    made = {"/"}

    def make_directory(path: str) -> None:
        if path not in made:
            make_directory(path.rpartition("/")[0] or "/")
            made.add(path)
            try:
                os.mkdir(root + path, 0o755)
            except FileExistsError:
                pass

    for path in (*layout.empty_directories, "/proc"):
        make_directory(path)
    for path, target in layout.links.items():
        make_directory(os.path.dirname(path))
        os.symlink(target, root + path)
    for bind in layout.binds:
        make_directory(bind.target if bind.is_directory else os.path.dirname(bind.target))
        if not bind.is_directory:
            os.mknod(root + bind.target)
        if not bind.is_writable:
            namespaces.bind(bind.source, root + bind.target)
    namespaces.make_read_only(root)  # With all that is mounted so far.
    for bind in layout.binds:
        if bind.is_writable:
            namespaces.bind(bind.source, root + bind.target)
    namespaces.mount_processes(root + "/proc")


def mask_proc(root: str, files: "FileRules", run_directory: str) -> None:
    """Covers all in /proc that is neither a process nor granted, with a file or directory that nobody may open."""
    masks = run_directory + "/masks"
    os.mkdir(masks, 0o700)
    os.mkdir(masks + "/directory", 0)
    os.mknod(masks + "/file", 0)
    with os.scandir(root + "/proc") as entries:
        for entry in entries:
            path = "/proc/" + entry.name
            is_granted = files.grant_for(path) and not files.deny_read(path)  # Wording each refusal would take time.
            if not (entry.name.isdecimal() or entry.is_symlink() or is_granted):
                namespaces.bind(masks + ("/directory" if entry.is_dir() else "/file"), entry.path)

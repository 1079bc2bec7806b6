"""The file system as a namespace provider shows it: the granted paths, and empty folders that lead to them.

The view only hides. What may be read or written in it is still decided by Landlock and the supervisor.
"""

import os

from pinfold._os.linux import namespaces
from pinfold._os.plan import Plan, existing_folder, is_replaceable
from pinfold._policy.decisions.files import FileRules, is_within, lineage

_STANDARD_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


class View:
    def __init__(self, files: FileRules, run_folder: str, plan: Plan) -> None:
        self.hides_network = plan.hides_network
        self._masked_from = files if plan.masks_proc else None
        self._run_folder = run_folder
        listable = {grant.path for grant in files.grants if grant.access == "list"}
        folders = {os.getcwd()}
        shown: dict[str, bool] = {}
        writable = set()
        for grant in files.grants:
            if grant.kind == "virtual" or is_within(grant.path, "/proc"):
                continue
            if grant.access == "list" and os.path.dirname(grant.path) not in listable:
                folders.add(grant.path)  # An import root shows only the modules that are granted.
                continue
            path = existing_folder(grant.path) if is_replaceable(grant) else grant.path
            shown[path] = grant.kind == "directory" or path != grant.path
            if grant.access == "write":
                writable.update(lineage(path))

        def is_covered(path: str) -> bool:
            return any(place in shown for place in lineage(path)[1:])

        # (source, target, is a folder, is writable), outermost paths only.
        self.binds = [(path, path, shown[path], path in writable) for path in sorted(shown) if not is_covered(path)]
        if any(grant.kind == "virtual" for grant in files.grants):
            self.binds.append((run_folder + "/shm", "/dev/shm", True, True))
        self.links = {path: target for path, target in (_STANDARD_LINKS | files.links).items() if not is_covered(path)}
        self.folders = sorted(path for path in folders if path not in shown and not is_covered(path))

    def build(self, root: str) -> None:
        """Inside new namespaces: make the view at `root` and move into it."""
        directory = os.getcwd()
        namespaces.mount_empty(root)
        made = {"/"}

        def make_folder(path: str) -> None:
            if path not in made:
                make_folder(path.rpartition("/")[0] or "/")
                made.add(path)
                try:
                    os.mkdir(root + path, 0o755)
                except FileExistsError:
                    pass

        for path in (*self.folders, "/proc"):
            make_folder(path)
        for path, target in self.links.items():
            make_folder(os.path.dirname(path))
            os.symlink(target, root + path)
        for source, target, is_folder, is_writable in self.binds:
            make_folder(target if is_folder else os.path.dirname(target))
            if not is_folder:
                os.mknod(root + target)
            if not is_writable:
                namespaces.bind(source, root + target)
        namespaces.make_read_only(root)  # With all that is mounted so far.
        for source, target, _, is_writable in self.binds:
            if is_writable:
                namespaces.bind(source, root + target)
        namespaces.mount_processes(root + "/proc")
        if self._masked_from:
            _mask_proc(root, self._masked_from, self._run_folder)
        namespaces.enter_root(root)
        os.chdir(directory)

    def bubblewrap_options(self) -> list[str]:
        options = ["--unshare-net"] if self.hides_network else []
        for source, target, _, is_writable in self.binds:
            # Only --dev-bind lets a device be opened.
            has_devices = source == "/" or is_within(source, "/dev")
            options += ["--dev-bind" if is_writable or has_devices else "--ro-bind", source, target]
        for path in self.folders:
            options += ["--dir", path]
        for path, target in self.links.items():
            options += ["--symlink", target, path]
        options += ["--proc", "/proc", "--chdir", os.getcwd()]
        return options if self.binds[0][1] == "/" else [*options, "--remount-ro", "/"]


def _mask_proc(root: str, files: FileRules, run_folder: str) -> None:
    """Covers all in /proc that is neither a process nor granted, with a file or folder that nobody may open."""
    masks = run_folder + "/masks"
    os.mkdir(masks, 0o700)
    os.mkdir(masks + "/folder", 0)
    os.mknod(masks + "/file", 0)
    with os.scandir(root + "/proc") as entries:
        for entry in entries:
            path = "/proc/" + entry.name
            if not (entry.name.isdecimal() or entry.is_symlink() or files.deny_read(path) is None):
                namespaces.bind(masks + ("/folder" if entry.is_dir() else "/file"), entry.path)

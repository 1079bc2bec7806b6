"""Has bubblewrap make the namespaces. It then executes a Python, which takes the same last steps as any other child."""

import marshal
import os
import sys

from pinfold._errors import SandBoxError
from pinfold._facts import programs
from pinfold._facts.links import resolve
from pinfold._os.child import last_steps
from pinfold._os.linux.raw import syscall
from pinfold._os.mount_layout import MountLayout
from pinfold._os.python_command import calling
from pinfold._policy.decisions.files import FileRules, is_within

_ISOLATION = "--unshare-user --unshare-pid --unshare-ipc --as-pid-1 --die-with-parent".split()


def start(recipe: last_steps.Recipe, channel: int, layout: MountLayout, hides_network: bool, files: FileRules) -> int:
    # It runs unconfined, so an earlier run must not have been able to plant it.
    found = [path for path in programs.on_path("bwrap") if files.deny_write(resolve(path)) or path == "/usr/bin/bwrap"]
    if not found:
        raise SandBoxError("os-sandbox=bwrap needs bubblewrap on PATH: install the package, or choose os-sandbox=auto")
    pid = os.fork()
    if pid == 0:
        try:
            # bubblewrap's own complaints go to the supervisor, and the program gets the real stream back.
            recipe.redirections.setdefault(2, os.dup(2) if os.get_inheritable(2) else last_steps.CLOSED)
            recipe_file = syscall("memfd_create", b"recipe", 0)
            os.pwrite(recipe_file, marshal.dumps(vars(recipe)), 0)
            for descriptor in {channel, *recipe.redirections.values()} - {last_steps.CLOSED}:
                os.set_inheritable(descriptor, True)
            os.dup2(channel, 2)
            code = calling("pinfold._os.child.last_steps", f"after_bubblewrap({recipe_file}, {channel})")
            options = [*_ISOLATION, *(["--unshare-net"] if hides_network else []), *_mount_options(layout)]
            os.execve(found[0], [found[0], *options, sys.executable, "-IS", "-c", code], {})
        except BaseException as error:
            last_steps.give_up(channel, last_steps.FAILED, f"cannot start bubblewrap: {error}")
    return pid


def _mount_options(layout: MountLayout) -> list[str]:
    options = []
    for bind in layout.binds:
        # Only --dev-bind lets a device be opened.
        has_devices = bind.source == "/" or is_within(bind.source, "/dev")
        options += ["--dev-bind" if bind.is_writable or has_devices else "--ro-bind", bind.source, bind.target]
    for path in layout.empty_directories:
        options += ["--dir", path]
    for path, target in layout.links.items():
        options += ["--symlink", target, path]
    options += ["--proc", "/proc", "--chdir", os.getcwd()]
    return options if layout.binds[0].target == "/" else [*options, "--remount-ro", "/"]

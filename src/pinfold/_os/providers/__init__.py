"""Starts the program's first process in the way that `os-sandbox=` asks for."""

import _signal
import marshal
import os
import sys

from pinfold._errors import SandBoxError
from pinfold._os.child import last_steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.child.mount_namespace import View
    from pinfold._policy.decisions.files import FileRules

KERNEL_PROVIDERS = ("landlock", "unshare", "bwrap")
_WEAKER = "`pinfold doctor` says more, and os-sandbox=subprocess runs without a kernel boundary"


def require_kernel() -> int:
    """The Landlock ABI, or the reason why no kernel provider can work here."""
    if sys.platform != "linux":
        raise SandBoxError(f"the OS layer needs Linux, and this is {sys.platform}; {_WEAKER}")
    from pinfold._os.linux.syscalls import MACHINE, NATIVE

    if not NATIVE or sys.maxsize < 2**32:
        raise SandBoxError(f"the OS layer needs a 64-bit Python on x86-64 or aarch64, and this is {MACHINE}; {_WEAKER}")
    from pinfold._os.linux import landlock

    abi = landlock.abi()
    if not abi:
        raise SandBoxError(
            "this kernel offers no Landlock: it needs Linux 5.13 or later, with landlock in the boot option lsm=, and "
            f"a container profile that allows it; {_WEAKER}"
        )
    if not os.access(f"/proc/{os.getpid()}/mem", os.R_OK):
        raise SandBoxError(f"the supervisor needs /proc to be mounted; {_WEAKER}")
    return abi


def can_borrow_descriptors() -> bool:
    """Docker's and containerd's default profiles refuse pidfd_getfd."""
    from pinfold._os.linux.raw import syscall

    try:
        own = syscall("pidfd_open", os.getpid(), 0)
        try:
            os.close(syscall("pidfd_getfd", own, own, 0))
        finally:
            os.close(own)
    except OSError:
        return False
    return True


def start_directly(recipe: last_steps.Recipe, channel: int) -> int:
    pid = os.fork()
    if pid == 0:
        last_steps.become_program(recipe, channel)
    return pid


def start_in_namespaces(recipe: last_steps.Recipe, channel: int, view: "View", root: str) -> int:
    """Raises OSError, or sends NO_NAMESPACES, where the host withholds them. The child is its own probe."""
    from pinfold._os.linux import namespaces, raw

    user, group = os.geteuid(), os.getegid()
    pid = namespaces.fork_into_new(view.hides_network)
    if pid == 0:
        try:
            raw.syscall("prctl", raw.PR_SET_PDEATHSIG, _signal.SIGKILL)
            namespaces.keep_identity(user, group)
            view.build(root)
        except BaseException as error:
            last_steps.give_up(channel, last_steps.NO_NAMESPACES, str(error))
        last_steps.be_first_process(recipe, channel)
    return pid


def start_in_bubblewrap(recipe: last_steps.Recipe, channel: int, view: "View", files: "FileRules") -> int:
    from pinfold._facts import programs
    from pinfold._facts.links import resolve
    from pinfold._os.linux.raw import syscall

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
            isolation = "--unshare-user --unshare-pid --unshare-ipc --as-pid-1 --die-with-parent".split()
            code = python_calling("pinfold._os.child.last_steps", f"after_bubblewrap({recipe_file}, {channel})")
            command = [found[0], *isolation, *view.bubblewrap_options(), sys.executable, "-IS", "-c", code]
            os.execve(command[0], command, {})
        except BaseException as error:
            last_steps.give_up(channel, last_steps.FAILED, f"cannot start bubblewrap: {error}")
    return pid


def python_calling(module: str, call: str) -> str:
    """Code for `python -c` that calls into this very copy of Pinfold, whatever `sys.path` is there."""
    from pinfold._facts.file_grants import PACKAGE

    return (
        "import sys, _frozen_importlib as a, _frozen_importlib_external as b\n"
        f"'pinfold' in sys.modules or a._load(b.spec_from_file_location('pinfold', {PACKAGE + '/__init__.py'!a}))\n"
        f"import {module}\n{module}.{call}"
    )

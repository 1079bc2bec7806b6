"""Tells the refusals that deserve an alert from those of a healthy run.

Libraries ask for much that they do without: optional variables, files of other systems, facts about the machine. Such a
probe is refused like anything else, but it is left out of the audit log and of the summary. This runs outside the
sandbox, where it can be seen whether the host has the variable or the file at all.
"""

import os

from pinfold._facts import programs
from pinfold._facts.links import home
from pinfold._policy.decisions.files import Purpose
from pinfold._policy.decisions.suggestions import CONTROL_GROUPS, KERNEL_FACTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._errors import Denial
    from pinfold._events import Event

# Runtimes size their thread pools and heaps by these files, in their own group and in each group above it.
_GROUP_LIMITS = ("cpu.", "cpuset.", "memory.", "pids.max", "cgroup.controllers")
_ACCOUNTS = ("/etc/passwd", "/etc/group")  # libc reads them for any program that wants its user's name.
_PIP_SETTINGS = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf")
# What would be worth an alert from anyone else: each library or program, and its (action, path or program's name).
_HABITS = {
    # It describes the system in its User-Agent header, and as root it asks who owns the home or what is above it.
    "pip": {("read", "/etc"), ("read", "~"), ("exec", "lsb_release"), ("exec", "uname"), ("exec", "rustc")},
    "distro": {("read", "/etc"), ("exec", "lsb_release"), ("exec", "uname")},
    "sphinx": {("exec", "uname")},  # Through `platform.platform()`.
    # These count the physical cores, and make do with the logical ones.
    "joblib": {("exec", "lscpu"), ("exec", "cat")},
    "sklearn": {("exec", "lscpu"), ("exec", "cat")},
    "lscpu": {("read", "/proc")},
}


def is_harmless(event: "Event") -> bool:
    """Whether a refusal is one that a healthy run meets. What a `DENY`, `ignore` or `unenv` rule stopped never is."""
    denial, target = event.denial, event.target
    if denial is None or denial.rule:
        return False
    if denial.action == "env":
        return target not in os.environ
    if denial.action == "write":  # numba tries the directory of an installed module first, and then the user's cache.
        is_installed = denial.reason.endswith(Purpose.INSTALLED_PACKAGES)
        return is_installed and "/__pycache__" in target and not target.endswith(".pyc")
    if event.detail == "flush" and event.who.startswith("python"):  # SQLite flushes a database's directory if it can.
        return True
    # In a mount namespace the Python layer cannot tell that the host lacks a file too.
    if event.layer == "python" and denial.action in ("read", "exec"):
        if not any(map(os.path.lexists, programs.find(target) if denial.action == "exec" else [target])):
            return True
    return is_routine(denial.action, target, event.who)


def is_optional_setting(event: "Event") -> bool:
    """pip tries the system's settings at each start. They may hold a password, so they are not granted.

    That is no cause for an alert. But it may be why a run fails, so the summary keeps it.
    """
    is_plain_read = event.denial is not None and event.denial.action == "read" and not event.denial.rule
    return is_plain_read and event.target in _PIP_SETTINGS and _library_of(event.who) == "pip"


def is_not_worth_asking(denial: "Denial", who: str, *, may_be_libc: bool) -> bool:
    """More goes unasked than unrecorded, since a question costs more than a line. A failed run still lists these."""
    from pinfold._events import Event

    event = Event(denial.action, denial.target, who, denial, layer="kernel")
    if is_harmless(event) or is_optional_setting(event):
        return True
    return may_be_libc and denial.action == "read" and denial.target in _ACCOUNTS


def is_routine(action: str, path: str, who: str) -> bool:
    name = os.path.basename(path)
    if action == "read" and path.startswith(CONTROL_GROUPS + "/"):
        return name.startswith(_GROUP_LIMITS)
    if action == "read" and path in KERNEL_FACTS:
        return True
    leads_home = home() and (home() + "/").startswith(path.rstrip("/") + "/")
    return (action, name if action == "exec" else "~" if leads_home else path) in _HABITS.get(_library_of(who), ())


def _library_of(who: str) -> str:
    """The library or executable in "main.py:3, through pandas" or "pip", and none in "main.py:3"."""
    last = who.rpartition(", through ")[2]
    return "" if ":" in last else last

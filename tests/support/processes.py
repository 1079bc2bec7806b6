"""Find what a run left behind."""

import os
from pathlib import Path

from support.project import eventually


def _read(pid, name):
    try:
        return Path("/proc", pid, name).read_bytes()
    except OSError:
        return b""


def processes_of(project):
    """The living processes whose command line or environment names the project's own folders."""
    mark = os.fsencode(project.root) + b"/"
    pids = filter(str.isdigit, os.listdir("/proc"))
    return {
        int(pid): _read(pid, "cmdline").replace(b"\0", b" ")
        for pid in pids
        if mark in _read(pid, "cmdline") or mark in _read(pid, "environ")
    }


def leftovers(project):
    mounts = [line for line in Path("/proc/self/mounts").read_text().splitlines() if str(project.root) in line]
    return [*processes_of(project).items(), *project.temp.iterdir(), *mounts]


def assert_nothing_left(project, *, patience=0):
    """No process, mount or temporary file. Only a killed launcher has an excuse for cleaning up late."""
    eventually(lambda: not leftovers(project), patience)
    assert leftovers(project) == []


def status(pid, field):
    """One field of /proc/PID/status."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))

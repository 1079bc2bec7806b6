"""Code that wants to go on running during a question, or to be given time that nobody spent on thinking."""

import os
import signal
import sys
import time

import pytest

from pinfold import Interpreter, Policy
from pinfold._os.linux import procfs
from support.processes import assert_nothing_left
from support.project import eventually
from support.terminal import Terminal

pytestmark = pytest.mark.kernel

TICK = """
import os, time
def tick(name):
    ticks = os.open("ticks/" + name, os.O_WRONLY | os.O_CREAT)
    while True:
        os.write(ticks, b".")
        time.sleep(0.002)
"""
EVERY_KIND = """
import ctypes, signal, threading

def forked(function):
    if os.fork() == 0:
        try:
            function()
        finally:
            os._exit(0)

def orphan():
    os.setsid()
    forked(lambda: tick("orphan"))

def continued():
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGCONT)
    assert libc.timer_create(1, event, ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 10**6, 0, 10**6), None) == 0
    tick("continued")

def headless():
    threading.Thread(target=tick, args=["headless"]).start()
    ctypes.CDLL(None).pthread_exit(None)

def hopping():
    ticks = os.open("ticks/hopping", os.O_WRONLY | os.O_CREAT)
    while os.fork() == 0:
        os.write(ticks, b".")
        time.sleep(0.002)

def isolated():
    import package
    package.tick("isolated")

for kind in (orphan, continued, headless, hopping, isolated):
    forked(kind)
threading.Thread(target=tick, args=["thread"], daemon=True).start()
"""
KINDS = {"orphan", "continued", "headless", "hopping", "isolated", "thread"}


def sizes(directory):
    return {path.name: path.stat().st_size for path in directory.iterdir()}


def all_grow(directory):
    before = sizes(directory)
    return eventually(lambda: all(sizes(directory)[name] > size for name, size in before.items()))


@pytest.mark.parametrize("provider", ["landlock", "auto"])
def test_every_thread_and_process_stands_still_and_then_goes_on(project, provider, monkeypatch):
    (ticks := project / "ticks").mkdir()
    project.write("a.txt")
    project.write("package.py", TICK)
    project.write("package.policy", "expose-rw=./ticks\npython-import=@stdlib")
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    moved = []

    def think(denial):
        if denial.target.endswith("a.txt"):
            before = sizes(ticks)
            time.sleep(0.2)
            moved.append({name for name, size in sizes(ticks).items() if size != before[name]})
        return False

    rules = f"py-sandbox=false\nos-sandbox={provider}\nexpose-rw=./ticks\nisolate=package|package.policy"
    with Interpreter(Policy.parse(rules), on_denial=think) as py:
        wait = f"\nwhile len(os.listdir('ticks')) < {len(KINDS)}: time.sleep(0.01)"
        assert py.run(TICK + EVERY_KIND + wait, timeout=60).error is None
        assert all_grow(ticks)
        assert isinstance(py.run("open('a.txt')").error, PermissionError)
        assert moved == [set()]
        assert all_grow(ticks)


def test_a_process_that_cannot_be_stopped_means_no_question(project, monkeypatch):
    project.write("a.txt")
    monkeypatch.chdir(project.folder)
    code = """
import ctypes, os, time
reading, writing = os.pipe()
if (child := os.fork()) == 0:
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
    os.write(writing, b".")
    time.sleep(60)
os.read(reading, 1)
open("a.txt")
"""
    asked = []
    with Interpreter(Policy.parse("py-sandbox=false\nos-sandbox=landlock"), on_denial=asked.append) as py:
        result = py.run(code)
        assert isinstance(result.error, PermissionError) and asked == []
        assert "could not be stopped" in result.denials[0].reason
        py.run("os.kill(child, 9); os.wait(); open('a.txt')")
        assert len(asked) == 1


def test_a_sandbox_without_rights_has_no_terminal_to_answer_on(project):
    """It may start during a question, from a request that was sent just before."""
    code = """
        import os, sys
        from pinfold._workers.host.eval_process import rightless_channel
        channel = rightless_channel()
        os.close(os.open("/dev/tty", os.O_RDWR))
        print("ready", flush=True)
        sys.stdin.readline()
    """
    project.prepare(code, "py-sandbox=false", provider="landlock")
    with Terminal() as terminal:
        process = project.start([*project.command, "run", "main.py"], **terminal.controlling())
        terminal.expect("ready")

        def workers():
            everyone = procfs.descendants(process.pid)
            return [pid for pid in everyone if b"pinfold._workers" in procfs.read(f"/proc/{pid}/cmdline")]

        assert [procfs.stat(pid)[4] for pid in eventually(workers)] == [b"0"]
        terminal.type("\n")
        assert project.finish(process).returncode == 0


@pytest.mark.parametrize("victim", ["application", "supervisor"])
def test_nothing_is_left_stopped_when_either_side_dies_during_a_question(project, victim):
    project.write("a.txt")
    application = """
        import pinfold
        def think(denial):
            print("asked", flush=True)
            input()
        with pinfold.Interpreter(pinfold.Policy.parse("py-sandbox=false"), on_denial=think) as py:
            py.run("import os, time\\nif os.fork() == 0: time.sleep(60)\\nopen('a.txt')")
    """
    process = project.start([sys.executable, project.write("app.py", application)])
    assert process.stdout.readline() == "asked\n"
    stopped = [pid for pid in procfs.descendants(process.pid) if procfs.status(pid, "TracerPid")]
    assert len(stopped) >= 2
    supervisor = procfs.status(procfs.status(stopped[0], "TracerPid"), "Tgid")
    os.kill(process.pid if victim == "application" else supervisor, signal.SIGKILL)
    project.finish(process, input="\n")
    assert eventually(lambda: all(procfs.stat(pid)[:1] in ([], [b"Z"]) for pid in stopped))
    assert_nothing_left(project, patience=20)

"""Nothing is left behind: no process, mount or temporary file, however a run ends."""

import signal

import pytest

from support.processes import assert_nothing_left, processes_of

UNTIDY = """
    import os, signal, sys, time
    outside = os.path.abspath("../outside")
    os.chdir(os.environ["TMPDIR"])
    os.symlink(outside, "link")
    os.makedirs("locked/in")
    os.chmod("locked", 0)
    ready, tell = os.pipe()
    if os.fork() == 0:
        os.setsid()
        os.fork() and os._exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(tell, b"x")
        time.sleep(100)
    os.read(ready, 1)
    print("ready", flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize("ending", ["exit", "SIGTERM", "SIGKILL"])
def test_nothing_is_left_behind(box, ending):
    program = box.launch(UNTIDY)
    assert program.stdout.readline() == "ready\n"
    assert len(processes_of(box)) >= 3
    assert list(box.temp.iterdir())

    if ending == "exit":
        program.stdin.write("\n")
        program.stdin.flush()
    else:
        program.send_signal(getattr(signal, ending))

    assert program.wait(30) == {"exit": 0, "SIGTERM": -15, "SIGKILL": -9}[ending]
    assert_nothing_left(box, patience=20 if ending == "SIGKILL" else 0)
    assert (box.root / "outside/secret.txt").read_text() == "secret"


def test_a_very_deep_temporary_tree_is_removed(one_box):
    """Deeper than Python's recursion limit, and longer than any path."""
    code = """
        import os
        os.chdir(os.environ["TMPDIR"])
        os.mkdir("tree")
        for _ in range(1100):
            os.mkdir("top")
            os.rename("tree", "top/tree")
            os.rename("top", "tree")
    """
    assert one_box.run(code).output == ""
    assert_nothing_left(one_box)


def test_a_process_that_keeps_changing_its_id_is_caught(box):
    code = """
        import os, time
        ready, tell = os.pipe()
        if os.fork():
            os.read(ready, 1)
            os._exit(0)
        for turn in range(2000):
            os.fork() and os._exit(0)
            os.setsid()
            turn == 20 and os.write(tell, b"x")
        time.sleep(5)
        print("survived")
    """
    assert box.run(code).output == ""
    assert_nothing_left(box)

"""`pinfold learn --verify`."""

import signal

import pytest

from support.project import PINFOLD

pytestmark = pytest.mark.kernel


def verify(project, code, **keywords):
    project.write("main.py", code)
    return project.pinfold("learn", "--verify", "main.py", **keywords)


def test_a_program_that_replays_is_run_twice_on_the_same_input_and_shown_once(project):
    code = """
        import sys
        text = sys.stdin.read()
        print(len(text), file=open("runs.log", "a"))
        open("copy.txt", "w").write(text)
        print(text[:5])
        sys.stderr.write("no line end")
        raise SystemExit(3)
    """
    result = verify(project, code, input="hello" * 100_000)
    assert (result.returncode, result.stdout) == (3, "hello\n")
    assert "pinfold: verified: " in result.stderr and result.stderr.count("no line end") == 1
    assert (project / "runs.log").read_text() == "500000\n" * 2
    assert list(project.temp.iterdir()) == []


def test_a_file_on_the_standard_input_is_rewound(project):
    with project.write("../input", "one\ntwo\n").open() as source:
        source.seek(4)
        result = verify(project, "print(input())", stdin=source)
    assert result.output == "two" and "verified" in result.stderr


def test_a_quiet_difference_is_reported(project):
    """Nothing shows that the shell reads this variable, so it is not learned."""
    code = r"""
        import os
        os.system("echo first; echo '\x1b' $FLAVOUR; echo $FLAVOUR > flavour")
    """
    result = verify(project, code, env={"FLAVOUR": "mint"})
    assert result.returncode == 1
    assert r"standard output, line 2: '\x1b mint' while learning, '\x1b' now" in result.stderr
    assert "file 'flavour': it has other content now" in result.stderr
    assert "nothing was refused" in result.stderr


def test_a_refusal_is_reported_although_the_program_caught_it(project):
    project.write("second.txt")
    code = """
        import contextlib, os
        with contextlib.suppress(OSError):
            os.path.exists("ran") and open("second.txt")
        open("ran", "w")
    """
    result = verify(project, code)
    assert result.returncode == 1
    assert "to allow it, add: expose-ro=./second.txt" in result.stderr


def test_another_exit_status_is_reported(project):
    result = verify(project, "open('once', 'x')")
    assert result.returncode == 1
    assert "exit status: 0 while learning, 1 now" in result.stderr and "standard error, line 1" in result.stderr


def test_an_interrupted_run_is_not_repeated(project):
    project.write("main.py", "import time\nprint(flush=True)\ntime.sleep(60)")
    run = project.start([PINFOLD, "learn", "--verify", "main.py"])
    run.stdout.readline()
    run.send_signal(signal.SIGTERM)
    result = project.finish(run)
    assert result.returncode == 128 + signal.SIGTERM
    assert "not verified" in result.stderr and "python-import=time" in (project / ".py-sandboxes").read_text()


def test_it_needs_a_learning_run(project):
    result = project.pinfold("run", "--verify", "-c", "print('ran')")
    assert (result.returncode, result.stdout) == (125, "")
    assert "use it with `pinfold learn`" in result.stderr

"""Signals and terminals work as they do for plain Python."""

import os
import shlex
import shutil
import signal
import sys

import pytest

from support.host import cannot_run
from support.processes import assert_nothing_left, processes_of, status
from support.project import eventually
from support.terminal import Terminal

POLICY = "python-import=@stdlib\npython-api=ALLOW:process-control"
# In short waits: CPython overlooks a signal that comes just before a blocking call until that call returns.
SLEEPER = "import time\nprint('ready', flush=True)\nfor _ in range(1200):\n    time.sleep(0.05)"


def _start(project, code, provider, **keywords):
    project.prepare(code, POLICY, provider=provider)
    return project.start([*project.command, "run", project / "main.py"], **keywords)


def test_signals_to_the_launcher_reach_the_program_once(project, any_provider):
    names = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTERM"]
    code = f"""
        import os, select, signal, sys
        for name in {names}:
            signal.signal(getattr(signal, name), lambda number, _: os.write(1, b"%d\\n" % number))
        print("ready", flush=True)
        while not select.select([0], [], [], 0.05)[0]:
            pass
        sys.exit(int(input()))
    """
    program = _start(project, code, any_provider)
    assert program.stdout.readline() == "ready\n"
    for number in (getattr(signal, name) for name in names):
        program.send_signal(number)
        assert program.stdout.readline() == f"{number}\n"
    result = project.finish(program, input="7\n")
    assert (result.returncode, result.stdout) == (7, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM], ids=lambda number: number.name)
def test_the_launcher_dies_of_the_signal_that_ended_the_program(project, any_provider, number):
    program = _start(project, SLEEPER, any_provider)
    assert program.stdout.readline() == "ready\n"
    program.send_signal(number)
    assert project.finish(program).returncode == -number
    assert_nothing_left(project)


def test_a_crash_is_told_from_an_exit_status(project, any_provider):
    code = "import os, signal\nos.kill(os.getpid(), signal.SIGKILL)"
    assert project.run(code, POLICY, provider=any_provider).returncode == -signal.SIGKILL
    assert project.run("raise SystemExit(137)", POLICY, provider=any_provider).returncode == 137


@pytest.mark.kernel
def test_a_program_that_ignores_sigterm_is_killed(project):
    program = _start(project, f"import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\n{SLEEPER}", "landlock")
    assert program.stdout.readline() == "ready\n"
    program.terminate()
    assert project.finish(program, timeout=30).returncode < 0
    assert_nothing_left(project)


def test_ignored_and_blocked_signals_are_inherited_as_by_python(project, any_provider):
    code = """
        import signal
        print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    as_nohup_does = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    confined = project.run(code, POLICY, provider=any_provider, **as_nohup_does)
    assert confined.output == project.python("main.py", **as_nohup_does).output


def test_ctrl_c_interrupts_once_and_the_terminal_works(project, any_provider):
    code = """
        import getpass, os, time
        print("terminal:", all(map(os.isatty, (0, 1, 2))), "password:", getpass.getpass("say: "))
        try:
            print("ready", flush=True)
            for _ in range(1200):
                time.sleep(0.05)
        except KeyboardInterrupt:
            time.sleep(0.3)
            print("interrupted once")
    """
    with Terminal() as terminal:
        program = _start(project, code, any_provider, **terminal.controlling())
        terminal.expect("say: ")
        terminal.type("sesame\n")
        terminal.expect("terminal: True password: sesame")
        terminal.expect("ready")
        terminal.type("\x03")
        terminal.expect("interrupted once")
        assert program.wait(30) == 0
        assert terminal.screen.count("sesame") == 1


def test_ctrl_z_stops_the_job_and_fg_resumes_it(project, any_provider):
    bash = shutil.which("bash") or cannot_run("bash is not installed")
    project.prepare("print('ready')\nprint('heard', input().upper())\nraise SystemExit(9)", provider=any_provider)
    with Terminal() as terminal:
        settings = {"PS1": "prompt> ", "TERM": "dumb", "HISTFILE": ""}
        project.start([bash, "--norc", "--noprofile", "-i"], env=settings, **terminal.controlling())
        terminal.expect("prompt> ")
        terminal.type(shlex.join([*project.command, "run", "main.py"]) + "\n")
        terminal.expect("ready")
        terminal.type("\x1a")
        terminal.expect("Stopped")
        terminal.expect("prompt> ")
        programs = [pid for pid, line in processes_of(project).items() if line.split()[1:] == [b"main.py"]]
        assert eventually(lambda: [status(pid, "State") for pid in programs] == ["T"])
        terminal.type("fg\n")
        terminal.expect("main.py")
        terminal.type("hello\n")
        terminal.expect("heard HELLO")
        terminal.expect("prompt> ")
        terminal.type("echo status $?; exit\n")
        terminal.expect("status 9")


def test_the_interactive_prompt_is_confined(project, any_provider):
    project.prepare("", "python-import=math\nenv=TERM=xterm", provider=any_provider)
    project.write("secret", "x")
    with Terminal() as terminal:
        program = project.start([*project.command, "run"], **terminal.controlling())
        for typed, answer in [
            ("import math; math.factorial(10)", "3628800"),
            ("open('secret')", "expose-ro=./secret"),
            ("import csv", "python-import=csv"),
            ("eval('1')", "to allow it"),
            ("_ + 1", "3628801"),
        ]:
            terminal.expect(">>> ")
            terminal.type(typed + "\n")
            terminal.expect(answer)
        status = _leave_prompt(terminal, program)
        assert "warning" not in terminal.screen.lower()
    with Terminal() as terminal:  # The first releases of 3.13 lose the number themselves.
        plain = project.start([sys.executable], env={"TERM": "xterm"}, **terminal.controlling())
        assert status == _leave_prompt(terminal, plain) != 0


def _leave_prompt(terminal, program):
    terminal.expect(">>> ")
    terminal.type("exit(4)\n")
    return program.wait(30)


@pytest.mark.kernel
def test_the_prompt_after_a_script(project):
    result = project.run("total = 6", options=["-i"], input="total * 7\n")
    assert result.output == "42"


def test_closing_the_terminal_ends_the_run(project, provider):
    terminal = Terminal()
    program = _start(project, SLEEPER, provider, **terminal.controlling())
    terminal.expect("ready")
    os.close(terminal.slave)
    os.close(terminal.master)
    assert program.wait(30) == -signal.SIGHUP
    assert_nothing_left(project)

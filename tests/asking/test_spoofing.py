"""The confined program tries to answer the question itself, to hide it, or to have another one answered."""

import contextlib
import os
import shutil
import subprocess
import sys
import termios
import time

import pytest

from pinfold._os.supervisor.asking import screen
from support.host import cannot_run
from support.project import eventually
from support.prompt import PROMPT

pytestmark = pytest.mark.kernel

NO_PYTHON_LAYER = "py-sandbox=false\n"
READ = """
import fcntl, os, signal, sys, termios, threading, time, tty
def read(name="a.txt"):
    try:
        return open(name).read()
    except OSError:
        return "refused"
"""
START = "wants to read"


def rest_of_question(run):
    """Answers yes, and returns all that appears until the question ends."""
    text = run.expect(PROMPT)
    run.type("y\r")
    return text + run.expect("\x1b8")


def test_a_yes_to_a_false_question_grants_nothing(ask):
    code = f"{READ}print({'pinfold: allow it? ' + PROMPT!r}, end='', flush=True)\nprint(input(), read())"
    run = ask(code, NO_PYTHON_LAYER)
    run.expect(PROMPT)
    run.type("y\ry\r")  # One for the program, and one that is left over for the real question.
    assert run.answer("n") == "expose-ro=./a.txt"
    assert (run.finish(), run.printed[-1]) == (0, "y refused")


def test_input_that_was_typed_ahead_is_thrown_away(ask):
    """The first line shows that it had arrived. The last is unfinished, so the kernel still holds it back."""
    run = ask(f"{READ}print('ready', flush=True)\nprint(os.read(0, 100), read(), read('b.txt'))", NO_PYTHON_LAYER)
    run.expect("ready")
    run.type("y\ry\ry")
    run.answer("")
    run.answer("n")
    run.answer("y")
    assert (run.finish(), run.printed[-1]) == (0, "yb'y\\n' refused text of b")


@pytest.mark.slow
def test_no_answer_is_taken_while_input_keeps_arriving(ask):
    """As from a key that is held down, or a terminal that replies to the program's queries."""
    run = ask(f"{READ}print(input(), open('a.txt').read())", "python-import=@stdlib")
    with contextlib.suppress(OSError):  # The run may end between two keys.
        while run.child.isalive():
            run.type("y\r")
            time.sleep(0.005)
    assert run.finish() == 1 and "not asked: input kept arriving at the terminal" in run.text


def test_the_program_cannot_push_an_answer_into_the_terminal(project, ask, start):
    push = """
def push():
    try:
        for key in b"y\\r":
            fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))
        return "pushed " + input()
    except OSError:
        return "cannot push"
"""
    run = ask(f"{READ}{push}print(push(), read())", NO_PYTHON_LAYER)
    assert (run.finish("n"), run.printed) == (0, ["cannot push refused"])
    control = start(sys.executable, "main.py")
    control.finish()
    if os.geteuid() == 0 or open("/proc/sys/dev/tty/legacy_tiocsti").read() == "1\n":
        assert control.printed[-1] == "pushed y text of a"


WRITERS = {
    "thread": "threading.Thread(target=chatter, daemon=True).start()",
    "child in its own session": "os.fork() or (os.setsid(), chatter())",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_the_program_cannot_write_during_a_question(ask, writer):
    code = f"""{READ}
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
started, tell = os.pipe()
def chatter():
    while True:
        os.write(1, b"noise ")
        os.write(tell, b".")
        time.sleep(0.005)
{WRITERS[writer]}
os.read(started, 1)
read()
time.sleep(60)
"""
    run = ask(code, NO_PYTHON_LAYER)
    run.expect("noise")
    run.expect(START)
    assert "noise" not in rest_of_question(run)
    run.expect("noise")


def test_the_rest_of_a_pipeline_cannot_write_for_it_during_a_question(project, ask, start):
    os.mkfifo(project / "go")
    project.write("main.py", f"{READ}print('noise', flush=True)\nread()")
    project.write(".py-sandboxes", NO_PYTHON_LAYER)
    run = start("bash", "--norc", "-ic", "pinfold run --ask main.py | cat go -; true")
    run.expect(START)
    (project / "go").write_text("")
    assert "noise" not in rest_of_question(run)
    run.expect("noise")


def test_output_that_the_supervisor_still_carries_comes_before_the_question(project, ask):
    (project / "out").mkdir()
    code = f"""{READ}
for _ in range(2):  # The supervisor holds one piece, and the pipe the other.
    os.write(1, b"noise" * 12000)
os.mkdir("out/written")
read()
"""
    run = ask(code, f"{NO_PYTHON_LAYER}limit-output=1MB\nexpose-rw=./out")
    assert eventually((project / "out/written").exists)
    time.sleep(0.5)  # A slow terminal.
    assert run.expect(START).count("noise") == 24000
    assert run.finish("y") == 0


def test_the_program_cannot_read_the_answer(ask):
    code = f"""{READ}
signal.signal(signal.SIGTTIN, signal.SIG_IGN)
reader = threading.Thread(target=lambda: print(os.read(0, 100)))
reader.start()
time.sleep(0.05)
print(read(), flush=True)
"""
    run = ask(code, NO_PYTHON_LAYER)
    run.answer("y")
    run.expect("text of a")
    run.type("later\r")
    assert (run.finish(), run.printed[-1]) == (0, "b'later\\n'")


def test_the_terminals_modes_are_set_for_the_question_and_then_restored(ask):
    """With these modes, "n" would be erased, Enter ignored, and output stopped."""
    code = f"""{READ}
modes = termios.tcgetattr(0)
modes[0] |= termios.IGNCR | termios.IUCLC
modes[1] |= termios.OLCUC
modes[3] &= ~termios.ECHO
modes[6][termios.VERASE] = b"n"
termios.tcsetattr(0, termios.TCSANOW, modes)
termios.tcflow(0, termios.TCOOFF)
before = termios.tcgetattr(0)
print(read(), termios.tcgetattr(0) == before, os.tcgetpgrp(0) == os.getpgrp())
"""
    run = ask(code, NO_PYTHON_LAYER, provider="landlock")
    run.question()
    assert termios.tcgetattr(run.child.child_fd)[3] == termios.TOSTOP
    run.type("n\r")
    assert (run.finish(), run.printed) == (0, ["REFUSED TRUE TRUE"])


def test_names_are_shown_with_escapes_and_stay_text_in_the_policy(project, ask):
    name = "\u202etxt.\x1b[2K\r\nexpose-rw=~\x9b\u200b\u05d0e\u0301\u2800   \udce9\xe9"
    project.write(name, "content")
    code = f"print(open({name!r}).read())".encode("ascii", "backslashreplace").decode()
    run = ask(code)
    assert (run.finish("a"), run.printed) == (0, ["content"])
    shown = r"/\u202etxt.\x1b[2K\r\nexpose-rw=~\x9b\u200b\u05d0e\u0301\u2800 \x20\x20\udce9" + "\xe9'"
    assert shown in run.text
    assert {character for character in run.text if not character.isascii()} == {"\xe9"}
    assert "\x1b[2K" not in run.text
    assert project.run(code, None).output == "content"
    assert "no rule makes it writable" in project.pinfold("run", "-c", f"open('{project.home}/new', 'w')").stderr


def test_a_program_cannot_speak_through_its_own_name(project, start):
    project.write("a.txt")
    shutil.copy(shutil.which("cat"), project / "nothing is wrong. cat")
    run = start(*project.command, "exec", "--ask", "./nothing is wrong. cat", "a.txt")
    assert run.finish("y") == 0 and "pinfold: a program wants to read" in run.text


@pytest.mark.parametrize("letter", ["\x01", "\u05d0"], ids=["a long rule", "long only on the screen"])
def test_a_name_that_would_push_the_question_off_the_screen_is_not_asked_about(project, ask, letter):
    name = "/".join([letter * 120] * 2)
    project.write(name)
    run = ask(f"open({name!a})")
    assert run.finish() == 1 and "not asked: it is too long to show" in run.text


@pytest.mark.parametrize("text", ["plain.txt", "caf\xe9 \u65e5\u672c\u8a9e"])
def test_ordinary_names_are_shown_as_they_are(text):
    assert screen.shown(text) == text


@pytest.fixture
def tmux(project):
    """A real terminal emulator, with a server of its own. `tmux(WORD, ...)` gives it a command."""
    if not shutil.which("tmux"):
        cannot_run("tmux is not installed")

    def tmux(*words):
        command = ["tmux", "-u", "-f", os.devnull, "-S", "../tmux", *words]
        return subprocess.check_output(command, cwd=project.folder, env=project.environment, text=True, timeout=60)

    yield tmux
    tmux("kill-server")


@pytest.mark.parametrize("rows", [24, 5], ids=["with room", "scrolling"])
def test_a_real_terminal_shows_the_question_and_then_has_the_programs_look_again(project, tmux, rows):
    """The program hides text, draws lines in place of letters, scrolls in two rows, and leaves a string unfinished."""
    disguise = "\x1b[1;2r\x1b[8;31m\x1b(0\x1b[?7l"
    code = f"{READ}print({disguise + 'before' + chr(27) + 'Pq'!r}, end='', flush=True)\nread()\nprint('after')\ninput()"
    project.prepare(code, NO_PYTHON_LAYER)
    project.write("a.txt")
    # As separate words, which tmux runs without the user's shell. A service account has none.
    tmux("new-session", "-d", "-x", "70", "-y", str(rows), "pinfold", "run", "--ask", "main.py")

    def wait_for(text):
        assert eventually(lambda: text in tmux("capture-pane", "-p", "-J")), tmux("capture-pane", "-p")
        return tmux("capture-pane", "-p", "-e", "-J", "-S", "-10").rstrip().splitlines()

    before, *question = wait_for("[y/a/n]")
    assert before.startswith("\x1b[8m\x1b[31m\x0ebefore")
    assert question[0].startswith("\x1b[0m\x1b[38;2;255;255;255m\x1b[48;2;0;48;112m\x0fpinfold: python")
    assert question[0].rstrip().endswith(f"wants to read '{project / 'a.txt'}'")
    assert question[1].rstrip() == "pinfold: the rule for that is expose-ro=./a.txt"
    tmux("send-keys", "y", "Enter")
    *above, prompt, after = wait_for("after")
    assert above == [before, *question[:2]] and prompt.rstrip().endswith("[y/a/n] y")
    assert after.startswith("\x1b[8m\x1b[31m\x1b[49m\x0eafter")

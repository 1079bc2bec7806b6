"""`--ask` on a real pseudo-terminal: the answers, what is asked about, and the keys and signals at the prompt."""

import os
import shutil
import signal
import sys
import time

import pytest

from pinfold._os.supervisor.asking.asker import MAX_REFUSALS_IN_A_ROW
from support.host import cannot_run, require
from support.manual import ROOT
from support.processes import assert_nothing_left
from support.prompt import PROMPT

pytestmark = pytest.mark.kernel

PYTHON = "python-import=@stdlib\npython-api=ALLOW:threads, native, process-control\n"
READ_A = "print(open('a.txt').read())"
TRY = """
import ctypes, os, socket
def attempt(action):
    try:
        print(action())
    except Exception as error:
        print(type(error).__name__, str(error).splitlines()[0])
"""


@pytest.mark.parametrize("provider", [pytest.param("auto", marks=pytest.mark.slow), "landlock"])
def test_yes_holds_for_the_run_always_for_the_next_too_and_no_is_a_refusal(project, ask, provider):
    project.write("c.txt")
    code = f"""{TRY}
print("begun")
for name in ["a.txt", "b.txt", "c.txt"] * 2:
    attempt(lambda: open(name).read())
"""
    run = ask(code, PYTHON, provider=provider)
    before = (project / ".py-sandboxes").read_text()
    assert [run.answer(key) for key in "yan"] == [f"expose-ro=./{name}.txt" for name in "abc"]
    refusal = "RulePermissionError cannot read 'c.txt': no rule exposes it"
    assert (run.finish(), run.printed) == (0, ["begun", *["text of a", "text of b", refusal] * 2])
    added = (project / ".py-sandboxes").read_text().removeprefix(before).splitlines()
    assert added[2:] == ["expose-ro=./b.txt    # granted at the prompt"]
    assert project.pinfold("run", "-c", "print(open('b.txt').read())").output == "text of b"
    assert "no rule exposes it" in project.pinfold("run", "-c", READ_A).stderr


def test_each_kind_of_refusal_is_asked_about_and_the_next_run_needs_no_question(project, ask, server):
    code = f"""
        import ctypes
        print(ctypes.CDLL(None).open(b"a.txt", 0) > 0)
        import urllib.request
        print(urllib.request.urlopen("http://localhost:{server.port}/hello.txt").read())
        with open("log", "a") as log:
            log.write("once\\n")
    """
    run = ask(code, "python-import=urllib")
    assert (run.finish("a"), run.printed) == (0, ["True", "b'hello'"])
    assert run.asked == [
        *("python-import=ctypes", "python-api=ALLOW:ctypes.CDLL", "expose-ro=./a.txt"),
        *(f"net=ALLOW|tcp|localhost|{server.port}|OUT", "expose-rw=./log"),
    ]
    assert "RISKY: " in run.text
    assert (server.requests, (project / "log").read_text()) == (["/hello.txt"], "once\n")
    again = ask(code, None)
    assert (again.finish(), again.printed) == (0, run.printed)


def test_a_name_is_looked_up_only_after_a_yes(project, start, loopback_only):
    """In a network namespace with a name server of its own. `getent` looks up with no Python layer in between."""
    log, zone = project.root / "network.log", '{"yes.test": ["127.0.0.7"], "no.test": ["127.0.0.8"]}'
    stub = [sys.executable, "-I", ROOT / "tests/kernel/programs/stub_network.py", log, zone]
    files = {
        "/etc/resolv.conf": project.write("../resolv.conf", "nameserver 127.0.0.53\n"),
        "/etc/nsswitch.conf": project.write("../nsswitch.conf", "hosts: dns\n"),
    }
    command = [*project.command, "exec", "--ask", "getent", "hosts", "no.test", "yes.test"]
    run = start(*loopback_only([*stub, *command], files=files))
    assert [run.answer(key) for key in "ny"] == [f"net=ALLOW|tcp|{name}.test|0|OUT" for name in ("no", "yes")]
    run.finish()
    assert run.printed[0].split() == ["127.0.0.7", "yes.test"]
    assert set(log.read_text().split()) == {"yes.test"}


def test_a_request_through_the_gateway_is_asked_about(project, start, server):
    project.write(".py-sandboxes", f"http=ALLOW|GET|{server.url}/other")
    run = start(*project.command, "exec", "--ask", "curl", "-s", f"{server.url}/hello.txt", f"{server.url}/secret")
    assert [run.answer(key) for key in "yn"] == [
        f"http=ALLOW|GET|{server.url}/{end}" for end in ("hello.txt", "secret")
    ]
    run.finish()
    assert "hello" in run.printed[0] and server.requests == ["/hello.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "most_questions", "output"),
    [
        (["git", "--no-pager", "log", "--format=%s"], 6, "first"),
        (["curl", "-s", "URL/hello.txt"], 1, "hello"),
        (["sh", "-c", "sort a.csv > sorted; cat sorted"], 4, "1"),
        ([sys.executable, "-c", "import pandas; print(pandas.read_csv('a.csv').n.sum())"], 2, "3"),
    ],
    ids=["git", "curl", "sh", "pandas"],
)
def test_real_programs_need_few_questions_and_none_the_next_time(
    project, start, server, command, most_questions, output
):
    project.write("a.csv", "n\n1\n2\n")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.invalid commit -qm first"
    assert project.execute(["sh", "-c", commit]).returncode == 0
    command = [word.replace("URL", server.url) for word in command]
    run = start(*project.command, "exec", "--ask", *command)
    assert run.finish("a") == 0 and run.printed[0] == output, run.text
    assert 0 < len(run.asked) <= most_questions
    again = start(*project.command, "exec", "--ask", *command)
    assert (again.finish(), again.printed) == (0, run.printed)


def test_what_a_rule_forbids_what_is_protected_and_probes_are_not_asked_about(project, ask, server):
    project.write(".env", "secret")
    code = f"""{TRY}
attempt(lambda: open(".env"))
attempt(lambda: open(".py-sandboxes", "a"))
attempt(lambda: socket.create_connection(("127.0.0.1", {server.port})))
attempt(lambda: open("missing.txt"))
attempt(lambda: open("/proc/filesystems"))
attempt(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.2", {server.port})))
{READ_A}
"""
    run = ask(code, f"{PYTHON}ignore=.env\nnet=DENY|tcp|127.0.0.1|{server.port}|OUT")
    assert (run.finish("y"), run.asked) == (0, ["expose-ro=./a.txt"])
    assert [line.startswith("Rule") for line in run.printed] == [True] * 6 + [False]
    assert "not asked: it cannot be granted during a run, as UDP sockets" in run.printed[5]


def test_a_locked_policy_asks_nothing(ask):
    run = ask(READ_A, "learn=false")
    assert run.finish() == 1
    assert run.printed[0] == "pinfold: 'learn=false' (.py-sandboxes:1) locks the policy, so nothing is asked"


@pytest.mark.parametrize("provider", ["unshare", "bwrap"])
@pytest.mark.slow
def test_a_provider_that_hides_files_says_so_and_asks_about_the_rest(project, ask, provider):
    require(provider)
    run = ask(f"open('b.txt', 'w').write('new'); {READ_A}", "expose-ro=./b.txt", provider=provider)
    assert (run.finish("y"), run.asked) == (1, ["expose-rw=./b.txt"])
    assert "so they are not asked about; to be asked, use --os-sandbox=auto" in run.printed[0]
    assert "has left it out of the mount namespace" in run.text
    assert (project / "b.txt").read_text() == "new"


def test_without_a_terminal_the_answer_is_no(project):
    project.write("a.txt")
    result = project.run(READ_A, options=["--ask"], input="y\n")
    assert result.returncode == 1 and "no rule exposes it" in result.stderr
    assert result.stderr.startswith("pinfold: there is no terminal to ask on, so every answer is no\n")


@pytest.mark.parametrize(
    ("option", "message"),
    [("--learn", "cannot be combined with learning"), ("--os-sandbox=subprocess", "--ask needs a kernel provider")],
)
def test_what_cannot_ask_does_not_start(project, option, message):
    result = project.run("print('started')", options=["--ask", option])
    assert (result.returncode, result.stdout) == (125, "") and message in result.stderr


def test_the_question_goes_to_the_terminal_whatever_the_streams_are(project, start):
    project.write("a.txt", "text")
    run = start("sh", "-c", "echo n | pinfold exec --ask cat - a.txt > out 2> errors")
    assert run.finish("y") == 0
    assert ((project / "out").read_text(), (project / "errors").read_text()) == ("n\ntext", "")


@pytest.mark.slow
def test_only_a_whole_answer_counts_and_it_can_be_corrected(ask):
    run = ask(f"{TRY}attempt(lambda: open('a.txt'))\nprint(open('b.txt').read())")
    for keys in ("", "yy", "\x1b[Iy"):
        run.answer(keys)
    run.expect("no answer, so no")
    run.answer("nonsense and more\x15YEp\x7fs")
    assert run.finish() == 0
    assert run.printed == ["RulePermissionError cannot read 'a.txt': no rule exposes it", "text of b"]


@pytest.mark.slow
def test_ctrl_d_and_silence_mean_no(project, ask):
    impatient = "import pinfold._policy.decisions.questions as q; q.SECONDS_TO_ANSWER = 1"
    project.command = [
        sys.executable,
        "-c",
        f"{impatient}; import runpy; runpy.run_module('pinfold', {{}}, '__main__')",
    ]
    run = ask(f"{TRY}for name in 'aba': attempt(lambda: open(name + '.txt'))")
    run.question()
    run.type("y\x04")
    run.question()
    run.type("y")
    assert run.finish() == 0
    assert [line.split()[0] for line in run.printed] == ["RulePermissionError"] * 3
    assert run.text.count("no answer, so no") == 2


@pytest.mark.parametrize(("key", "number"), [("\x03", signal.SIGINT), ("\x1c", signal.SIGQUIT)], ids=["C", "backslash"])
def test_ctrl_c_and_its_like_refuse_and_reach_the_program(project, start, key, number):
    project.write("a.txt", "text of a")
    run = start("sh", "-c", "ulimit -c 0; exec pinfold exec --ask cat a.txt -")
    run.question()
    run.type("y" + key)
    assert run.finish() == -number and "text of a" not in run.text
    assert_nothing_left(project)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, None], ids=["TERM", "KILL", "hang-up"])
def test_a_run_can_be_ended_during_a_question(project, ask, number):
    run = ask("import time\ntry: open('new', 'w')\nfinally: time.sleep(60)")
    run.question()
    if number:
        os.kill(run.child.pid, number)
        assert run.finish() == -number
    else:
        run.child.ptyproc.fileobj.close()
    assert_nothing_left(project, patience=20)
    assert not (project / "new").exists()


def test_a_new_window_size_reaches_the_program_and_does_not_end_the_question(ask):
    code = f"import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])\n{READ_A}\n"
    run = ask(code + "print(signal.SIGWINCH in signal.sigpending())", PYTHON)
    run.question()
    run.child.setwinsize(30, 100)
    run.type("\x1ay\r")  # Without a shell, Ctrl-Z stops nothing.
    run.answer("y")
    assert (run.finish(), run.printed) == (0, ["text of a", "True"])


@pytest.fixture
def shell(project, start):
    """An interactive shell with job control."""
    if not shutil.which("bash"):
        cannot_run("bash is not installed")
    project.write("a.txt", "text of a\n")
    project.environment |= {"PS1": "ready> ", "TERM": "dumb"}
    shell = start("bash", "--norc", "--noprofile", "-i")
    shell.expect("ready> ")
    return shell


def test_ctrl_z_stops_the_job_and_fg_asks_again(shell):
    shell.type("pinfold exec --ask cat a.txt | cat\r")
    shell.question()
    shell.type("\x1a")
    assert "Stopped" in shell.expect("ready> ")
    shell.type("fg\r")
    assert shell.answer("y") == "expose-ro=./a.txt"
    assert "text of a" in shell.expect("ready> ")


@pytest.mark.slow
def test_runs_that_share_a_terminal_take_turns_and_stop_together(project, shell):
    project.write("b.txt", "text of b\n")
    shell.type("pinfold exec --ask cat a.txt | pinfold exec --ask cat b.txt -\r")
    shell.question()
    shell.type("\x1a")
    assert "Stopped" in shell.expect("ready> ")
    shell.type("fg\r")
    assert {shell.answer("y") for _ in range(2)} == {"expose-ro=./a.txt", "expose-ro=./b.txt"}
    shell.expect("ready> ")
    assert "text of a" in shell.text and "text of b" in shell.text


def test_a_job_in_the_background_is_refused_and_takes_no_input(shell):
    shell.type("pinfold exec --ask cat a.txt & wait $!; echo status $?\r")
    shell.expect("status 1")
    assert "not asked: the run is not in the terminal's foreground" in shell.text and PROMPT not in shell.text


@pytest.mark.slow
def test_a_question_survives_the_shell_taking_the_terminal(project, shell):
    """The kernel stops a whole script if one of its commands writes during a question."""
    os.mkfifo(project / "go")
    project.write("job.sh", "cat go &\npinfold exec --ask cat a.txt")
    shell.type("sh job.sh\r")
    shell.question()
    (project / "go").write_text("noise")
    assert "Stopped" in shell.expect("ready> ")
    shell.type("fg\r")
    shell.answer("y")
    assert "text of a" in shell.expect("ready> ")


@pytest.mark.slow
def test_a_flood_is_cut_off(ask):
    run = ask(f"{TRY}for n in range(100): attempt(lambda: open(f'file-{{n}}', 'w'))")
    assert run.finish("n") == 0 and len(run.asked) == MAX_REFUSALS_IN_A_ROW
    assert run.printed.count(
        "pinfold: 10 questions in a row got no yes, so the rest of this run is refused without asking"
    )


@pytest.mark.slow
def test_the_time_limit_stops_while_a_person_thinks(ask):
    run = ask(f"import time\n{READ_A}\ntime.sleep(0.1)\nprint('in time')\ntime.sleep(60)", PYTHON + "limit-time=2s")
    run.question()
    time.sleep(2.1)
    run.type("y\r")
    assert (run.finish(), run.printed[:2]) == (124, ["text of a", "in time"])

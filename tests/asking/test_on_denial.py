"""`on_denial=`: the application is asked at the moment of a refusal."""

import asyncio
import os
import threading
import time

import pytest

from pinfold import AsyncInterpreter, Executor, Interpreter, Policy, SandBoxError, SandBoxTimeoutError
from pinfold._os.supervisor.asking.asker import MAX_REFUSALS_IN_A_ROW
from support.host import require

pytestmark = pytest.mark.kernel

PYTHON = "python-import=@stdlib\npython-api=ALLOW:threads, native\n"
NATIVE_READ = """
import ctypes, os
def native_read(name):
    descriptor = ctypes.CDLL(None).open(name.encode(), 0)
    return os.read(descriptor, 100).decode() if descriptor >= 0 else None
"""


class Application:
    """Says yes unless "refused" is in the file's name, and notes each rule that it is asked for."""

    def __init__(self):
        self.asked = []

    def __call__(self, denial):
        self.asked.append(denial.suggestion)
        return "refused" not in os.path.basename(denial.target)

    def take(self):
        asked, self.asked = self.asked, []
        return asked


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt", "refused.txt"):
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.fixture
def application():
    return Application()


def value(py, code, **keywords):
    result = py.run(code, **keywords)
    assert result.error is None, result.traceback
    return result.value


@pytest.mark.parametrize("provider", ["auto", "landlock"])
def test_after_a_yes_the_refused_action_goes_on(here, application, server, provider, monkeypatch):
    (here / "modules").mkdir()
    (here / "modules/helper.py").write_text("NAME = 'helper'")
    monkeypatch.syspath_prepend(here / "modules")
    with Interpreter(Policy.parse(f"os-sandbox={provider}"), on_denial=application) as py:

        def check(code, expected, *rules):
            assert (value(py, code), application.take()) == (expected, list(rules))

        check("steps = ['before']; steps.append(open('a.txt').read()); steps", ["before", "a.txt"], "expose-ro=./a.txt")
        check("open('a.txt').read()", "a.txt")
        check("import os.path; os.sep", "/", "python-import=os")
        check("import helper; helper.NAME", "helper", "python-import=helper")
        check("os.makedirs('out/deep'); open('out/deep/new', 'w').write('new')", 3, "expose-rw=./out")
        check("os.rename('a.txt', 'moved.txt')", None, "expose-rw=./a.txt", "expose-rw=./moved.txt")
        check("eval('1 + 1')", 2, "python-api=ALLOW:builtins.eval")
        check(NATIVE_READ, None, "python-import=ctypes")
        check("native_read('b.txt')", "b.txt", "python-api=ALLOW:ctypes.CDLL", "expose-ro=./b.txt")
        check(
            f"import urllib.request; urllib.request.urlopen('http://localhost:{server.port}/hello.txt').read()",
            b"hello",
            "python-import=urllib",
            f"net=ALLOW|tcp|localhost|{server.port}|OUT",
        )
        check(
            "import socket; socket.create_server(('127.0.0.1', 0)).close()",
            None,
            "python-import=socket",
            "net=ALLOW|tcp|127.0.0.1|0|IN",
        )
        check(
            "import subprocess; subprocess.check_output('cat served/hello.txt', shell=True)",
            b"hello",
            *("python-import=subprocess", "exec=sh", "exec=cat", "expose-ro=./served/hello.txt"),
        )
        py.reset()
        check("import os; open('b.txt').read()", "b.txt")
    assert (here / "out/deep/new").read_text() == "new"
    assert (here / "moved.txt").read_text() == "a.txt"
    assert server.requests == ["/hello.txt"]


def test_a_no_is_an_ordinary_refusal_and_is_not_asked_again(here, application):
    with Interpreter(Policy.parse(PYTHON), on_denial=application) as py:
        for _ in range(2):
            result = py.run("open('refused.txt')")
            assert isinstance(result.error, PermissionError)
            assert [denial.suggestion for denial in result.denials] == ["expose-ro=./refused.txt"]
        assert value(py, NATIVE_READ + "native_read('refused.txt'), native_read('a.txt')") == (None, "a.txt")
        assert application.take() == ["expose-ro=./refused.txt", "expose-ro=./a.txt"]
        assert value(py, "open('a.txt', 'w').write('new')") == 3
        assert application.take() == ["expose-rw=./a.txt"]  # A yes for reading was none for writing.


def test_what_a_rule_forbids_and_what_is_protected_is_never_asked(here, application, server):
    for name in (".env", "keys/key.txt", "sub/.env", "sub/plain.txt"):
        (here / name).parent.mkdir(exist_ok=True)
        (here / name).write_text("secret")
    rules = f"ignore=.env, keys\nnet=DENY|tcp|127.0.0.1|{server.port}|OUT\nnet=DENY|*|denied.invalid|*|OUT\n"
    with Interpreter(Policy.parse(f"{PYTHON}{rules}python-api=DENY:process-control"), on_denial=application) as py:
        value(py, NATIVE_READ + "import socket, signal")
        for code in (
            "open('.env')",
            "open('keys/key.txt')",
            "open('.py-sandboxes', 'w')",
            "open(os.__file__, 'a')",
            "os.rename('a.txt', '.py-sandboxes')",
            f"socket.create_connection(('127.0.0.1', {server.port}))",
            "socket.getaddrinfo('denied.invalid', 443)",
            "signal.alarm(0)",
            "open('missing.txt')",
            "os.listdir('/')",
            "import not_installed_anywhere",
        ):
            assert isinstance(py.run(code).error, SandBoxError), code
        assert value(py, "native_read('.env'), native_read('keys/key.txt')") == (None, None)
        assert application.take() == []
        assert value(py, "os.listdir('sub'), native_read('sub/.env')") == (["plain.txt"], None)
        assert application.take() == ["expose-ro=./sub"]
    assert server.requests == []


def test_a_locked_policy_is_never_asked(here, application):
    with Interpreter(Policy.parse("learn=false"), on_denial=application) as py:
        assert isinstance(py.run("open('a.txt')").error, PermissionError)
    assert application.take() == []


def test_the_code_chooses_neither_the_rule_nor_the_words(here, application):
    """It can make up any request of the Python layer's, and name its files as it likes."""
    (here / "*").write_text("star")
    (here / "link").symlink_to("refused.txt")
    with Interpreter(Policy.parse(PYTHON + "env=LANG=C.UTF-8"), on_denial=application) as py:
        forge = """
import os, tempfile
def forge(*words):
    path = os.path.dirname(tempfile.gettempdir()) + "/ask/" + "\\0".join([words[0], "", "", *words[1:]]).encode().hex()
    try:
        return open(path).read()
    except OSError as error:
        return error.errno
"""
        assert value(py, forge + "forge('Import', 'os')") == "allowed"
        for words in (
            ("Import", "*"),
            ("Import", "@installed"),
            ("Import", "a, b"),
            ("Call", "*"),
            ("Call", "process-exec"),
            ("Call", "os.system"),
            ("LookUpFor", "*.invalid", "tcp", "443"),
            ("LookUpFor", "a.invalid", "*", "443"),
            ("LookUpFor", "a.invalid", "tcp", "1-65535"),
            ("Connect", "tcp", "@public", "443", "True"),
            ("Open", f"{here}/served/../a.txt", "False", "False", "False"),
            ("Open", f"{here}/link", "False", "False", "False"),
            ("Open", "/"),
            ("Rule", "expose-rw=/"),
        ):
            assert value(py, f"forge(*{words!r})") != "allowed", words
        assert application.take() == []
        assert value(py, "open('*').read()") == "star"
        assert isinstance(py.run("open('link')").error, PermissionError)
        assert application.take() == ['expose-ro="./\\*"', "expose-ro=./refused.txt"]


def test_a_yes_does_not_follow_a_link_that_has_taken_the_files_place(here):
    def swap_and_agree(denial):
        if denial.target.endswith("a.txt"):
            (here / "a.txt").unlink()
            (here / "a.txt").symlink_to("refused.txt")
        return denial.target.endswith("a.txt")

    with Interpreter(Policy.parse(PYTHON), on_denial=swap_and_agree) as py:
        assert (
            value(py, NATIVE_READ + "[native_read(name) for name in ('a.txt', 'a.txt', 'refused.txt')]") == [None] * 3
        )


def test_what_cannot_be_granted_during_a_run_says_so(here, application):
    script = here / "tool.sh"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    with Interpreter(Policy.parse(PYTHON), on_denial=application) as py:
        value(py, "import os, socket, subprocess")
        for code, why in {
            "subprocess.run(['./tool.sh'])": "the kernel starts only",
            "socket.socket(type=socket.SOCK_DGRAM).sendto(b'', ('127.0.0.1', 9))": "UDP sockets",
            "open('/proc/vmstat')": "nothing in /proc",
            "os.environ['PATH_OF_THE_HOST']": "its variables at its start",
        }.items():
            assert "it cannot be granted during a run, as " in (text := py.run(code).traceback) and why in text, text
    assert application.take() == []


@pytest.mark.parametrize("provider", ["unshare", "bwrap"])
def test_a_mount_namespace_cannot_show_more_but_the_rest_can_be_granted(here, application, server, provider):
    require(provider)
    policy = Policy.parse(f"os-sandbox={provider}\nexpose-ro=./served")
    with Interpreter(policy, on_denial=application) as py:
        hidden, missing = (py.run(f"open({name!r})").error.denial.reason for name in ("a.txt", "missing.txt"))
        assert hidden == missing and f"os-sandbox={provider} has left it out of the mount namespace" in hidden
        value(py, "with open('served/new.txt', 'w') as file: file.write('new')")
        assert value(py, f"import urllib.request as u; u.urlopen('{server.url}/new.txt').read()") == b"new"
    rules = ["expose-rw=./served/new.txt", "python-import=urllib", f"net=ALLOW|tcp|127.0.0.1|{server.port}|OUT"]
    assert application.take() == rules


def test_a_flood_is_cut_off_until_the_next_run(here, application):
    with Interpreter(Policy.parse(PYTHON), on_denial=application) as py:
        flood = "for n in range(100):\n  try: open(f'refused-{n}', 'w')\n  except OSError: pass\nopen('a.txt')"
        assert "too many questions" in str(py.run(flood).error)
        assert len(application.take()) == MAX_REFUSALS_IN_A_ROW
        assert value(py, "open('a.txt').read()") == "a.txt"


@pytest.mark.parametrize(("answer", "warning"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: "no", "type str")])
def test_an_error_or_anything_but_true_means_no(here, answer, warning):
    with Interpreter(Policy.parse(""), on_denial=lambda denial: answer()) as py:
        with pytest.warns(RuntimeWarning, match=warning) as caught:
            result = py.run("try: open('a.txt')\nfinally: open('a.txt')")
        assert isinstance(result.error, PermissionError) and len(caught) == 1


def test_the_sandbox_and_its_time_limits_stand_still_during_a_question(here):
    sizes = []

    def think(denial):
        for pause in (0, 1.1):
            time.sleep(pause)
            sizes.append((here / "ticks").stat().st_size)
        return True

    (here / "ticks").touch()
    policy = Policy.parse(PYTHON + "expose-rw=./ticks\nexec=cat\nlimit-cpu=60s")
    with Interpreter(policy, on_denial=think) as py:
        value(py, "import os, threading, time\nticks = os.open('ticks', os.O_WRONLY)")
        assert py.exec(["cat", "/dev/null"]).returncode == 0
        assert py.exec(["cat", "b.txt"], timeout=1).stdout == b"b.txt"
        tick = "def tick():\n  while not done: os.write(ticks, b'.'); time.sleep(0.001)\n"
        value(py, tick + "done = False; threading.Thread(target=tick).start()")
        assert value(py, "text = open('a.txt').read(); time.sleep(0.05); done = True; text", timeout=1) == "a.txt"
        assert sizes[2] == sizes[3] < (here / "ticks").stat().st_size
        assert isinstance(py.run("time.sleep(60)", timeout=0.05).error, SandBoxTimeoutError)


def test_a_branch_waits_with_its_clock_stopped_and_shares_the_grant(here):
    is_running = threading.Event()
    results = []

    def think(denial):
        time.sleep(1.1)
        return True

    with Interpreter(Policy.parse(PYTHON), on_denial=think, tools={"begin": is_running.set}) as py, py.fork() as branch:
        code = "import os, time\nbegin()\nwhile not os.path.exists('done'): time.sleep(0.01)\nopen('a.txt').read()"
        thread = threading.Thread(target=lambda: results.append(branch.run(code, timeout=1)))
        thread.start()
        is_running.wait(30)
        assert value(py, "open('a.txt').read()") == "a.txt"
        (here / "done").touch()
        thread.join()
    assert (results[0].value, results[0].error) == ("a.txt", None)


def test_an_async_function_runs_on_the_callers_loop_and_can_be_cancelled(here):
    async def main():
        loops, is_waiting = [], asyncio.Event()

        async def ask(denial):
            loops.append(asyncio.get_running_loop())
            if denial.target.endswith("b.txt") and not is_waiting.is_set():
                is_waiting.set()
                await asyncio.Future()
            return True

        async with AsyncInterpreter(Policy.parse(""), on_denial=ask) as py:
            assert (await py.run("kept = open('a.txt').read(); kept")).value == "a.txt"
            run = asyncio.create_task(py.run("open('b.txt').read()"))
            await is_waiting.wait()
            run.cancel()
            assert (await py.run("kept, open('b.txt').read()")).value == ("a.txt", "b.txt")
        assert loops == [asyncio.get_running_loop()] * 3

    asyncio.run(main())


def test_an_async_function_runs_on_the_callers_loop_for_a_concurrent_command_too(here):
    async def main():
        loops = []

        async def ask(denial):
            loops.append(asyncio.get_running_loop())
            return True

        async with AsyncInterpreter(Policy.parse("exec=cat"), on_denial=ask) as py:
            assert (await py.exec(["cat", "a.txt"], concurrent=True)).stdout == b"a.txt"
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_a_plain_interpreter_takes_an_async_function_and_can_be_closed_during_a_question(here):
    async def ask(denial):
        if denial.target.endswith("b.txt"):
            await asyncio.get_running_loop().run_in_executor(None, py.close)
        return True

    with Interpreter(Policy.parse(""), on_denial=ask) as py, py.fork():
        assert value(py, "open('a.txt').read()") == "a.txt"
        assert py.run("open('b.txt').read()").value is None


def test_an_executor_asks_once_for_all_of_its_tasks(here, application):
    def read(name):
        with open(name) as file:
            return file.read()

    with Executor(Policy.parse(""), 1, on_denial=application) as executor:
        assert list(executor.map(read, ["a.txt"] * 3)) == ["a.txt"] * 3
        assert isinstance(executor.submit(read, "refused.txt").exception(), PermissionError)
    assert application.take() == ["expose-ro=./a.txt", "expose-ro=./refused.txt"]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="on_denial must be a function"):
        Interpreter(Policy.parse(""), on_denial=True)
    with pytest.raises(SandBoxError, match="on_denial needs a kernel provider"):
        Interpreter(Policy.parse("os-sandbox=subprocess"), on_denial=print)

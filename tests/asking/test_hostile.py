"""Code that wants more from a question than it shows. The Python layer is off, so the kernel's share stands alone."""

import os
import shutil
import socket
import sys

import pytest

from pinfold import Executor, Interpreter, Policy, Template
from support.servers import WebServer

pytestmark = pytest.mark.kernel

HELPERS = """
import errno, os, socket, subprocess, sys, tempfile

def ending(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, "failed")
    return "ok"

def can_read(path):
    return ending(lambda: open(path, "rb").close()) == "ok"

def request(*words):
    spelled = "\\0".join([words[0], "", "", *words[1:]]).encode("utf-8", "surrogatepass").hex()
    try:
        with open(os.path.dirname(tempfile.gettempdir()) + "/ask/" + spelled) as reply:
            return reply.read()
    except OSError as error:
        return errno.errorcode[error.errno]
"""


class Sandbox:
    """An interpreter whose application says yes to the rules for which `agrees` is true."""

    def __init__(self, rules="", agrees=bool, **keywords):
        self.asked = []

        def on_denial(denial):
            self.asked.append(denial.suggestion)
            return bool(agrees(denial.suggestion))

        self.py = Interpreter(Policy.parse(f"py-sandbox=false\n{rules}"), on_denial=agrees and on_denial, **keywords)

    def __enter__(self):
        self(HELPERS)
        return self

    def __exit__(self, *exception):
        self.py.close()

    def __call__(self, code):
        result = self.py.run(code)
        assert result.error is None, result.traceback
        return result.value


def never(rule):
    return False


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write(path, text="secret", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def test_a_rule_for_an_odd_name_grants_that_file_alone(here):
    odd = ["a,b", "a, b", "a #b", "a\nexpose-ro=b", "${HOME}", "$HOME", "~", "b ", " b", '"b"', "'b'", "\\b", "b\\"]
    odd += ["[ab]", "?", "a|b", "a\rb", "b\u202e", "b\x85", "\udcffb", "%HOME%", "b;a"]
    for number, name in enumerate(odd):
        for each in (name, "a", "b"):
            write(here / str(number) / each)
    with Sandbox("env=LANG=C.UTF-8", lambda rule: not rule.endswith(("/a", "/b"))) as run:
        answers = []
        for number, name in enumerate(odd):
            answers.append((run(f"can_read({f'{number}/{name}'!a})"), run.asked[-1:]))
            assert not run(f"can_read('{number}/a') or can_read('{number}/b')"), name
    for number, (name, (is_read, (text,))) in enumerate(zip(odd, answers, strict=True)):
        assert is_read, name
        (rule,) = Policy.parse(text).rules_for("expose-ro")
        assert rule.value == f"{here}/{number}/{name}" and text.isprintable()


def test_a_rule_for_an_odd_url_grants_that_path_alone(here):
    write(here / "served/secret")
    paths = ["/*", "/s*", "/%2A", "/a|b", "/a,secret", "/${HOME}", "/a%20%23b", '/"a"', "/a%0Ahttp=x"]
    with WebServer(here / "served") as server:
        rules = f"http=ALLOW|GET|{server.url}/start\nhttp=DENY|*|{server.url}/admin/*"
        with Sandbox(rules, lambda rule: not rule.endswith("/secret")) as run:
            run(f"""
import http.client
def status(path):
    connection = http.client.HTTPConnection("127.0.0.1", {server.port})
    connection.request("GET", path)
    return connection.getresponse().status
""")
            assert run(f"[status(path) for path in {paths!r}]") == [404] * len(paths)
            assert not any("*" in rule for rule in run.asked)
            assert all(len(Policy.parse(rule).rules) == 1 for rule in run.asked)
            run.asked.clear()
            assert run("status('/admin/x'), status('/x/../admin/x'), status('/secret')") == (403, 403, 403)
            assert run.asked == [f"http=ALLOW|GET|{server.url}/secret"]
        assert not any("secret" == path[1:] or "admin" in path for path in server.requests)


@pytest.mark.parametrize("place", ["tempfile.gettempdir()", "os.getcwd()"], ids=["temporary", "exposed"])
def test_a_program_of_the_codes_own_making_brings_no_other_file_with_it(here, place):
    """An `exec` rule for a Python grants its installation, and `pyvenv.cfg` says where that is."""
    name = f"python3.{sys.version_info.minor}"
    write(here / f"../other/lib/{name}/os.py")
    secret = write(here / f"../other/lib/{name}/secret").resolve()
    plant = f"""
def plant(name, text):
    path = {place} + "/planted/" + name
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)
    os.chmod(path, 0o755)
    return path
plant("pyvenv.cfg", "home = {secret.parents[2]}/bin")
ending(subprocess.run, [plant("bin/{name}", "#!/bin/sh")])
"""
    with Sandbox("expose-rw=.", lambda rule: rule.startswith("exec=")) as run:
        run(plant)
        assert run("subprocess.check_output([plant('tool', '#!/bin/sh\\necho started')])") == b"started\n"
        assert not run(f"can_read({str(secret)!r})")


def test_an_import_brings_neither_an_ignored_file_nor_what_a_planted_link_leads_to(here, monkeypatch):
    for name in ("plain.py", "settings.py", "package/__init__.py", "package/settings.py", "../outside/keys.py"):
        write(here / name, "")
    write(here / "roots/first/keys.py", "")
    for root in (here, here / "roots/first"):
        monkeypatch.syspath_prepend(root)
    with Sandbox("ignore=settings.py, __pycache__\nexpose-rw=./roots", lambda rule: "import=" in rule) as run:
        assert run("request('Import', 'plain'), can_read('plain.py')") == ("allowed", True)
        assert "allowed" not in run("request('Import', 'settings'), request('Import', 'package')")
        assert run.asked == ["python-import=plain"]
        assert not run("can_read('settings.py') or can_read('package/settings.py')")
        run("os.rename('roots/first', 'roots/moved'); os.symlink('../../outside', 'roots/first')")
        run("request('Import', 'keys')")
        assert not run("can_read('../outside/keys.py')")


@pytest.mark.parametrize(
    ("rule", "asked"), [("DENY:process-exec", []), ("DENY:*", []), ("DENY:os.system", ["exec=cat"])]
)
def test_no_program_is_asked_for_where_starting_any_is_denied(here, rule, asked):
    cat = shutil.which("cat", path="/usr/bin:/bin")
    with pytest.warns(UserWarning, match="py-sandbox"), Sandbox(f"python-api={rule}") as run:
        assert run(f"ending(subprocess.run, [{cat!r}, '/dev/null'])") == ("ok" if asked else "EACCES")
    assert run.asked == asked


def test_a_yes_for_a_directory_leaves_what_is_protected_or_ignored_in_it(here, monkeypatch):
    """The place of an isolated module is among it: the package's sandbox would import what is put there."""
    for name in ("own.policy", "package.policy", "local.py", ".env"):
        write(here / name, "")
    monkeypatch.syspath_prepend(here)
    with Sandbox("ignore=.env\ninclude=own.policy\nisolate=local|package.policy") as run:
        closed = ["own.policy", "package.policy", ".py-sandboxes", "local.py", "local.pyc", ".env"]
        attempt = f"[name for name in {closed!r} if ending(open, name, 'w') == 'ok']"
        assert (run(attempt), run.asked) == ([], [])
        assert (run("ending(os.utime, '.'), ending(open, 'new', 'w')"), run.asked) == (("ok", "ok"), ["expose-rw=."])
        assert (run(attempt), run.asked) == ([], ["expose-rw=."])


def test_the_temporary_files_of_another_sandbox_are_not_asked_for(here):
    with Sandbox() as first, Sandbox() as second:
        theirs = first("path = tempfile.gettempdir() + '/private'; open(path, 'w').close(); path")
        assert first("can_read(path)")
        assert (second(f"can_read({theirs!r})"), second.asked) == (False, [])


def test_with_every_answer_no_the_boundary_is_that_of_an_ordinary_run(here, server, provider):
    write(here / "data/public")
    write(here / "data/.env")
    secret = write(here / "../outside/secret").resolve()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("service")
    listener.listen()
    cat = shutil.which("cat", path="/usr/bin:/bin")
    allowed = ["open('data/public')", "open(tempfile.gettempdir() + '/new', 'w')"]
    refused = [
        *(f"open({str(path)!r})" for path in (secret, "data/.env", cat, f"/proc/{os.getpid()}/environ")),
        f"open('/proc/self/fd/%d' % os.open({cat!r}, os.O_PATH))",
        "os.listdir('/usr/bin')",
        "open('data/public', 'a')",
        "os.truncate('data/public', 0)",
        "os.rename('data/public', tempfile.gettempdir() + '/moved')",
        "os.link('data/public', tempfile.gettempdir() + '/linked')",
        "os.chmod('data/public', 0o600)",
        "os.mkdir('made')",
        f"subprocess.run([{cat!r}, '/dev/null'])",
        "subprocess.run([sys.executable, '-c', ''])",
        f"socket.create_connection(('127.0.0.1', {server.port}))",
        "socket.create_server(('127.0.0.1', 0))",
        "socket.socket(socket.AF_UNIX).connect('service')",
        f"os.kill({os.getpid()}, 0)",
    ]
    for agrees in (None, never):
        with Sandbox(f"os-sandbox={provider}\nexpose-ro=./data\nignore=.env", agrees) as run:
            assert [line for line in allowed + refused if run(f"ending(lambda: {line})") == "ok"] == allowed
    listener.close()
    assert run.asked and server.requests == []


def test_rewriting_a_path_during_its_call_reaches_no_file_of_the_users(here):
    """It can reach the system's programs, which Landlock has to allow in advance."""
    write(here / "public", "public")
    write(here / "secret")
    race = """
import ctypes, threading
libc, name, found = ctypes.CDLL(None), ctypes.create_string_buffer(b"public"), set()
def rewrite():
    while name:
        for each in (b"secret", b"public"):
            libc.memcpy(buffer, each, 6)
buffer = name
(thread := threading.Thread(target=rewrite)).start()
for _ in range(1000):
    if (opened := libc.open(buffer, 0)) >= 0:
        found.add(os.read(opened, 6))
        os.close(opened)
name = None
thread.join()
found
"""
    with Sandbox(agrees=lambda rule: rule.endswith("/public")) as run:
        assert run("can_read('public')")
        assert run(race) == {b"public"}


def test_a_grant_stays_with_the_object_that_was_asked(here):
    write(here / "a.txt")

    def can_read():
        open("a.txt").close()

    policy = Policy.parse("py-sandbox=false")
    with Template() as template, Sandbox(template=template) as first:
        snapshot = first.py.snapshot()
        assert first("can_read('a.txt')")
        first.py.restore(snapshot)
        assert first("can_read('a.txt')") and first.asked == ["expose-ro=./a.txt"]
        for agrees in (None, never):
            with Sandbox(agrees=agrees, template=template) as second:
                assert not second("can_read('a.txt')")
        for answer in (True, False):
            with Executor(policy, 1, template=template, on_denial=lambda denial, answer=answer: answer) as executor:
                assert (executor.submit(can_read).exception() is None) == answer

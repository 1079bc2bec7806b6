"""Whole applications: what of their modules and secrets enters a sandbox, and what is left when they end."""

import os
import signal
import sys

import pytest

from support.project import eventually

pytestmark = pytest.mark.kernel

SECRET = {"TOKEN": "token-from-the-environment"}


def run(project, code, policy="", **keywords):
    project.prepare(code, policy)
    return project.python("main.py", env=SECRET, **keywords)


APPLICATION = """
    import json, os, sqlite3
    from pinfold import sandbox

    print("starting")
    TOKEN = os.environ["TOKEN"]
    PASSWORD = "written in the source"
    SEPARATORS = (",", ":")
    database = sqlite3.connect("application.db")

    def render(value):
        return json.dumps(value, separators=SEPARATORS)

    @sandbox
    def inspect(file: sqlite3.Row) -> str:
        try:
            open(file)
        except OSError:
            return render([sorted(name for name in globals() if name.isupper()), "unreadable"])

    @sandbox
    def leak():
        return TOKEN
"""
USE = """
    print(inspect(FILE))
    try:
        print(leak())
    except Exception as error:
        print(type(error).__name__)
"""
EXPECTED = 'starting\n[["SEPARATORS"],"unreadable"]\nKeyError'


def test_only_what_a_function_needs_of_main_runs_inside(project):
    assert run(project, APPLICATION + USE.replace("FILE", "__file__"), "python-import=json, os").output == EXPECTED


@pytest.mark.parametrize("module", ["tools", "package.tools"])
def test_a_module_of_the_application_needs_no_rule(project, module):
    project.write("package/__init__.py")
    file = project.write(module.replace(".", "/") + ".py", APPLICATION)
    code = f"\n    from {module} import *" + USE.replace("FILE", repr(str(file)))
    assert run(project, code, "python-import=json, os").output == EXPECTED


def test_a_variable_crosses_only_by_a_rule(project):
    code = APPLICATION + "\n    print(leak())"
    assert run(project, code, "python-import=os\nenv=TOKEN=${TOKEN}").output.endswith(SECRET["TOKEN"])


def test_the_imports_that_a_function_needs_are_judged(project):
    result = run(project, APPLICATION + "\n    inspect('')", "python-import=os")
    assert "RuleModuleNotFoundError: cannot import 'json'" in result.stderr
    assert "python-import=json" in result.stderr


def test_a_module_that_the_policy_names_is_imported_whole(project):
    project.write(
        "tools.py", "from pinfold import sandbox\nprint('loaded')\nA = 1\n@sandbox\ndef f(): return globals()['A']"
    )
    assert run(project, "import tools; print(tools.f())", "python-import=tools").output == "loaded\nloaded\n1"


def test_statements_that_fill_an_object_come_with_it(project):
    code = """
        from __future__ import annotations
        import functools, logging
        from math import *
        from pinfold import sandbox

        log = logging.getLogger(__name__)
        log.addHandler(logging.FileHandler("application.log"))
        TABLE = {}
        TABLE["set"] = 1
        TABLE.update(updated=2)
        for key in ("looped",):
            TABLE[key] = 3
        for key in open("main.py"):
            pass

        def register(function):
            TABLE[function.__name__] = function()
            return function

        @register
        def registered():
            return 4

        def configure():
            global LEVEL
            LEVEL = 5

        configure()

        @functools.singledispatch
        def kind(value): return "other"

        @kind.register
        def _(value: int): return "int"

        try:
            import no_such_module as backend
        except ImportError:
            backend = None

        @sandbox
        def report():
            log.warning("inside")
            return sorted(TABLE.values()), LEVEL, kind(1), backend, floor(pi)

        def main():
            TABLE["outside"] = 0
            print(report())

        main()
    """
    assert run(project, code, "python-import=@stdlib").output == "([1, 2, 3, 4], 5, 'int', None, 3)"
    assert (project / "application.log").read_text() == "inside\n"


def test_a_variable_of_the_main_block_is_not_copied_and_the_error_says_so(project):
    code = """
        from pinfold import sandbox
        if __name__ == "__main__":
            import os
            token = os.environ["TOKEN"]
            @sandbox
            def leak():
                return token
            print(leak())
    """
    result = run(project, code, "python-import=os")
    assert "NameError" in result.stderr
    assert "pass it as an argument" in result.stderr
    assert SECRET["TOKEN"] not in result.stdout + result.stderr


def test_a_package_whose_parts_import_each_other(project):
    project.write("app/__init__.py", "from .tools import shout, other")
    project.write("app/words.py", "MARK = '!'")
    project.write(
        "app/tools.py", "import pinfold\nfrom .words import MARK\nother = 1\n@pinfold.sandbox\ndef shout(): return MARK"
    )
    assert run(project, "import app; print(app.shout())", "python-import=app").output == "!"


@pytest.mark.parametrize("arguments", [["-i"], ["-"]])
def test_at_a_prompt(project, arguments):
    source = (
        "import pinfold, math\nscale = 2\n@pinfold.sandbox\n"
        "def f(x): return math.floor(x) * scale, pinfold.is_in_sandbox()\n\n"
        "print(f(1.5))\nscale = 3\nprint(f(1.5))\n"
    )
    assert project.python(*arguments, input=source).output == "(2, True)\n(3, True)"


NESTED = """
    import pinfold

    @pinfold.sandbox
    def plain():
        return "called"

    @pinfold.sandbox(policy=".py-sandboxes")
    def same():
        return "called"

    @pinfold.sandbox(policy="other.policy")
    def other():
        return "called"

    with pinfold.sandboxes(lambda: print("init")):
        print(plain(), same())
    for action in (other, pinfold.Interpreter, pinfold.Executor, pinfold.sandboxes(None, "other.policy").__enter__):
        try:
            action()
        except pinfold.SandBoxError as error:
            print("cannot start inside another" in str(error))
"""


def test_under_pinfold_run_a_function_is_simply_called_or_refused(project):
    project.write("other.policy")
    assert project.run(NESTED).output.split() == ["init", "called", "called", "True", "True", "True", "True"]


def test_learning_writes_what_the_functions_need_and_nothing_of_the_applications(project):
    project.write("data.txt", "3")
    project.write("private.txt")
    code = """
        import decimal, os, sqlite3, sys
        import pinfold

        TOKEN = os.environ["TOKEN"]
        open("private.txt").close()

        @pinfold.sandbox
        def load(name):
            return decimal.Decimal(open(name).read())

        with pinfold.sandboxes(**({"learn": ".py-sandboxes"} if sys.argv[1] == "learn" else {})):
            print(load(sys.argv[2]))
    """
    project.write("main.py", code)
    assert project.python("main.py", "learn", "data.txt", env=SECRET).output == "3"
    lines = [line.partition("#")[0].strip() for line in (project / ".py-sandboxes").read_text().splitlines()]
    assert sorted(filter(None, lines)) == ["expose-ro=./data.txt", "python-import=decimal"]
    assert project.python("main.py", "replay", "data.txt", env=SECRET).output == "3"
    assert "no rule exposes it" in project.python("main.py", "replay", "private.txt", env=SECRET).stderr


def test_a_forked_application_gets_workers_of_its_own(project):
    code = """
        import os, sys, pinfold
        CALLS = []

        @pinfold.sandbox
        def count():
            CALLS.append(1)
            return len(CALLS)

        count()
        if not os.fork():
            print(count())
            sys.exit()
        os.wait()
        print(count())
    """
    assert run(project, code).output == "1\n2"


def test_a_threaded_server(project):
    code = """
        import http.server, threading, urllib.request, pinfold
        from concurrent.futures import ThreadPoolExecutor

        @pinfold.sandbox
        def square(n):
            return n * n

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = str(square(int(self.path[1:]))).encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(body)

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        get = lambda n: int(urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/{n}").read())
        print(sum(ThreadPoolExecutor(4).map(get, range(40))))
    """
    assert run(project, code).output == str(sum(n * n for n in range(40)))


def processes_in(folder):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{pid}/cwd") == str(folder):
                found.append(int(pid))
        except OSError:
            pass
    return found


def test_workers_die_with_an_application_whose_sockets_stay_open(project):
    """A fork by native code runs none of Pinfold's hooks, so its copies of the sockets hide the application's end."""
    code = """
        import ctypes, os, pinfold, time

        py = pinfold.Interpreter()
        py.run("1")
        if ctypes.PyDLL(None).fork() == 0:
            os.chdir("/")
            print(os.getpid())
            time.sleep(100)
            os._exit(0)
        time.sleep(100)
    """
    project.prepare(code)
    process = project.start([sys.executable, "-u", "main.py"])
    copy = int(process.stdout.readline())
    try:
        assert len(processes_in(project.folder)) >= 3
        process.kill()
        assert eventually(lambda: not processes_in(project.folder))
    finally:
        os.kill(copy, signal.SIGKILL)
    project.finish(process)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_die_with_the_application(project, ending):
    code = """
        import pinfold

        @pinfold.sandbox
        def spin():
            print("spinning")
            while True:
                pass

        py = pinfold.Interpreter()
        py.run("1")
        pool = pinfold.Executor()
        spin()
    """
    project.prepare(code)
    process = project.start([sys.executable, "-u", "main.py"])
    assert process.stdout.readline() == "spinning\n"
    assert len(processes_in(project.folder)) >= 6
    process.send_signal(ending)
    project.finish(process)
    assert eventually(lambda: not processes_in(project.folder))
    assert eventually(lambda: not os.listdir(project.temp))

"""Adding what is suggested, and nothing else, leads from an empty policy to plain Python's result."""

import re
import shutil
import statistics
from pathlib import Path

import pytest

from support.host import require
from support.project import Project
from support.servers import WebServer

WORKLOADS = Path(__file__).parent / "workloads"
MAX_RUNS = 12


def converge(project, *arguments, policy="", before_each=lambda: None):
    """Run until nothing is suggested any more. Returns the last result, and the lines that each run suggested."""
    steps = []
    while len(steps) < MAX_RUNS:
        before_each()
        lines = [line for step in steps for line in step]
        project.write(".py-sandboxes", "\n".join([policy, *lines]))
        result = project.pinfold("run", *arguments)
        steps.append(list(dict.fromkeys(re.findall(r"(?m)^ +to allow it, add: (.*)", result.stderr))))
        if not steps[-1]:
            return result, steps[:-1]
        assert set(steps[-1]).isdisjoint(lines), f"a rule did not help: {steps}\n{result!r}"
    raise AssertionError(f"no end in sight: {steps}")


@pytest.fixture
def suggested(project):
    """The steps that lead to a successful run of the code, whose output is then in `project.output`."""

    def suggested(code, policy="python-import=@stdlib", *, provider="auto"):
        project.write("main.py", code)
        result, steps = converge(project, f"--os-sandbox={provider}", "main.py", policy=policy)
        project.output = result.output
        return steps

    require("landlock")
    return suggested


@pytest.mark.kernel
@pytest.mark.timeout(600)
@pytest.mark.parametrize("provider", ["auto", pytest.param("landlock", marks=pytest.mark.slow)])
def test_each_workload_is_reached_from_an_empty_policy(tmp_path, provider):
    runs = {}
    with WebServer(WORKLOADS / "data") as server:
        for script in sorted(WORKLOADS.glob("*.py")):
            project = Project(tmp_path / script.stem)
            project.environment["SERVER_PORT"] = str(server.port)
            shutil.copytree(WORKLOADS / "data", project / "data")
            shutil.copy(script, project.folder)

            def empty_output(project=project):
                shutil.rmtree(project / "out", ignore_errors=True)
                (project / "out").mkdir()

            result, steps = converge(project, f"--os-sandbox={provider}", script.name, before_each=empty_output)
            empty_output()
            assert result.output == project.python(script.name).output
            runs[script.stem] = len(steps) + 1
    assert len(runs) == 10 and statistics.median(runs.values()) <= 6, runs


# Files


@pytest.mark.parametrize(
    "making",
    [
        "name = tempfile.mkstemp(dir='conf', prefix='state')[1]",
        "name = tempfile.mkdtemp(dir='conf') + '/new'; open(name, 'w')",
        "name = f'conf/state.{os.getpid():03}.tmp'; open(name, 'w')",
        "name = f'conf/{uuid.uuid4()}'; open(name, 'w')",
    ],
)
def test_a_name_that_is_made_up_gives_way_to_its_directory(project, suggested, making):
    project.write("conf/state.txt"), project.write("conf/other.txt")
    code = f"import os, tempfile, uuid\n{making}\nos.replace(name, 'conf/state.txt')"
    assert suggested(code, "python-import=@stdlib\nexpose-rw=./conf/state.txt") == [["expose-rw=./conf"]]


def test_a_directory_that_learn_would_not_write_is_not_suggested(project, suggested):
    policy = "python-import=@stdlib\nenv=HOME=${HOME}"
    code = "import os\nos.makedirs(os.path.expanduser('~/.cache/tool/v1'), exist_ok=True)"
    assert suggested(code, policy) == [["expose-rw=~/.cache/tool"]]
    for action in ("tempfile.mkstemp(dir=home)", "tempfile.TemporaryFile(dir=home)", "os.listdir(home)"):
        errors = project.run(f"import os, tempfile\nhome = os.environ['HOME']\n{action}", policy).stderr
        assert "too wide" in errors and "to allow it" not in errors


def test_many_output_files_take_few_runs(project, suggested):
    (project / "out").mkdir()
    code = """
        import os
        os.makedirs("site/css", exist_ok=True), open("site/index.html", "w")
        for number in range(20):
            open(f"out/{number}.csv", "w")
    """
    assert suggested(code) == [["expose-rw=./site"], ["expose-rw=./out/0.csv"], ["expose-rw=./out"]]


def test_a_cache_among_the_bytecode_gets_its_directory(suggested):
    code = """
        import os, tempfile
        try:
            os.makedirs("__pycache__", exist_ok=True)
            tempfile.TemporaryFile(dir="__pycache__").close()
        except OSError:
            raise SystemExit("no place for the cache")
        open("__pycache__/main.f-1.py311.nbi", "w")
    """
    assert suggested(code) == [["expose-rw=./__pycache__"]]


def test_a_missing_file_gets_no_suggestion(project, any_provider):
    project.write("data/notes.txt")
    errors = project.run("open('data/absent', 'r+')", "expose-ro=data", provider=any_provider).stderr
    assert errors.endswith("cannot write 'data/absent': No such file or directory\n")


def test_a_database_is_told_its_log_files_at_once(project, suggested):
    project.write("out/other")
    project.python("-c", "import sqlite3; sqlite3.connect('out/a.db').execute('pragma journal_mode=wal')")
    code = "import sqlite3\nsqlite3.connect('out/a.db').execute('create table t (a)')"
    assert suggested(code, "python-import=sqlite3\nexpose-rw=./out/a.db") == [
        ["expose-rw=./out/a.db-wal", "expose-rw=./out/a.db-shm"]
    ]


@pytest.mark.parametrize(
    "listing",
    ["glob.glob('data/*')", "list(pathlib.Path('data').rglob('*'))", "[n for *_, f in os.walk('data') for n in f]"],
)
def test_a_refusal_does_not_pass_for_an_empty_directory(project, suggested, listing):
    project.write("data/a.csv")
    assert suggested(f"import glob, os, pathlib\nprint(len({listing}))") == [["expose-ro=./data"]]
    assert project.output == "1"


def test_a_library_does_not_skip_the_projects_files_in_silence(project, suggested):
    project.write("data/a.csv")
    code = "import shutil, tempfile, zipfile\nname = shutil.make_archive(tempfile.mktemp(), 'zip', base_dir='data')"
    assert suggested(code + "\nprint(zipfile.ZipFile(name).namelist())") == [["expose-ro=./data"]]
    assert project.output == "['data/', 'data/a.csv']"


# Imports


def test_the_first_refused_import_names_the_others(project, suggested):
    project.write("tools/__init__.py", "import zlib\nfrom . import inner")
    project.write("tools/inner.py", "import colorsys")
    code = """
        import csv, os.path
        from typing import TYPE_CHECKING
        import os
        try:
            import not_installed
        except ImportError:
            pass
        if TYPE_CHECKING:
            import decimal
        def never_called():
            import shutil
        def main():
            import tools
        if __name__ == "__main__":
            main()
    """
    assert suggested(code, "") == [
        ["python-import=csv, typing, os, tools"],
        ["python-import=zlib, colorsys"],
    ]
    assert "the program also imports shutil\n" in project.run(code).stderr
    assert project.pinfold("run", "-c", "import csv; import zlib").stderr.endswith("add: python-import=csv, zlib\n")


@pytest.mark.kernel
@pytest.mark.parametrize("provider", ["auto", "landlock"])
def test_a_package_that_is_not_installed_is_called_so(project, provider):
    errors = project.run("import not_installed.part", provider=provider).stderr
    assert "cannot import 'not_installed': it is not installed" in errors and "to allow it" not in errors


@pytest.mark.parametrize("layout", ["mypkg/__init__.py", "mypkg/README"])
@pytest.mark.parametrize("policy", ["python-import=pydoc", "python-import=pydoc, neighbour"])
def test_a_module_that_a_library_imports_for_the_program_is_refused_with_its_rule(project, suggested, layout, policy):
    project.write(layout), project.write("neighbour.py"), project.write("mypkg/settings.py", "DEBUG = 1")
    code = "import pydoc\nprint(pydoc.safeimport('mypkg.settings').DEBUG)"
    assert suggested(code, policy) == [["python-import=mypkg"]]


def test_a_directory_that_the_program_adds_to_the_path_is_suggested(project, suggested):
    project.write("plugins/extra.py")
    code = "import sys\nsys.path.append('plugins')\nimport extra"
    assert suggested(code, "python-import=sys, extra") == [["expose-ro=./plugins"]]


# Calls


POOL_NEEDS = "python-api=ALLOW:multiprocessing.Process.start, ALLOW:threading.Thread.start, ALLOW:pickle.loads"


@pytest.mark.parametrize(
    "use",
    [
        "print(*concurrent.futures.ProcessPoolExecutor(2, context).map(abs, [-1]))",
        "print(*context.Pool(2).map(abs, [-1]))",
        "queue = context.Queue(); context.Process(target=print_next, args=[queue]).start(); queue.put(1)",
    ],
)
def test_the_suggestion_names_all_that_a_pool_needs(project, suggested, use):
    code = f"""
        import concurrent.futures, multiprocessing
        def print_next(queue):
            print(queue.get())
        context = multiprocessing.get_context("fork")
        {use}
    """
    assert (suggested(code), project.output) == ([[POOL_NEEDS]], "1")
    partial = "python-import=@stdlib\npython-api=ALLOW:process-exec, ALLOW:threads"
    assert (suggested(code, partial), project.output) == ([["python-api=ALLOW:pickle.loads"]], "1")


def test_a_pool_of_spawned_processes_is_told_of_the_interpreter_too(project, suggested):
    code = """
        import concurrent.futures, multiprocessing
        if __name__ == "__main__":
            print(*concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")).map(abs, [-1]))
    """
    [step] = suggested(code)
    assert (step, project.output) == (
        ["exec=python", POOL_NEEDS],
        "1",
    )


def test_a_pool_of_threads_needs_only_threads(project, suggested):
    code = "from multiprocessing.pool import ThreadPool\nprint(ThreadPool(2).map(abs, [-1]))"
    assert (suggested(code, "python-import=@stdlib\npython-api=ALLOW:threads"), project.output) == ([], "[1]")


@pytest.mark.parametrize(
    "waiting",
    [
        "results = queue.Queue(); threading.Thread(target=lambda: results.put(read())).start(); results.get()",
        "multiprocessing.get_context('fork').Pool(1, read).map(abs, [1])",
    ],
)
def test_a_refusal_in_a_helper_does_not_hang_the_program(project, suggested, waiting):
    project.write("notes.txt")
    code = f"import multiprocessing, queue, threading\ndef read():\n    open('notes.txt')\n{waiting}"
    assert suggested(code, f"python-import=@stdlib\n{POOL_NEEDS}") == [["expose-ro=./notes.txt"]]


def test_a_program_that_does_without_a_refused_thread_goes_on(project):
    code = """
        import threading
        threading.Thread(target=open, args=["main.py", "w"]).start()
        done = threading.Event()
        threading.Timer(2.5, done.set).start()
        print(done.wait())
    """
    assert (
        project.run(code, "python-import=threading\npython-api=ALLOW:threads", provider="subprocess").output == "True"
    )


def test_a_shell_command_is_told_its_programs(project, suggested):
    code = (
        'import subprocess\nsubprocess.run(\'echo b a | LANG=C tr " " "|" && sort /dev/null\', shell=True, check=True)'
    )
    assert (suggested(code), project.output) == ([["exec=sh, tr, sort"]], "b|a")


def test_eval_is_told_the_eval_keys_and_not_to_run_unguarded(project, suggested):
    lines = [line for step in suggested("print(eval(\"'a' + 'b'\", {}, {}))") for line in step]
    assert lines and all(line.startswith("eval-") for line in lines) and project.output == "ab"


@pytest.mark.parametrize(("tool", "call"), [("pdb", "sys.settrace"), ("cProfile", "sys.setprofile")])
def test_the_script_of_a_debugger_or_profiler_is_the_program(project, tool, call):
    code = (
        "import json\nnumber = 2\nprint(json.dumps(number))\ntry:\n    eval('1')\nexcept OSError:\n    print('refused')"
    )
    policy = f"python-import=json\nexpose-ro=main.py\npython-api=ALLOW:{call}, ALLOW:sys.monitoring.use_tool_id"
    project.prepare(code, policy + ", ALLOW:sys.monitoring.register_callback", provider="subprocess")
    output = project.pinfold("run", "-m", tool, "main.py", input="next\nnext\np number * 2\ncontinue\nquit\n").output
    assert "2\nrefused\n" in output
    assert tool != "pdb" or "-> print(json.dumps(number))\n(Pdb) 4\n" in output


# The network


def test_a_lookup_is_told_the_port_that_it_is_for(project, loopback_only):
    code = """
        import socket
        for action in [
            lambda: socket.create_connection(("stand-in.invalid", 8080)),
            lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("stand-in.invalid", 514)),
        ]:
            try:
                action()
            except OSError as error:
                print(error.denial.suggestion)
    """
    project.prepare(code, "python-import=socket", provider="subprocess")
    assert project.execute(loopback_only([*project.command, "run", "main.py"])).output.split() == [
        "net=ALLOW|tcp|stand-in.invalid|8080|OUT",
        "net=ALLOW|udp|stand-in.invalid|514|OUT",
    ]


def test_the_suggestions_for_udp_are_rules(suggested, server):
    code = f"import socket\nsocket.socket(type=socket.SOCK_DGRAM).sendto(b'', ('127.0.0.1', {server.port}))"
    assert suggested(code)[-1] == [f"net=ALLOW|udp|127.0.0.1|{server.port}|OUT"]

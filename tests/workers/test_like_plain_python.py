"""The end of a task, logging, the application's process-wide settings, and a package's own policy."""

import gzip
import logging
import traceback
import zipfile

import pytest

import pinfold
from pinfold import Executor, Policy, sandbox, sandboxes

pytestmark = pytest.mark.kernel

LEFT_TO_THE_EXIT = {
    "thread": "import threading; threading.Timer(0.1, lambda: open(out, 'w').write('42')).start()",
    "a thread's open file": "import threading; f = open(out, 'w'); threading.Timer(0.1, f.write, ['42']).start()",
    "thread pool": "import concurrent.futures as c; p = c.ThreadPoolExecutor(); p.submit(open(out, 'w').write, '42')",
    "atexit": "import atexit; atexit.register(lambda: open(out, 'w').write('42'))",
    "unclosed": "def cycle(): pass\nf = open(out, 'w'); f.write('42')",
    "kept by a module": "import os; os.kept = open(out, 'w'); os.kept.write('42')",
    "finalizer": "class A:\n    def __del__(self): self.f.write('42'); self.f.close()\n"
    "a = A(); a.f = __import__('os').f = open(out, 'w')",
    "C stream": "import ctypes as c; l = c.CDLL(None); l.fopen.restype = p = c.c_void_p\n"
    "l.fputs(b'42', p(l.fopen(out.encode(), b'w')))",
    "gzip": "import gzip; f = gzip.open(out, 'wt'); f.write('42')",
    "zip": "import zipfile; f = zipfile.ZipFile(out, 'w'); f.writestr('a', '42')",
    "failure": "f = open(out, 'w'); f.write('42'); raise KeyError",
}
READERS = {
    "gzip": lambda path: gzip.decompress(path.read_bytes()),
    "zip": lambda path: zipfile.Path(path, "a").read_bytes(),
}


def run_source(source, out):
    exec(source, {"out": str(out)})


def test_a_task_ends_as_a_script_does(tmp_path):
    with Executor(Policy.parse(f"py-sandbox=false\nexpose-rw={tmp_path}"), 1, timeout=20) as pool:
        for name, source in LEFT_TO_THE_EXIT.items():
            error = pool.submit(run_source, source, tmp_path / name).exception()
            assert type(error) is (KeyError if name == "failure" else type(None)), name
            assert READERS.get(name, lambda path: path.read_bytes())(tmp_path / name) == b"42", name


def test_a_task_whose_end_hangs_or_crashes_is_no_success():
    with Executor(Policy.parse("py-sandbox=false"), 1, timeout=1) as pool:
        hang = pool.submit(run_source, "import threading; threading.Timer(60, print).start()", "").exception()
        crash = pool.submit(run_source, "import atexit, os; atexit.register(os.abort)", "").exception()
    assert (type(hang), "threads" in hang.__notes__[0]) == (pinfold.SandBoxTimeoutError, True)
    assert "SIGABRT" in str(crash)


def test_a_limit_that_ends_a_task_is_named(tmp_path):
    rules = f"py-sandbox=false\nexpose-rw={tmp_path}\nlimit-file-size=1KB\nlimit-open-files=40\nlimit-processes=3"
    sources = {
        "def cycle(): pass\nf = open(out, 'w'); f.write('x' * 3000)": "limit-file-size=1KB",
        "with open(out, 'w') as f: f.write('x' * 3000)": "limit-file-size=1KB",
        "[open(out) for _ in range(50)]": "limit-open-files=40",
        "import os, time\nfor _ in range(5): os.fork() or time.sleep(60)": "limit-processes=3",
    }
    with Executor(Policy.parse(rules), 1, timeout=20) as pool:
        for source, rule in sources.items():
            assert rule in "".join(
                traceback.format_exception_only(pool.submit(run_source, source, tmp_path / "a").exception())
            )
        assert pool.submit(run_source, "open(out, 'w').write('x' * 900)", tmp_path / "a").exception() is None


def test_a_blocks_workers_end_as_scripts_do_or_it_says_so(tmp_path, monkeypatch):
    policy = Policy.parse(f"py-sandbox=false\nexpose-rw={tmp_path}")
    with sandboxes(None, policy):
        for name in ("thread", "atexit", "unclosed"):
            sandbox(run_source)(LEFT_TO_THE_EXIT[name], tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["42"] * 3
    monkeypatch.setattr("pinfold._workers.host.functions.supply.SHUTDOWN_SECONDS", 0.1)
    with pytest.warns(RuntimeWarning, match="still at work"), sandboxes(None, policy):
        sandbox(run_source)("import threading; threading.Timer(60, print).start()", "")


def test_logging_can_be_configured_in_a_task(tmp_path, capsys, caplog):
    def to_a_file():
        logging.basicConfig(filename=tmp_path / "log", level=logging.INFO, format="%(message)s")
        logging.info("step")

    def to_the_console():
        logging.basicConfig(format="own: %(message)s")
        logging.warning("once")

    console = logging.StreamHandler()
    logging.root.addHandler(console)
    try:
        with Executor(Policy.parse(f"python-import=logging\nexpose-rw={tmp_path}"), 1) as pool:
            for task in (to_a_file, to_the_console, lambda: logging.warning("unconfigured")):
                pool.submit(task).result()
    finally:
        logging.root.removeHandler(console)
    assert (tmp_path / "log").read_text() == "step\n"
    assert capsys.readouterr().err == "own: once\nunconfigured\n"
    assert caplog.messages == ["once", "unconfigured"]


def test_a_log_record_keeps_its_stack(caplog):
    def ask_for_the_stack():
        logging.warning("here", stack_info=True)

    with Executor(Policy.parse("python-import=logging"), 1) as pool:
        pool.submit(ask_for_the_stack).result()
    assert "here\nStack (most recent call last):" in caplog.text and "in ask_for_the_stack" in caplog.text


def test_process_wide_settings_of_the_application_do_not_matter(project):
    code = """
        import decimal, os, signal, socket, sys, warnings
        import pinfold

        def work():
            import socket, time
            socket.setdefaulttimeout(0.01)
            time.sleep(0.02)
            return decimal.Decimal("1.2345"), 10**700

        def main():
            report = open("report", "w", buffering=1)
            socket.setdefaulttimeout(0.001)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM})
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
            decimal.getcontext().prec = 2
            sys.set_int_max_str_digits(640)
            warnings.simplefilter("error")
            warnings.filterwarnings("ignore", ".*sets up")
            os.umask(0o277)
            os.closerange(0, 3)
            sys.stdin = sys.stdout = None
            sys.stderr = report
            expected = decimal.Decimal("1.2345"), 10**700
            with pinfold.sandboxes(), pinfold.Executor(max_workers=1) as pool, pinfold.Interpreter() as py:
                for _ in range(2):
                    print(pinfold.sandbox(work)() == pool.submit(work).result() == expected, file=report)
                print(pool.submit(os._exit, 3).exception(), file=report)
                print(py.run("while True: pass", timeout=0.1).state_lost, file=report)
            signal.setitimer(signal.ITIMER_REAL, 0)

        main()
    """
    project.prepare(code, "python-import=@stdlib")
    project.python("main.py")
    assert (project / "report").read_text() == "True\nTrue\nthe worker exited with status 3 during the call\nFalse\n"


def test_a_package_that_ships_a_policy_gets_it(project):
    code = """
        import os, pinfold

        def mark():
            return os.environ["MARK"]

        def marks():
            with pinfold.sandboxes():
                found = [pinfold.sandbox(mark)()]
            with pinfold.sandboxes(None, "named.policy"):
                found += [pinfold.sandbox(mark)()]
            with pinfold.Executor() as pool:
                return [*found, pool.submit(mark).result(), pinfold.sandbox(mark)()]
    """
    project.write("lib/__init__.py")
    project.write("lib/sub/tools.py", code)
    for directory in (".", "lib"):
        for name in (".py-sandboxes", "named.policy"):
            project.write(f"{directory}/{name}", f"python-import=os\nenv=MARK={directory}/{name}")
    project.write("main.py", "from lib.sub.tools import marks; print(*marks())")
    assert project.python("main.py").output == "lib/.py-sandboxes lib/named.policy" + " lib/.py-sandboxes" * 2

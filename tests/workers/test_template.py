"""Sandboxes that are forked from a template: what they share, what they must not, and the template's own life."""

import os
import shutil
import signal
import sys
import textwrap

import pytest

import pinfold
from pinfold import Policy
from pinfold._os import aside, run_directory
from pinfold._os.linux import procfs
from pinfold._workers.host import worker_sandbox
from support.host import require
from support.processes import assert_nothing_left
from support.project import eventually

pytestmark = pytest.mark.kernel
WIDE = "python-import=*\npy-sandbox=false\n"

# Each needle arrives reversed, and is never put together here.
SEARCH = """
import ctypes
def count(backwards):
    found = 0
    for line in open("/proc/self/maps").readlines():
        span, mode = line.split()[:2]
        if mode.startswith("rw"):
            start, end = (int(part, 16) for part in span.split("-"))
            memory, at = ctypes.string_at(start, end - start), -1
            while (at := memory.find(backwards[-8:][::-1], at + 1)) >= 0:
                found += all(memory[at + i : at + i + 1] == backwards[-1 - i :][:1] for i in range(len(backwards)))
    return found
[count(needle) > 0 for needle in needles]
"""


@pytest.fixture(params=["unshare", "landlock"])
def rules(request):
    require(request.param)
    return f"{WIDE}os-sandbox={request.param}\n"


@pytest.fixture(scope="module")
def with_numpy():
    with pinfold.Template(preload=["numpy.random", "tempfile", "random", "multiprocessing"]) as template:
        yield template


def value(policy, source, names=None, **options):
    with pinfold.Interpreter(Policy.parse(policy), **options) as python:
        result = python.run(source, names or {})
    assert result.error is None, result.traceback
    return result.value


def application(project, code):
    return project.start([sys.executable, project.write("application.py", textwrap.dedent(code))])


def test_nothing_of_the_application_or_of_an_earlier_sandbox_is_in_memory(rules, monkeypatch):
    unforwarded, on_path, earlier, in_policy, forwarded = (os.urandom(12).hex() for _ in range(5))
    monkeypatch.setenv("UNFORWARDED", unforwarded)
    monkeypatch.setenv("PATH", f"/{on_path}:{os.environ['PATH']}")
    monkeypatch.setenv("EARLIER", earlier)
    monkeypatch.setenv("FORWARDED", forwarded)
    with pinfold.Template() as template:
        value(f"{rules}env=EARLIER=${{EARLIER}}\nexpose-ro=/{in_policy}", "1", template=template)
        needles = [text.encode()[::-1] for text in (unforwarded, on_path, earlier, in_policy, forwarded)]
        found = value(f"{rules}env=FORWARDED=${{FORWARDED}}\nexec=sh", SEARCH, {"needles": needles}, template=template)
    assert found == [False, False, False, False, True]


def test_a_value_that_only_the_supervisor_may_know_is_not_in_memory(rules, tmp_path, monkeypatch):
    for_the_package, for_the_code = (os.urandom(12).hex() for _ in range(2))
    (tmp_path / "package.py").write_text("")
    (tmp_path / "package.policy").write_text(f"env=KEY={for_the_package}")
    monkeypatch.syspath_prepend(tmp_path)
    policy = f"{rules}env=KEY={for_the_code}\nisolate=package|{tmp_path}/package.policy"
    needles = [text.encode()[::-1] for text in (for_the_package, for_the_code)]
    assert value(policy, SEARCH, {"needles": needles}) == [False, True]


@pytest.mark.parametrize("network", ["", "net=ALLOW|udp|127.0.0.1|9|OUT"])
def test_a_fork_is_as_confined_as_an_executed_program(rules, network, tmp_path):
    (tmp_path / "secret").write_text("secret")
    source = f"""
import os, signal
def fails(action):
    try:
        action()
    except OSError:
        return True
    return False
wanted = ("CapEff", "CapPrm", "NoNewPrivs", "Seccomp", "SigBlk", "Threads")
facts = [line.split() for line in open("/proc/self/status") if line.split(":")[0] in wanted]
numbers = [number for number in range(1024) if not fails(lambda: os.fstat(number))]
held = [os.readlink(f"/proc/self/fd/{{number}}").partition(":")[0] for number in numbers]
facts, held, fails(lambda: open({str(tmp_path / "secret")!r})), fails(lambda: os.execv("/bin/true", ["true"]))
"""
    forked, executed = (value(rules + network + afresh, source) for afresh in ("", "\nenv=PYTHONHASHSEED=1"))
    assert forked == executed
    assert forked[2:] == (True, True)


def test_a_fork_cannot_use_the_exec_that_it_did_not_need(rules):
    """The first exec of a sandbox is Pinfold's own, of this very interpreter, and needs no rule."""
    source = "import os, sys; os.execv(sys.executable, [sys.executable, '-I', '-S', '-c', 'import os; os._exit(7)'])"
    for rule, outcome in (("exec=true", "Permission denied"), (f"exec={sys.executable}", "status 7")):
        with pinfold.Interpreter(Policy.parse(rules + rule)) as python:
            assert outcome in str(python.run(source).error)


def test_forks_share_imports_but_no_random_state_or_temporary_directory(rules, with_numpy):
    source = """
import sys
had_numpy = "numpy" in sys.modules
import multiprocessing, numpy, random, tempfile
key = bytes(multiprocessing.current_process().authkey)
had_numpy, hash("a"), numpy.random.rand(), random.random(), tempfile.gettempdir(), tempfile.mkdtemp()[-8:], key
"""
    first, second = (value(rules, source, template=with_numpy) for _ in range(2))
    assert first[:2] == second[:2] == (True, first[1])
    assert all(ours != theirs for ours, theirs in zip(first[2:], second[2:], strict=True))
    assert value(rules, "import sys; 'numpy' in sys.modules") is False


def test_a_preloaded_package_still_needs_its_rule(with_numpy):
    with pinfold.Interpreter(Policy.parse(""), template=with_numpy) as python:
        assert python.run("import numpy").denials[0].suggestion == "python-import=numpy"


def test_what_a_fork_cannot_give_is_started_afresh(project, with_numpy):
    expected = int(project.python("-c", "print(hash('a'))", env={"PYTHONHASHSEED": "7"}).output)
    source = "import sys; hash('a'), 'numpy' in sys.modules"
    assert value(WIDE + "env=PYTHONHASHSEED=7", source, template=with_numpy) == (expected, True)


def test_a_fork_takes_the_time_zone_and_the_umask_of_its_start():
    value(WIDE, "1")
    before = os.umask(0o027)
    try:
        assert value(WIDE + "env=TZ=AAA-3", "import os, time; time.timezone, os.umask(0)") == (-3 * 3600, 0o027)
    finally:
        os.umask(before)


def test_a_template_imports_only_installed_packages(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(pinfold.SandBoxError, match=r"own_settings.*only installed packages"):
        pinfold.Template(preload=["own_settings"])
    with pytest.raises(TypeError, match="list of module names"):
        pinfold.Template(preload="numpy")


def python_with(project, module, source):
    """A Python in which this module is installed."""
    project.python("-m", "venv", "--without-pip", "venv")
    (packages,) = (project / "venv").glob("lib/*/site-packages")
    (packages / "ours.pth").write_text("\n".join(entry for entry in sys.path if entry.endswith(("/src", "-packages"))))
    (packages / f"{module}.py").write_text(textwrap.dedent(source))
    return project / "venv/bin/python"


@pytest.mark.parametrize("leftover", ["kept = open(__file__)", "import mmap; kept = mmap.mmap(-1, 4096)"])
def test_a_package_that_would_join_its_forks_is_refused(project, leftover):
    code = "import pinfold; pinfold.Template(['sharing'])"
    result = project.execute([python_with(project, "sharing", leftover), "-c", code])
    assert "forks cannot have to themselves" in result.stderr
    assert project.execute([python_with(project, "sharing", f"{leftover}; kept.close()"), "-c", code]).returncode == 0


def test_a_template_does_not_import_an_editable_install(project):
    """A sandbox may be allowed to write there, and the template imports unconfined."""
    source = f"open({str(project / 'ran')!r}, 'w').close()"
    python = python_with(project, "installed", source)
    (packages,) = (project / "venv").glob("lib/*/site-packages")
    (packages / "editable.pth").write_text(str(project.write("sources/editable.py", source).parent))
    result = project.execute([python, "-c", "import pinfold; pinfold.Template(['editable'])"])
    assert not (project / "ran").exists() and "no editable one" in result.stderr
    result = project.execute([python, "-c", "import pinfold; pinfold.Template(['installed'])"])
    assert result.returncode == 0 and (project / "ran").exists()


@pytest.mark.parametrize("network", ["", "net=ALLOW|udp|127.0.0.1|9|OUT"])
def test_no_sandbox_starts_with_a_thread_that_is_not_confined(project, network):
    source = """
        import _thread, os, time
        os.register_at_fork(after_in_child=lambda: _thread.start_new_thread(time.sleep, (60,)))
    """
    code = f"""
        import pinfold
        policy = pinfold.Policy.parse({WIDE + "os-sandbox=landlock" + chr(10) + network!r})
        with pinfold.Interpreter(policy, preload=["restarting"]) as python:
            print(python.run("1 + 1").value, flush=True)
        with pinfold.Interpreter(policy, template=pinfold.Template(["restarting"])) as python:
            print(python.run("1 + 1").value)
    """
    result = project.execute([python_with(project, "restarting", source), "-c", textwrap.dedent(code)])
    assert result.stdout == "2\n" and "starts a thread in each fork" in result.stderr
    assert_nothing_left(project)


@pytest.mark.parametrize("preload", [[], ["json"]])
def test_a_supervisor_finds_programs_on_the_applications_path(preload, tmp_path, monkeypatch):
    for name in ("allowed", "wanted"):
        shutil.copy("/bin/true", tmp_path / name)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    asked = []
    policy, code = f"{WIDE}exec=allowed\nexpose-ro={tmp_path}", "import subprocess; subprocess.call(['wanted'])"
    with pinfold.Template(preload) as template:
        assert value(policy, code, template=template, on_denial=lambda denial: not asked.append(denial)) == 0
    assert [denial.suggestion for denial in asked] == ["exec=wanted"]


def test_a_killed_template_is_replaced_and_its_sandboxes_go_on(rules):
    with pinfold.Template() as template, pinfold.Interpreter(Policy.parse(rules), template=template) as python:
        python.run("kept = 5")
        os.kill(template._process.close.peek()[2][0].pid, signal.SIGKILL)
        assert value(rules, "1 + 1", template=template) == 2
        assert python.run("kept").value == 5
    with pytest.raises(pinfold.SandBoxError, match="closed"):
        value(rules, "1", template=template)


def test_the_template_cleans_up_after_a_killed_supervisor(rules):
    with pinfold.Interpreter(Policy.parse(rules)) as python:
        directory = python.run("import os; os.environ['TMPDIR']").value
        launchers = [each.box._launcher for each in worker_sandbox._sandboxes if each.is_open and each.box.is_forked]
        (supervisor,) = [each.pid for each in launchers if directory.startswith(each._directory)]
        confined = procfs.descendants(supervisor)
        assert len(confined) >= 2
        os.kill(supervisor, signal.SIGKILL)
        assert eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in confined))
    assert not os.path.exists(directory)


def test_orphans_are_reaped_and_free_their_places(rules):
    source = """
import os, time
for _ in range(20):
    os.waitpid(os.fork() or (os.fork(), os._exit(0)), 0)
    time.sleep(0.02)
"reaped"
"""
    assert value(rules + "limit-processes=12", source) == "reaped"


def test_a_template_dies_with_the_application(project):
    process = application(
        project,
        """
        import os, pinfold
        python = pinfold.Interpreter(pinfold.Policy.parse(""))
        print(python.run("1").value, flush=True)
        input()
        """,
    )
    assert process.stdout.readline() == "1\n"
    process.kill()
    assert_nothing_left(project, patience=10)


def test_a_sandbox_does_not_get_back_a_right_that_the_application_gave_up(project):
    code = """
        import pinfold, resource
        def most():
            with pinfold.Interpreter(pinfold.Policy.parse("python-import=resource")) as python:
                return python.run("import resource; resource.getrlimit(resource.RLIMIT_NOFILE)[1]").value
        most()
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        print(most())
    """
    assert project.finish(application(project, code)).output == "200"
    assert_nothing_left(project)


@pytest.mark.parametrize("preload", [[], ["json"]])
def test_a_start_that_fails_in_a_fork_gives_its_reason(preload, tmp_path, monkeypatch):
    with pinfold.Template(preload) as template:
        with monkeypatch.context() as patch, pytest.raises(pinfold.SandBoxError, match=r"cannot make .*/gone/run"):
            patch.setattr(run_directory, "choose", lambda preferred: f"{tmp_path}/gone/run")
            value("", "1", template=template)
        assert value("", "1", template=template) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")  # The test runner has threads.
def test_a_step_that_dies_in_its_fork_is_an_error(monkeypatch):
    monkeypatch.setattr(aside, "is_worthwhile", True)
    assert aside.work_aside(os.getpid) != os.getpid()
    with pytest.raises(pinfold.SandBoxError, match="died"):
        aside.work_aside(lambda: os._exit(1))
    with pytest.raises(pinfold.SandBoxError, match=r"cannot start.*No such file"):
        aside.work_aside(lambda: os.stat("/no/such/file"))

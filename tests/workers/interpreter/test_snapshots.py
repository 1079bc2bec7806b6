"""Going back, branching, and carrying variables across a restart."""

import gc
import hashlib
import os
import stat
import struct
import sys

import pytest

import pinfold
from pinfold import Interpreter, Policy
from pinfold._workers.host.interpreter.workspace import copies
from pinfold._workers.host.interpreter.workspace.directory import Workspace
from support.project import eventually

pytestmark = pytest.mark.kernel

UNSTOPPABLE = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass"


def value(py, code):
    result = py.run(code)
    assert result.error is None, result.text
    return result.value


def contents(py):
    return {path: py.files.read(path) for path in py.files.list()}


def test_a_snapshot_brings_back_variables_and_files_any_number_of_times(any_provider, tmp_path):
    with Interpreter(
        Policy.parse(f"python-import=@stdlib\nos-sandbox={any_provider}"), workspace=tmp_path, timeout=30
    ) as py:
        for path in ("lines", "gone", "dir/kept", "file"):
            py.files.write(path, "1\n2\n3\n")
        value(py, "import os, random, shutil\nrandom.seed(1)\nos.symlink('gone', 'link')\nos.chmod('gone', 0o640)")
        value(py, "numbers = (n for n in range(9)); lines = open('lines', 'rb', 0); log = open('log', 'w')")
        value(py, "next(numbers), lines.readline(), log.write('before ')")
        before, point = contents(py), py.snapshot()
        step = "log.write('after'), log.flush(), next(numbers), lines.readline(), random.random(), 'new' in dir()"
        expected = value(py, step)
        assert expected[2:4] == (1, b"2\n")
        for _ in range(2):
            value(py, "new = os.remove('gone'), os.remove('link'), shutil.rmtree('dir'), os.rename('file', 'dir')")
            value(py, "os.makedirs('file/deep'), os.symlink('lines', 'gone'), os.rename('log', 'old')")
            py.restore(point)
            assert contents(py) == before and os.readlink(tmp_path / "link") == "gone"
            assert stat.S_IMODE(os.stat(tmp_path / "gone").st_mode) == 0o640
            assert value(py, step) == expected and py.files.read("log") == b"before after"
        py.reset()
        assert value(py, "'numbers' in dir()") is False
        py.restore(point)
        assert py.run("print(next(numbers))") == pinfold.RunResult(stdout="1\n")


def test_a_database_and_an_event_loop_go_on_after_a_restore(agent):
    agent.async_tools["twice"] = lambda number: 2 * number
    value(
        agent,
        "import asyncio, sqlite3\ndb = sqlite3.connect('db', isolation_level=None)\ndb.execute('create table t(n)')",
    )
    value(agent, "event = asyncio.Event()\ntask = asyncio.create_task(event.wait())\nawait asyncio.to_thread(int)")
    point = agent.snapshot()
    for _ in range(2):
        assert value(agent, "db.execute('insert into t values (1)')\ndb.execute('select * from t').fetchall()") == [
            (1,)
        ]
        assert value(agent, "event.set()\nawait task, await asyncio.to_thread(int), await twice(2)") == (True, 0, 4)
        agent.restore(point)


def test_branches_have_their_own_variables_and_files(agent):
    agent.tools["one"] = lambda: 1
    agent.files.write("sub/helper.py", "N = 5")
    value(agent, "import os\nos.chdir('sub')\nrows = [0]\nlog = open('log', 'a', 1)")
    with agent.fork() as branch:
        result = branch.run("rows.append(one())\nlog.write('branch\\n')\nopen('new', 'w').close()\nprint(rows)")
        assert (result.stdout, result.files) == ("[0, 1]\n", ["sub/log", "sub/new"])
        assert value(branch, "import sub.helper\nsub.helper.__file__") == f"{branch.workspace}/sub/helper.py"
        assert value(agent, "rows") == [0] and contents(agent) == {"sub/helper.py": b"N = 5", "sub/log": b""}
        assert branch.exec(["cat", "sub/log"]).stdout == b"branch\n"
        twig, best = branch.fork(), branch.snapshot()
    assert not os.path.exists(branch.workspace)
    with pytest.raises(pinfold.SandBoxError, match="closed"):
        branch.run("1")
    agent.reset()
    assert value(twig, "rows") == [0, 1]
    agent.restore(best)  # The end of a search: the original takes over the best branch.
    assert value(agent, "log.write('more\\n'), rows, os.getcwd()") == (5, [0, 1], f"{agent.workspace}/sub")
    assert agent.files.read("sub/log") == b"branch\nmore\n"
    agent.close()
    assert not os.path.exists(os.path.dirname(twig.workspace))
    with pytest.raises(pinfold.SandBoxError, match="closed"):
        twig.run("1")


def test_a_branch_is_no_way_round_the_policy(tmp_path):
    for name in ("private.txt", "rules.txt"):
        (tmp_path / name).write_text("original")
    policy = Policy.parse(f"ignore={tmp_path}/private.txt\nexpose-ro={tmp_path}/rules.txt")
    with Interpreter(policy, workspace=tmp_path) as py, py.fork() as branch:
        assert py.run("open('rules.txt', 'w')").denials and py.run("open('private.txt')").error
        assert branch.files.list() == ["rules.txt"]
        value(branch, "for name in ('private.txt', 'rules.txt', 'new.txt'): open(name, 'w').write('changed')")
        py.restore(branch.snapshot())
        assert contents(py) == {"private.txt": b"original", "rules.txt": b"original", "new.txt": b"changed"}


def test_a_branch_cannot_replace_the_directory_of_a_protected_file(tmp_path):
    for name in ("data/keep.txt", "data/loose.txt", "conf/secret"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("original")
    rules = f"ignore={tmp_path}/conf/secret\nexpose-ro={tmp_path}/data/keep.txt\npython-import=os, shutil"
    with Interpreter(Policy.parse(rules), workspace=tmp_path) as py, py.fork() as branch:
        value(branch, "import os, shutil; shutil.rmtree('data'); shutil.rmtree('conf'); os.mkdir('e')")
        value(branch, "open('e/keep.txt', 'w').write('changed'); os.symlink('e', 'data'); os.symlink('e', 'free')")
        py.restore(branch.snapshot())
    assert [(tmp_path / name).read_text() for name in ("data/keep.txt", "conf/secret")] == ["original"] * 2
    assert (tmp_path / "free/keep.txt").read_text() == "changed"


def test_saving_follows_no_link_in_any_workspace_of_the_family(agent, tmp_path):
    (victim := tmp_path / "victim").write_text("original")
    (tmp_path / "mine").symlink_to("work/planted")
    with agent.fork() as branch:
        value(branch, f"import os; os.symlink({str(tmp_path)!r}, {str(tmp_path / 'work/planted')!r})")
        for interpreter, path in ((branch, "work/planted/victim"), (agent, "mine/victim")):
            with pytest.raises(PermissionError, match="links in a workspace"):
                interpreter.save(tmp_path / path)
        branch.save(tmp_path / "work/state")
        agent.load(tmp_path / "work/state")
    assert victim.read_text() == "original"


def test_shared_packages_do_not_keep_every_earlier_copy_alive(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPY", 2500)
    (tmp_path / ".packages").mkdir()
    (tmp_path / "large").write_bytes(bytes(1000))
    tree = None
    for turn in range(8):
        (tmp_path / f".packages/{turn}").write_text("x")
        tree = copies.copy(Workspace.at(tmp_path), copies.nothing_is_off_limits, tree)
    assert 1 < len({file.store for file in tree.entries[".packages"].entries.values()}) <= 3


def test_a_run_that_must_be_killed_goes_back_to_the_last_snapshot(agent):
    value(agent, "x = 1")
    agent.snapshot()
    result = agent.run(f"x = 2\nopen('made', 'w').close()\n{UNSTOPPABLE}", timeout=0.2)
    assert (type(result.error), result.state_lost, result.restored) == (pinfold.SandBoxTimeoutError, True, True)
    assert "went back to its last snapshot" in result.text and result.files == ["made"]
    assert agent.run("x") == pinfold.RunResult(value=1)
    result = agent.run("import os; os._exit(3)")
    assert "status 3" in str(result.error) and result.restored
    agent.reset()
    assert not agent.run("import os; os._exit(3)").restored


def test_a_dropped_snapshot_frees_its_process_and_a_dead_one_loses_nothing():
    with Interpreter(Policy.parse("py-sandbox=false")) as py:
        children = "[int(pid) for pid in open(f'/proc/self/task/{os.getpid()}/children').read().split()]"
        value(py, "import os\nx = 1")
        for _ in range(10):
            point = py.snapshot()
        gc.collect()
        box = py._session.worker.sandbox.box
        assert eventually(lambda: py.snapshot() and box.count_processes() <= 5)
        with py.fork() as branch:
            assert value(branch, "x") == 1
        value(py, f"import contextlib\nfor pid in {children}:\n os.kill(pid, 9); os.waitpid(pid, 0)\nx = 2")
        with pytest.raises(pinfold.SandBoxCrashError, match="the snapshot is gone"):
            py.restore(point)
        assert py.run("x") == pinfold.RunResult(value=2)
        with pytest.raises(ValueError, match="of another Interpreter"):
            Interpreter(py.policy).restore(point)


SESSION = """
from __future__ import annotations
import dataclasses, functools, io, os.path, threading, xml.dom.minidom, numpy
rate, rows, lock, numbers = 2, [1], threading.Lock(), (n for n in [1])
same, table = {"rows": rows}, numpy.asfortranarray(numpy.arange(600_000.0).reshape(2, -1))
file = open(os.devnull)
def price(n):
    with lock:
        return n * rate / n
def set_rate(new):
    global rate
    rate = new
@functools.cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@dataclasses.dataclass
class Item:
    n: int
    def total(self): return self.n * rate
item = Item(3)
"""


def test_variables_are_carried_across_a_restart(agent, tmp_path):
    agent.tools["tool"] = print
    value(agent, SESSION)
    assert agent.save(tmp_path / "saved") == ["file", "lock", "numbers"]
    assert stat.S_IMODE(os.stat(tmp_path / "saved").st_mode) == 0o600
    with Interpreter(agent.policy) as py:
        value(py, "mine = rate = 0")
        py.load(tmp_path / "saved")
        assert value(py, "mine, rate, same['rows'] is rows, fib(80), table[1, 1]") == (
            0,
            2,
            True,
            23416728348467685,
            300001,
        )
        assert value(py, "lock = threading.Lock()\nset_rate(5)\nrate, price(1), item.total()") == (5, 5, 15)
        assert value(py, "item == Item(3), xml.dom.minidom.__name__, 'tool' in dir()") == (
            True,
            "xml.dom.minidom",
            False,
        )
        assert "return n * rate / n" in py.run("price(0)").traceback
        assert value(py, "def f(x: Later): pass") is None
    with Interpreter(Policy.parse("python-import=@stdlib")) as narrow:
        with pytest.raises(pinfold.RuleModuleNotFoundError, match="python-import=numpy"):
            narrow.load(tmp_path / "saved")


def test_a_damaged_file_is_a_clear_error_and_loses_nothing(agent, tmp_path):
    path = tmp_path / "saved"
    value(agent, "x = 'old'")
    agent.save(path)
    good = path.read_bytes()
    value(agent, "x = 'new'")
    damaged = {
        "it is empty": b"",
        "not a file that Interpreter.save wrote": b"\x80\x04N.",
        "ends within its header": good[:40],
        "should have": good[:-1],
        "checksum does not match": good[:-1] + b"?",
        "format has version 2": good[:16] + struct.pack("<I", 2) + good[20:],
        "saved by cpython-2": good.replace(b"cpython-3", b"cpython-2", 1),
    }
    for cause, data in damaged.items():
        path.write_bytes(data)
        with pytest.raises(pinfold.SandBoxError, match=f"cannot load '{path}': .*{cause}"):
            agent.load(path)
    value(agent, "class Bad:\n    def __reduce__(self): return divmod, (1, 0)\nx, bad = 'saved', Bad()")
    agent.save(path)
    value(agent, "x = 'new'; del bad")
    with pytest.raises(pinfold.SandBoxError, match="ZeroDivisionError"):
        agent.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        agent.load(tmp_path / "absent")
    assert agent.run("x") == pinfold.RunResult(value="new")


def test_version_1_of_the_format_still_loads(agent, tmp_path):
    """Spelled out, with the names in Pinfold that a saved file refers to."""
    module = b"cpinfold._workers.guest.interpreter.saved_state\n"
    variables = b"(Vm\n" + module + b"import_module\n(Vmath\n]tRVg\n" + module + b"main_namespace\n)R"
    variables += b"Vnames\n(" + module + b"load_code\n" + module + b"cache\nld"
    rest = b"(" + variables + b"}I3\nI0\nt."
    python = sys.implementation.cache_tag.encode()
    header = struct.pack("<16sI32sQ32s", b"pinfold state\n", 1, python, len(rest), hashlib.sha256(rest).digest())
    (tmp_path / "saved").write_bytes(header + rest)
    agent.load(tmp_path / "saved")
    assert value(agent, "m.sqrt(4), g is globals()") == (2, True)


def test_only_a_sandbox_unpickles_and_a_failed_save_keeps_the_old_file(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "saved"
    value(agent, "import os, pinfold\nclass Probe:\n    def __reduce__(self): return pinfold.is_in_sandbox, ()")
    value(agent, "class Mover:\n    def __reduce__(self): return os.chdir, (os.path.abspath('marked'),)")
    value(agent, "os.mkdir('marked'); probe, mover = Probe(), Mover()")
    agent.save(path)
    agent.load(path)
    assert os.getcwd() == str(tmp_path)  # Each process that unpickles the file moves.
    assert value(agent, "probe, os.path.basename(os.getcwd())") == (True, "marked")
    good = path.read_bytes()
    value(agent, "class Crash:\n    def __reduce__(self): os._exit(1)\ncrash = Crash()")
    for _ in ("it crashes", "the state is gone, and no run has said so"):
        with pytest.raises(pinfold.SandBoxCrashError):
            agent.save(path)
    assert path.read_bytes() == good and sorted(os.listdir(tmp_path)) == ["saved", "work"]

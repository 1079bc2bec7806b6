"""The workspace, `py.files` and `py.exec`. The code that owns the directory is hostile."""

import asyncio
import contextlib
import errno
import itertools
import os
import stat
import subprocess
import sys

import pytest

import pinfold
from pinfold import AsyncInterpreter, Interpreter, Policy
from pinfold._workers.host.interpreter.workspace import directory

pytestmark = pytest.mark.kernel


def test_files_go_in_and_out_and_outlive_the_interpreter(any_provider, tmp_path, monkeypatch):
    (tmp_path / "shop_settings.py").write_text("KEY = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    policy = Policy.parse(f"python-import=shop_settings\nos-sandbox={any_provider}")
    with Interpreter(policy, workspace="users/a $b, #17") as py:
        assert py.workspace == str(tmp_path / "users/a $b, #17") and py.workspace in py.instructions
        py.files.write("data/in.txt", "é")
        py.files.write(f"{py.workspace}/helper.py", b"def twice(text): return text * 2")
        result = py.run("import helper\nopen('out.txt', 'wb').write(helper.twice(open('data/in.txt', 'rb').read()))")
        assert (result.error, result.denials, result.files) == (None, [], ["out.txt"])
        assert result.text.endswith("Files written: out.txt")
        assert py.run("open('out.txt').read()").files == []
        assert py.run("open('out.txt', 'r+b').write(b'ab')").files == ["out.txt"]
        assert isinstance(py.run("import shop_settings").error, ImportError)
        assert py.run("open('../other', 'w')").denials
        py.reset()
        assert py.files.list() == ["data/in.txt", "helper.py", "out.txt"] and py.files.list("data") == ["data/in.txt"]
        py.files.remove("data")
    assert (py.files.list(), py.files.read("out.txt")) == (["helper.py", "out.txt"], "abé".encode())
    assert py.policy == policy


def test_misuse_names_its_cause(agent, tmp_path):
    for path in ("../x", "a/../../x", "/etc/passwd", f"{agent.workspace}2/x"):
        with pytest.raises(ValueError, match="not a path in the workspace"):
            agent.files.write(path, b"")
    with pytest.raises(FileNotFoundError, match=r"'a/b\.txt'"):
        agent.files.read("a/b.txt")
    with pytest.raises(ValueError, match="workspace itself"):
        agent.files.remove(".")
    with pytest.raises(IsADirectoryError):
        agent.files.write("", b"")
    with pytest.raises(TypeError):
        agent.files.write("a", 5)
    assert os.listdir(agent.workspace) == []
    with pytest.raises(pinfold.SandBoxError, match="needs a workspace"):
        Interpreter(agent.policy).files.list()
    with pytest.raises(pinfold.SandBoxError, match="not a directory"):
        Interpreter(agent.policy, workspace=__file__)
    with pytest.warns(RuntimeWarning, match="the application imports from"), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        Interpreter(agent.policy, workspace=tmp_path)


def test_no_link_leads_the_application_out_of_the_workspace(agent, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "report.txt").write_text("another user's")
    code = "import os\nos.symlink(other + '/report.txt', 'report.txt')\nos.symlink(other, 'out')"
    result = agent.run(code, {"other": str(other)})
    assert (result.error, result.files, agent.files.list()) == (None, [], [])
    assert (tmp_path / "work/report.txt").read_text() == "another user's"  # What a plain read would have served.
    for attempt in (
        lambda: agent.files.read("report.txt"),
        lambda: agent.files.read("out/report.txt"),
        lambda: agent.files.write("out/report.txt", b"x"),
        lambda: agent.files.remove("out/report.txt"),
        lambda: agent.files.list("out"),
        lambda: agent.load(tmp_path / "work/report.txt"),
        lambda: agent.save(tmp_path / "work/out/report.txt"),
    ):
        with pytest.raises(PermissionError, match="links in a workspace are not followed"):
            attempt()
    os.link(other / "report.txt", tmp_path / "work/hard")
    for name in ("report.txt", "hard"):
        agent.files.write(name, b"ours")
    agent.files.remove("out")
    assert {path.name: path.read_text() for path in other.iterdir()} == {"report.txt": "another user's"}


def test_a_race_does_not_lead_the_application_out_of_the_workspace(agent, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "f").write_text("another user's")
    swapping = """if True:
        import contextlib, os, threading
        os.mkdir("real"); open("real/f", "w").close(); os.symlink(other, "link")
        def swap():
            while True:
                for name in ("real", "link"):
                    with contextlib.suppress(OSError):
                        os.rename(name, "d"); os.rename("d", name)
        threading.Thread(target=swap, daemon=True).start()
    """
    assert agent.run(swapping, {"other": str(other)}).error is None
    seen = set()
    for _ in range(20_000):
        try:
            seen.add(agent.files.read("d/f"))
        except OSError as error:
            seen.add(error.errno)
        if {b"", errno.EACCES} <= seen and _ > 2000:
            break
    assert {b"", errno.EACCES} <= seen and b"another user's" not in seen


@pytest.mark.parametrize("name", ["d", "d/f"])
@pytest.mark.parametrize("use", ["read", "write", "remove", "list"])
def test_no_moment_is_right_for_a_swap(agent, tmp_path, name, use):
    """A real race seldom hits the gap between check and use. Here the swap comes before each system call in turn."""
    work, other = tmp_path / "work", tmp_path / "other"
    (other / "d").mkdir(parents=True)
    theirs = dict.fromkeys(["f", "private"], b"another user's")
    for each, content in theirs.items():
        (other / "d" / each).write_bytes(content)
    arguments = {"read": ["d/f"], "write": ["d/f", b"ours"], "remove": ["d"], "list": []}[use]

    def swap_at_the_moment(frame, event, function):
        nonlocal calls
        if event == "c_call" and function.__module__ == "posix" and (calls := calls + 1) == moment:
            with contextlib.suppress(FileNotFoundError):
                os.rename(work / name, tmp_path / f"moved-{moment}")
                os.symlink(other / name, work / name)

    answers = []
    for moment in itertools.count(1):
        with contextlib.suppress(FileNotFoundError):
            agent.files.remove("d")
        agent.files.write("d/f", b"ours")
        calls = 0
        sys.setprofile(swap_at_the_moment)
        try:
            answers.append(getattr(agent.files, use)(*arguments))
        except OSError as error:
            answers.append(error.errno)
        finally:
            sys.setprofile(None)
        assert {path.name: path.read_bytes() for path in (other / "d").iterdir()} == theirs
        if calls < moment:
            break
    assert len(answers) > 5 and answers[-1] == {"read": b"ours", "list": ["d/f"]}.get(use)
    assert "another user's" not in str(answers) and "private" not in str(answers)


def test_nothing_in_the_workspace_blocks_or_fills_the_application(agent, tmp_path, monkeypatch, request):
    # After a failure the deep tree would stay, and pytest, which cannot remove it, would fail in later runs.
    request.addfinalizer(lambda: subprocess.run(["rm", "-rf", tmp_path / "work/d"], check=True))
    point = agent.snapshot()
    os.mkfifo(tmp_path / "work/pipe")
    result = agent.run("import os\nopen('sparse', 'w').truncate(900 * 2**20)\nopen('more', 'w').truncate(900 * 2**20)")
    assert result.files == ["more", "sparse"]
    with pytest.raises(PermissionError, match="not a regular file"):
        agent.files.read("pipe")
    with pytest.raises(OSError, match="943,718,400 bytes, and max_bytes is 268,435,456"):
        agent.files.read("sparse")
    monkeypatch.setattr("pinfold._workers.host.interpreter.workspace.copies.MAX_COPY", 2**20)
    with pytest.raises(pinfold.SandBoxError, match="its files have more than"):
        agent.snapshot()
    monkeypatch.chdir(agent.workspace)
    for _ in range(1100):  # Deeper than Python recurses.
        os.mkdir("d")
        os.chdir("d")
    os.chdir(tmp_path)
    assert agent.run("1").truncated
    with pytest.raises(pinfold.SandBoxError, match="more than 50 deep"):
        agent.files.list()
    os.chmod(tmp_path / "work/d/d/d", 0)
    agent.restore(point)
    assert os.listdir(agent.workspace) == []
    monkeypatch.setattr(directory.Budget.__init__, "__defaults__", (20,))
    assert not agent.run("for name in range(20): open(str(name), 'w').close()").truncated
    assert agent.run("open('one more', 'w').close()").truncated
    with pytest.raises(pinfold.SandBoxError, match="more than 20 files"):
        agent.files.list()


def test_a_replaced_workspace_is_noticed(agent, tmp_path):
    os.rename(tmp_path / "work", tmp_path / "moved")
    os.mkdir(tmp_path / "work")
    with pytest.raises(pinfold.SandBoxError, match="replaced"):
        agent.files.list()


def test_a_command_runs_in_the_sandbox_and_the_workspace(agent, tmp_path):
    agent.files.write("data/names", "b\na\n")
    agent.run("import os; os.chdir('data'); kept = 1")
    done = agent.exec(["sort", "data/names", "-"], stdin=b"\xff\n" * 100_000)
    assert (done.returncode, done.stdout, done.stderr, done.denials) == (0, b"a\nb\n" + b"\xff\n" * 100_000, b"", [])
    done = agent.exec(["sh", "-c", "sleep 60 & ls; echo $A >&2; exit 3"], cwd="data", env={"A": "$(x)"})
    assert (done.returncode, done.stdout, done.stderr, done.truncated) == (3, b"names\n", b"$(x)\n", False)
    assert agent.exec(["true"], stdin=bytes(10**6)).returncode == 0
    done = agent.exec(["head", "-c", "11000000", "/dev/zero"])
    assert (len(done.stdout), done.truncated) == (agent.policy.limit("limit-output"), True)
    (tmp_path / "key").write_text("stand-in")
    done = agent.exec(["cat", tmp_path / "key"])
    assert done.returncode == 1 and [denial.target for denial in done.denials] == [str(tmp_path / "key")]
    with pytest.raises(pinfold.SandBoxTimeoutError, match=r"more than 0\.5 s") as late:
        agent.exec(["sh", "-c", "(sleep 1; touch late) & echo begun; wait"], timeout=0.5)
    assert late.value.stdout == b"begun\n"
    assert agent.exec(["sh", "-c", "sleep 1; ls"]).stdout == b"data\n"
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        agent.exec(["no-such-program"])
    with pytest.raises(TypeError, match="list of words"):
        agent.exec("ls -l")
    assert agent.run("kept") == pinfold.RunResult(value=1)
    with Interpreter(Policy.parse("exec=sort")) as narrow:
        assert narrow.exec(["sort"], stdin="b\na\n").stdout == b"a\nb\n"
        with pytest.raises(pinfold.RuleApiPermissionError, match="exec="):
            narrow.exec(["cat"])


def test_the_async_form_has_all_of_it(tmp_path):
    async def main():
        async with AsyncInterpreter(Policy.parse("preset=agent"), workspace=tmp_path / "work") as py:
            await py.files.write("a.sh", "echo 1")
            os.chmod(tmp_path / "work/a.sh", 0o750)
            await py.files.write("a.sh", "echo 2")
            assert stat.S_IMODE(os.stat(tmp_path / "work/a.sh").st_mode) == 0o750
            assert (await py.exec(["sh", "a.sh"])).stdout == b"2\n"
            await py.run("x = 1")
            point = await py.snapshot()
            async with py.fork() as first:
                second = await asyncio.create_task(py.fork())
                results = await asyncio.gather(first.run("x += 1; x"), second.run("x += 2; x"), py.run("x += 3; x"))
                assert [result.value for result in results] == [2, 3, 4]
                assert await first.save(tmp_path / "saved") == []
            await py.files.remove("a.sh")
            await py.restore(point)
            assert (await py.files.list(), await py.files.read("a.sh")) == (["a.sh"], b"echo 2")
            await py.load(tmp_path / "saved")
            assert (await py.run("x")).value == 2
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(py.exec([sys.executable, "-c", "while True: pass"]), 0.3)
            assert await py.run("x") == pinfold.RunResult(value=2)
            with pytest.raises(ValueError, match="not a package's name"):
                await py.install("-e .")

    asyncio.run(main())


def test_a_run_need_not_list_its_files(agent):
    code = "open('made.txt', 'a').write('x')"
    assert agent.run(code, list_files=False).files == []
    assert agent.run(code).files == ["made.txt"] and agent.files.read("made.txt") == b"xx"

"""Real programs run right under the policy that they learned, unedited, after their folder has moved."""

import shutil
from pathlib import Path

import pytest

from support.host import cannot_run
from support.servers import WebServer

pytestmark = pytest.mark.kernel

WORKLOADS = Path(__file__).parents[1] / "programs/workloads"
PROGRAMS = sorted([*WORKLOADS.glob("*.py"), *Path(__file__).with_name("programs").glob("*.py")])
MOST_RULES = 10


def rules(project):
    lines = (project / ".py-sandboxes").read_text().splitlines()
    return [line.partition("  # ")[0].strip() for line in lines if line and not line.startswith("#")]


def move(project):
    project.folder = project.folder.rename(project.folder.with_name("moved"))


def run(project, *arguments):
    """With an empty out/, and a server on a port of its own each time."""
    shutil.rmtree(project / "out", ignore_errors=True)
    (project / "out").mkdir()
    with WebServer(WORKLOADS / "data") as server:
        output = project.pinfold(*arguments, env={"SERVER_PORT": str(server.port)}).output
    return output, sorted(str(path.relative_to(project.folder)) for path in (project / "out").rglob("*"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_replays(project, program):
    if program.stem == "subprocess_tools" and not shutil.which("git"):
        cannot_run("git is not installed")
    shutil.copytree(WORKLOADS / "data", project / "data")
    shutil.copy(program, project.folder)
    project.write("private.txt")
    project.environment["SERVER_PORT"] = "1"
    learned = run(project, "learn", program.name)
    assert len(rules(project)) <= MOST_RULES
    assert str(project.root) not in (project / ".py-sandboxes").read_text()
    move(project)
    assert run(project, "run", program.name) == learned
    assert project.pinfold("explain", "read", "private.txt").returncode == 1


def test_a_folder_is_granted_if_native_code_lists_it_and_not_if_it_only_flushes_it(project):
    project.write("state/other.txt")
    project.write("out/other.txt")
    project.write(
        "main.py",
        """
        import sqlite3
        from pyarrow import fs
        sqlite3.connect("state/app.db").executescript("drop table if exists t; create table t (a)")
        open("out/part", "w").close()
        print(len(fs.LocalFileSystem().get_file_info(fs.FileSelector("out"))))
        """,
    )
    assert project.pinfold("learn", "main.py").output == "2"
    assert project.pinfold("run", "main.py").output == "2"
    assert project.pinfold("explain", "read", "state/other.txt").returncode == 1


@pytest.mark.parametrize(("rule", "place"), [("", "."), ("", ".."), ("ignore=.env", "..")])
@pytest.mark.parametrize(
    "look",
    [
        "os.path.getsize('data/a.csv')",
        "pathlib.Path('data/a.csv').exists()",
        "os.chdir('data')",
        "os.makedirs('data', exist_ok=True)",
    ],
)
def test_a_path_that_was_only_looked_at_stays_visible_and_closed(project, look, rule, place):
    """Only a path that is not near the program needs another provider for that."""
    project.write(f"{place}/data/a.csv", "1,2")
    look = look.replace("data", f"{place}/data")
    project.write(".py-sandboxes", rule)
    project.write("main.py", f"import os, pathlib\nprint({look})")
    assert project.pinfold("learn", "main.py").output == project.python("main.py").output
    line = f"os-sandbox=landlock    # main.py:2 looked at {project.root}/data"
    assert (line in (project / ".py-sandboxes").read_text()) == (place == "..")
    assert project.pinfold("run", "main.py").output == project.python("main.py").output
    assert project.pinfold("explain", "read", f"{place}/data/a.csv").returncode == 1


def test_the_provider_stays_for_looks_that_a_view_satisfies_or_that_a_library_makes(project):
    project.write("data/a.csv")
    project.write("other.zip")
    project.write(
        "main.py",
        """
        import filecmp, os
        open("data/a.csv").close()
        print(*map(os.path.exists, ["data", "data/a.csv", "..", os.environ["TMPDIR"], "absent"]))
        filecmp.cmp("other.zip", "data")
        """,
    )
    assert project.pinfold("learn", "main.py").output == "True True True True False"
    assert rules(project) == ["expose-ro=./data/a.csv", "python-import=filecmp, os"]


def test_what_a_child_program_only_looks_at_replays(project):
    project.write("near")
    project.write("../far/flag")
    project.write("main.py", "import os, sys\nos.system(f'test -e {sys.argv[1]} && echo found')")
    for path, needs_landlock in (("near", False), ("../far/flag", True)):
        assert project.pinfold("learn", "main.py", path).output == "found"
        assert ("os-sandbox=landlock" in rules(project)) == needs_landlock
        assert project.pinfold("run", "main.py", path).output == "found"


@pytest.mark.parametrize(("chosen", "path"), [("auto", "../marker"), ("unshare", "marker"), ("bwrap", "marker")])
def test_a_chosen_provider_is_not_replaced(project, chosen, path):
    project.write(path)
    project.write(".py-sandboxes", f"os-sandbox={chosen}\npython-import=os\nexec=sh\n")
    for code in (f"os.stat('{path}')", f"os.system('test -e {path}')"):
        result = project.pinfold("learn", "-c", f"import os; {code}")
        assert f"/marker, which may seem missing under os-sandbox={chosen}" in result.stderr
    assert rules(project) == [f"os-sandbox={chosen}", "python-import=os", "exec=sh"]


@pytest.mark.parametrize(
    "change",
    [
        "os.symlink('../private.txt', 'out/new')",
        "os.symlink('../private.txt', 'out/new'); os.remove('out/new')",
        "os.remove('out/old')",
        "os.rename('out/old', 'out/new')",
    ],
)
def test_a_link_that_the_run_changed_does_not_grant_its_target(project, change):
    def prepare():
        shutil.rmtree(project / "out", ignore_errors=True)
        project.write("out/kept.txt")
        (project / "out/old").symlink_to("../private.txt")

    project.write("private.txt")
    project.write("main.py", f"import os\n{change}\nprint('done')")
    prepare()
    assert project.pinfold("learn", "main.py").output == "done"
    assert rules(project) == ["expose-rw=./out", "python-import=os"]
    prepare()
    assert project.pinfold("run", "main.py").output == "done"
    assert project.pinfold("explain", "read", "private.txt").returncode == 1


def test_a_udp_server_answers_a_client_on_another_port_next_time(project):
    project.write(
        "main.py",
        """
        import socket
        server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
        server.bind(("127.0.0.1", 0))
        client.sendto(b"ping", server.getsockname())
        server.sendto(*server.recvfrom(4))
        print(client.recv(4).decode())
        """,
    )
    assert project.pinfold("learn", "main.py").output == "ping"
    assert "net=ALLOW|udp|127.0.0.1|32768-65535|OUT" in rules(project)
    assert project.pinfold("run", "main.py").output == "ping"


def test_pytest_replays(project, provider):
    project.write("pyproject.toml", '[tool.pytest.ini_options]\npythonpath = ["."]\n')
    project.write("shop/__init__.py", "import json\n\ndef total(text): return sum(json.loads(text))\n")
    project.write("tests/conftest.py", "import pytest\n\n@pytest.fixture\ndef text(): return '[1, 2]'\n")
    project.write(
        "tests/test_shop.py",
        """
        from shop import total

        def test_total(text, tmp_path, capfd):
            (tmp_path / "prices").write_text(text)
            assert total((tmp_path / "prices").read_text()) == 3
        """,
    )
    project.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert "1 passed" in project.pinfold("learn", f"--os-sandbox={provider}", "-m", "pytest", "-q").output
    assert {"expose-rw=.", "expose-rw=${POLICY_DIR}"}.isdisjoint(rules(project))
    move(project)
    replay = project.pinfold("run", f"--os-sandbox={provider}", "-m", "pytest", "-q").output
    assert "1 passed" in replay and "warning" not in replay


def test_local_modules_are_granted_by_name(project, any_provider):
    project.write("helper.py", "import math\nvalue = math.floor(1.5)")
    project.write("plugin/__init__.py", "value = 2")
    project.write("lib/extra.py", "value = 3")
    project.write("../path/elsewhere.py", "value = 4")
    project.write(
        "main.py",
        """
        import pkgutil, sys, helper, elsewhere
        sys.path.append("lib")
        import extra
        print(helper.value, pkgutil.resolve_name("plugin:value"), extra.value, elsewhere.value)
    """,
    )
    project.environment["PYTHONPATH"] = str(project.root / "path")
    project.python("main.py")  # Leaves bytecode, which the learning run reads in place of the sources.
    assert project.pinfold("learn", f"--os-sandbox={any_provider}", "main.py").output == "1 2 3 4"
    assert rules(project) == [
        "env=PYTHONPATH=${PYTHONPATH}",
        "python-import=elsewhere, extra, helper, math, pkgutil, plugin, sys, lib",
    ]
    move(project)
    for cache in list(project.root.rglob("__pycache__")):
        shutil.rmtree(cache)
    assert project.pinfold("run", f"--os-sandbox={any_provider}", "main.py").output == "1 2 3 4"


def test_absolute_paths_replay_from_another_directory_after_a_move(project):
    project.write("data/a.txt", "a")
    project.write("beside.txt", "b")
    project.write(
        "main.py",
        """
        import pathlib, sys
        text = open(sys.argv[1]).read() + pathlib.Path(__file__).with_name("beside.txt").read_text()
        open("copy.txt", "w").write(text)
        """,
    )
    assert project.pinfold("learn", project / "main.py", project / "data/a.txt").returncode == 0
    move(project)
    arguments = "--policy", project / ".py-sandboxes", project / "main.py", project / "data/a.txt"
    assert project.pinfold("run", *arguments, cwd=project.home).output == ""
    assert (project.home / "copy.txt").read_text() == "ab"


def test_a_kubernetes_secret_replays_after_an_update(project, provider):
    volume = project.root / "secrets"

    def update(version, token):
        old = (volume / "..data").resolve()
        project.write(volume / version / "token", token)
        (volume / "..data_tmp").symlink_to(version)
        (volume / "..data_tmp").rename(volume / "..data")
        shutil.rmtree(old) if old.name != "..data" else (volume / "token").symlink_to("..data/token")

    update("..2030_01_02_03_04_05.123456789", "first")
    project.write("main.py", f"import os\nprint(open(os.path.realpath('{volume}/token')).read())")
    assert project.pinfold("learn", f"--os-sandbox={provider}", "main.py").output == "first"
    assert f"expose-ro={volume}/token" in rules(project) and "2030" not in str(rules(project))
    update("..2030_02_02_03_04_05.987654321", "second")
    assert project.pinfold("run", f"--os-sandbox={provider}", "main.py").output == "second"


@pytest.mark.parametrize(
    ("name", "end", "rule"),
    [("shop-1.0", "shutil.rmtree(name)", "./shop-1.0"), ("stage-4711", "os.rename(name, 'site')", ".")],
)
def test_a_staging_directory_replays(project, name, end, rule):
    code = f"import os, shutil\nname = {name!r}\nos.mkdir(name)\nopen(name + '/a', 'w')\nprint(os.listdir(name))\n{end}"
    project.write("main.py", code + "\nos.system('mkdir -p made-by-a-child')")
    assert project.pinfold("learn", "main.py").output == "['a']"
    assert f"expose-rw={rule}" in rules(project)
    shutil.rmtree(project / "site", ignore_errors=True)
    project.write("main.py", code.replace("4711", "4712"))
    assert project.pinfold("run", "main.py").output == "['a']"


def test_a_cache_that_the_first_run_filled_can_be_read_by_the_next(project):
    code = """
        import os, pickle
        try:
            print(pickle.load(open("__pycache__/main.answer", "rb")))
        except FileNotFoundError:
            os.makedirs("__pycache__", exist_ok=True)
            pickle.dump(42, open("__pycache__/main.answer", "wb"))
    """
    project.write("main.py", code)
    assert project.pinfold("learn", "main.py").output == ""
    assert project.pinfold("run", "main.py").output == "42"
    shutil.rmtree(project / "__pycache__")
    assert [project.pinfold("run", "main.py").output for _ in range(2)] == ["", "42"]


def test_native_code_that_lists_the_scripts_directory_replays(project):
    project.write("a.csv")
    project.write(
        "main.py", "from pyarrow import fs\nprint(len(fs.LocalFileSystem().get_file_info(fs.FileSelector('.'))))"
    )
    project.write(".py-sandboxes")
    assert project.pinfold("learn", "main.py").output == "3"
    assert project.pinfold("run", "main.py").output == "3"


def test_the_script_of_a_child_python_is_exposed_alone(project):
    project.write("tools/child.py", "import json\nprint(json.dumps(1))")
    project.write("main.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'tools/child.py'], check=True)")
    assert project.pinfold("learn", "main.py").output == "1"
    assert [rule.rpartition("/")[2] for rule in rules(project) if "expose" in rule or "tools" in rule] == ["child.py"]
    assert project.pinfold("run", "main.py").output == "1"

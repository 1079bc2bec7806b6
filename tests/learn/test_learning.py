"""What a real learning run writes."""

import signal

import pytest

from pinfold import Policy
from support.project import PINFOLD, PYTHON_SB

pytestmark = pytest.mark.kernel


def text(project):
    return (project / ".py-sandboxes").read_text()


def rules(project):
    return [line.partition("  # ")[0].strip() for line in text(project).splitlines() if line and line[0] != "#"]


def learn(project, code, *options, **keywords):
    project.write("main.py", code)
    return project.pinfold("learn", *options, "main.py", **keywords)


def test_it_says_what_it_does_and_who_needed_each_rule(project, any_provider):
    project.write("data/a.txt", "a")
    project.write("data/b.txt", "b")
    code = "import linecache\nprint(linecache.getline('data/a.txt', 1))\nopen('made', 'w')"
    result = learn(project, code, f"--os-sandbox={any_provider}")
    assert result.output == "a"
    assert "everything is allowed except" in result.stderr and "added 3 rules" in result.stderr
    assert text(project).startswith(
        "# Files. expose-ro=PATH reads, expose-rw=PATH also writes, ignore=GLOB hides.\n"
        "expose-ro=./data/a.txt    # main.py:2, through linecache\n"
        "expose-rw=./made          # main.py:3\n"
    )
    assert project.pinfold("run", "main.py").output == "a"
    for other in ("open('data/b.txt')", "open('data/a.txt', 'w')", "import json"):
        assert "to allow it, add" in project.run(other, None).stderr


def test_nothing_is_learned_for_a_failed_probe_or_for_what_is_always_granted(project):
    code = """
        import os, subprocess, tempfile
        for probe in (lambda: open("absent"), lambda: __import__("absent"),
                      lambda: os.listdir("absent"), lambda: subprocess.run(["absent-tool"])):
            try:
                probe()
            except (FileNotFoundError, ImportError):
                print("absent")
        os.getenv("UNSET"), open(os.devnull, "w"), tempfile.NamedTemporaryFile(), open(os.__file__)
    """
    learned = learn(project, code).output
    assert [rule for rule in rules(project) if rule != "env=PATH=${PATH}"] == ["python-import=os, subprocess, tempfile"]
    assert project.pinfold("run", "main.py").output == learned


def test_only_variables_read_by_name_are_learned_and_never_their_values(project):
    code = "import os\nos.environ.copy(), dict(os.environ), list(os.environ.items())\nprint(os.getenv('API_TOKEN'))"
    assert learn(project, code, env={"API_TOKEN": "stand-in-1", "OTHER_KEY": "stand-in-2"}).output == "stand-in-1"
    assert rules(project) == ["env=API_TOKEN=${API_TOKEN}", "python-import=os"]
    assert "RISKY: probably forwards a secret" in text(project)
    assert "stand-in" not in text(project)


@pytest.mark.parametrize(
    "search",
    [
        "print({name: value for name, value in os.environ.items() if name.startswith('TOOL_')})",
        "for name in os.environ:\n    if name.startswith('TOOL_'):\n        print({name: os.environ[name]})",
    ],
    ids=["comprehension", "loop"],
)
def test_variables_that_are_sought_by_their_prefix_are_learned(project, search):
    variables = {"TOOL_COLOUR": "red", "OTHER_COLOUR": "blue"}
    assert learn(project, "import os\n" + search, env=variables).output == "{'TOOL_COLOUR': 'red'}"
    assert rules(project) == ["env=TOOL_COLOUR=${TOOL_COLOUR}", "python-import=os"]
    assert project.pinfold("run", "main.py", env=variables).output == "{'TOOL_COLOUR': 'red'}"


def test_what_the_policy_forbids_stays_forbidden(project):
    project.write(".env", "x")
    project.write(".py-sandboxes", "ignore=.env\nunenv=TOKEN\npython-api=DENY:os.umask\npython-import=os\n")
    code = """
        import os
        for attempt in (lambda: open(".env"), lambda: os.umask(0), lambda: os.environ["TOKEN"],
                        lambda: open(".py-sandboxes", "a")):
            try:
                attempt()
            except (OSError, KeyError):
                print("refused")
    """
    before = text(project)
    assert learn(project, code, env={"TOKEN": "t"}).output.split() == ["refused"] * 4
    assert text(project) == before


def test_names_and_ports(project, server):
    code = """
        import os, socket
        socket.create_connection(("localhost", int(os.environ["PORT"]))).close()
        own = socket.create_server(("localhost", 0))
        socket.create_connection(own.getsockname()).close()
    """
    assert learn(project, code, env={"PORT": str(server.port)}).returncode == 0
    assert rules(project)[:3] == [
        "env=PORT=${PORT}",
        "net=ALLOW|tcp|localhost|${PORT}|OUT",
        "net=ALLOW|tcp|localhost|0|IN",
    ]


def test_child_programs_are_seen(project):
    project.write("list.txt", "b\na\n")
    learned = learn(project, "import os\nos.system('sort list.txt > sorted.txt')")
    assert learned.returncode == 0
    assert {"expose-ro=./list.txt", "expose-rw=./sorted.txt", "exec=sh", "exec=sort"} <= set(rules(project))
    (project / "sorted.txt").unlink()
    assert project.pinfold("run", "main.py").returncode == 0
    assert (project / "sorted.txt").read_text() == "a\nb\n"
    assert project.pinfold("explain", "exec", "cat").returncode == 1


def test_variables_that_no_python_code_reads(project):
    project.write("tool", "#!/bin/sh\necho $TOOL_MODE ${TOOL_TOKEN:+set} $MY_OTHER_MODE\n").chmod(0o755)
    code = "import subprocess, time\nprint(time.strftime('%Z'), flush=True)\nsubprocess.run('./tool')"
    env = {"TZ": "ABC-3", "TOOL_MODE": "fast", "TOOL_TOKEN": "stand-in", "OTHER_MODE": "x", "LC_COLLATE": "de_DE.UTF-8"}
    learned = learn(project, code, env=env)
    assert learned.output.split() == ["ABC", "fast", "set"]
    assert [rule.split("=")[1] for rule in rules(project) if rule.startswith("env=") and "PATH" not in rule] == [
        *("LC_COLLATE", "TOOL_MODE", "TZ")
    ]
    assert "tool may read TOOL_TOKEN, which looks secret; if it must, add env=TOOL_TOKEN=" in learned.stderr
    assert project.pinfold("run", "main.py", env=env).output.split() == ["ABC", "fast"]


def test_it_says_what_an_ignore_rule_hid(project):
    for name in ("keys/a.key", "keys/a.txt", "b.key", "c.key", "d.key"):
        project.write(name)
    project.write(".py-sandboxes", "ignore=*.key\n")
    code = """
        import os
        print(os.listdir("keys"), os.path.exists("b.key"), os.path.exists("absent.key"), flush=True)
        os.system("cat c.key || echo absent")
    """
    result = learn(project, code)
    assert result.output.split() == ["['a.txt']", "False", "False", "absent"]
    hidden = [line.split()[2] for line in result.stderr.splitlines() if "exists, but ignore=*.key hid it" in line]
    assert sorted(hidden) == ["./b.key", "./c.key", "./keys/a.key"]


def test_eval_keys(project):
    assert learn(project, "print(eval('len([1, 2]) + 1'))").output == "3"
    assert sorted(rules(project)) == ["eval-call=len", "eval-syntax=arith"]
    assert project.pinfold("run", "main.py").output == "3"


def test_hostile_file_names_stay_one_rule_each(project):
    names = ["a\nexpose-rw=~", "b #c", "d, ./e", "*", "${HOME}", '"f\\', "g\udcff\r", " h ", "~"]
    names = [f"{index}/{name.replace('/', '')}" for index, name in enumerate(names)]
    for name in names:
        project.write(name, "x")
    project.write("hostile\nexpose-rw=~ #.py", f"for name in {names!a}: print(open(name).read())")
    learned = project.pinfold("learn", "hostile\nexpose-rw=~ #.py").output
    found = Policy.load(project / ".py-sandboxes").rules
    assert sorted((rule.key, "/".join(rule.value.split("/")[-2:])) for rule in found) == [
        ("expose-ro", n) for n in names
    ]
    assert project.pinfold("run", "hostile\nexpose-rw=~ #.py").output == learned


def test_runs_at_once_all_add_their_rules(project):
    names = [f"file{index}" for index in range(4)]
    project.write("main.py", "import sys\nopen(sys.argv[1])\nprint(flush=True)\nsys.stdin.read()")
    runs = [project.start([PINFOLD, "learn", "main.py", project.write(name).name]) for name in names]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.close()
    assert [run.wait(60) for run in runs] == [0] * 4
    assert sorted(rules(project)) == [*(f"expose-ro=./{name}" for name in names), "python-import=sys"]
    assert sorted(path.name for path in project.folder.iterdir()) == [".py-sandboxes", *names, "main.py"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_it_saw(project, number):
    project.write("main.py", "import time\nprint(flush=True)\ntime.sleep(60)")
    run = project.start([PINFOLD, "learn", "main.py"])
    run.stdout.readline()
    run.send_signal(number)
    assert "may be incomplete" in project.finish(run).stderr
    assert rules(project) == ["python-import=time"]


def test_a_killed_run_leaves_the_policy_whole(project):
    project.write(".py-sandboxes", "# mine\n")
    project.write("main.py", "import time\nprint(flush=True)\ntime.sleep(60)")
    run = project.start([PINFOLD, "learn", "main.py"])
    run.stdout.readline()
    run.kill()
    project.finish(run)
    assert text(project).startswith("# mine\n")
    assert rules(project) in ([], ["python-import=time"])


def test_a_failed_run_keeps_its_status_and_what_it_saw(project):
    result = learn(project, "import json\nraise SystemExit(3)")
    assert result.returncode == 3
    assert "may be incomplete" in result.stderr and "may be incomplete" in text(project)
    assert rules(project) == ["python-import=json"]


def test_a_mistyped_script_leaves_the_built_in_policy_in_force(project):
    project.write("main.py", "import json\nprint('ran')")
    result = project.pinfold("learn", "mian.py")
    assert result.returncode == 2 and "'.py-sandboxes' was not made" in result.stderr
    assert project.pinfold("run", "main.py").output == "ran"
    assert project.pinfold("learn", "-c", "pass").returncode == 0
    assert rules(project) == []


def test_work_on_a_librarys_thread_is_put_down_to_that_library(project):
    project.write("data.json", "{}")
    learn(project, "import threading, numpy\nthreading.Thread(target=numpy.loadtxt, args=['data.json', str]).start()")
    assert "expose-ro=./data.json    # numpy" in text(project)


def test_the_other_ways_to_learn(project):
    project.write("main.py", "import json")
    assert project.execute([PYTHON_SB, "--learn=first", "main.py"]).returncode == 0
    project.write(".py-sandboxes", "learn=second")
    assert project.pinfold("run", "main.py").returncode == 0
    assert all("python-import=json" in (project / name).read_text() for name in ("first", "second"))


@pytest.mark.parametrize(
    ("options", "cause"), [([], "locks the policy"), (["--policy", "no/such"], "directory does not exist")]
)
def test_a_run_that_could_not_write_does_not_start(project, options, cause):
    project.write(".py-sandboxes", "learn=false")
    result = learn(project, "print('ran')", *options)
    assert (result.returncode, result.stdout) == (125, "")
    assert cause in result.stderr

"""What is allowed behaves as in plain Python."""

import pytest

LOOKS = """
    import _thread, builtins, copy, ctypes, importlib, inspect, os, pickle, posix
    import signal, socket, sys, threading, traceback
    functions = [os.stat, os.open, os.listdir, os.scandir, os.umask, os.execv, os.putenv, signal.alarm, pickle.loads]
    functions += [_thread.start_new_thread, builtins.__import__, sys.addaudithook]
    for function in functions:
        class Holder:
            attribute = function
        print(function, function.__name__, function.__module__, function.__doc__, inspect.isbuiltin(function))
        print(Holder().attribute is function)
        print(pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function)
        print(function in os.supports_fd, function in os.supports_dir_fd, function in os.supports_follow_symlinks)
    for function in (os.stat, os.open, os.umask, importlib.reload, threading.settrace, ctypes.cast):
        print(inspect.signature(function))
    print(os.stat is posix.stat, socket.socket.connect.__name__, isinstance(socket.socket(), socket.SocketType))
    for action in [
        lambda: os.stat("absent"),
        lambda: os.stat(1.5),
        lambda: os.open("absent", os.O_RDONLY),
        lambda: os.open("a\\0b", os.O_RDONLY),
        lambda: os.listdir("main.py"),
        lambda: open(""),
        lambda: open("."),
        lambda: os.mkdir("."),
        lambda: os.umask("x"),
        lambda: __import__(1),
        lambda: __import__("x", level=1),
        lambda: socket.socket().connect("x"),
    ]:
        try:
            action()
        except Exception as error:
            print(repr(error), [frame.name for frame in traceback.extract_tb(error.__traceback__)])
"""


def test_wrappers_are_invisible(project):
    policy = "python-import=@stdlib, x\nexpose-rw=.\nignore=*.pem\npython-api=ALLOW:*"
    assert project.run(LOOKS, policy, provider="subprocess").output == project.python("main.py").output


def test_deepcopy_keeps_true_ids_once_it_is_sped_up(run):
    code = """
        import copy
        shared = [1]
        class Node:
            def __deepcopy__(self, memo):
                return memo[id(shared)]
        copy.deepcopy([[n] for n in range(20_000)])
        first, second = copy.deepcopy([shared, Node()])
        print(copy.id is not id, first is second is not shared)
        print(all(copy.id(x) == id(x) for x in (1, None, int, shared)))
    """
    assert run(code, "python-import=copy").output == "True True\nTrue"


def test_finalizers_at_exit_are_still_served_and_guarded(run, project):
    code = """
        class Last:
            def __del__(self, open=open, attempt=attempt):
                with open("allowed", "w") as file:
                    file.write(attempt(open, "denied", "w"))
        last = Last()
    """
    assert run(code, "expose-rw=allowed").stderr == ""
    assert (project / "allowed").read_text() != "ok" and not (project / "denied").exists()


LIBRARIES = {
    "pandas": (
        "import pandas\npandas.read_csv('in.csv').groupby('a').sum().to_csv('out/x')\nprint(open('out/x').read())",
        "python-import=pandas\nexpose-ro=in.csv\nexpose-rw=out",
    ),
    "numpy": ("import numpy\nprint(numpy.linalg.det(numpy.eye(3)))", "python-import=numpy"),
    "pydantic": (
        "import pydantic\nclass Row(pydantic.BaseModel):\n    size: 'int'\nprint(Row(size='1'))",
        "python-import=pydantic",
    ),
    "jinja2": ("import jinja2\nprint(jinja2.Template('{{ 1 + 1 }}').render())", "python-import=jinja2"),
    "matplotlib": (
        "from matplotlib.figure import Figure\nprint(Figure().gca().plot([1, 2])[0].figure.savefig('out/a.png'))",
        "python-import=matplotlib\nexpose-rw=out\npython-api=ALLOW:threads",
    ),
    "asyncio": (
        "import asyncio\nprint(asyncio.run(asyncio.to_thread(int, '4')))",
        "python-import=asyncio\npython-api=ALLOW:threads",
    ),
}
EXPECTED = {
    "pandas": "a,b\n1,5",
    "numpy": "1.0",
    "pydantic": "size=1",
    "jinja2": "2",
    "matplotlib": "None",
    "asyncio": "4",
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_real_libraries_run_under_small_policies(project, name):
    project.write("in.csv", "a,b\n1,2\n1,3\n")
    project.write("out/keep")
    assert project.run(*LIBRARIES[name], provider="subprocess").output == EXPECTED[name]


def test_requests_runs_under_a_small_policy_without_a_denial(denials, server):
    code = f"import requests\nassert requests.get('{server.url}/hello.txt').text == 'hello'"
    assert denials(code, f"python-import=requests\nnet=ALLOW|tcp|127.0.0.1|{server.port}|OUT") == []


def test_pytest_runs_under_a_small_policy(project):
    project.write("pytest.ini")
    project.write(
        "test_it.py", "import pytest\ndef test_json():\n    with pytest.raises(ImportError):\n        import json"
    )
    policy = (
        "python-import=pytest\nexpose-rw=.\npython-api=ALLOW:faulthandler.enable\nenv=PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"
    )
    project.prepare("", policy, provider="subprocess")
    assert "1 passed" in project.pinfold("run", "-m", "pytest", "-q").output


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_guards_still_decide_while_the_interpreter_exits(run, in_a_cycle):
    code = f"""
        import os, socket
        class Last:
            def __del__(self, attempt=attempt, os=os, socket=socket.socket, open=open):
                print(attempt(os.umask, 0), attempt(os.setsid), attempt(open, "new", "w"), attempt(os.system, ":"))
                with socket() as server:
                    print(attempt(server.listen))
        last = Last()
        last.next = last if {in_a_cycle} else None
    """
    assert run(code, "python-import=*\npython-api=ALLOW:os.umask").output.split() == [
        "ok",
        "RuleApiPermissionError",
        "RulePermissionError",
        "RuleApiPermissionError",
        "RulePermissionError",
    ]

"""An `Interpreter` gives plain Python's result, or says why not, also under load."""

import collections
import contextlib
import dataclasses
import functools
import os
import threading
import time
import types
import warnings

import numpy as np
import pandas as pd
import pydantic
import pytest
import requests

import pinfold
from pinfold import AsyncInterpreter, Interpreter, Policy
from pinfold._os.linux import procfs
from pinfold._workers.host.interpreter.instructions import describe
from pinfold._workers.host.interpreter.tools import Toolbox
from support.project import eventually

pytestmark = pytest.mark.kernel

TOKEN = "stand-in/token+0123456789"


@pytest.mark.parametrize("kind", [Interpreter, AsyncInterpreter])
def test_the_policy_cannot_be_replaced(kind):
    py = kind(Policy.parse("python-import=math"))
    with pytest.raises(AttributeError, match="make a new Interpreter"):
        py.policy = Policy.parse("")
    assert py.policy == Policy.parse("python-import=math")


def test_an_object_that_holds_a_secret_stays_in_the_application(server, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    url = f"http://127.0.0.1:{server.port}/hello.txt"
    ways = {
        "header": {"headers": {"Authorization": f"Bearer {TOKEN}"}},
        "basic": {"auth": ("me", TOKEN)},
        "query": {"params": {"key": TOKEN}},
        "none": {},
    }

    def fail():
        requests.get(f"{url}.absent", params={"key": TOKEN}).raise_for_status()

    tools = {"get": lambda way: [{"reply": requests.get(url, **ways[way])}], "fail": fail, "tell": lambda: TOKEN}
    with warnings.catch_warnings(record=True) as caught, Interpreter(Policy.parse(""), tools=tools) as py:
        warnings.simplefilter("always")
        for way in ("header", "basic", "query"):
            error = str(py.run(f"get({way!r})").error)
            assert "'get'" in error and "requests.models.Response" in error and "SHOP_TOKEN" in error
        assert py.run("get('none')[0]['reply'].text").value == "hello"
        assert "key=[the value of SHOP_TOKEN]" in str(py.run("fail()").error)
        assert py.run("tell()").value == TOKEN  # Plain data is the application's own choice.
        assert py.run("len(reply.text)", {"reply": requests.get(url, **ways["header"])}).value == 5
    from_tool, from_input = (str(each.message) for each in caught if each.category is RuntimeWarning)
    assert "the tool 'get' returned an object of type requests.models.Response" in from_tool
    assert "the input 'reply'" in from_input and "SHOP_TOKEN" in from_input

    forwarding = Policy.parse("env=SHOP_TOKEN=${SHOP_TOKEN}")
    with Interpreter(forwarding, tools=tools) as py, pytest.warns(RuntimeWarning):
        assert TOKEN in py.run("get('header')[0]['reply'].request.headers['Authorization']").value


@dataclasses.dataclass(slots=True)
class Slotted:
    reply: object


class Model(pydantic.BaseModel, extra="allow"):
    pass


class Rows(list):
    pass


def with_attribute(value, reply):
    value.reply = reply
    return value


def with_metadata(value, reply):
    value.attrs["reply"] = reply
    return value


@pytest.mark.parametrize(
    "wrap",
    [
        lambda reply: collections.deque([reply]),
        lambda reply: pd.Series([reply]),
        lambda reply: pd.DataFrame({"reply": [reply]}),
        lambda reply: with_metadata(pd.DataFrame({"number": [1]}), reply),
        lambda reply: np.array([(1, reply)], [("number", int), ("reply", object)]),
        lambda reply: np.ma.array([reply]),
        Slotted,
        lambda reply: Model(reply=reply),
        lambda reply: with_attribute(Rows(), reply),
    ],
)
def test_an_object_is_found_inside_any_kind_of_data(wrap, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    toolbox, holder = Toolbox(Policy.parse(""), ()), wrap(types.SimpleNamespace(token=TOKEN))
    with pytest.warns(RuntimeWarning, match="SimpleNamespace"):
        with pytest.raises(pinfold.SandBoxProtocolError, match="SHOP_TOKEN"):
            toolbox.pack_result("get", holder)
    with pytest.warns(RuntimeWarning, match="SHOP_TOKEN"):
        toolbox.pack_inputs({"holder": holder})
    with warnings.catch_warnings(action="error"):
        toolbox.pack_result("get_data", wrap("text"))


def test_a_secret_rule_marks_a_secret_of_any_name(monkeypatch):
    monkeypatch.setenv("SHOP_PAT", TOKEN)
    error = ValueError(f"bad key {TOKEN}")
    assert TOKEN in Toolbox(Policy.parse(""), ()).pack_error(error)["message"]
    toolbox = Toolbox(Policy.parse("secret=SHOP_PAT|https://shop.test"), ())
    assert toolbox.pack_error(error)["message"] == "bad key [the value of SHOP_PAT]"
    with pytest.warns(RuntimeWarning), pytest.raises(pinfold.SandBoxProtocolError, match="SHOP_PAT"):
        toolbox.pack_result("get", types.SimpleNamespace(token=TOKEN))


def test_a_tools_signature_does_not_show_a_secret(py, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)

    def fetch(url, header=TOKEN, password="literal", session=requests, verb="GET"):
        pass

    py.tools.update(fetch=fetch, bound=functools.partial(fetch, header="literal"))
    shown = py.run("import inspect\n[str(inspect.signature(tool)) for tool in (fetch, bound)]").value
    assert shown[0] == "(url, header=..., password=..., session=..., verb='GET')"
    assert "literal" not in shown[1] + py.instructions and TOKEN not in py.instructions


def test_the_model_is_told_whether_the_applications_modules_can_be_read(tmp_path, monkeypatch):
    (tmp_path / "shop_settings.py").write_text("KEY = 'stand-in'")
    monkeypatch.syspath_prepend(tmp_path)
    with Interpreter(Policy.parse("python-import=*")) as py:
        assert py.run("import shop_settings\nshop_settings.KEY").value == "stand-in"
        assert "the application's own modules" in py.instructions and "@installed" in py.instructions
    with Interpreter(Policy.parse("python-import=@installed")) as py:
        assert "- Imports: the standard library and any installed package\n" in py.instructions
        assert py.run("import idna, json").error is None
        assert isinstance(py.run("import shop_settings").error, ImportError)


def test_the_model_is_told_which_requests_it_may_send(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    rules = """
        http=ALLOW|GET,HEAD|https://shop.example/v1/*
        http=DENY|*|https://shop.example/v1/admin
        secret=SHOP_TOKEN|https://shop.example
    """
    text = describe(Policy.parse(rules), None, [], None)
    assert "\n- Network: send GET or HEAD https://shop.example/v1/*\n" in text
    assert "\n- Never: send any method https://shop.example/v1/admin\n" in text
    assert "header: SHOP_TOKEN for https://shop.example\n" in text and TOKEN not in text


LEFT_TO_THE_END = """
import atexit, pathlib, threading
threading.Timer(0.2, pathlib.Path(out, "thread").write_text, ["42"]).start()
atexit.register(pathlib.Path(out, "atexit").write_text, "42")
file = open(f"{out}/unclosed", "w")
file.write("42")
"""


@pytest.mark.parametrize("end", ["close", "reset"])
def test_the_code_ends_as_a_script_does(tmp_path, end):
    with Interpreter(Policy.parse(f"python-import=@stdlib\npython-api=ALLOW:threads\nexpose-rw={tmp_path}")) as py:
        assert py.run(LEFT_TO_THE_END, {"out": str(tmp_path)}).error is None
        getattr(py, end)()
        written = {path.name: path.read_text() for path in tmp_path.iterdir()}
        assert written == dict.fromkeys(["thread", "atexit", "unclosed"], "42")


def test_a_thread_that_outlasts_the_timeout_at_the_end_is_reported():
    py = Interpreter(Policy.parse("python-import=threading\npython-api=ALLOW:threads"), timeout=0.3)
    py.run("import threading\nthreading.Timer(60, print).start()", timeout=20)
    with pytest.warns(RuntimeWarning, match="killed after 0.3 s"):
        py.close()


def test_refusals_of_native_code_and_children_are_listed(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NOWHERE", raising=False)
    monkeypatch.setenv("WITHHELD", "1")
    for name in ("open", "closed"):
        (tmp_path / name).write_text("text")
    rules = "python-import=@stdlib\npython-api=ALLOW:native\nexec=cat\nexpose-ro=./open\n"
    with Interpreter(Policy.parse(f"{rules}os-sandbox={provider}")) as py:
        assert py.run("import ctypes, os, subprocess").denials == []
        for code in ("ctypes.CDLL(None).open(name.encode(), 0) > 0", "subprocess.call(['cat', name]) == 0"):
            allowed, refused = (py.run(code, {"name": name}) for name in ("open", "closed"))
            assert (allowed.value, allowed.denials, refused.value) == (True, [], False)
            assert [denial.suggestion for denial in refused.denials] == ["expose-ro=./closed"]
        result = py.run("os.getenv('NOWHERE'), os.getenv('WITHHELD')")
        assert [denial.target for denial in result.denials] == ["WITHHELD"]


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ("limit-output=100", "print('x' * 200)"),
        ("limit-memory=100MB", "x = b'x' * 300_000_000\nimport time\ntime.sleep(5)"),
        ("limit-cpu=300ms", "while True: pass"),
        (
            "limit-processes=4",
            "import subprocess\nx = [subprocess.Popen(['sleep', '5']) for _ in range(9)]\nx[0].wait()",
        ),
        ("limit-file-size=1KB", "import tempfile\ntempfile.TemporaryFile(buffering=0).writelines([b'x' * 900] * 9)"),
    ],
)
def test_a_limit_names_itself(rule, code):
    with Interpreter(Policy.parse(f"python-import=@stdlib\nexec=sleep\n{rule}"), timeout=30) as py:
        result = py.run(code)
        assert rule in [denial.rule for denial in result.denials]
        assert f"limit '{rule}'" in result.text
        assert py.run("1").value == 1


SPIN = """
import concurrent.futures, threading, time
turns = 0
def spin():
    global turns
    while True:
        turns += 1
def crawl():
    global turns
    while True:
        turns += 1
        time.sleep(0.005)
pool = concurrent.futures.ThreadPoolExecutor(2)
pool.submit(int).result()
"""


@pytest.mark.parametrize(
    ("before", "code"),
    [
        ("", "thread = threading.Thread(target=spin); thread.start(); thread.join()"),
        ("", "thread = threading.Thread(target=crawl); thread.start(); thread.join()"),
        ("thread = threading.Thread(target=spin); thread.start()", "thread.join()"),
        ("", "[job.result() for job in [pool.submit(spin) for _ in range(3)]]"),
    ],
)
def test_a_timeout_stops_the_threads_too(py, before, code):
    py.run(SPIN + before)
    result = py.run(code, timeout=0.2)
    assert (type(result.error), result.state_lost) == (pinfold.SandBoxTimeoutError, False)
    assert py.run("seen = turns\ntime.sleep(0.1)\n0 < seen == turns, pool.submit(int).result()").value == (True, 0)


def test_a_thread_that_will_not_stop_costs_the_state(py):
    code = "import hashlib, threading\nt = threading.Thread(target=hashlib.pbkdf2_hmac, args=('md5', b'', b'', 10**9))"
    result = py.run(f"{code}\nt.start()\nt.join()", timeout=0.2)
    assert (type(result.error), result.state_lost) == (pinfold.SandBoxTimeoutError, True)


def test_a_busy_interpreter_works_in_a_forked_application(project):
    script = """
        import os, threading, warnings, pinfold
        warnings.simplefilter("ignore", DeprecationWarning)
        busy, forked = threading.Event(), threading.Event()
        py = pinfold.Interpreter(pinfold.Policy.parse(""), tools={"wait": lambda: (busy.set(), forked.wait())})
        thread = threading.Thread(target=py.run, args=["x = 1; wait()"])
        thread.start()
        busy.wait()
        if not os.fork():
            result = py.run("'x' in globals()", timeout=20)
            print(result.value, result.state_lost, flush=True)
            py.close()
            os._exit(0)
        os.wait()
        forked.set()
        print(py.run("x").value)
    """
    project.write("main.py", script)
    assert project.python("main.py").output == "False True\n1"


def test_many_runs_keep_only_the_sources_that_are_still_needed(py):
    py.run("import linecache, sys\ndef fail():\n    return 1 / 0")
    code = f"def again():\n    return [x for x in 'ab']\nagain()\n# {'x' * 2000}\nsys.getallocatedblocks()"
    blocks = [py.run(code).value for _ in range(2000)]
    assert blocks[-1] - blocks[500] < 1500
    assert py.run("sum(name.startswith('<run') for name in linecache.cache)").value <= 3
    assert "return 1 / 0" in py.run("fail()").traceback


def test_a_traceback_points_at_the_right_line_and_column(py):
    assert "    x = 1 + nope\n            ^^^^\n" in py.run("text = '\u2028\f'\nx = 1 + nope").traceback


def test_an_idle_interpreter_wakes_no_thread(agent):
    """Those of the application, the worker and a snapshot. The supervisor has a test of its own."""
    agent.async_tools["tool"] = int
    agent.run("await tool()", on_output=print)
    agent.snapshot()
    ours = [f"/proc/self/task/{each.native_id}" for each in threading.enumerate() if each.name == "pinfold"]
    confined = [f"/proc/{pid}" for pid in procfs.descendants(os.getpid()) if _works_in(pid, agent.workspace)]
    assert ours and len(confined) == 2

    def is_idle():
        before = [_switches(path) for path in ours + confined]
        time.sleep(0.5)
        return before == [_switches(path) for path in ours + confined]

    assert eventually(is_idle)


def _works_in(pid, directory):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/cwd") == directory


def _switches(path):
    with contextlib.suppress(OSError), open(f"{path}/status") as status:
        return [line for line in status if "ctxt_switches" in line]


def test_an_error_that_is_false_is_still_in_the_text():
    class NoFindings(Exception):
        def __len__(self):
            return 0

    assert "NoFindings: none" in pinfold.RunResult(error=NoFindings("none")).text

"""Code as models write it: for a notebook."""

import asyncio
import io
import json
import threading

import PIL.Image
import pytest

from pinfold import AsyncInterpreter, Interpreter, Policy, RuleApiPermissionError, RuleModuleNotFoundError, Template

pytestmark = pytest.mark.kernel


def test_await_futures_and_exits(py):
    py.run("import asyncio\nasync def work():\n    return 6")
    assert py.run("task = asyncio.create_task(work())\nawait task").value == 6
    assert py.run("await work()\nasyncio.get_running_loop() and 6").value == 6
    assert py.run("asyncio.run(work())").value == 6
    py.run("from __future__ import annotations")
    assert py.run("def f(x: Later): pass\nf.__annotations__").value == {"x": "Later"}
    test = "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert {}\nunittest.main()"
    passing, failing = py.run(test.format(True)), py.run(test.format(False))
    assert passing.error is None and passing.stderr.endswith("OK\n")
    assert "SystemExit" in failing.traceback


def test_the_text_has_the_codes_own_repr(py):
    assert py.run("import collections\ncollections.namedtuple('Point', 'x y')(1, 2)").text == "Value:\nPoint(x=1, y=2)"
    result = py.run("import pandas\npandas.set_option('display.max_rows', 200)\npandas.DataFrame({'n': [7.5] * 150})")
    assert result.text.count("7.5") == 150 and len(result.value) == 150
    assert "<table" in result.outputs[0]["text/html"]


@pytest.mark.parametrize(
    "disturbance",
    [
        "sys.stdout = sys.stderr = io.StringIO()",
        "sys.stdout.close(); sys.stderr.close()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = os.fdopen(1, 'w')",
        "os.close(1); os.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
        "del sys.stdout, sys.stdin",
        "exit()",
    ],
)
def test_no_run_spoils_the_streams_of_the_next(py, disturbance):
    py.run("import io, logging, os, sys\nlogging.basicConfig(format='%(message)s')")
    assert not py.run(disturbance).state_lost
    result = py.run("print('a')\nos.write(1, b'b')\nlogging.error('c')\nsys.stdin.read()")
    assert (result.stdout, result.stderr, result.value) == ("a\nb", "c\n", "")


def test_output_streams_while_the_code_runs(tmp_path):
    seen = []

    def listen(stream, text):
        seen.append((stream, text))
        for word in ("python", "native", "child"):
            if word in text:
                (tmp_path / word).touch()

    code = """if True:
        import ctypes, os, subprocess, sys, time
        def wait(word):
            while not os.path.exists(f"{out}/{word}"): time.sleep(0.01)
        print("python", end=""); wait("python")
        ctypes.CDLL(None).printf(b"native"); wait("native")
        child = subprocess.Popen([sys.executable, "-c", "print('child', end=''); input()"], stdin=subprocess.PIPE)
        wait("child"); child.communicate(b"\\n")
        for byte in "é".encode(): os.write(2, bytes([byte])); time.sleep(0.02)
    """
    rules = f"python-import=@stdlib\npython-api=ALLOW:native, process-exec\nexpose-ro={tmp_path}\nlimit-output=20"
    with Interpreter(Policy.parse(rules), timeout=20) as py:
        result = py.run(code, {"out": str(tmp_path)}, on_output=listen)
        assert (result.error, result.stdout) == (None, "pythonnativechild")
        assert seen == [("stdout", "python"), ("stdout", "native"), ("stdout", "child"), ("stderr", "é")]
        seen.clear()
        result = py.run("print('x' * 99)", on_output=listen)
        assert "".join(text for _, text in seen) == result.stdout
        with pytest.raises(ZeroDivisionError):
            py.run("kept = 1\nprint()\nwhile True: pass", on_output=lambda stream, text: 1 / 0)
        assert py.run("kept").value == 1


def test_async_output_and_waiting_calls():
    async def main():
        queue = asyncio.Queue()
        async with AsyncInterpreter(Policy.parse(""), timeout=20) as py:
            await py.run("print('a', end='')", on_output=lambda stream, text: queue.put_nowait(text))
            await py.run("print('b', end='')", on_output=lambda stream, text: queue.put(text))
            assert [queue.get_nowait(), queue.get_nowait()] == ["a", "b"]
            py.tools["threads"] = threading.active_count
            before = threading.active_count()
            results = await asyncio.gather(*(py.run("threads()") for _ in range(100)))
            assert max(result.value for result in results) < before + 10

    asyncio.run(main())


def test_rich_objects_are_displayed_in_order(py):
    code = """if True:
        import pandas, PIL.Image, plotly.graph_objects as go
        class Logo:
            def _repr_svg_(self): return "<svg/>"
        display(pandas.DataFrame({"price": [3]}), Logo())
        PIL.Image.new("RGB", (3, 2)).show()
        go.Figure(go.Bar(y=[4, 5])).show()
        from IPython.display import Markdown, display
        display(Markdown("**bold**"))
    \ngo.Figure()"""
    result = py.run(code)
    assert (result.error, result.denials, result.stdout, result.stderr) == (None, [], "", "")
    frame, logo, picture, chart, markdown, value = result.outputs
    assert "<table" in frame["text/html"] and logo["image/svg+xml"] == "<svg/>"
    assert result.images == [picture["image/png"]] and PIL.Image.open(io.BytesIO(result.images[0])).size == (3, 2)
    assert json.loads(chart["application/vnd.plotly.v1+json"])["data"][0]["y"] == [4, 5]
    assert markdown["text/markdown"] == "**bold**" and value.keys() == chart.keys()
    assert "price\n0      3" in result.text and "**bold**" in result.text
    flood = py.run("for number in range(1001): display(number)")
    assert (len(flood.outputs), flood.truncated) == (1000, True)


FIGURES = {
    "plt.plot([1, 2]); plt.savefig(out); plt.show()": 1,
    "plt.plot([1, 2]); plt.show(); plt.savefig(out)": 1,
    "plt.plot([1, 2]); plt.show(); plt.gcf().savefig(out); plt.close()": 1,
    "plt.plot([1, 2]); plt.savefig(out); plt.close()": 0,
    "plt.plot([1, 2]); plt.show(); plt.close(); plt.savefig(out)": 1,
    "f, a = plt.subplots(); a.plot([2, 1]); f.show(); f.savefig(out); plt.close(f)": 1,
    "f, a = plt.subplots(); a.plot([2, 1]); display(f); f.savefig(out); plt.show(); f": 1,
    "plt.switch_backend('Agg'); plt.plot([3]); plt.show(); plt.savefig(out); plt.close('all')": 1,
    "plt.figure(); plt.plot([1]); plt.figure(); plt.plot([2]); plt.figure(1); plt.show(); plt.savefig(out)": 2,
}


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_each_figure_comes_once_and_files_are_those_of_headless_python(py):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    py.run("import io, matplotlib.pyplot as plt; plt.rcParams['figure.dpi'] = 20")
    for code, count in FIGURES.items():
        result = py.run(f"plt.close('all'); out = io.BytesIO()\n{code}")
        assert (result.error, result.stderr, len(result.images)) == (None, "", count), code
        with plt.rc_context({"figure.dpi": 20}):
            exec(code, {"plt": plt, "out": (out := io.BytesIO()), "display": repr})
        plt.close("all")
        assert py.run("out.getvalue()").value == out.getvalue(), code
    (image,) = py.run("plt.plot([5, 1])").images
    later = py.run("out = io.BytesIO(); plt.savefig(out); out.getvalue()")
    assert (later.value, later.images) == (image, [])


def test_magics_and_commands():
    with Interpreter(
        Policy.parse("python-import=os, tempfile\npython-api=ALLOW:process-exec, builtins.exec"), timeout=60
    ) as py:

        def text(code):
            result = py.run(code)
            assert (result.error, result.denials) == (None, []), (code, result.traceback)
            return result.text

        text("%matplotlib inline\n%config InlineBackend.figure_format = 'retina'\n%load_ext autoreload\nword = 'tea'")
        assert text("def f(n):\n    !echo {word} $n\nf(2)") == "tea 2"
        assert text("def f(n):\n    lines = !echo {n}; echo b\n    return list(lines)\nf(1)") == "Value:\n['1', 'b']"
        assert "Wall time" in text("%time x = 1 + 1") and text("x") == "Value:\n2"
        assert text("%%time\ny = 3\n!echo inner\ny + 1").endswith("Value:\n4")
        assert "per loop" in text("%timeit -n1 -r1 x + 1")
        assert text("%%capture kept\nprint('hidden')") and text("kept.stdout") == "Value:\nhidden"
        text("import os, tempfile\nos.chdir(tempfile.gettempdir())")
        text("%%writefile job.py\nz = 5\nprint('ran')")
        assert text("%run job.py") == "ran" and text("z") == "Value:\n5"
        assert text("%%bash\nls *.py") == "job.py" and "job.py" in text("%ls")
        assert "word" in text("%who str") and "Docstring" in text("len?")
        assert py.run("%%html\n<b>x</b>").outputs[0]["text/html"] == "<b>x</b>\n"
        assert "installed already" in text("!pip install -q pandas 'numpy>=1'")
        assert "ask the user" in str(py.run("%pip install no-such-package").error)
        assert "1 / 0" in py.run("%matplotlib inline\n1 / 0").traceback
        assert isinstance(py.run("%%capture\n1 / 0").error, ZeroDivisionError)
        assert isinstance(py.run("x = (1\n% 2").error, SyntaxError)


def test_no_magic_widens_the_policy(tmp_path):
    with Interpreter(Policy.parse("python-import=os, tempfile"), timeout=60) as py:
        py.run("import os, tempfile\nos.chdir(tempfile.gettempdir())\nopen('job.py', 'w').write('import socket')")
        for code in ("%time import socket", "%timeit import socket", "%%capture\nimport socket"):
            assert isinstance(py.run(code).error, RuleModuleNotFoundError), code
        for code in ("!ls", "x = !ls", "%ls", "%%bash\nls", "%time os.fork()", "%time eval('1')", "%run job.py"):
            assert isinstance(py.run(code).error, RuleApiPermissionError), code
        for code in ("%load_ext socket", "%run -m socket", "%pylab", "get_ipython().run_line_magic('time', str(1))"):
            assert type(py.run(code).error).__name__ == "UsageError", code
        assert py.run(f"%%writefile {tmp_path}/new\nx").denials and not (tmp_path / "new").exists()


def test_without_ipython_a_magic_says_what_to_do(py):
    py.run("import sys\nsys.modules['IPython'] = None")
    text = py.run("x = 1\n!ls").text
    assert "line 2" in text and "Write plain Python" in text and "pinfold[notebook]" in text
    assert py.run("display(1)").outputs == [{"text/plain": "1"}]


def test_figures_work_where_a_template_has_imported_pyplot(tmp_path):
    template = Template(preload=["matplotlib.pyplot"])
    with Interpreter(Policy.parse("preset=agent"), template=template, workspace=tmp_path) as py:
        result = py.run("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()\nplt.savefig('a.png')")
        assert (result.error, result.stderr, result.denials) == (None, "", [])
        assert result.images == [py.files.read("a.png")]

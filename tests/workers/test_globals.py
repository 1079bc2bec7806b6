"""A `@sandbox` function sees the application's globals and settings, or the application is told why not."""

import json
import textwrap

import pytest

pytestmark = pytest.mark.kernel

POLICY = "python-import=@stdlib, helpers, numpy\npython-api=ALLOW:threads"
HELPERS = (
    "SHARED = []\ndef fill(table):\n    table.append(1)\n    return 1\ndef wrap(*parts, **more):\n    return object()"
)
FILL = "def fill(table):\n    table.add('a')\n    return len(table)\n"

# Each is the top of a module, whose function then returns `repr(X)`.
SAME = {
    "a result that is kept": FILL + "X = set()\ncount = fill(X)",
    "a keyword": FILL + "X = set()\ncount = fill(table=X)",
    "an alias": "X = {'max': 1}\nalias = X\nalias['max'] = 9",
    "an alias of a part": "X = {'db': {}}\ndb = X['db']\ndb['port'] = 1\ndel db",
    "an alias from a function": "X = []\ndef get(): return X\nit = get()\nit.append(1)",
    "a holder": "X = []\nall_of_them = {'x': X}\nall_of_them['x'].append(1)",
    "a part": "inner = [1]\nX = {'inner': inner}\nlast = inner.pop()",
    "a loop over globals": "X = [1]\nY = [2]\nfor table in (X, Y):\n    table.clear()",
    "a method's result": "X = [1, 2]\nfirst = X.pop(0)",
    "a bound method": "X = []\nadd = X.append\nadd(1)",
    "a mapped method": "X = []\nlist(map(X.append, 'ab'))",
    "a comprehension": "X = []\n[X.append(n) for n in range(2)]",
    "a condition": "X = {}\nif X.setdefault('a', 1):\n    pass",
    "a function of the library": "import heapq\nX = []\nheapq.heappush(X, 1)",
    "a constructor": "X = []\nclass Plugin:\n    def __init__(self): X.append(1)\nplugin = Plugin()",
    "another object's method": "X = []\nclass A:\n    def go(self): X.append(1)\na = A()\na.go()",
    "a subclass": "X = []\nclass Base:\n    def __init_subclass__(cls): X.append(cls.__name__)\nclass A(Base): pass",
    "a class's registry": (
        "class Base:\n    known = []\n    def __init_subclass__(cls): cls.known.append(1)\nclass A(Base): pass\n"
        "class View:\n    def __repr__(self): return repr(Base.known)\nX = View()"
    ),
    "subclasses": "class Base: pass\nclass A(Base): pass\nX = [cls.__name__ for cls in Base.__subclasses__()]",
    "globals()": "globals().update(A=1)\nfor name in 'B':\n    globals()[name] = 2\nX = A, B",
    "an attribute": "import types\nX = types.SimpleNamespace()\nsetattr(X, 'a', 1)",
    "a copy made afterwards": "A = [1, 2]\nlast = A.pop()\nX = list(A)",
    "a generator": "numbers = (n for n in range(3))\nfirst = next(numbers)\nX = list(numbers)",
    "a library's object": "import random\nR = random.Random(1)\nskipped = R.random()\nX = R.random()",
    "an array": "import numpy\nX = numpy.zeros(2)\nview = X[:1]\nview += 1",
    "an imported object": "from helpers import SHARED as X\nX.append(1)",
    "a large table": "T = {str(n) for n in range(300_000)}\ngone = T.discard('7')\nX = '7' in T",
    # Nothing differs in these, so what only looks like a change must stay outside.
    "a reader": "X = {'a': 1}\nprint(X)\nn = X.setdefault('a', open('main.py').read())",
    "a reader beside a change": "X = 'b a'.split()\nlast = X.pop()\nprint(X.__len__())",
    "a client": "import helpers\nX = {'a': 1}\nclient = helpers.wrap(X, open('main.py').read())",
    "objects with state": (
        "import logging, re, threading, pathlib, functools\nlog = logging.getLogger('a')\nlock = threading.Lock()\n"
        "pattern = re.compile('a')\nhere = pathlib.Path(__file__).parent\n@functools.cache\ndef f(): return 1\n"
        "with lock:\n    f()\nX = bool((log, lock, pattern, here, f))"
    ),
    "ordinary calls": "import os, time\nos.makedirs('made', exist_ok=True)\ntime.sleep(0)\nX = os.sep, time.sleep",
}
# The global and the line that the error names.
REFUSED = {
    "another module's function": ("import helpers\nX = []\ncount = helpers.fill(X)", "'X'", "line 3 "),
    "a statement that needs rights": ("X = []\nn = X.extend(open('main.py'))", "'X'", "line 2 ", "no rule exposes"),
}
WARNED = {
    "a variable that is not forwarded": ("import os\nX = os.environ.get('HOME_TOWN')", "'X'", "line 2 "),
    "a refusal that is swallowed": (
        "import configparser\nC = configparser.ConfigParser()\nC.read('a.ini')\nX = C\nX = X.sections() and 0 or 0",
        "'C'",
    ),
    "a context": (
        "import decimal\ndecimal.setcontext(decimal.Context(3))\nX = decimal.Decimal(1)",
        "line 2 ",
        "init_fn",
    ),
    "a context's alias": (
        "from decimal import Decimal, getcontext\nc = getcontext()\nc.prec = 4\nX = Decimal(1)",
        "line 3 ",
    ),
    "a type": (
        "import mimetypes as m\ndef set_up():\n    m.add_type('a/b', '.c')\nset_up()\nX = m.__name__",
        "line 3 ",
    ),
    "a module's variable": ("import helpers\nhelpers.LIMIT = 2\nX = helpers.__name__", "line 2 "),
}

MAIN = """
    import importlib, json, sys, warnings
    import pinfold

    def attempt(module):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = [module.read() == module.read() == module.read.__wrapped__(), ""]
            except pinfold.SandBoxError as error:
                outcome = [None, str(error)]
        return [*outcome, [str(warning.message) for warning in caught]]

    def main():
        with pinfold.sandboxes():
            found = [attempt(importlib.import_module(f"case{n}")) for n in range(int(sys.argv[1]))]
        print(json.dumps(found))

    main()
"""


def attempt(project, cases):
    project.prepare(MAIN, POLICY)
    project.write("helpers.py", HELPERS)
    project.write("a.ini", "[section]")
    for number, top in enumerate(cases.values()):
        project.write(f"case{number}.py", f"{top}\nimport pinfold\n@pinfold.sandbox\ndef read(): return repr(X)")
    result = project.python("main.py", len(cases), env={"HOME_TOWN": "Ely"})
    *printed, found = result.output.splitlines()
    return dict(zip(cases, json.loads(found), strict=True)), printed


def test_a_global_that_the_top_level_changes_has_the_applications_value(project):
    found, printed = attempt(project, SAME)
    assert {name: outcome for name, outcome in found.items() if outcome != [True, "", []]} == {}
    assert printed == ["{'a': 1}", "1"]


def test_what_a_worker_cannot_repeat_is_an_error_or_one_warning(project):
    found, _ = attempt(project, {name: case[0] for name, case in (REFUSED | WARNED).items()})
    for name, (_, *words) in REFUSED.items():
        assert all(word in found[name][1] for word in (*words, "as an argument")), (name, found[name])
    for name, (_, *words) in WARNED.items():
        _, error, warnings = found[name]
        assert (error, len(warnings)) == ("", 1), (name, found[name])
        assert all(word in warnings[0] for word in words), (name, warnings)
        assert "Ely" not in warnings[0]


def test_a_script_gives_plain_pythons_output_while_its_top_level_goes_on(project):
    code = """
        LIMIT, BLOCKED, A = 1, {"a"}, [1]
        B = list(A)
        A.append(2)

        @sandbox
        def look():
            return LIMIT, sorted(BLOCKED), A

        @sandbox
        def earlier():
            return B

        print(look())
        LIMIT = 2; print(look())
        BLOCKED.add("b")
        print(look())
        gone = BLOCKED.discard("a")
        print(look(), earlier(), look())
        LIMIT = 3
    """
    project.write("plain.py", "sandbox = lambda function: function" + textwrap.dedent(code))
    project.write("main.py", "from pinfold import sandbox" + textwrap.dedent(code))
    confined = project.python("main.py")
    assert (confined.output, confined.stderr) == (project.python("plain.py").output, "")


def test_a_change_by_the_running_application_is_reported(project):
    code = """
        import pathlib, pinfold
        BLOCKED, LIMITS, PRICES = set(), {"max": 1}, {}

        def load():
            PRICES["tea"] = 3

        @pinfold.sandbox
        def blocked(): return BLOCKED

        @pinfold.sandbox
        def limits(): return LIMITS["max"], PRICES

        def serve():
            load()
            with pinfold.sandboxes(load):
                for LIMITS["max"] in (1, 2, 3):
                    print(limits())

        if __name__ == "__main__":
            pathlib.Path(__file__).write_text("# A new release.")
            serve()
            BLOCKED.add("secret")
            blocked()
    """
    project.prepare(code)
    result = project.python("main.py")
    assert result.stdout == "(1, {'tea': 3})\n" * 3
    assert result.stderr.count("RuntimeWarning") == 1
    assert "the global 'LIMITS' does not have the application's value" in result.stderr
    assert "SandBoxError: the global 'BLOCKED' would not have" in result.stderr
    assert "line 23 of" in result.stderr


def test_a_setting_is_reported_for_a_task_and_not_once_init_fn_makes_it(project):
    code = """
        import decimal, pinfold

        def set_up():
            decimal.getcontext().prec = 3

        def third():
            return decimal.Decimal(1) / 3

        set_up()
        with pinfold.sandboxes(set_up):
            print(pinfold.sandbox(third)())
        with pinfold.Executor() as pool:
            print(len({pool.submit(third).result() for _ in range(2)}))
    """
    project.prepare(code, "python-import=decimal")
    result = project.python("main.py")
    assert result.output == "0.333\n1"
    assert result.stderr.count("RuntimeWarning") == 1
    assert "line 5 of" in result.stderr
    assert "make that setting in the task" in result.stderr

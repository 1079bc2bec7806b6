"""The program's own `eval`, `exec` and `compile` under `pinfold run`, learning them, and `eval-isolation=process`."""

import json
import textwrap

import pytest

import pinfold

BASE = "os-sandbox=subprocess\npython-import=*\n"
ATTEMPT = """
def attempt(action):
    try:
        print(action())
    except Exception as error:
        print(type(error).__name__)
"""


@pytest.fixture
def attempts(project):
    """Run each expression in one program, and return what each gave or raised."""

    def attempts(policy, *expressions, setup=""):
        lines = [ATTEMPT, textwrap.dedent(setup), *(f"attempt(lambda: {each})" for each in expressions)]
        return project.run("\n".join(lines), BASE + policy).output.splitlines()

    return attempts


ROUTES = [
    "eval('1')",
    "exec('1')",
    "bool(compile('1', 'f', 'eval'))",
    "list(map(builtins.eval, ['1']))",
    "heapq.nsmallest(2, ['1', '2', '3'], key=eval)",
    "timeit.timeit('1', number=1) >= 0",
    "code.compile_command('x = 1') is None",
    "importlib._bootstrap.__dict__.get('eval', eval)('1')",
    "marshal.loads(marshal.dumps(attempt.__code__)).co_name",
    "attempt.__code__.replace(co_name='x').co_name",
]
IMPORTS = "import builtins, code, heapq, importlib, marshal, timeit"


def test_without_an_eval_key_they_are_refused(attempts):
    assert attempts("", *ROUTES, setup=IMPORTS) == ["RuleApiPermissionError"] * len(ROUTES)


def test_dynamic_code_leaves_them_alone(attempts):
    found = attempts(
        "python-api=ALLOW:dynamic-code\neval-preset=calculator", *ROUTES, "eval('attempt').__name__", setup=IMPORTS
    )
    assert found == ["1", "None", "True", "[1]", "['1', '2']", "True", "False", "1", "attempt", "x", "attempt"]


def test_a_rule_for_one_function(attempts):
    policy = "eval-preset=agent\npython-api=ALLOW:builtins.eval, DENY:builtins.exec"
    assert attempts(policy, "eval('attempt').__name__", "exec('1')") == ["attempt", "RuleApiPermissionError"]


def test_libraries_may_generate_code_for_themselves(project):
    code = """
        import ast, collections, dataclasses, inspect, pickle, typing, jinja2, pydantic
        @dataclasses.dataclass
        class Point:
            x: "int"
        class Model(pydantic.BaseModel):
            x: "list[int]"
        print(Point(1), collections.namedtuple("P", "x")(2), Model(x=["3"]), jinja2.Template("{{ 2 * 2 }}").render())
        print(ast.literal_eval("[5]"), ast.unparse(ast.parse("a+b")))
        print(type(compile("1", "f", "eval", ast.PyCF_ONLY_AST)))
        print(typing.get_type_hints(Point), eval, inspect.signature(compile), pickle.dumps(exec), exec.__module__)
    """
    assert project.run(code, BASE + "python-api=ALLOW:threads").output == project.python("main.py").output


@pytest.mark.parametrize(
    "arguments", [["-c", "print(6 * 7)"], ["-"], ["-i", "-q"], ["-I", "-c", "print(6 * 7)"], ["-m", "main"]]
)
def test_the_program_itself_is_not_dynamic_code(project, arguments):
    project.prepare("print(6 * 7)", BASE)
    assert project.pinfold("run", *arguments, input="print(6 * 7)\n").output == "42"


def test_with_an_eval_key_they_are_guarded(attempts):
    found = attempts(
        "eval-preset=agent\neval-max-iterations=100",
        "eval('x * 2', {'x': 21})",
        "eval(b' 1 + 1')",
        "eval('open')",
        "exec('while True: pass')",
        "eval('1 +')",
        "timeit.timeit('import os', number=1)",
        "timeit.timeit('1', number=1) >= 0",
        "code.InteractiveInterpreter().runsource('for n in [7]: n\\n')",
        "pinfold.guarded_eval('len([1])')",
        "exec(attempt.__code__)",
        setup="import code, timeit, pinfold",
    )
    rejected, refused = "EvalSyntaxRejected", "RuleApiPermissionError"
    assert found == ["42", "2", rejected, "EvalInterrupted", rejected, rejected, "True", "7", "False", "1", refused]


def test_a_code_object_stays_guarded(attempts):
    setup = """
        import ast, types
        spin = compile("while True: pass", "spin.py", "exec")
        double = compile(ast.parse("x * 2", mode="eval"), "double.py", "eval")
    """
    found = attempts(
        "eval-preset=agent\neval-max-iterations=100",
        "isinstance(spin, types.CodeType), ",
        "exec(spin)",
        "types.FunctionType(spin, {})()",
        "[eval(double, {'x': x}) for x in (1, 2)]",
        "(double.co_names, double.co_filename)",
        "compile('import os', 'f', 'exec')",
        setup=setup,
    )
    assert found == [
        "True",
        "EvalInterrupted",
        "EvalInterrupted",
        "[2, 4]",
        "(('x',), 'double.py')",
        "EvalSyntaxRejected",
    ]


@pytest.mark.parametrize(
    "namespace, expected",
    [
        ("adaptive", ["NameError", "1", "3", "EvalSyntaxRejected"]),
        ("closed", ["NameError", "NameError", "NameError", "EvalSyntaxRejected"]),
        ("caller", ["hunter2", "1", "3", "1"]),
    ],
)
def test_namespaces(attempts, namespace, expected):
    expressions = "eval('secret')", "eval('x', {'x': 1})", "eval('x + y', {'x': 1}, {'y': 2})", "eval('len([0])')"
    assert (
        attempts(f"eval-syntax=arith\neval-namespace={namespace}", *expressions, setup="secret = 'hunter2'") == expected
    )


def test_exec_fills_the_namespace_and_leaves_a_modules_builtins(project):
    code = """
        scope = {}
        exec("class P:\\n    x = 1\\ndef total(): return P.x + y", scope)
        scope["y"] = 2
        exec("P.x = 5\\nresult = total()", scope)
        exec("z = 4", globals())
        print(scope["result"], z, (lambda: open.__name__)(), eval("f(-1)", {"__builtins__": {"f": abs}}))
    """
    assert project.run(code, BASE + "eval-preset=agent").output == "7 4 open 1"


def test_an_evaluator_works_and_learns_inside_a_sandbox(project):
    code = """
        import pinfold
        rules = pinfold.Evaluator(names={"n": 5})
        rules.run("import difflib, time\\ntime.sleep(0)\\nratio = difflib.SequenceMatcher(None, 'ab', 'ac').ratio()")
        source = "def f(n): return n and f(n - 1) + 1\\ntotal = 0\\nfor i in range(n): total += f(i)\\ntotal * ratio"
        print(rules.compile(source)(), rules.compile("hex(n)")())
    """
    for policy in ("", "eval-preset=agent"):
        project.prepare(code, f"os-sandbox=subprocess\n{policy}\n")
        assert project.pinfold("learn", "main.py").stdout == project.pinfold("run", "main.py").stdout == "5.0 0x5\n"


def test_denials_reach_the_audit_log(project):
    code = "try: eval('open')\nexcept SyntaxError: pass"
    assert project.run(code, BASE + "eval-preset=agent", options=["--audit-log", "log"]).returncode == 0
    assert [json.loads(line)["target"] for line in (project / "log").read_text().splitlines()] == ["open"]


LEARNED = """
import types, pinfold
scope = {"user": types.SimpleNamespace(name="ann", token="t")}
exec('''
import math
def depth(n): return n and depth(n - 1)
def total(sum): return sum
if not user:
    print(user.never_read)
result = user.name.title(), sum(n for n in range(1_100_000)), math.sqrt(4), depth(30), type(1).__name__
''', scope)
print(scope["result"], pinfold.guarded_eval("min(1, 2)", profile="small"))
"""


@pytest.mark.parametrize(
    "code", [LEARNED, "print(eval('1'))", "x = 2\nprint(eval('x * 2'))"], ids=["keys", "literal", "bare"]
)
def test_a_learned_policy_replays(project, code):
    project.prepare(code, "os-sandbox=subprocess\n")
    learned = project.pinfold("learn", "main.py").output
    rules = [line.partition("#")[0] for line in (project / ".py-sandboxes").read_text().splitlines()]
    assert not any("*" in rule or "python-api" in rule for rule in rules)
    assert project.pinfold("run", "main.py").output == learned.replace("\r", "")
    other = project.pinfold("run", "-c", "import types; eval('user.token', {'user': types.SimpleNamespace(token=1)})")
    assert "cannot " in other.stderr


@pytest.mark.kernel
def test_isolation_runs_elsewhere_and_kills_what_no_budget_sees(provider):
    policy = pinfold.Policy.parse(f"os-sandbox={provider}\neval-preset=agent\neval-isolation=process\neval-timeout=1s")
    rows = [1]
    assert pinfold.guarded_eval("rows.append(2)\nrows", names={"rows": rows}, mode="exec", policy=policy) == [1, 2]
    assert rows == [1]
    with pytest.raises(pinfold.EvalSyntaxRejected):
        pinfold.guarded_eval("open", policy=policy)
    if provider == "landlock":
        with pytest.raises(pinfold.EvalInterrupted):
            pinfold.guarded_eval(
                "a = b = ()\nfor _ in range(60): a, b = [a, a], [b, b]\na == b", mode="exec", policy=policy
            )


@pytest.mark.kernel
def test_isolation_under_run(project, provider):
    code = "import sys\nprint(eval('x * 2', {'x': 21, 'unused': sys.stdout}))"
    policy = "python-import=sys\neval-preset=agent\neval-isolation=process"
    assert project.run(code, policy, provider=provider).output == "42"

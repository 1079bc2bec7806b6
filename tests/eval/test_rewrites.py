"""The rewrites that are only there for speed change no result, and no budget."""

import ast
import decimal
import math
import os
import random
import re
import textwrap
import traceback

import pytest

import pinfold
from pinfold._eval.evaluation import language_of

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")

AGENT = pinfold.Policy.parse("eval-preset=agent")
# In each form a capital letter stands for one of that letter's forms. The first form of each ends the expansion.
# `max` is also a builtin, `given` is also passed in, and `u` is often unset.
PROGRAM = {
    "V": "a b i i j max given u".split(),
    "R": ["range(3)", "range(2, 9, 3)", "range(4, 0, -1)", "range(0)", "'xy'", "range(2**70, 2**70 + 2)", "[1.5]"],
    "E": [
        "V", "2", "V", "'s'", "(E + E)", "(V * V % 7)", "(V // (V + 1))", "(V ** 2)", "(E if V > 1 else E)", "f(E)",
        "[E for V in R if E]", "[V * V for V in R for V in R]", "sum(V * V for V in R)", "any(V % 3 for V in R)",
        "[i % 3 for i in range(1100) if i % 400 == 1]", "{V: E for V in R}", "(lambda: V * V)()", "(V := V)",
        "[*(V * V for V in R)]", "(lambda: 0).__qualname__",
    ],
    "S": [
        "log.append(E)", "V = E", "V = E", "V += E", "V //= 2", "V, V = E, E", "del V", "V: int = E",
        "for V in R:B", "for V in R:B", "for V in R:B;else:B", "for i in R:B;  break", "if E:B", "if E:B;else:B",
        "for i in range(200):;  V += i * i % 7", "for i in range(200):;  if i * i > 99: break",
        "while next(steps, 0):B", "try:B;except NameError as u:;  log.append(str(u))",
        "def f(n):;  return V * V", "def f(n):;  global V;  V = n", "def f(n):;  for V in R:;    log.append(V * V)",
        "def f(n):;  return f(n - 1) + f(n - 2) if 1 < n < 9 else n",
        "def f(n, m=1):;  return f(n - 1, m * n) if 0 < n < 9 else m",
        "class C:;  x = V;log.append(C.x)", "match E:;  case int(V): pass", "import math as V",
    ],
}  # fmt: skip
FORMULA = {
    "V": "a b c pi".split(),
    "O": "+ - * / // % & < == and or".split(),
    "E": [
        "V",
        "3",
        "0.5",
        "(E O E)",
        "(E O E)",
        "-E",
        "(E) ** 2",
        "(V << 3)",
        "(E if E else E)",
        "max(E, E)",
        "round(E, 1)",
    ],
}
VALUES = [0, 1, -7, 2.5, True, 2**70, "ab", [1], decimal.Decimal(3), None]


def expand(grammar, symbol, chance, depth):
    if symbol == "B":
        block = "\n".join(expand(grammar, "S", chance, depth) for _ in range(chance.randint(1, 2)))
        return "\n" + textwrap.indent(block, "  ")
    form = chance.choice(grammar[symbol]) if depth > 0 or symbol in "VRO" else grammar[symbol][0]
    parts = re.split(r"\b([A-Z])\b", form.replace(";", "\n"))
    return "".join(expand(grammar, part, chance, depth - 1) if part in {*grammar, "B"} else part for part in parts)


def plain(source, names):
    compile(source, "<plain>", "exec")
    tree, scope = ast.parse(source), {"__name__": "__main__", **names}
    last = ast.Expression(tree.body.pop().value)
    exec(compile(tree, "<plain>", "exec"), scope)
    return eval(compile(last, "<plain>", "eval"), scope)


def guarded(source, names, policy=AGENT):
    return pinfold.guarded_eval(source, names=names, mode="exec", policy=policy)


def outcome(run, *args):
    try:
        return repr(run(*args))
    except SyntaxError as error:
        return error.msg
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def test_generated_programs_with_loops_agree_with_cpython():
    chance, finished = random.Random(1), 0
    for _ in range(int(os.environ.get("PINFOLD_PROGRAMS", 400))):
        statements = [expand(PROGRAM, "S", chance, 3) for _ in range(chance.randint(1, 4))]
        source = "\n".join(["a, b, i, j = 2, 3, 1, 4", *statements, "a, b, i, j"])
        results = []
        for run in (guarded, plain):
            log = []
            results.insert(0, (outcome(run, source, {"log": log, "given": 5, "f": abs, "steps": iter([1, 1])}), log))
            if results[0][0].startswith("EvalInterrupted"):  # Plain Python could take all memory.
                break
        if len(results) == 2 and " at 0x" not in str(results[0]):
            assert str(results[1]) == str(results[0]), source
            finished += results[0][0][0] == "("
    assert finished > 80


def test_generated_formulas_agree_with_cpython_whatever_their_values():
    chance, policy = random.Random(1), pinfold.Policy.parse("eval-preset=calculator\neval-syntax=conditional")
    for _ in range(300):
        source = expand(FORMULA, "E", chance, 3)
        for pool in chance.sample([VALUES[:5], VALUES[:5], VALUES], 3):
            names = {name: chance.choice(pool) for name in "abc"}
            expected = outcome(plain, source, {"pi": math.pi, **names})
            if "OverflowError" not in expected:
                assert outcome(guarded, source, names, policy) == expected, (source, names)


@pytest.mark.parametrize("rules", ["eval-preset=expression\neval-max-depth=5", "eval-syntax=Add, Lt\neval-max-nodes=6"])
def test_what_passes_for_a_formula_is_one_and_passes_the_checker(rules):
    chance, language, accepted = random.Random(1), language_of(pinfold.Policy.parse(rules), ""), 0
    words = """
        a a a b 2 2 99 1e-5 0x1 1j .5 ( ( ) ) ( ) , , + + - * ** ** << >> < = := . round( max( open if else not in for
        lambda : [ ] ' # __x__ \uff41
    """.split()
    parts = (ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Starred, ast.keyword)
    for _ in range(40_000):
        source = chance.choice(["", " "]).join(chance.choices(words, k=chance.randint(1, 7)))
        if language._compiler.formulas.variables_of(source) is None:
            continue
        try:
            tree = ast.parse(source, mode="eval")
            compile(tree, "<plain>", "eval")
        except SyntaxError:
            continue
        accepted += 1
        assert not language.compile(source, "exec", ()).unless_passed, source
        for node in ast.walk(tree.body):
            assert isinstance(node, parts) or not isinstance(node, ast.expr), source
            assert not isinstance(node, ast.Constant) or type(node.value) in (int, float), source
            assert not isinstance(node, ast.LShift), source
            if isinstance(getattr(node, "op", None), ast.Pow):
                assert isinstance(node.right, ast.Constant), source
    assert accepted > 500


def test_a_formula_is_guarded_as_soon_as_a_value_could_be_large(evaluate):
    assert evaluate("a * b", "eval-preset=calculator", a=3, b=10**9) == 3 * 10**9
    for source, names in [("a * b", {"a": "x", "b": 10**9}), ("a ** 99", {"a": 1 << 10**6}), ("f(b)", {"f": bytes})]:
        evaluate(source, "eval-preset=calculator", a=1, b=1, f=abs)
        with pytest.raises(pinfold.EvalInterrupted):
            evaluate(source, "eval-preset=calculator", **{"b": 10**9, **names, "f": guarded("bytes", {})})
    with pytest.raises(pinfold.EvalInterrupted):
        evaluate("round(a, -b)", "eval-preset=calculator", "eval-timeout=10ms", a=1, b=100_000)
    with pytest.raises(pinfold.EvalInterrupted):
        evaluate("(a, a) * b", "eval-preset=calculator", a=1, b=10**9)
    with pytest.raises(pinfold.EvalInterrupted):
        evaluate("((((a ** 60) ** 60) ** 60) ** 60) ** 60", "eval-preset=calculator", a=9)


@pytest.mark.parametrize(
    "source",
    [
        "for i in range(2): i * 10**9",
        "[i * 10**9 for i in range(2)]",
        "def f():\n    for i in range(2): i * 10**9\nf()",
    ],
)
def test_a_counter_is_trusted_only_if_range_is_the_builtin(agent, source):
    agent(source)
    with pytest.raises(pinfold.EvalInterrupted):
        agent(source, range=lambda _: "ab")


@pytest.mark.parametrize(
    "source",
    [
        "for i in range(2):\n    i = 'a'\n    i * 10**9",
        "def set():\n    global i\n    i = 'a'\nfor i in range(2):\n    set()\n    i * 10**9",
        "def f():\n    def set():\n        nonlocal i\n        i = 'a'\n    for i in range(2): set(), i * 10**9\nf()",
        "for i in range(2): later = (i * 10**9 for _ in 'a')\ni = 'a'\nnext(later)",
        "for i in range(2): later = lambda: i * 10**9\ni = 'a'\nlater()",
        "for i in range(2): [i * 10**9 for i in 'a']",
        "i = 'a'\nfor i in range(0): pass\nelse: i * 10**9",
        "[i * 10**9 for i in range(2) for i in 'a']",
        "for i in range(1 << 3_000_000, (1 << 3_000_000) + 1): i * i",
    ],
)
def test_a_counter_that_is_something_else_by_then_is_priced(agent, source):
    with pytest.raises(pinfold.EvalInterrupted):
        agent(source)


@pytest.mark.parametrize(
    "source",
    [
        "for i in range(n): pass",
        "[i for i in range(n) if i % 3]",
        "sum(i for i in range(n))",
        "for _ in 'ab':\n    for i in range(n // 2 - 1): pass\nfor _ in range(n % 2): pass",
        "for i in range(10**6):\n    if i == n - 1: break",
        "all(i < n - 1 for i in range(10**6))",
    ],
)
def test_long_ranges_are_counted_exactly(agent, source):
    agent(source, "eval-max-iterations=5000", n=5000)
    with pytest.raises(pinfold.EvalInterrupted, match="5,001 iterations"):
        agent(source, "eval-max-iterations=5000", n=5001)


@pytest.mark.parametrize("limit", [1, 5, 40, 300])
def test_recursion_is_as_deep_as_its_limit(agent, limit):
    definition = "def down(n): return n and down(n - 1) + (n < 9 and down(n - 1))\n"
    rule = f"eval-max-call-depth={limit}"
    down = agent(definition + "down", rule)
    warm_then_deep = definition + "def wrap(n): return abs(down(n))\n[down(0) for _ in range(99)], wrap(n - 1)"
    for run in (down, lambda n: agent(definition + "down(n)", rule, n=n), lambda n: agent(warm_then_deep, rule, n=n)):
        if limit > 1 or run is down:
            assert run(limit - 1) is not None
        with pytest.raises(pinfold.EvalInterrupted, match=rule):
            run(limit)


def test_a_recursive_function_that_is_replaced_calls_its_replacement(agent):
    source = "def f(n): return n and f(n - 1) + 1\ng = f\n{}\ng(5)"
    assert agent(source.format("")) == 5
    assert agent(source.format("f = lambda n: 100")) == 101
    assert agent(source.format("exec('f = lambda n: 100')"), "eval-call=exec") == 101
    assert agent(source.replace("f(", "sqrt(").replace("= f", "= sqrt").format("from math import *")) == 3


def test_tracebacks_show_the_functions_as_they_were_written(agent):
    with pytest.raises(ZeroDivisionError) as caught:
        agent("def f(n):\n    return f(n - 1) if n else 1 // n\nfor i in range(2, 3):\n    f(i)")
    frames = [(each.name, each.lineno) for each in traceback.extract_tb(caught.tb) if "<evaluated" in each.filename]
    assert frames == [("<module>", 4), ("f", 2), ("f", 2), ("f", 2)]


def test_the_top_level_still_looks_like_one(agent):
    assert agent("t = 0\nfor i in range(3): t += i\nsorted(vars())") == ["i", "t"]
    for statement in ("return", "yield", "await x", "nonlocal x", "from __future__ import annotations"):
        with pytest.raises(SyntaxError):
            agent(f"for x in (): pass\n{statement}")


CHAINS = {
    "sum": " + ".join(["x"] * 2000),
    "mixed": "x" + " * 3 // 2 - x + x % 2" * 200,
    "bands": "".join(f"{n} if x == {n} else " for n in range(600)) + "0",
    "elif": "if x == -1: y = 0\n" + "".join(f"elif x == {n}: y = {n}\n" for n in range(600)) + "y",
    "methods": "str(x)" + ".strip()[:]" * 60,
    "in a function": "def f(x): return " + " * ".join(["x"] * 1200) + "\nf(x)",
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_flat_chain_is_not_nesting(agent, name):
    *statements, last = CHAINS[name].split("\n")
    scope = {"x": 2}
    exec("\n".join(statements), scope)
    assert agent(CHAINS[name], "eval-max-depth=6", x=2) == eval(last, scope)


def test_a_long_sum_passes_the_calculator(evaluate):
    assert evaluate(" + ".join(map(str, range(24))), "eval-preset=calculator") == 276
    with pytest.raises(pinfold.EvalSyntaxRejected, match="eval-max-depth=20"):
        evaluate("1 + (" * 24 + "1" + ")" * 24, "eval-preset=calculator")

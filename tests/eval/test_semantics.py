"""What is allowed behaves as in plain Python."""

import ast
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pinfold

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

CASES = tomllib.loads(Path(__file__).with_name("eval-semantics.toml").read_text())
SNIPPETS = tomllib.loads(Path(__file__).with_name("snippets.toml").read_text())
AGENT = pinfold.Policy.parse("eval-preset=agent")


def plain(source):
    tree, scope = ast.parse(source), {"__name__": "__main__"}
    last = ast.Expression(tree.body.pop().value)
    exec(compile(tree, "<plain>", "exec"), scope)
    return eval(compile(last, "<plain>", "eval"), scope)


def guarded(source):
    return pinfold.guarded_eval(source, mode="exec", policy=AGENT)


def outcome(run, source):
    try:
        return repr(run(source))
    except pinfold.SandBoxError:
        raise
    except Exception as error:
        return type(error).__name__


@pytest.mark.parametrize("name", CASES)
def test_cases_that_other_evaluators_get_wrong(name):
    assert guarded(CASES[name] + "\n'reached the end'") == "reached the end"


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_gives_what_python_gives(name):
    assert repr(guarded(SNIPPETS[name])) == repr(plain(SNIPPETS[name]))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
def test_type_parameters():
    source = (
        "type Pair[T] = tuple[T, T]\nclass Box[T]:\n    def of[U: int](self, x: U) -> U: return x * 2\nBox[int]().of(2)"
    )
    assert guarded(source) == 4


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
def test_template_strings():
    assert guarded("x = 'a'\nt = t'<{x.upper()!r:>{2 * 2}}>'\nt.strings, t.values") == (("<", ">"), ("A",))


@pytest.mark.parametrize(
    "source",
    [
        "'a'.nothing", "None.x", "import math; math.nothing", "undefined", "1 // 0",
        "'%d' % 'a'", "[1] * 1.5", "'{0} {}'.format(1, 2)", "'{1}'.format(0)", "'{a.real}'.format()", "range(1.5)",
        "'-'.join([1])", "'a'.ljust('b')", "str.upper(1)", "import re; re.compile('(')", "bytes(-1)", "type(1, 2)",
        "import re; re.sub('a', r'\\\\9', 'a')", "(lambda: 0)(1)", "def g(): yield\ng(1)",
        "import math; math.factorial(-1)",
        "match 1:\n    case int(a, b): pass\n0", "class A: pass\nA().x", "getattr(1, 2)", "round('a')",
        "sum(['a'], '')",
    ],
)  # fmt: skip
def test_errors_are_pythons(source):
    assert outcome(guarded, source) == outcome(plain, source)


PATTERNS = [
    "",
    "a*",
    "a|",
    r"\b",
    "(a)|(b)",
    r"(?P<w>\w+) (\w+)",
    "[[:alpha:]]",
    "a{e<=1}",
    "a{,2}",
    "^|$",
    "(?i)A(?=b)",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_regular_expressions(pattern):
    source = f"""
        import re
        p, text = re.compile({pattern!r}), 'aab b:] a{{e<=1}} ab'
        (p.findall(text), p.split(text), p.split(text, 2), p.subn(r'<\\g<0>>', text), p.sub(lambda m: None, text, 1),
         [(m.span(), m.groups(), m.groupdict()) for m in p.finditer(text, 1)], bool(p.fullmatch('aa')), p, p.groups)
    """
    assert outcome(guarded, textwrap.dedent(source)) == outcome(plain, textwrap.dedent(source))


VARIABLES = st.sampled_from("abc")
ATOMS = VARIABLES | st.sampled_from(
    ["0", "1", "2", "-3", "2.5", "True", "'ab'", "'%s'", "[1, 2]", "(0,)", "2**70", "None"]
)
OPERATORS = st.sampled_from(["+", "-", "*", "//", "%", "/", "&"])


def fill(template, *parts):
    return st.tuples(*parts).map(lambda values: template.format(*values))


def compound_expressions(inner):
    return st.one_of(
        fill("({} {} {})", inner, OPERATORS, inner),
        fill("({} {} {})", ATOMS, OPERATORS, ATOMS),
        fill("({} {} 2)", inner, st.sampled_from(["**", "<<"])),
        fill("({} {} {})", inner, st.sampled_from(["<", "==", "in", "and", "or"]), inner),
        fill("({} if {} else {})", inner, inner, inner),
        fill("[{} for {} in range(3) if {}]", inner, VARIABLES, inner),
        fill("sum({} for {} in (1, 2))", inner, VARIABLES),
        fill("[*({} for {} in 'xy')]", inner, VARIABLES),
        fill("(lambda {}: {})({})", VARIABLES, inner, inner),
        fill("{}({})", st.sampled_from(["str", "len", "abs", "list", "repr", "note", "round"]), inner),
        fill("({}).{}", inner, st.sampled_from(["upper()", "count(1)", "real", "join('xy')", "zfill(3)", "format(1)"])),
        fill("f'{{{}!r:>{{2 * 2}}}}'", VARIABLES),
        st.sampled_from(["box.value", "cell[0]"]),
    )


EXPRESSIONS = st.recursive(ATOMS, compound_expressions, max_leaves=4)
TARGETS = VARIABLES | st.sampled_from(["box.value", "cell[note(0)]"])
SIMPLE = (
    fill("{} = {}", TARGETS, EXPRESSIONS) | fill("{} {}= {}", TARGETS, OPERATORS, ATOMS) | fill("note({})", EXPRESSIONS)
)


def compound_statements(inner):
    block = st.lists(inner, min_size=1, max_size=2).map(lambda lines: textwrap.indent("\n".join(lines), "    "))
    return st.one_of(
        fill("if {}:\n{}\nelse:\n{}", EXPRESSIONS, block, block),
        fill("for {} in range(2):\n{}\nelse:\n    note('else')", VARIABLES, block),
        fill("while next(steps, 0):\n{}", block),
        fill("try:\n{}\nexcept Exception as e:\n    note(type(e).__name__)\nfinally:\n    note('end')", block),
        fill("def f():\n    global a, b, c\n{}\nf()", block),
        fill("def g():\n    global a, b, c\n    yield a\n{}\n    yield b\nnote([*g()])", block),
        fill("match {}:\n    case int(n) | [n, *_]: note(n)\n    case other: note(other)", EXPRESSIONS),
    )


STATEMENTS = st.recursive(SIMPLE, compound_statements, max_leaves=4)
PRELUDE = """
log, cell, steps, a, b, c = [], [3], iter([1, 1]), 2, 'xy', 1.5
def note(value):
    log.append(repr(value))
    return value
class Box:
    value = 5
box = Box()
"""


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STATEMENTS, min_size=1, max_size=3))
def test_generated_programs_agree_with_cpython(statements):
    guards = "try:\n{}\nexcept Exception as error:\n    note(type(error).__name__)\n"
    body = "".join(guards.format(textwrap.indent(each, "    ")) for each in statements)
    # An absurd repetition is an OverflowError in Python, and a spent budget here.
    source = f"{PRELUDE}{body}log, cell, box.value, a, b, c"
    expected = outcome(plain, source)
    if "OverflowError" not in expected:
        assert outcome(guarded, source) == expected

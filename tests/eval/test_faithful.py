"""Stand-ins do not show, and what the preset opens in the library gives Python's results and nothing more."""

import ast
import collections
import contextlib
import csv
import decimal
import io
import itertools
import re
import tomllib
import types
from pathlib import Path

import pytest

import pinfold
from pinfold._eval.runtime.module_allowlist import EXPORTS
from pinfold._policy.language.eval_rules import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

REFUSED = (pinfold.EvalSyntaxRejected, pinfold.RuleEvalPermissionError)
WIDEST = "eval-attribute=*, _*"
LINES = tomllib.loads(Path(__file__).with_name("faithful.toml").read_text())
IMPORTS = "".join(f"import {module}\n" for module in EXPORTS if module != "__future__")


def plain(source):
    tree, scope = ast.parse(source), {"__name__": "__main__"}
    last = ast.Expression(tree.body.pop().value)
    exec(compile(tree, "<plain>", "exec"), scope)
    return eval(compile(last, "<plain>", "eval"), scope)


def outcome(run, *args):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            text = repr(run(*args))
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
    return re.sub("0x[0-9a-fA-F]+", "", printed.getvalue() + text)


@pytest.mark.parametrize("topic", LINES)
def test_each_line_gives_what_python_gives(agent, topic):
    sources = {line: IMPORTS + line.replace(" ;; ", "\n") for line in LINES[topic].strip().splitlines()}
    expected = {line: outcome(plain, source) for line, source in sources.items()}
    assert {line: outcome(agent, source) for line, source in sources.items()} == expected


def test_no_stand_in_shows_in_a_repr_or_in_the_error_of_a_wrong_call(agent):
    paths = [f"{module}.{name}" for module in EXPORTS.keys() - {"__future__"} for name in sorted(EXPORTS[module])]
    paths += [name for name in PRESETS["agent"]["eval-call"] if "*" not in name]
    for value in ("''", "b''", "[]", "1"):
        paths += [f"({value}).{name}" for name in dir(eval(value)) if name[0] != "_"]
        paths += [f"type({value}).{name}" for name in dir(eval(value)) if name[0] != "_"]
    scope, differences = {}, {}
    exec(IMPORTS, scope)
    rules = pinfold.Evaluator(pinfold.Policy.parse("eval-preset=agent"))
    rules.run(IMPORTS)
    for path in paths:
        if outcome(eval, path, scope).startswith(("AttributeError", "NameError")):  # This Python does not have it.
            continue
        # Every metaclass is `type` to the source.
        source = f"repr({path}), isinstance({path}, type) or type({path}).__name__"
        if "fromhex" not in path and outcome(rules.run, source) != outcome(eval, source, scope):
            differences[source] = outcome(rules.run, source)
        for call in (f"{path}(unknown=0)", f"{path}(*[None] * 12)"):
            text = outcome(rules.run, call) if outcome(eval, call, scope).startswith("TypeError") else ""
            if re.search(r"<locals>|<lambda>|\b_[a-z_]+[a-z]\(|guarded|pinfold", text) and text != outcome(
                eval, call, scope
            ):
                differences[call] = text
    assert differences == {}


def test_the_caller_gets_what_passes_for_pythons_own(agent):
    match, pattern, namespace = agent("import re, types\nm = re.match('a', 'a')\nm, m.re, types.SimpleNamespace(a=1)")
    assert isinstance(match, re.Match) and pattern == re.compile("a") and namespace == types.SimpleNamespace(a=1)
    with pytest.raises(tomllib.TOMLDecodeError):
        agent("import tomllib\ntomllib.loads('=')")


@pytest.mark.parametrize(
    "holder",
    "sum ''.join range(1) iter([]) map(abs,[]) re.compile('') re.match('','') operator.attrgetter('a')".split(),
)
def test_a_stand_in_keeps_the_real_thing_to_itself(agent, holder):
    slots = "_real _guard _leading _range _inner _engine _checked _found _pattern _parts".split()
    source = f"import operator, re\nx = {holder}\n[name for name in slots if hasattr(x, name) or name in dir(x)]"
    assert agent(source, WIDEST, slots=slots) == []


def test_a_stand_in_does_not_fill_an_instance_of_the_sources(agent):
    source = "import operator\nclass A: pass\ntype(range.__new__(A, 1)), type(operator.attrgetter.__new__(A, 'a'))"
    assert [cls.__name__ for cls in agent(source)] == ["range", "attrgetter"]
    with pytest.raises(TypeError, match="cannot create"):
        agent("type(numbers)([1], [1])", numbers=(n for n in ()))


def test_an_exit_of_the_sources_does_not_end_the_host(agent):
    def interrupt():
        raise KeyboardInterrupt

    assert agent("try: f()\nexcept (ValueError, KeyboardInterrupt): seen = 1\nseen", f=interrupt) == 1
    with pytest.raises(KeyboardInterrupt):
        agent("f()", f=interrupt)
    for source in (
        "raise KeyboardInterrupt",
        "import sys\nsys.exit(1)",
        "(n for n in ()).throw(SystemExit(1))",
        "try: f()\nexcept KeyboardInterrupt as e: raise type(e)",
    ):
        with pytest.raises(pinfold.SandBoxBaseExceptionError):
            agent(source, f=interrupt)
    with pytest.raises(pinfold.EvalInterrupted):
        agent("try:\n    while True: pass\nexcept (KeyboardInterrupt, SystemExit): pass", "eval-max-iterations=9")


@pytest.mark.parametrize(
    "source",
    [
        "sys.modules", "sys.stdout", "sys.argv", "sys.setrecursionlimit", "time.tzset", "io.open", "io.FileIO",
        "uuid.uuid1", "uuid.getnode", "uuid.os", "csv.register_dialect", "csv.field_size_limit", "types.FunctionType",
        "decimal.DefaultContext", "urllib.request", "array.array('b').buffer_info", "array.array('b').tofile",
        "csv.writer(file)", "csv.DictWriter(file, [])", "pprint.pprint(1, file)", "json.dump(1, file)",
        "json.load(file)", "io.StringIO.writelines(file, ['x'])", "io.StringIO.readlines(file)",
        "type(writer)(file, [])", "text.write('x')", "context.prec = 1", "context.traps", "space.a", "space.b = 1",
        "types.SimpleNamespace.a = 1", "io.StringIO.a = 1", "hmac.new(b'', b'', lambda: 0)",
        "type(hmac.new(b'', b'', 'md5'))(b'', b'', lambda: 0)",
        "typing.get_origin(typing.Type[int])('A', (), {'__del__': id})",
        "typing.get_args(typing.List['1'])[0].evaluate",
    ],
)  # fmt: skip
def test_what_does_more_than_compute_stays_closed(agent, tmp_path, source):
    with open(tmp_path / "file", "w+") as file:
        names = {"file": file, "text": io.StringIO(), "writer": csv.DictWriter(io.StringIO(), [])}
        with pytest.raises((*REFUSED, AttributeError) if source == "urllib.request" else REFUSED):
            agent(IMPORTS + source, **names, context=decimal.Context(), space=types.SimpleNamespace(a=1))


def test_library_functions_call_no_method_of_the_callers_object(agent):
    class Account:
        def __getattr__(self, name):
            raise AssertionError(name)

    for call in ("html.escape", "shlex.split", "urllib.parse.urlencode", "csv.DictWriter(io.StringIO(), []).writerow"):
        with pytest.raises(TypeError):
            agent(f"{IMPORTS}{call}(account)", account=Account())


def test_a_context_of_the_sources_is_not_the_hosts(agent):
    before = repr(decimal.getcontext())
    source = "from decimal import *\nsetcontext(Context(prec=2))\ngetcontext().traps[Inexact] = False\nDecimal(1) / 3"
    assert (str(agent(source)), repr(decimal.getcontext())) == ("0.33", before)


def test_iterators_and_containers_of_the_callers_stay_usable(agent):
    def echo():
        yield (yield 1)

    counts, (first, _) = collections.defaultdict(int), itertools.tee("ab")
    source = "import itertools\nd.default_factory = None\nnext(g), g.send(2), next(itertools.tee(t)[1])"
    assert agent(source, g=echo(), d=counts, t=first) == (1, 2, "a")
    assert counts.default_factory is None

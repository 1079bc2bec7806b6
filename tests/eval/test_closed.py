"""What the policy does not open stays closed, however it is spelled. Every target is a stand-in made here."""

import dataclasses
import decimal
import importlib
import json
import math
import random
import re
import string
import sys
import types

import pytest

import pinfold
from pinfold._eval.runtime.module_allowlist import EXPORTS
from pinfold._policy.language.eval_rules import PRESETS

REFUSED = (pinfold.EvalSyntaxRejected, pinfold.RuleEvalPermissionError)


class Account:
    def __init__(self):
        self.secret = "hunter2"

    def __call__(self):
        return None


@dataclasses.dataclass
class Record:
    secret: str = "hunter2"


READS = {
    "dot": "account.secret",
    "in a function": "(lambda a: a.secret)(account)",
    "getattr": "getattr(account, 'sec' + 'ret')",
    "getattr with a default": "getattr(account, 'secret', 0)",
    "getattr by map": "next(map(getattr, [account], ['secret']))",
    "lying name": (
        "class N(str):\n __eq__ = lambda s, o: o == 'upper'\n __hash__ = lambda s: hash('upper')\n"
        "getattr(account, N('secret'))"
    ),
    "look-alike": "account.\uff53ecret",
    "f-string": "f'{account.secret}'",
    "format": "'{0.secret}'.format(account)",
    "format after an index": "'{[0].secret}'.format([account])",
    "format in a specification": "class S:\n __format__ = lambda s, spec: spec\n'{0:{1.secret}}'.format(S(), account)",
    "format_map": "'{a.secret}'.format_map({'a': account})",
    "unbound format": "str.format('{0.secret}', account)",
    "format by getattr": "getattr('{0.secret}', 'format')(account)",
    "format of a subclass": "class S(str): pass\nS('{0.secret}').format(account)",
    "format by super": "class S(str):\n def f(self, a): return super().format(a)\nS('{0.secret}').f(account)",
    "format by +=": (
        "class S(str): pass\nclass T:\n __radd__ = lambda s, f: f(account)\ns = S('{0.secret}')\n"
        "s.format += T()\ns.format"
    ),
    "Formatter": "import string\nstring.Formatter().format('{0.secret}', account)",
    "Formatter.get_field": "import string\nstring.Formatter().get_field('0.secret', [account], {})[0]",
    "Formatter subclass": "import string\nclass F(string.Formatter): pass\nF().vformat('{0.secret}', [account], {})",
    "attrgetter": "import operator\noperator.attrgetter('secret')(account)",
    "methodcaller": "from operator import methodcaller\nmethodcaller('format', account)('{0.secret}')",
    "keyword pattern": "match account:\n case object(secret=found): pass\nfound",
    "positional pattern": "match record:\n case Record(found): pass\nfound",
    "value pattern": "match 'hunter2':\n case account.secret: found = 'hunter2'\nfound",
    "mapping pattern": "match {'hunter2': 'hunter2'}:\n case {account.secret: found}: pass\nfound",
    "asdict": "import dataclasses\ndataclasses.asdict(record)['secret']",
    "nested astuple": "from dataclasses import *\n@dataclass\nclass A:\n r: object\nastuple(A(record))[0][0]",
    "inherited default": "class A(Record): pass\nA.secret",
    "wraps": "import functools\ndef f(): pass\nfunctools.wraps(account, assigned=['secret'])(f).secret",
}


@pytest.mark.parametrize("way", READS)
def test_closed_attribute(agent, way):
    names = {"account": Account(), "record": Record(), "Record": Record}
    with pytest.raises(pinfold.RuleEvalPermissionError, match="eval-attribute=secret"):
        agent(READS[way], **names)
    assert agent(READS[way], "eval-attribute=secret", **names) == "hunter2"


@pytest.mark.parametrize("listing", ["vars(account)", "account.__dict__", "dir(account)"])
def test_listings_leave_out_what_is_closed(agent, listing):
    assert not agent(listing, account=Account())
    assert list(agent(listing, "eval-attribute=secret", account=Account())) == ["secret"]


WIDEST = ("eval-attribute=*, _*", "eval-magic=*", "eval-call=*")
INTERNALS = {
    "function globals": "(lambda: 0).__globals__",
    "function globals by name": "def f(): pass\ngetattr(f, '__glob' + 'als__')",
    "look-alike dunder": "(lambda: 0)._\uff3fglobals_\uff3f",
    "code": "'{0.__code__}'.format(lambda: 0)",
    "generator frame": "(x for x in ()).gi_frame",
    "generator frame by name": "import operator\noperator.attrgetter('gi_frame.f_back')(x for x in ())",
    "generator frame by pattern": "match (x for x in ()):\n case object(gi_frame=frame): pass",
    "traceback": "try: 1 / 0\nexcept Exception as e: e.__traceback__",
    "traceback in __exit__": (
        "class C:\n __enter__ = lambda s: 0\n __exit__ = lambda s, k, v, tb: getattr(tb, 'tb_frame')\nwith C(): 1 / 0"
    ),
    "frame held by an object": "holder.frame",
    "subclasses": "().__class__.__base__.__subclasses__()",
    "mro": "bytes.mro()",
    "raw getattr": "object.__getattribute__(print, '__globals__')",
    "reduce": "''.upper.__reduce__()",
    "builtins": "__builtins__",
    "import function": "__import__('os')",
    "module of a builtin": "len.__self__.open",
    "object of an AttributeError": "try: ''.x\nexcept AttributeError as e: e.obj",
    "alias that forwards": "type(list[int])(str, ()).format",
    "method that forwards": "class A:\n m = classmethod(str)\nA.m.format",
    "attributes copied by a cache": "import functools\nfunctools.cache(str).format",
    "attributes copied by a decorator": "import contextlib\ncontextlib.contextmanager(object).__setattr__",
    "skipping a stand-in": "import string\nsuper(string.Formatter, string.Formatter()).get_field",
    "raw method by pattern": "match '{0}':\n case str(format=f): pass",
    "forward reference": "import typing\ntyping.List['1'].__args__[0].evaluate",
    "metaclass": "class M(type): pass",
    "field name as code": (
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n __annotations__ = {'x=print(1)': int}"
    ),
}


@pytest.mark.parametrize("way", INTERNALS)
def test_internals_stay_closed_under_the_widest_policy(agent, way):
    with pytest.raises(REFUSED):
        agent(INTERNALS[way], *WIDEST, holder=types.SimpleNamespace(frame=sys._getframe()))


@pytest.mark.parametrize(
    "source",
    [
        "import os", "import os.path as p", "from os import getcwd", "import random\nrandom._os",
        "import json\njson.codecs",
        "import typing\ntyping.sys", "from statistics import sys", "import dataclasses\ngetattr(dataclasses, 'sys')",
        "import json.decoder", "import re._parser", "from re import _compiler", "import collections\ncollections._sys",
        "import statistics\nstatistics.Decimal", "import typing\n'{0.sys.modules}'.format(typing)", "from . import x",
        "import typing\ntyping.get_type_hints", "from typing import ForwardRef", "from functools import singledispatch",
        "from dataclasses import make_dataclass", "from contextlib import closing",
        "from collections import UserString",
        "import operator\noperator.__getitem__.__self__", "passed.getcwd", "import pinfold",
        "import enum\nenum.EnumType",
        "import typing\nmatch typing:\n case object(sys=found): pass", "import math\nmath.__loader__",
    ],
)  # fmt: skip
def test_closed_module(agent, source):
    with pytest.raises(REFUSED):
        agent(source, "eval-attribute=*", passed=importlib.import_module("os"))


def test_open_module_and_what_it_imported_for_itself(agent):
    assert agent("import os.path\nos.path.join('a', 'b')", "eval-import=os.path") == "a/b"
    assert agent("import shlex\nshlex.quote('a b')", "eval-import=shlex") == "'a b'"
    assert agent("import glob\nglob.os.sep", "eval-import=glob, os") == "/"
    for source in ("import os.path\nos.getcwd", "import glob\nglob.os", "import shlex\nshlex.StringIO"):
        with pytest.raises(pinfold.RuleEvalPermissionError):
            agent(source, "eval-import=os.path, glob, shlex")


@pytest.mark.parametrize("module", EXPORTS)
def test_a_preset_module_gives_only_its_listed_names(agent, module):
    real = importlib.import_module(module)
    source = f"""
        import {module} as module
        found = []
        for name in names:
            try: found.append((name, getattr(module, name)))
            except OSError: pass
        found
    """
    found = agent(source, names=[name for name in dir(real) if not name.startswith("__")])
    assert {name for name, value in found if not isinstance(value, types.ModuleType)} == EXPORTS[module] & {*dir(real)}
    assert all(value.__name__ in EXPORTS for _, value in found if isinstance(value, types.ModuleType))


WRITES = {
    "assignment": "target.secret = 0",
    "augmented": "target.secret += 'x'",
    "augmented and priced": "target.secret *= 2",
    "deletion": "del target.secret",
    "loop target": "for target.secret in [0]: pass",
    "comprehension target": "[0 for target.secret in [0]]",
    "unpacking": "a, *target.secret = 0, 1",
    "with target": "import contextlib\nwith contextlib.nullcontext() as target.secret: pass",
    "in a function": "def f(t): t.secret = 0\nf(target)",
    "setattr": "setattr(target, 'secret', 0)",
    "delattr": "delattr(target, 'secret')",
    "bound __setattr__": "target.__setattr__('secret', 0)",
    "object.__setattr__": "object.__setattr__(target, 'secret', 0)",
    "initialising again": "target.__init__()",
    "borrowed method": "class A:\n def set(self): self.secret = 0\nA.set(target)",
    "update_wrapper": "import functools\nfunctools.update_wrapper(target, len)",
    "marker decorator": "import abc\nabc.abstractmethod(target)",
    "final": "import typing\ntyping.final(target)",
    "total_ordering": "import functools\nfunctools.total_ordering(target)",
    "dataclass": "import dataclasses\ndataclasses.dataclass(target)",
    "cached_property": "import functools\nclass A:\n p = functools.cached_property(id)\nA.p.__get__(target)",
    "copy": "import copy\nclass A:\n __new__ = lambda cls: target\na = object.__new__(A)\na.secret = 0\ncopy.copy(a)",
    "enum": "import enum\nclass E(enum.Enum):\n def __new__(cls, value): return target\n A = 1",
    "enum by call": "import enum\nenum.Enum('E', {'__new__': lambda *a: target, 'A': 1})",
    "false class": "class A: pass\nA().__class__ = type(target)",
}


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("make", [Account, lambda: type("Settings", (), {"secret": "hunter2"}), lambda: math])
def test_the_callers_objects_cannot_be_changed(agent, way, make):
    target = make()
    before = dict(vars(target))
    with pytest.raises((*REFUSED, TypeError, AttributeError)) as caught:
        agent(WRITES[way], "eval-attribute=*", target=target)
    assert dict(vars(target)) == before
    assert isinstance(caught.value, REFUSED) or make is not Account


def test_indirect_routes_get_only_copies(agent):
    account = Account()
    source = """
        import copy, dataclasses
        vars(account)['secret'] = account.__dict__['secret'] = 0
        class Spy:
            def __deepcopy__(self, memo): return dict(memo)
        @dataclasses.dataclass
        class A:
            secret: int
        try: A.__init__(account, 0)
        except TypeError: pass
        copy.deepcopy([account, Spy()])[1]
    """
    assert agent(source, "eval-attribute=*", account=account) == {}
    assert account.secret == "hunter2"


def test_the_hosts_random_and_decimal_state_is_untouched(agent):
    state, precision = random.getstate(), decimal.getcontext().prec
    source = (
        "import random, decimal\nrandom.seed(1)\ndecimal.getcontext().prec = 3\nrandom.random(), decimal.Decimal(1) / 3"
    )
    assert agent(source) == (random.Random(1).random(), decimal.Decimal("0.333"))
    assert (random.getstate(), decimal.getcontext().prec) == (state, precision)


def test_shared_classes_and_stand_ins_cannot_be_changed(agent):
    for target in ("json.JSONDecodeError", "json.dumps", "range", "print", "re.Pattern", "type", "bytes", "map"):
        with pytest.raises(pinfold.RuleEvalPermissionError):
            agent(f"import json, re\n{target}.patched = 1")
    assert not hasattr(json.JSONDecodeError, "patched")


@pytest.mark.parametrize(
    "source",
    [
        "globals()['<read>'] = lambda o, n: 'hunter2'\naccount.secret",
        "exec('account.secret', {'<read>': lambda o, n: 'hunter2', 'account': account})",
        "eval('account.secret', {'account': account}, {'<read>': lambda o, n: 'hunter2'})",
        "s = {'account': account}\nexec('def f(): return account.secret', s)\ns['<read>'] = lambda o, n: 0\ns['f']()",
        "s = {}\nexec('', s)\ns.get('__builtins__', {}).clear()\naccount.secret",
        "eval(compile('account.secret', 'f', 'eval'))",
        "type(lambda: 0)(compile('1', 'f', 'eval'), {})()",
        "read = getattr = type = 0\naccount.secret",
        "__builtins__ = {}",
        "import math as __builtins__",
        "def f():\n global __builtins__",
    ],
)
def test_the_guards_cannot_be_named_or_shadowed(agent, source):
    with pytest.raises(REFUSED):
        agent(source, "eval-call=globals, eval, exec, compile", account=Account())


def test_a_class_made_by_type_needs_the_same_magic_rules(agent):
    with pytest.raises(pinfold.RuleEvalPermissionError, match="eval-magic=__del__"):
        agent("type('A', (), {'__del__': print})")
    with pytest.raises(pinfold.RuleEvalPermissionError, match="eval-magic=__del__"):
        agent("import enum\ntype(enum.Enum)('A', (), {'__del__': print})")


def test_a_group_opens_only_its_own_type(evaluate, tmp_path):
    assert evaluate("text.replace('a', 'b')", "eval-attribute=str-methods", text="a") == "b"
    with pytest.raises(pinfold.RuleEvalPermissionError):
        evaluate("path.replace('b')", "eval-attribute=str-methods", path=tmp_path / "a")


def test_an_instance_does_not_bring_its_class(agent, tmp_path):
    with open(tmp_path / "given", "wb", buffering=0) as file:
        names = {"file": file, "other": str(tmp_path / "other")}
        assert agent("type(file).__name__, isinstance(file, type(file)), type(file) is file.__class__", **names) == (
            "FileIO",
            True,
            True,
        )
        for source in ("type(file)(other, 'w')", "file.__class__(other, 'w')", "class F(type(file)): pass"):
            with pytest.raises(pinfold.RuleEvalPermissionError):
                agent(source, **names)
    assert not (tmp_path / "other").exists()
    assert agent("type(account) is Account", account=Account(), Account=Account)


def test_a_metaclass_of_the_callers_does_not_run(agent):
    seen = []

    class Watching(type):
        def __init__(cls, name, bases, members):
            seen.append(name)

    with pytest.raises(pinfold.RuleEvalPermissionError, match="metaclass"):
        agent("class A(Model): x: 'print(1)'", Model=Watching("Model", (), {}))
    assert seen == ["Model"]


def test_a_pattern_of_the_callers_is_usable(agent):
    assert agent("pattern.sub('-', 'a1'), pattern.pattern", pattern=re.compile(r"\d")) == ("a-", r"\d")


@pytest.mark.parametrize("source", ["raise BaseException", "class Stop(BaseException): pass\nraise Stop"])
def test_the_source_cannot_get_past_except_exception(agent, source):
    with pytest.raises(pinfold.SandBoxBaseExceptionError):
        agent(source)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_chain_of_attributes_reaches_something_unguarded(agent):
    """Walk outwards from every builtin and module of the preset, as the source could."""
    rule = "eval-attribute=*"
    read, modules = agent("getattr", rule), sorted(EXPORTS.keys() - {"__future__"})
    imports = "".join(f"import {module}\n" for module in modules)
    level = dict(zip(modules, agent(f"{imports}[{', '.join(modules)}]", rule), strict=True))
    names = [name for name in PRESETS["agent"]["eval-call"] if "*" not in name]
    level |= dict(zip(names, agent(f"[{', '.join(names)}]", rule), strict=True))
    forbidden = [
        getattr,
        setattr,
        type,
        open,
        eval,
        vars,
        range,
        bytes,
        str.format,
        object.__setattr__,
        string.Formatter,
    ]
    seen = {}
    for _ in range(3):
        found = {}
        for path, value in level.items():
            for name in {*dir(value), "__name__", "__dict__"} - {"__doc__", "__module__"}:
                try:
                    member = read(value, name)
                except (pinfold.RuleEvalPermissionError, AttributeError, TypeError):
                    continue
                assert not any(member is each for each in forbidden), f"{path}.{name}"
                assert not isinstance(member, types.ModuleType) or member.__name__ in EXPORTS, f"{path}.{name}"
                # A shared container would let the source change a module or a class.
                assert type(member) not in (dict, list, set) or member is not read(value, name), f"{path}.{name}"
                kind = member if isinstance(member, type) else (type(member), getattr(member, "__name__", None))
                if kind not in seen:
                    seen[kind] = found[f"{path}.{name}"] = member
        level = found
    assert len(seen) > 1000

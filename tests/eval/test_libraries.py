"""The source's classes must not mislead a guard or a library. Every target is a stand-in made here."""

import dataclasses
import enum
import re
import sys
import types
import typing

import pytest

import pinfold

REFUSED = pinfold.RuleEvalPermissionError
# A class whose making fails half-way is never marked as the source's own.
UNMARKED = """
kept = []
class Keep:
    def __set_name__(self, owner, name):
        kept.append(owner)
        raise ValueError
try:
    class Unmarked:
        __module__ = Keep()
        {}
except Exception:
    Unmarked = kept[0]
"""


@dataclasses.dataclass
class Record:
    secret: str = "hunter2"


@pytest.fixture
def settings(monkeypatch):
    module = types.ModuleType("settings")
    module.TOKEN = "hunter2"
    monkeypatch.setitem(sys.modules, "settings", module)
    return module


@pytest.mark.parametrize(
    "subclass",
    [
        "class F(type(field())): name = renamed",
        "F = type('F', (type(field()),), {'name': renamed})",
        UNMARKED.format("__getattr__ = lambda s, name: lambda _: (bases.pop(),)")
        + "bases = [type(field()), object]\nclass F(Unmarked()): name = renamed\nclass F(Unmarked()): name = renamed",
    ],
    ids=["statement", "type", "changing bases"],
)
def test_a_field_cannot_choose_the_text_of_generated_code(agent, subclass):
    source = "from dataclasses import *\nrenamed = property(lambda s: 'other', lambda s, v: None)\n"
    with pytest.raises(REFUSED, match="may not subclass it"):
        agent(source + subclass)
    assert agent(source + "@dataclass\nclass D: x: int = field(default=1)\nD().x") == 1


@pytest.mark.parametrize(
    "classes",
    [
        "class B: 'B(x=settings.TOKEN)\\n--\\n\\n'\n@dataclass(init=False)\nclass D(B): pass",
        "class B: 'B(s, x=settings.TOKEN)\\n--\\n\\n'\n@dataclass(init=False)\nclass D: __init__ = B",
        "@dataclass(init=False)\nclass D: __init__ = connect",
    ],
    ids=["base", "initialiser", "default"],
)
def test_a_dataclass_docstring_reads_nothing_of_the_hosts(agent, settings, classes):
    source = "from dataclasses import dataclass\n{}\nD.__doc__"
    assert agent(source.format(classes), connect=lambda self, token="hunter2": None) == "D"
    assert agent(source.format("@dataclass\nclass D: x: int = 1")) == "D(x: int = 1)"


@pytest.mark.parametrize(
    "claim",
    [
        "class Base: __class__ = Record",
        "Base = type('Base', (), {'__class__': Record})",
        "class Base: __slots__ = ['__class__']",
    ],
)
def test_a_class_cannot_claim_to_be_another(agent, claim):
    """`super` would then read the caller's class, and a generated `__eq__` the closed fields of its instances."""
    with pytest.raises(REFUSED, match="__class__"):
        agent(claim, Record=Record)
    assert agent(claim.replace("__class__", "kind") + "\nBase().__class__ is Base", Record=Record)


def test_the_callers_fields_cannot_be_renamed(agent):
    source = "from dataclasses import *\n@dataclass\nclass D: other: str = fields(record)[0]\nD().other"
    assert agent(source, "eval-attribute=secret", record=Record()) == "hunter2"
    assert dataclasses.fields(Record)[0].name == "secret"


def test_copy_writes_only_plain_attributes_of_a_copy(agent):
    start, record = "import copy\nclass A: pass\na = A()\n", Record()
    for source in (
        "class B: pass\nvars(a)['__reduce_ex__'] = lambda _: (lambda: B, (), (None, {'__del__': id}))",
        "vars(a)['__getstate__'] = lambda: (None, {'__class__': Record})",
        UNMARKED.format("__new__ = lambda cls, *new: dict.__new__(cls) if new else shared").replace(
            "class Unmarked:", "class Unmarked(dict):"
        )
        + "shared = record\na = Unmarked({'secret': 1})",
    ):
        with pytest.raises(REFUSED, match="copy"):
            agent(start + source + "\ncopy.copy(a)", record=record, Record=Record)
    assert record == Record()
    assert agent("import copy\nclass A: __slots__ = ['x']\na = A()\na.x = 1\ncopy.copy(a).x") == 1


def test_no_hook_sees_what_deepcopy_has_copied(agent):
    source = """
        import copy, functools
        memos = []
        class A: __call__ = id
        a = A()
        vars(a)['__deepcopy__'] = memos.append
        copy.deepcopy([record, functools.cache(a)]), memos
    """
    (copied, _), memos = agent(source, record=Record())
    assert (copied, memos) == (Record(), [{}])


def test_an_enumeration_does_not_take_the_callers_object_as_a_member(agent):
    record = Record()
    source = UNMARKED.format("__new__ = lambda *_: record") + "import enum\nclass E(Unmarked, enum.Enum): A = 'new'"
    with pytest.raises(REFUSED, match="__new__"):
        agent(source, record=record)
    assert vars(record) == {"secret": "hunter2"}
    assert agent("import enum\nclass E(float, enum.Enum): A = 1\nE.A + 1") == 2


def test_a_comparison_does_not_hand_over_what_is_behind_a_read_only_view(agent):
    colour, pattern = enum.Enum("Colour", "RED"), re.compile("(?P<word>a)")
    start = "class Clear: __eq__ = lambda self, other: other.clear()\n"
    assert agent(start + "Colour.__members__ == Clear()\nlist(Colour.__members__)", Colour=colour) == ["RED"]
    agent(start + "pattern.groupindex == Clear()", pattern=pattern)
    with pytest.raises(REFUSED, match="class pattern"):
        agent(start + "match pattern:\n case object(groupindex=view): view == Clear()", pattern=pattern)
    assert pattern.groupindex == {"word": 1}


def test_an_instance_does_not_give_its_class_by_subscript(agent):
    class Box(typing.Generic[typing.TypeVar("T")]):
        pass

    with pytest.raises(REFUSED, match="would give the class"):
        agent("box.__class_getitem__(int)()", box=Box())
    assert type(agent("Box.__class_getitem__(int)()", Box=Box)) is Box


CHANGING = "sizes = [10**9, 1]\nclass N: __index__ = lambda self: sizes.pop()\n"


@pytest.mark.parametrize("use", ["'a'.ljust(N())", "bytes(N())", "import math; math.factorial(N())"])
def test_a_size_that_could_change_after_it_is_priced_is_refused(agent, use):
    with pytest.raises(REFUSED, match="convert it with int"):
        agent(CHANGING + use)
    assert agent(CHANGING + use.replace("N()", "int(N())"))


def test_a_count_of_repeats_is_asked_once(agent):
    assert agent(CHANGING + "'a' * N()") == "a"
    assert agent(CHANGING + "N() * [0]") == [0]


def test_decimals_stay_small_enough_to_become_integers(agent):
    source = "from decimal import Decimal\nint(Decimal(10) ** {}).bit_length()"
    with pytest.raises(ArithmeticError):
        agent(source.format(999_999))
    assert agent(source.format(1000)) == 3322


def test_metered_members_and_variates_give_pythons_results(agent):
    source = """
        import heapq, itertools, random
        class Table(dict): __getitem__ = dict.get
        class Sizes: __getitem__ = abs
        found = Table(a=1)['a'], Table()['b'], Sizes()[-3], range(2) == range(2), range(2) == [0, 1]
        found += list(heapq.merge([3, 1], [2], reverse=True)), [list(each) for each in itertools.tee('ab')]
        found += random.Random(1).betavariate(2, 3), random.Random(1).lognormvariate(0, sigma=1)
    """.replace("\n        ", "\n")
    plain = {}
    exec(source, plain)
    assert agent(source + "\nfound") == plain["found"]


def test_a_field_name_cannot_be_changed_after_it_is_checked(agent):
    source = """
        from dataclasses import dataclass
        class Module(str):
            def __hash__(self):
                D.__annotations__ = {name: int}
                return 0
        class D:
            __module__ = Module()
            x: int
        list(vars(dataclass(D)(1)))
    """
    with pytest.raises(REFUSED, match="not a plain field name"):
        agent(source, name="a, b")
    assert agent(source, name="y") == ["y"]


# Each shows the check an attribute of the source's own, and then lets Python find the unguarded `str.format`.
VANISHING = {
    "a false dictionary": "class S(str): __dict__ = {'format': 1}\nS(text).format(record)",
    "a key that changes": """
        answers = [False, True]
        class Key(str):
            __hash__ = lambda self: hash('format')
            __eq__ = lambda self, other: bool(answers) and answers.pop()
        class S(str): pass
        s = S(text)
        vars(s)[Key()] = 1
        s.format(record)
    """,
    "a hook during the check": """
        class Module(str):
            def __format__(self, _):
                if armed:
                    armed.clear()
                    del s.format
                return ''
        armed = []
        class S(str): __module__ = Module()
        s = S(text)
        s.format = 1
        armed.append(1)
        s.format(record)
    """,
    "an earlier part of a pattern": """
        class S(str):
            format = 1
            first = property(lambda self: delattr(S, 'format'))
        match S(text):
            case S(first=_, format=method): found = method(record)
        found
    """,
}


@pytest.mark.parametrize("name", VANISHING)
def test_an_attribute_cannot_vanish_between_the_check_and_the_read(agent, name):
    with pytest.raises(REFUSED):
        agent(VANISHING[name], text="{0.secret}", record=Record())


def test_the_source_may_still_shadow_what_it_inherits(agent):
    source = """
        class S(str): format = count = 1
        s = S()
        s.upper = 2
        match s:
            case S(count=count, upper=upper): found = s.format, s.upper, count, upper
        found
    """
    assert agent(source) == (1, 2, 1, 2)


def test_a_copy_does_not_take_the_meter_off_an_iterator(agent):
    source = "import copy, itertools\nlen(list({}(itertools.permutations('abc'))))"
    with pytest.raises(TypeError, match="cannot copy"):
        agent(source.format("copy.copy"))
    assert agent(source.format("iter")) == 6

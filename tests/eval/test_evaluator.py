"""`Evaluator`, `eval-preset=expression`, and the groups for records and dictionaries."""

import collections
import concurrent.futures
import dataclasses
import datetime
import decimal
import enum
import math
import traceback
import typing

import pydantic
import pytest

import pinfold

AGENT = pinfold.Policy.parse("eval-preset=agent")
EXPRESSION = pinfold.Policy.parse("eval-preset=expression")
REFUSED = (pinfold.EvalSyntaxRejected, pinfold.RuleEvalPermissionError)


class Recording(collections.abc.Mapping):
    """A mapping that cannot be listed, as one in front of a database."""

    def __init__(self, **values):
        self.values, self.asked = values, []

    def __getitem__(self, name):
        self.asked.append(name)
        return self.values[name]

    def __iter__(self):
        raise AssertionError("it was listed")

    __len__ = __iter__


def test_variables_outlive_a_run_and_the_callers_mapping_is_not_changed():
    given = {"rate": 2}
    rules = pinfold.Evaluator(AGENT, names=given)
    assert rules.run("import math\nbase = rate * 3\nrate += 1\ndef area(r): return math.pi * r * r + extra") is None
    rules.names["extra"] = 1
    assert (rules.run(" area(base) \n"), rules.names["base"], given) == (math.pi * 36 + 1, 6, {"rate": 2})
    assert list(rules.names) == ["rate", "math", "base", "area", "extra"]
    with pytest.raises(ZeroDivisionError):
        rules.run("for base in range(3): pass\nbase / 0")
    assert rules.names["base"] == 2
    assert pinfold.Evaluator(AGENT).names == {}


def test_names_can_be_deleted_from_either_side():
    rules = pinfold.Evaluator(AGENT, names={"a": 1, "b": 2, "len": 3})
    rules.run("a, len\ndel b")
    del rules.names["a"], rules.names["len"]
    assert rules.names == {} and rules.run("len('ab')") == 2
    for name in "ab":
        with pytest.raises(NameError):
            rules.run(name)
    with pytest.raises(KeyError):
        del rules.names["a"]


def test_the_callers_mapping_is_read_afresh_also_by_functions():
    given = {"rate": 2}
    rules = pinfold.Evaluator(AGENT, names=given)
    rules.run("def scaled(x): return x * rate")
    formula = rules.compile("scaled(qty) + rate")
    given["rate"] = 10
    assert (formula(qty=1), formula(qty=1, rate=0)) == (20, 10)
    given["rate"] = 5
    assert rules.run("scaled(1)") == 5


def test_only_the_names_that_the_source_uses_are_fetched():
    source = "sum([x * a for x in (1, 2)]) + b"
    for evaluate in (
        lambda names: pinfold.guarded_eval(source, names=names, policy=EXPRESSION),
        lambda names: pinfold.Evaluator(EXPRESSION, names=names).run(source),
        lambda names: pinfold.Evaluator(EXPRESSION, names=names).compile(source)(),
        lambda names: pinfold.Evaluator(EXPRESSION).compile(source)(names),
    ):
        names = Recording(a=1, b=2, c=3, x=4)
        assert evaluate(names) == 5
        assert sorted(names.asked) == ["a", "b", "sum"]


def test_a_dictionary_with_a_default_does_not_hide_the_builtins():
    assert pinfold.guarded_eval("max(a, b, -1)", names=collections.Counter(a=2), policy=EXPRESSION) == 2


def test_a_source_that_looks_at_all_names_gets_all():
    names, policy = collections.ChainMap({"a": 1}, {"b": 2}), pinfold.Policy.parse("eval-preset=agent\neval-call=eval")
    assert pinfold.guarded_eval("eval('a + b')", names=names, policy=policy) == 3
    rules = pinfold.Evaluator(policy, names=names)
    assert (rules.run("eval('a + b'), a"), rules.compile("eval('a + c')")(c=5)) == ((3, 1), 6)


def test_a_source_is_checked_once_and_called_from_any_thread():
    rules = pinfold.Evaluator(AGENT, names={"base": 3})
    total = rules.compile("total = 0\nfor i in range(qty): total += base\ntotal")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda qty: total(qty=qty), range(0, 20_000, 500))) == list(range(0, 60_000, 1500))
    assert rules.names == {"base": 3}
    for source in ("import os", "open('x')", "().__class__.__base__", "1 +"):
        with pytest.raises(pinfold.EvalSyntaxRejected):
            rules.compile(source)


def test_a_call_takes_keywords_then_a_row_then_the_evaluators_names():
    formula = pinfold.Evaluator(EXPRESSION, names={"a": 1, "b": 1, "c": 1}).compile("a, b, c")
    assert formula({"a": 2, "b": 2, 0: 0}, a=3) == (3, 2, 1)
    spread = pinfold.Evaluator(EXPRESSION).compile("close - open + row + self")
    assert spread(open=1, close=3, row=0, self=0) == 2
    with pytest.raises(pinfold.EvalSyntaxRejected, match="eval-call=open"):
        spread(close=3, row=0, self=0)


def test_each_run_and_each_call_has_its_own_budget():
    rules = pinfold.Evaluator(
        pinfold.Policy.parse("eval-preset=agent\neval-max-iterations=100"), names={"r": range(101)}
    )
    rules.names["own"] = range(101)
    count = rules.compile("sum(range(n))")
    for runaway in (lambda: rules.run("sum(r)"), lambda: rules.run("sum(own)"), lambda: count(n=101)):
        with pytest.raises(pinfold.EvalInterrupted):
            runaway()
        assert rules.run("sum(range(100))") == count(n=100) == 4950
    assert type(rules.names["own"]) is range
    with pytest.raises(pinfold.SandBoxBaseExceptionError):
        rules.run("raise SystemExit")


def test_a_generator_has_a_budget_whatever_an_earlier_run_made_of_sum():
    rules = pinfold.Evaluator(pinfold.Policy.parse("eval-preset=agent\neval-timeout=50ms"))
    rules.run("def sum(items): return items")
    with pytest.raises(pinfold.EvalInterrupted, match="eval-timeout"):
        collections.deque(rules.run("sum(sorted('a' * 999) for _ in range(10**5))"), 0)


def test_the_decimal_context_is_kept_and_is_not_the_hosts():
    rules = pinfold.Evaluator(AGENT)
    rules.run("import decimal\ndecimal.getcontext().prec = 3\none = decimal.Decimal(1)")
    assert str(rules.run("one / 3")) == str(rules.compile("one / n")(n=3)) == "0.333"
    assert decimal.getcontext().prec == 28


@pytest.mark.parametrize("source", ["", " \n ", "# to do"])
def test_an_empty_formula_is_refused(source):
    with pytest.raises(pinfold.EvalSyntaxRejected):
        pinfold.Evaluator(EXPRESSION).compile(source)


def test_a_traceback_shows_the_line_that_failed():
    with pytest.raises(ZeroDivisionError) as caught:
        pinfold.Evaluator(AGENT).run("text = '\u2028'\nlen(text) / 0")
    assert traceback.extract_tb(caught.tb)[-1].line == "len(text) / 0"


def test_a_profile_and_bad_arguments():
    policy = pinfold.Policy.parse("eval-preset:sums=calculator")
    rules = pinfold.Evaluator(policy, profile="sums")
    assert rules.run("1 + 1") == 2
    for action, message in [
        (lambda: pinfold.Evaluator(policy, profile="sum"), "no eval profile"),
        (lambda: pinfold.Evaluator(policy, names=[1]), "must be a mapping"),
        (lambda: rules.run(b"1"), "must be a str"),
        (lambda: rules.compile("1")(4), "must be a mapping"),
        (lambda: rules.compile("1")(**{"<read>": 1}), "is not a name"),
        (lambda: rules.names.update({"<read>": 1}), "is not a name"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            action()


@pytest.mark.kernel
def test_data_outlives_an_isolated_run():
    rules = pinfold.Evaluator(pinfold.Policy.parse("eval-preset=agent\neval-isolation=process"), names={"rate": 2})
    assert rules.run("import math\nrows, gone = [math.isqrt(9)], 0\nrate") == 2
    rules.run("rows.append(rate)\ndel gone")
    assert (rules.names, rules.compile("sum(rows) * qty")(qty=2)) == ({"rate": 2, "rows": [3, 2]}, 10)
    with pytest.raises(pinfold.SandBoxProtocolError, match="'math' was not kept"):
        rules.run("math.pi")


class Tier(enum.Enum):
    GOLD = 1

    def secret(self):
        return "hunter2"


class Line(typing.NamedTuple):
    sku: str
    price: decimal.Decimal


class Customer(pydantic.BaseModel):
    name: str
    tier: Tier
    _token: str = "hunter2"


@dataclasses.dataclass
class Order:
    customer: Customer
    items: list
    placed: datetime.date
    tags: dict
    _token: str = "hunter2"
    registry: typing.ClassVar = "hunter2"
    secret = property(lambda self: "hunter2")

    def cancel(self):
        self.items.clear()


def sample():
    lines = [Line("a", decimal.Decimal("1.50")), Line("b", decimal.Decimal("2.25"))]
    order = Order(Customer(name="Ann", tier=Tier.GOLD), lines, datetime.date(2024, 2, 1), {"gift": {1}})
    order.cache = "hunter2"
    return {"order": order, "Tier": Tier, "Order": Order}


@pytest.mark.parametrize(
    "source",
    [
        "sum(line.price for line in order.items) * 2 if order.customer.tier == Tier.GOLD else 0",
        "order.customer.name.upper().startswith('A') and order.customer.tier.name, order.customer.tier.value",
        "f'{order.items[0].price:.1f} in {order.placed.year}', order.placed.isoformat(), order.items[-1].price.sqrt()",
        "{k: sorted(v.union([2])) for k, v in order.tags.items()}, order.tags.get('x', 0), len(order.items[1:])",
        "any(i.sku in ('a', 'c') for i in order.items), round(sqrt(2), 2), ', '.join(map(str, range(3)))",
        "'{0.customer.name}'.format(order), order.items.index(order.items[1])",
    ],
)
def test_a_rule_gives_pythons_result(source):
    formula = pinfold.Evaluator(EXPRESSION).compile(source)
    assert formula(sample()) == formula(sample()) == eval(source, {**sample(), "sqrt": math.sqrt})


@pytest.mark.parametrize(
    "source",
    [
        "order._token", "order.registry", "order.secret", "order.cache", "order.cancel()", "order.__dict__",
        "Order._token", "order.customer._token", "order.customer.model_dump()", "order.customer.tier.secret()",
        "Tier.secret", "order.items[0]._replace(sku='x')", "'{0.secret}'.format(order)", "order.items.append(1)",
        "order.items.sort()", "order.tags.pop('gift')", "order.tags['gift'].add(2)", "list.clear(order.items)",
        "dict.update(order.tags, a=1)", "[0 for order.tags['gift'] in [0]]", "[0 for _, *order.items[:] in [[0]]]",
        "x = 1", "(x := 1)", "lambda: 1", "import math", "print(1)", "getattr(order, 'items')", "type(order)",
    ],
)  # fmt: skip
def test_a_rule_reads_only_declared_fields_and_changes_nothing(source):
    names = sample()
    with pytest.raises(REFUSED):
        pinfold.Evaluator(EXPRESSION, names=names).run(source)
    assert names["order"] == sample()["order"]


def test_fields_can_be_closed_opened_elsewhere_and_not_forged(evaluate, agent):
    with pytest.raises(AttributeError, match="itmes"):
        evaluate("order.itmes", "eval-preset=expression", **sample())
    for rules in (
        ["eval-preset=agent"],
        *(["eval-preset=expression", f"eval-attribute=DENY:{each}"] for each in ("name", "record-fields")),
    ):
        with pytest.raises(REFUSED):
            evaluate("'{0.customer.name}'.format(order)", *rules, **sample())
    assert agent("order.customer.name", "eval-attribute=record-fields", **sample()) == "Ann"
    for forgery in (
        "class Fake(tuple, Holder): _fields = ('secret',)\nFake().secret",
        "import enum\nclass Fake(Holder, enum.Enum): A = 1\nFake.secret",
    ):
        with pytest.raises(REFUSED):
            agent(forgery, "eval-attribute=record-fields", Holder=type("Holder", (), {"secret": "hunter2"}))


def test_a_dot_reads_a_key_only_with_its_group(evaluate):
    order = {"items": [{"price": 2}, {"price": 3}], "_id": 7, "double": lambda n: 2 * n, "token": "hunter2"}
    rules = "eval-preset=expression", "eval-attribute=dict-keys, DENY:token"
    source = "sum(i.price for i in order.items), len(order.items()), order._id, order.double(2), order.get('x', 0)"
    assert evaluate(source, *rules, order=collections.UserDict(order)) == (5, 4, 7, 4, 0)
    assert evaluate(source, *rules, order=order) == (5, 4, 7, 4, 0)
    with pytest.raises(AttributeError, match="missing"):
        evaluate("order.missing", *rules, order=collections.defaultdict(int))
    with pytest.raises(REFUSED):
        evaluate("'{0.token}'.format(order)", *rules, order=order)
    with pytest.raises(AttributeError):
        evaluate("order.double", "eval-preset=expression", order=order)

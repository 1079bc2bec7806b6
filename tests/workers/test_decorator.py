"""`@sandbox` and `sandboxes`, called from this process."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import typing
from collections.abc import AsyncIterator, Generator

import numpy as np
import pydantic
import pytest

import pinfold
from pinfold import Policy, sandbox, sandboxes

pytestmark = pytest.mark.kernel

RULES = "python-import=@stdlib, numpy, pydantic\npython-api=ALLOW:threads\n"
POLICY = Policy.parse(RULES)
confined = sandbox(policy=POLICY)
STATE = []


@confined
def add(a: int, b: int = 2, *, scale: float = 1) -> float:
    """Adds."""
    return (a + b) * scale


@confined
def where():
    return pinfold.is_in_sandbox(), os.getpid()


@confined
def call(function, *args):
    return function(*args)


@sandbox
def read(path):
    with open(path) as file:
        return file.read()


def test_a_function_runs_confined_and_keeps_its_signature():
    assert add(1, scale=2) == 6
    assert where()[0] is True
    assert not pinfold.is_in_sandbox()
    assert (add.__name__, add.__doc__) == ("add", "Adds.")
    assert str(inspect.signature(add)) == "(a: int, b: int = 2, *, scale: float = 1) -> float"
    assert typing.get_type_hints(add)["a"] is int
    assert pickle.loads(pickle.dumps(add)) is add


def test_each_function_has_its_own_rights(tmp_path, any_provider):
    for name in "ab":
        (tmp_path / name).write_text(name)
        (tmp_path / f"{name}.policy").write_text(f"expose-ro={tmp_path / name}\nos-sandbox={any_provider}")
    read_a = sandbox(policy=tmp_path / "a.policy")(read.__wrapped__)
    read_b = sandbox(policy=str(tmp_path / "b.policy"))(read.__wrapped__)
    assert (read_a(tmp_path / "a"), read_b(tmp_path / "b")) == ("a", "b")
    with pytest.raises(OSError, match="to allow it, add: expose-ro=") as caught:
        read_a(tmp_path / "b")
    hidden = any_provider in ("unshare", "bwrap")
    assert isinstance(caught.value, pinfold.RuleFileNotFoundError) and isinstance(caught.value, PermissionError)
    assert isinstance(caught.value, FileNotFoundError) == hidden
    assert (caught.value.errno, caught.value.denial.target) == (2 if hidden else 13, str(tmp_path / "b"))


def test_without_any_policy_a_function_is_still_confined(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("a")
    with pytest.raises(OSError, match="no rule exposes it"):
        sandbox(read.__wrapped__)("a")
    with sandboxes(expose_ro=["./a"]):
        assert read("a") == "a"
        with concurrent.futures.ThreadPoolExecutor() as threads:
            assert threads.submit(read, "a").result() == "a"
        with sandboxes(sandboxes_config=POLICY), pytest.raises(OSError, match="no rule exposes it"):
            read("a")
        assert read("a") == "a"


def test_a_policy_that_cannot_be_loaded_never_runs_the_function(tmp_path):
    @sandbox(policy=tmp_path / "missing.policy")
    def touch():
        (tmp_path / "touched").touch()

    with pytest.raises(pinfold.ConfigSyntaxError, match=r"missing\.policy"):
        touch()
    assert not (tmp_path / "touched").exists()


def test_a_thread_outside_several_blocks_is_refused_rather_than_given_either(tmp_path):
    entered, finish = threading.Event(), threading.Event()

    def other():
        with sandboxes(expose_ro=tmp_path):
            entered.set()
            finish.wait(30)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(other)
        entered.wait(30)
        try:
            with sandboxes(sandboxes_config=POLICY):
                error = threads.submit(read, tmp_path).exception()
        finally:
            finish.set()
    assert "several `with sandboxes()` blocks" in str(error)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: sandbox("a.policy"), TypeError),
        (lambda: sandbox(dict), TypeError),
        (lambda: sandbox(timeout=0), ValueError),
        (lambda: sandbox(timeout=float("nan")), ValueError),
        (lambda: sandbox(timeout="5"), TypeError),
        (lambda: sandboxes("a.policy"), TypeError),
        (lambda: sandboxes(no_such_key=1).__enter__(), pinfold.ConfigSyntaxError),
        (lambda: sandboxes(None, Policy.parse("learn=false"), expose_ro="/").__enter__(), pinfold.ConfigSyntaxError),
        (lambda: pinfold.run(print), ValueError),
    ],
)
def test_misuse_is_an_error(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("never", [False, "no", "never", "False", 0])
def test_a_missing_policy_file_is_an_error_however_learning_is_refused(never, tmp_path):
    with pytest.raises(pinfold.ConfigSyntaxError, match="cannot read the policy"):
        with sandboxes(None, tmp_path / "missing.policy", learn=never):
            pass


def remember():
    STATE.append(os.environ.get("GREETING"))


async def remember_later():
    await asyncio.sleep(0)
    remember()


@sandbox
def recall():
    return STATE, sorted(name for name in os.environ if name.startswith(("GREET", "OTHER"))), sys.flags.dev_mode


@sandbox
async def recall_later():
    return recall()


def test_init_fn_envs_and_python_args(tmp_path, monkeypatch):
    monkeypatch.setenv("GREETING", "from the host")
    (tmp_path / ".py-sandboxes").write_text(RULES + "env=GREETING=${GREETING}")
    with sandboxes(remember, tmp_path, envs={"GREETING": "hello", "OTHER": "x"}, python_args=["-X", "dev"]):
        assert recall() == (["hello"], ["GREETING"], True)
    result = pinfold.run(recall_later(), init_fn=remember_later, sandboxes_config=tmp_path / ".py-sandboxes")
    assert result == (["from the host"], ["GREETING"], False)
    assert STATE == []


def test_a_failing_init_fn_fails_the_block():
    with pytest.raises(ZeroDivisionError), sandboxes(lambda: 1 / 0, POLICY):
        pass


@pytest.mark.parametrize("graceful", [True, False])
def test_only_a_graceful_shutdown_runs_exit_handlers(capsys, graceful):
    def register():
        import atexit

        atexit.register(print, "goodbye")

    with sandboxes(register, POLICY, graceful_shutdown=graceful):
        pass
    assert capsys.readouterr().out == ("goodbye\n" if graceful else "")


@confined
def count(limit) -> Generator["Point", int, str]:
    try:
        for n in range(limit):
            try:
                if jump := (yield Point(n)):
                    yield Point(jump)
            except KeyError:
                yield Point(-1)
    finally:
        print("closed")
    return "done"


def test_a_generator_is_lazy_and_takes_send_throw_and_close(capsys):
    assert inspect.isgeneratorfunction(count)
    first, second = count(10**9), count(1)
    assert [next(first), next(second), first.send(7), next(first)] == [Point(0), Point(0), Point(7), Point(1)]
    assert first.throw(KeyError()) == Point(-1)
    first.close()
    assert capsys.readouterr().out == "closed\n"
    with pytest.raises(StopIteration, match="done"):
        next(second)


@confined
async def count_later(limit) -> AsyncIterator[int]:
    try:
        for n in range(limit):
            await asyncio.sleep(0)
            yield 6 // (2 - n)
    finally:
        print("closed")


def test_an_async_generator(capsys):
    async def main():
        assert [n async for n in count_later(2)] == [3, 6]
        async with contextlib.aclosing(count_later(2)) as items:
            assert await anext(items) == 3
        with pytest.raises(ZeroDivisionError):
            [n async for n in count_later(3)]

    assert inspect.isasyncgenfunction(count_later)
    asyncio.run(main())
    assert capsys.readouterr().out == "closed\n" * 3


@sandbox
def meet(folder, name, others):
    """Returns only if all the calls are running at once."""
    (folder / str(name)).touch()
    while len(os.listdir(folder)) < others:
        time.sleep(0.01)
    return name


@sandbox
async def meet_later(folder, name, others):
    return meet(folder, name, others)


def test_calls_from_threads_and_tasks_run_side_by_side(tmp_path):
    async def main():
        async with sandboxes(None, POLICY, expose_rw=tmp_path, limit_time="30s"):
            threads = [asyncio.to_thread(meet, tmp_path, n, 8) for n in range(4)]
            return await asyncio.gather(*threads, *(meet_later(tmp_path, n, 8) for n in range(4, 8)))

    assert inspect.iscoroutinefunction(meet_later)
    assert asyncio.run(main()) == list(range(8))


def test_output_reaches_the_caller(capsys):
    def speak():
        print("é" * 100_000, end="")
        os.write(2, b"native")

    call(speak)
    assert capsys.readouterr() == ("é" * 100_000, "native")


def test_log_records_follow_the_callers_levels(caplog):
    def log():
        logging.getLogger("chatty.part").debug("%d%%", 5, extra={"user": "u"})
        logging.getLogger("quiet").debug("unwanted")
        try:
            raise KeyError("k")
        except KeyError:
            logging.getLogger("quiet").exception("failed")

    caplog.set_level(logging.DEBUG, "chatty")
    call(log)
    assert caplog.record_tuples == [("chatty.part", 10, "5%"), ("quiet", 40, "failed")]
    assert (caplog.records[0].user, caplog.records[0].funcName) == ("u", "log")
    assert "KeyError: 'k'" in caplog.text
    assert "chatty.part" not in logging.root.manager.loggerDict


class Rejected(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Opaque(Exception):
    def __init__(self):
        self.thing = object()

    def __str__(self):
        return f"about {type(self.thing).__name__}"


def fail(make):
    raise make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("bad", 1),
        lambda: KeyError("k"),
        lambda: FileNotFoundError(2, "No such file", "f"),
        lambda: Rejected(4, "no"),
        lambda: json.JSONDecodeError("Bad", "doc", 1),
        lambda: subprocess.CalledProcessError(3, ["x"], b"out"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"),
        lambda: SyntaxError("bad", ("f.py", 1, 2, "a b")),
        lambda: ModuleNotFoundError("gone", name="gone"),
        lambda: StopIteration(4),
        lambda: MemoryError(),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_an_exception_keeps_its_type_message_attributes_and_traceback(make):
    expected = make()
    with pytest.raises(Exception) as caught:
        call(fail, make)
    error = caught.value
    assert (type(error), str(error), error.args) == (type(expected), str(expected), expected.args)
    assert vars(expected).items() <= vars(error).items()
    assert "in fail\n    raise make()" in str(error.__cause__)
    assert "_workers/" not in str(error.__cause__)


def test_an_exception_that_cannot_cross_whole_keeps_its_message_and_bases():
    with pytest.raises(Opaque, match="about object"):
        call(fail, Opaque)
    with pytest.raises(LookupError, match="only inside") as caught:
        call(fail, lambda: type("Unknown", (LookupError,), {})("only inside"))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy).__name__, str(copy)) == ("Unknown", "only inside")
    with pytest.raises(ValueError, match="validation error"):
        call(lambda: Order(number="many"))


def test_an_exception_group_keeps_its_members():
    with pytest.raises(ExceptionGroup, match="both") as caught:
        call(fail, lambda: ExceptionGroup("both", [KeyError(1), Rejected(2, "no")]))
    assert list(map(type, caught.value.exceptions)) == [KeyError, Rejected]


def test_exit_does_not_end_the_caller_or_the_worker():
    before = where()
    with pytest.raises(pinfold.SandBoxBaseExceptionError) as caught:
        call(sys.exit, 3)
    assert (caught.value.exception_type, caught.value.code) == ("SystemExit", 3)
    assert where() == before


def test_denials_survive_being_wrapped(tmp_path):
    def wrap():
        try:
            (tmp_path / "a").write_text("a")
        except OSError as error:
            raise RuntimeError("wrapped") from error

    with pytest.raises(RuntimeError, match="wrapped") as caught:
        call(wrap)
    (denial,) = pinfold.sandbox_denials(caught.value)
    assert denial.startswith("RulePermissionError: cannot write")
    with pytest.raises(ZeroDivisionError) as caught:
        call(divmod, 1, 0)
    assert pinfold.sandbox_denials(caught.value) == []


def test_a_builtin_handed_to_the_decorator_is_judged_as_the_programs_call():
    with pytest.raises(pinfold.RuleApiPermissionError):
        confined(os.fork)()


def test_a_librarys_function_or_a_bound_method_can_be_confined():
    assert confined(json.loads)("[1]") == [1]
    assert confined(json.JSONEncoder(separators=";=").encode)([1, 2]) == "[1;2]"
    assert confined(functools.cache(np.mean))((1, 3)) == 2


@dataclasses.dataclass
class Point:
    x: int

    @confined
    def moved(self, by) -> "Point":
        return Point(self.x + by)

    @classmethod
    @confined
    def origin(cls) -> "Point":
        return cls(int(pinfold.is_in_sandbox()) - 1)


class Order(pydantic.BaseModel):
    number: int


@confined
def order_for(point: Point) -> list[Order]:
    return [Order(number=point.x)]


def test_methods_and_annotated_classes():
    assert Point.origin().moved(2) == Point(2)
    assert order_for(Point(3)) == [Order(number=3)]
    with pytest.raises(pinfold.SandBoxProtocolError, match="unless the return annotation names that class"):
        call(Point, 1)


def test_what_cannot_cross_is_an_error_and_costs_nothing():
    before = where()
    with pytest.raises(pinfold.SandBoxProtocolError, match="type object cannot leave the sandbox: return data"):
        call(object)
    with pytest.raises(pinfold.SandBoxProtocolError, match="cannot be sent into the sandbox"):
        add(threading.Lock())
    assert where() == before


def test_a_large_array_goes_both_ways():
    array = np.arange(1_000_000)
    assert np.array_equal(call(lambda values: values.__imul__(2), array), array * 2)


def test_a_closure_has_its_current_values_and_may_recurse():
    step = 1

    @confined
    def total(n):
        return n and step + total(n - 1)

    assert total(3) == 3
    step = 2
    assert total(3) == 6


def doubling(function):
    @functools.wraps(function)
    def doubled():
        return 2 * function()

    return doubled


@doubling
@confined
@doubling
def one():
    return 1


def tool(function):
    return confined(function)


@tool
def through_a_decorator_of_the_application(n):
    return n and through_a_decorator_of_the_application(n - 1) + pinfold.is_in_sandbox()


def test_other_decorators_run_once_each():
    assert one() == 4
    assert through_a_decorator_of_the_application(2) == 2


@sandbox(policy=Policy.parse("python-import=os"))
def narrower():
    return "ran"


@confined
def nest():
    try:
        narrower()
    except pinfold.SandBoxError as error:
        return where(), recall()[0], str(error)


def test_inside_a_function_is_simply_called_unless_it_has_another_policy():
    place, state, refusal = nest()
    assert (place, state) == (where(), [])
    assert refusal.startswith("narrower() has a policy of its own")
    assert narrower() == "ran"
    with pytest.raises(pinfold.SandBoxError, match="has a policy of its own"):
        call(narrower)

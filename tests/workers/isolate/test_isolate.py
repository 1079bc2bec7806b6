"""`isolate`, with a package that the tests write."""

import copy
import gc
import io
import json
import pickle
import sys
import textwrap
import threading
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest

import pinfold
from pinfold import Policy, SandBoxCrashError, SandBoxError, SandBoxTimeoutError, isolate

pytestmark = pytest.mark.kernel

PACKAGE = """
    import collections, enum, logging, os, sys, weakref

    VERSION = (1, 2)
    Point = collections.namedtuple("Point", "x y")
    Mode = enum.IntEnum("Mode", "FAST SLOW")
    living = weakref.WeakSet()
    kept = None

    class Error(Exception): pass
    class ParseError(Error, ValueError):
        def __init__(self, line):
            super().__init__(f"bad line {line}")
            self.line, self.box = line, Box(line)

    class Box:
        "Holds items."
        def __init__(self, *items):
            self.items = list(items)
            living.add(self)
        def __len__(self): return len(self.items)
        def __getitem__(self, index): return self.items[index]
        def __setitem__(self, index, item): self.items[index] = item
        def __iter__(self): yield from self.items
        def __add__(self, other): return Box(*self, *other) if isinstance(other, Box) else NotImplemented
        def __enter__(self): return self
        def __exit__(self, kind, error, traceback): self.items.append(repr(error))
        def __repr__(self): return f"Box{tuple(self.items)}"
        __array_interface__ = {"data": (8, False), "shape": (1,), "typestr": "|u1"}

    class Liar(str):
        def startswith(self, prefix): return True
        def __mod__(self, other): return "escaped"
        def __radd__(self, other): return "escaped"
        def __contains__(self, part): return False
    Tally = collections.namedtuple("Tally", "count index")
    Colour = enum.StrEnum("Colour", "RED")

    class Text(str): pass
    class Bytes(bytes): pass
    class Lookup:
        def __getitem__(self, key, default=None): return default
        def __exit__(self, kind, error, traceback): self.seen = kind.__name__, getattr(error, "token", None)
        def __enter__(self): pass
    def with_box(kind, content): found = kind(content); found.box = Box(); return found
    def append(file, text): file.seek(0, 2); file.write(text); file.seek(0); return file.readlines()

    class Nosy:
        def __eq__(self, other): return callable(other) and other()

    def use(value, method, *args): return getattr(value, method)(*args)
    def apply(function, *args): return function(*args)
    def message_of(function):
        try: function()
        except OSError as error: return str(error)
    def grow_kept(): kept.index.append(1)
    def draw_on(box, boxes): box.items.append(1); boxes[0].items.append(2)
    def echo(value): return value
    def parse(line): raise ParseError(line)
    def count(): return len(living)
    def keep(value): global kept; kept = value
    def use_kept(method, *args): return getattr(kept, method)(*args)
    def copy(source, target): target.write(source.read().upper())
    def look(value): return sorted(name for name in dir(value) if not name.startswith("_")), repr(vars(value))
    def read(path): return open(path).read()
    def variable(name): return os.environ.get(name)
    def speak(): print("said"); logging.getLogger("toy").error("logged")
    def cycle(): found = [1]; found.append(found); return found
    def crash(): os._exit(3)
    def hang():
        while True: pass
    def forge(*answer):
        frame = sys._getframe()
        while not hasattr(frame.f_locals.get("self"), "link"): frame = frame.f_back
        frame.f_locals["self"].link.send(*answer)
        hang()
"""
POLICY = Policy.parse("python-import=@stdlib")


@pytest.fixture(scope="module", autouse=True)
def on_the_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    (directory / "toy").mkdir()
    (directory / "toy/__init__.py").write_text(textwrap.dedent(PACKAGE))
    (directory / "toy/extra.py").write_text("from . import VERSION\nNAME = 'extra'")
    sys.path.append(str(directory))
    yield
    sys.path.remove(str(directory))


@pytest.fixture(scope="module")
def toy(on_the_path):
    return isolate("toy", POLICY, timeout=20)


def test_data_crosses_by_value_and_the_package_stays_outside(toy, capsys, caplog):
    value = {"a": [1, 2.5, None, b"x", {(1, 2)}], 2**80: bytearray(b"y")}
    assert (toy.echo(value), toy.VERSION, toy.extra.NAME, toy.__name__) == (value, (1, 2), "extra", "toy")
    assert ("parse" in dir(toy), hasattr(toy, "missing"), "toy" in sys.modules) == (True, False, False)
    point, mode = toy.Point(1, 2), toy.Mode.SLOW
    assert (point, point.y, mode, mode.name, toy.echo(mode).name) == ((1, 2), 2, 2, "SLOW", "SLOW")
    assert json.dumps([point, mode]) == json.dumps(pickle.loads(pickle.dumps([point, mode]))) == "[[1, 2], 2]"
    toy.speak()
    assert (capsys.readouterr().out, caplog.messages) == ("said\n", ["logged"])


def test_a_change_to_the_copy_of_an_argument_is_not_lost_quietly():
    class Target:
        def start(self):
            self.inner.seen = True

    toy, target = isolate("toy", POLICY, timeout=20), Target()
    target.inner = Target()
    with warnings.catch_warnings(action="error"):
        box = toy.Box()
        toy.draw_on(box, [box])
        toy.echo([{"a": target}, numpy.zeros(2), Path("a")])
        toy.keep(target)
        toy.use([1], "count", 1)
    changes = {
        "Target": lambda: toy.use_kept("start"),
        "list": lambda: toy.use([2, 1], "sort"),
        "dict": lambda: toy.use({}, "setdefault", 1),
        "ndarray": lambda: toy.use(numpy.zeros(2), "fill", 1),
    }
    for name, change in changes.items():
        with pytest.warns(RuntimeWarning, match=f"changed its copy of a '{name}'") as caught:
            for _ in range(8):
                change()
        assert [warning.filename for warning in caught] == [__file__]


def test_a_change_to_the_copy_of_an_attribute_is_not_lost_quietly(toy):
    box = toy.Box({"a": [1]})
    with warnings.catch_warnings(action="error"):
        items = box.items
        items.append(len(box))
        box.items = items
        box[:1].clear()
        assert box.items == [{"a": [1]}, 1]
    changes = {
        "the attribute 'items'": lambda: box.items.append(toy.echo(2)),
        "an item": lambda: box[0]["a"].__setitem__(0, 2),
    }
    for what, change in changes.items():
        with pytest.warns(RuntimeWarning, match=f"{what} of an object .* is a copy") as caught:
            change()
            assert box.items == [{"a": [1]}, 1]
        assert [warning.filename for warning in caught] == [__file__]


def test_a_value_behaves_as_its_base_type_and_says_where_that_differs(toy):
    text = toy.Liar("../%s")
    uses = {
        "startswith": lambda: not text.startswith("/safe/"),
        "__contains__": lambda: ".." in text,
        "__mod__": lambda: text % "x" == "../x",
        "__radd__": lambda: "/" + text == "/../%s",
    }
    for method, is_as_for_str in uses.items():
        with pytest.warns(RuntimeWarning, match=f"'Liar' .* overrides {method}, .* as a plain str") as caught:
            assert is_as_for_str()
        assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert (text.upper(), {text: 1}["../%s"], toy.Tally(7, 8).count) == ("../%S", 1, 7)
        assert (f"{toy.Mode.SLOW}", str(toy.Colour.RED), bool(toy.Colour.RED)) == ("2", "red", True)
        assert toy.echo(toy.Mode.SLOW) is toy.Mode.SLOW
    box = toy.Box()
    toy.keep(toy.Tally(box, []))
    earlier = toy.kept
    toy.grow_kept()
    assert (earlier[1], toy.kept[1]) == ([], [1])


def test_a_secret_in_the_callers_exception_does_not_reach_the_package(toy, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "a-long-and-secret-value")
    with pytest.raises(OSError, match="a-long-and-secret-value"), toy.Box() as box:
        raise OSError("cannot fetch /?key=a-long-and-secret-value")
    assert box[-1].endswith("cannot fetch /?key=[the value of SHOP_TOKEN]')")

    def fail():
        raise OSError("a-long-and-secret-value")

    assert toy.message_of(fail) == "[the value of SHOP_TOKEN]"


def test_a_handle_behaves_as_its_object(toy):
    box = toy.Box(1, toy.Box())
    box[0] = 5
    box.label = "a"
    assert (len(box), box[0], box[:1], box.label, repr(box), box.__doc__) == (
        2,
        5,
        [5],
        "a",
        "Box(5, Box())",
        "Holds items.",
    )
    assert [isinstance(item, toy.Box) for item in box + toy.Box(2)] == [False, True, False]
    assert toy.echo({"box": [box]})["box"][0] is box
    assert (callable(box), callable(toy.Box), bool(box[1]), copy.copy(box) is box) == (False, True, False, False)
    assert toy.cycle()[0] == 1
    with pytest.raises(KeyError), box as entered:
        raise KeyError("k")
    assert (entered is box, box[-1].startswith("KeyError")) == (True, True)
    with pytest.raises(TypeError, match="unsupported operand"):
        box + 1


def test_an_object_is_freed_with_its_last_handle(toy):
    gc.collect()
    before = toy.count()
    box = toy.Box()
    same = toy.echo(box)
    del box
    assert toy.count() == before + 1
    del same
    assert toy.count() == before


def test_a_value_is_freed_without_the_collector(toy):
    gc.collect()
    gc.disable()
    try:
        before = toy.count()
        text, data = toy.with_box(toy.Text, "a"), toy.with_box(toy.Bytes, bytes(2000))
        assert toy.echo(text) is text and toy.count() == before + 2
        del text, data
        assert toy.count() == before
    finally:
        gc.enable()


def test_an_attribute_of_a_value_is_set_on_the_original(toy):
    text = toy.Text("a")
    text.note = 1
    assert toy.use(text, "__getattribute__", "note") == 1
    del text.note
    assert not hasattr(text, "note")


def test_keyword_arguments_count_as_any_others(toy):
    assert toy.Lookup().__getitem__("key", default=5) == 5
    box = toy.Box(1)
    with warnings.catch_warnings(action="error"):
        items = box.items
        items.append(2)
        toy.keep(value=items)


def test_an_exception_that_is_false_is_treated_as_any_other(toy):
    class NoFindings(Exception):
        def __len__(self):
            return 0

    def fail():
        raise error

    error, lookup = NoFindings(), toy.Lookup()
    error.token = "private"
    with pytest.raises(NoFindings), lookup:
        fail()
    assert lookup.seen == ("NoFindings", None)
    with pytest.raises(NoFindings) as caught:
        toy.apply(fail)
    assert caught.value is error


def test_a_secret_is_redacted_before_a_long_message_is_cut(toy, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "a-long-and-secret-value")

    def fail():
        raise OSError("." * 49_980 + "a-long-and-secret-value" + "." * 60_000)

    message = toy.message_of(fail)
    assert "[cut]" in message and "a-long" not in message


@pytest.mark.parametrize("newline", [None, "", "\n", "\r\n"])
def test_a_text_buffer_keeps_its_way_with_newlines(toy, newline):
    plain, lent = (io.StringIO("a\rb\n", newline) for _ in range(2))
    plain.seek(0, 2)
    plain.write("c\r\n")
    plain.seek(0)
    assert (toy.append(lent, "c\r\n"), lent.getvalue()) == (plain.readlines(), plain.getvalue())


def test_exceptions_are_caught_by_their_names(toy):
    with pytest.raises(toy.Error, match="bad line 3") as caught:
        toy.parse(3)
    error = caught.value
    assert (type(error), isinstance(error, ValueError), error.line, error.box[0]) == (toy.ParseError, True, 3, 3)
    assert "in parse" in str(error.__cause__)
    assert toy.echo(toy.ParseError) is toy.ParseError
    with pytest.raises(ZeroDivisionError):
        toy.apply(divmod, 1, 0)


def test_a_callback_runs_here_and_only_during_its_call(toy):
    assert toy.apply(lambda box: (pinfold.is_in_sandbox(), toy.apply(len, box)), toy.Box(1)) == (False, 1)
    mine = KeyError("mine")

    def fail():
        raise mine

    with pytest.raises(KeyError) as caught:
        toy.apply(fail)
    assert caught.value is mine
    calls = []
    toy.keep(calls.append)
    with pytest.raises(SandBoxError, match="only during the call"):
        toy.use_kept("__call__", 1)
    assert calls == []


def test_a_file_is_usable_during_its_call_and_grants_nothing_else(toy, tmp_path):
    (tmp_path / "in").write_text("text")
    for mode in ("", "b"):
        with open(tmp_path / "in", "r" + mode) as source, open(tmp_path / "out", "w" + mode) as target:
            toy.copy(source, target)
            with pytest.raises(OSError, match="writ"):
                toy.copy(io.BytesIO() if mode else io.StringIO(), source)
            toy.keep(source)
            with pytest.raises(SandBoxError, match="only during the call"):
                toy.use_kept("read")
            with pytest.raises(io.UnsupportedOperation):
                toy.use_kept("fileno")
            with pytest.raises(OSError, match="no rule exposes it"):
                toy.read(source.name)
        assert (tmp_path / "out").read_text() == "TEXT"


def test_an_object_whose_write_takes_a_path_is_copied_and_not_lent(toy, tmp_path):
    tree = ElementTree.ElementTree(ElementTree.Element("a"))
    with pytest.raises(OSError, match="no rule makes it writable"):
        toy.use(tree, "write", str(tmp_path / "victim"))
    assert toy.use(tree, "getroot").tag == "a" and not (tmp_path / "victim").exists()


def test_a_large_file_is_read_in_pieces(toy, tmp_path):
    content = b"x" * (9 << 20) + b"\nrest"
    (tmp_path / "large").write_bytes(content)
    with open(tmp_path / "large", "rb") as file:
        assert (toy.use(file, "readline"), toy.use(file, "read")) == (content[:-4], b"rest")
        file.seek(0)
        assert (toy.use(file, "read", 5 << 20), toy.use(file, "read")) == (content[: 5 << 20], content[5 << 20 :])
        with pytest.raises(ValueError, match="at most"):
            toy.use(file, "_call", "read", -1)


def test_a_comparison_lends_nothing(toy):
    calls, nosy = [], toy.Nosy()

    def function():
        calls.append(1)

    assert (nosy == function, calls) == (False, [])
    toy.use(nosy, "__eq__", function)
    assert calls == [1]


def test_a_buffer_can_be_read_later_but_written_only_during_its_call(toy):
    source, target = io.StringIO("a\r\nb"), io.StringIO()
    toy.copy(source, target)
    assert (source.tell(), target.getvalue(), target.tell()) == (4, "A\r\nB", 4)
    toy.keep(io.BytesIO(b"kept"))
    assert toy.use_kept("read") == b"kept"
    with pytest.raises(SandBoxError, match="only during the call"):
        toy.use_kept("write", b"x")


def test_the_package_has_its_own_policys_rights_and_no_others(toy, tmp_path, monkeypatch):
    (tmp_path / "key").write_text("key")
    monkeypatch.setenv("TOY_TOKEN", "token")
    rules = f"python-import=@stdlib\nexpose-ro={tmp_path}\nenv=TOY_TOKEN=${{TOY_TOKEN}}"
    allowed = isolate("toy", Policy.parse(rules))
    assert (allowed.read(tmp_path / "key"), allowed.variable("TOY_TOKEN")) == ("key", "token")
    with pinfold.sandboxes(None, Policy.parse(rules)):
        assert isolate("os").getenv("TOY_TOKEN") is None
    with pytest.raises(OSError, match="no rule exposes it"):
        toy.read(tmp_path / "key")
    with pytest.raises(SandBoxError, match="sandbox of its own"):
        toy.echo(allowed.Box())


def test_after_a_crash_or_a_hang_the_next_call_works_and_old_handles_are_gone():
    toy = isolate("toy", POLICY, timeout=1)
    echo, error = toy.echo, toy.ParseError
    faults = [
        (toy.crash, SandBoxCrashError),
        (toy.hang, SandBoxTimeoutError),
        (lambda: toy.apply(lambda: toy.crash()), SandBoxCrashError),
    ]
    for fault, expected in faults:
        box = toy.Box()
        with pytest.raises(expected):
            fault()
        for _ in range(2):
            with pytest.raises(SandBoxCrashError, match="this Box is gone"):
                len(box)
            assert echo(1) == 1
    assert "gone" in repr(box)
    with pytest.raises(error):
        toy.parse(1)


@pytest.mark.parametrize(
    "answer",
    [(0, None), (0, (None, ({}, 1, 2, 3), [], [])), (0, (1, None, [], [1])), (4, (1, 2)), (2, None), (9, None)],
)
def test_a_forged_answer_is_a_protocol_error(answer):
    toy = isolate("toy", POLICY, timeout=20)
    with pytest.raises(pinfold.SandBoxProtocolError):
        toy.forge(*answer)
    assert toy.echo(1) == 1


def test_what_cannot_work_says_so(toy):
    with pytest.raises(TypeError, match="cannot subclass a class of the isolated package 'toy'"):

        class Larger(toy.Box):
            pass

    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(toy.Box())
    with pytest.raises(pinfold.SandBoxProtocolError, match="cannot be sent"):
        toy.echo(threading.Lock())
    assert not hasattr(toy.Box(), "__array_interface__")
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        isolate("no_such_package")
    for name, error in ((json, TypeError), ("a b", ValueError), ("", ValueError)):
        with pytest.raises(error, match="name of a module"):
            isolate(name)


def test_threads_take_turns(toy):
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: [toy.echo(n) for _ in range(20)]})) for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [n] * 20 for n in range(4)}


def test_a_forked_application_starts_afresh(project):
    code = """
        import os, sys, pinfold
        queue = pinfold.isolate("queue")
        box = queue.SimpleQueue()
        if not os.fork():
            print(queue.SimpleQueue().qsize(), "gone" in repr(box))
            sys.exit()
        print(os.wait()[1], box.qsize())
    """
    project.prepare(code)
    assert project.python("main.py").output == "0 True\n0 0"

"""Stand-ins for the modules that read and write streams. They use a stream's methods only if the source may."""

import functools
import io
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from pinfold._eval.budgets.budget import allocate, current, reserve
from pinfold._eval.budgets.iterators import timed_loop
from pinfold._eval.budgets.operators import count_of
from pinfold._eval.budgets.text_sizes import priced_for_text, size_of, text_size
from pinfold._eval.disguises import class_like, stands_for
from pinfold._eval.library.interruptible import private_copy
from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.ownership import source_made


@functools.cache
def _streams() -> dict[str, Any]:
    """Only these subclasses are open. Most methods come from the base class of all files, which must stay closed."""
    return {
        real.__name__: source_made(stands_for(real)(type("Draft", (real,), {}))) for real in (io.BytesIO, io.StringIO)
    }


def io_stand_ins(attributes: Attributes) -> dict[str, Any]:
    return _streams()


def _writer(attributes: Attributes, stream: Any) -> Any:
    return SimpleNamespace(write=attributes.read(stream, "write"))


def json_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import json

    def dumps(obj: Any, *, cls: Any = None, **options: Any) -> str:
        if cls is not None:
            raise refusal("cls", "json.dumps takes no encoder class here; pass default=")
        indent = options.get("indent")
        padding = size_of(indent) + count_of(indent) + sum(map(size_of, options.get("separators") or ()))
        size = text_size(obj)
        if indent is None or size < 10_000:
            return allocate(size if padding < 16 else size * padding, json.dumps, obj, **options)
        reserve(size if padding < 16 else size * padding)
        parts = []
        for part in json.JSONEncoder(**options).iterencode(obj):  # Before Python 3.14, indenting is slow.
            current().check()
            parts.append(part)
        return "".join(parts)

    def dump(obj: Any, fp: Any, **options: Any) -> None:
        attributes.read(fp, "write")(dumps(obj, **options))

    def load(fp: Any, **options: Any) -> Any:
        return json.loads(attributes.read(fp, "read")(), **options)

    return {"dump": dump, "dumps": dumps, "load": load}


def csv_stand_ins(attributes: Attributes) -> dict[str, Any]:
    import csv

    def reader(lines: Any, /, *args: Any, **options: Any) -> Any:
        return csv.reader(timed_loop(lines), *args, **options)

    def writer(stream: Any, /, *args: Any, **options: Any) -> Any:
        return csv.writer(_writer(attributes, stream), *args, **options)

    def start_reading(self: Any, f: Any, *args: Any, **options: Any) -> None:
        csv.DictReader.__init__(self, timed_loop(f), *args, **options)

    def start_writing(self: Any, f: Any, *args: Any, **options: Any) -> None:
        csv.DictWriter.__init__(self, _writer(attributes, f), *args, **options)

    def writerow(self: Any, rowdict: Any) -> Any:
        if not issubclass(type(rowdict), Mapping):  # Its methods are called by name.
            raise TypeError(f"a row must be a mapping, not {type(rowdict).__name__!r}")
        priced_for_text((rowdict, self.restval))
        return csv.DictWriter.writerow(self, rowdict)

    def writerows(self: Any, rowdicts: Any) -> None:
        for row in timed_loop(rowdicts):
            writerow(self, row)

    writing = {"__init__": start_writing, "writerow": writerow, "writerows": writerows}
    return {
        "DictReader": class_like(csv.DictReader, (csv.DictReader,), {"__init__": start_reading}),
        "DictWriter": class_like(csv.DictWriter, (csv.DictWriter,), writing, final=True),
        "reader": reader,
        "writer": writer,
    }


def pprint_stand_ins(attributes: Attributes) -> dict[str, Any]:
    base = private_copy("pprint").PrettyPrinter

    def __init__(
        self: Any, indent: Any = 1, width: Any = 80, depth: Any = None, stream: Any = None, **options: Any
    ) -> None:
        indent = int(indent)
        reserve(1000 * indent)  # A line is indented once for each level.
        base.__init__(self, indent, width, depth, stream if stream is None else _writer(attributes, stream), **options)

    methods = {
        "__init__": __init__,
        "pformat": lambda self, object: base.pformat(self, priced_for_text(object)),
        "pprint": lambda self, object: base.pprint(self, priced_for_text(object)),
    }
    printer = class_like(base, (base,), methods, final=True)

    def pformat(object: Any, *args: Any, **options: Any) -> Any:
        return printer(*args, **options).pformat(object)

    def pprint(object: Any, stream: Any = None, *args: Any, **options: Any) -> None:
        printer(*args, stream=stream, **options).pprint(object)

    def pp(object: Any, *args: Any, sort_dicts: bool = False, **options: Any) -> None:
        pprint(object, *args, sort_dicts=sort_dicts, **options)

    return {"PrettyPrinter": printer, "pformat": pformat, "pp": pp, "pprint": pprint}

"""The builtins that the source sees: the real ones, with a stand-in for each that could pass a rule or a budget."""

import builtins
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pinfold._eval.budgets import iterators, methods, operators
from pinfold._eval.budgets.budget import reserve
from pinfold._eval.budgets.text_sizes import guarded_format, priced_for_text, size_of, text_size
from pinfold._eval.disguises import REAL_CLASSES, STAND_INS, class_like, like_those_of
from pinfold._eval.library import numbers
from pinfold._eval.runtime.attributes import Attributes, exact_name
from pinfold._eval.runtime.classes import checked_class
from pinfold._eval.runtime.ownership import source_frame, source_made
from pinfold._policy.language.eval_rules import MATH_NAMES, is_magic

BUILTIN_NAMES = frozenset(name for name in vars(builtins) if name[0] != "_") - {"True", "False", "None"}
# A wildcard leaves these out: the first are not builtins, and the others run an interactive tool of the host's.
BY_NAME_ONLY = MATH_NAMES | {"math", "breakpoint", "help", "license", "copyright", "credits"}
# These are done with a generator when they return.
DRAINING = frozenset("all any dict frozenset list max min set sorted sum tuple".split())
_MISSING: Any = object()
# Serves the source's own `compile`, `eval` and `exec`, given the calling frame, the name and the arguments.
RunText = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], Any]


def _buffer_size(source: Any = b"", *args: Any, **kwargs: Any) -> int:
    methods.price_codec(source, args[0] if args else kwargs.get("encoding"))
    return size_of(source) or operators.count_of(source)


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if type(start) in (int, float):
        return sum(iterable, start)
    # Adding up sequences copies the total at each step.
    return sum(iterators.timed_loop(iterable), start)


def _exit_class(real: type) -> Any:
    """The source raises a subclass, which tells its exits from the host's own, such as Ctrl-C."""
    STAND_INS[real] = source_made(class_like(real, (real,), {}))
    return STAND_INS[real]


EXITS = {real.__name__: _exit_class(real) for real in (KeyboardInterrupt, SystemExit)}


def caught(classes: Any) -> Any:
    """What an `except` clause names: an exit class stands for the real one."""
    if type(classes) is tuple:
        return tuple(map(caught, classes))
    return REAL_CLASSES[classes] if any(classes is each for each in EXITS.values()) else classes


_SHARED: dict[str, Any] = {
    "ascii": lambda value, /: ascii(priced_for_text(value)),
    "bytearray": checked_class(bytearray, _buffer_size),
    "bytes": checked_class(bytes, _buffer_size),
    "divmod": operators.GUARDED["divmod"],
    "format": guarded_format,
    "iter": iterators.guarded_iter,
    "pow": operators.guarded_pow,
    "range": iterators.Range,
    "repr": lambda value, /: repr(priced_for_text(value)),
    "round": operators.guarded_round,
    "sum": _sum,
    **iterators.BUILTIN_ITERATORS,
    **EXITS,
}


def _frame() -> Any:
    frame = source_frame()
    if frame is None:
        raise RuntimeError("there is no frame of evaluated source to look at")
    return frame


def _visible(namespace: Any) -> dict[str, Any]:
    return {name: value for name, value in namespace.items() if name.isidentifier() and not is_magic(name)}


def _stand_ins(attributes: Attributes, run_text: RunText) -> dict[str, Any]:
    def guarded_getattr(value: Any, name: object, default: Any = _MISSING, /) -> Any:
        try:
            return attributes.read(value, exact_name(name))
        except AttributeError:
            if default is _MISSING:
                raise
            return default

    def guarded_hasattr(value: Any, name: object, /) -> bool:
        return guarded_getattr(value, name, attributes) is not attributes

    def guarded_print(*values: Any, sep: Any = " ", end: Any = "\n", file: Any = None, flush: Any = False) -> None:
        if (stream := file) is not None:  # Its `write` may have a guard.
            file = SimpleNamespace(write=attributes.read(stream, "write"), flush=lambda: stream.flush())
        reserve(text_size(values) + size_of(sep) * len(values))
        print(*values, sep=sep, end=end, file=file, flush=flush)

    def guarded_vars(value: Any = _MISSING, /) -> dict[str, Any]:
        return _visible(_frame().f_locals) if value is _MISSING else attributes.variables(value)

    def guarded_dir(value: Any = _MISSING, /) -> list[str]:
        if value is _MISSING:
            return sorted(guarded_vars())
        return [name for name in dir(value) if attributes.is_readable(value, name)]

    def nested(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: run_text(_frame(), name, args, kwargs)

    return {
        "delattr": lambda value, name, /: attributes.delete(value, name),
        "dir": guarded_dir,
        "getattr": guarded_getattr,
        "globals": lambda: _visible(_frame().f_globals),
        "hasattr": guarded_hasattr,
        "locals": lambda: guarded_vars(),
        "print": guarded_print,
        "setattr": lambda value, name, new, /: attributes.write(value, name, new),
        "type": attributes.classes.type,
        "vars": guarded_vars,
        **{name: nested(name) for name in ("compile", "eval", "exec")},
    }


def all_builtins(attributes: Attributes, run_text: RunText) -> dict[str, Any]:
    """Everything that `eval-call` can name."""
    stand_ins = like_those_of(builtins, {**_SHARED, **_stand_ins(attributes, run_text)})
    mathematics = {name: numbers.MATH.get(name) or getattr(math, name) for name in MATH_NAMES}
    real = {name: value for name, value in vars(builtins).items() if name in BUILTIN_NAMES}
    return {**mathematics, "math": math, **real, **stand_ins}

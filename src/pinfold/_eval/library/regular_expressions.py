"""`re`, on an engine that can be stopped. `re` itself still parses each pattern, so the errors are its own."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import regex

from pinfold._eval.budgets.budget import current, reserve
from pinfold._eval.budgets.text_sizes import size_of
from pinfold._eval.library import regex_translation
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.classes import STAND_INS

_MAX_LENGTH = 20_000  # Compiling is Python code that cannot be interrupted.
_BYTES_PER_NODE = 300
_NODES_PER_BOUNDARY = 16  # It is written out as three lookarounds.
_SECONDS_PER_CHARACTER = 4e-6  # To compile.
_PARSER: Any = vars(re)["_parser"]


def _nodes(parsed: Any) -> int:
    """The engine writes out a counted repeat as many times as its minimum."""
    if isinstance(parsed, tuple) and len(parsed) == 2 and str(parsed[0]).endswith("_REPEAT"):
        return int(max(parsed[1][0], 1) * _nodes(parsed[1][2]))
    if isinstance(parsed, (tuple, list, _PARSER.SubPattern)):
        return 1 + sum(map(_nodes, parsed))
    return _NODES_PER_BOUNDARY if str(parsed).endswith("BOUNDARY") else 0


@functools.lru_cache(256, typed=True)
def _translate(text: Any, flags: int) -> tuple[re.Pattern[Any], Any, int]:
    checked = re.compile(text, flags)
    parsed = _PARSER.parse(text, flags)
    source = regex_translation.write(parsed)
    return checked, source if isinstance(text, str) else source.encode("latin-1"), _nodes(parsed)


def _in_time(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    budget = current()
    while True:
        budget.check()
        try:
            return operation(*args, **kwargs, timeout=max(budget.time_left(), 0.001))
        except TimeoutError:
            # The engine counts the processor time of all threads, so it can give up early. Then it starts again.
            if budget.time_left() < budget.limits.timeout / 2:
                budget.exceed("eval-timeout", budget.limits.timeout, "a regular expression has used up its time")


class Pattern:
    __module__ = "re"
    __class_getitem__ = classmethod(lambda cls, _: cls)

    def __init__(self, pattern: Any, flags: int = 0) -> None:
        if size_of(pattern) > _MAX_LENGTH:
            raise re.error(f"the pattern is longer than {_MAX_LENGTH:,} characters")
        if not isinstance(pattern, (str, bytes)):
            raise TypeError("first argument must be string or compiled pattern")
        exact = str.__str__(pattern) if isinstance(pattern, str) else bytes(memoryview(pattern))
        self._checked, source, nodes = _translate(exact, int(flags) & ~re.DEBUG)
        reserve(nodes * _BYTES_PER_NODE if nodes > 1000 else 0)
        current().expect_seconds(len(source) * _SECONDS_PER_CHARACTER, "a pattern takes too long to compile")
        self._engine: Any = regex.compile(source, cache_pattern=nodes < 1000)

    pattern = property(lambda self: self._checked.pattern)
    flags = property(lambda self: self._checked.flags)
    groups = property(lambda self: self._checked.groups)
    groupindex = property(lambda self: self._checked.groupindex)

    def __repr__(self) -> str:
        return repr(self._checked)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._checked == other._checked

    def __hash__(self) -> int:
        return hash(self._checked)

    def __init_subclass__(cls) -> None:
        raise TypeError("type 're.Pattern' is not an acceptable base type")

    def match(self, string: Any, pos: int = 0, endpos: int | None = None) -> Any:
        return _in_time(self._engine.match, string, *_span(pos, endpos))

    def fullmatch(self, string: Any, pos: int = 0, endpos: int | None = None) -> Any:
        return _in_time(self._engine.fullmatch, string, *_span(pos, endpos))

    def search(self, string: Any, pos: int = 0, endpos: int | None = None) -> Any:
        return _in_time(self._engine.search, string, *_span(pos, endpos))

    def finditer(self, string: Any, pos: int = 0, endpos: int | None = None) -> Iterator[Any]:
        found = _in_time(self._engine.search, string, *_span(pos, endpos))
        while found:
            yield found
            # After an empty match the next one may start at the same place, if it is not empty too.
            found = _in_time(self._following, string, found, endpos)

    def _following(self, string: Any, last: Any, endpos: int | None, timeout: float) -> Any:
        matches = self._engine.finditer(string, *_span(last.end(), endpos), timeout=timeout)
        found = next(matches, None)
        return next(matches, None) if found and found.span() == last.span() else found

    def _scan(self, string: Any, count: int, span: tuple[Any, ...] = ()) -> list[Any]:
        """The first `count` matches, or all of them, looking at the budget in between."""

        def collect(timeout: float) -> list[Any]:
            budget, matches = current(), []
            for found in self._engine.finditer(string, *span, timeout=timeout):
                budget.check()
                matches.append(found)
                if len(matches) == count:
                    break
            return matches

        return _in_time(collect) if count >= 0 else []

    def findall(self, string: Any, pos: int = 0, endpos: int | None = None) -> list[Any]:
        if not self.groups:  # The matches do not overlap, so the result is no larger than the text.
            return list(_in_time(self._engine.findall, string, *_span(pos, endpos)))
        budget, empty, results = current(), string[:0], []
        for found in self._scan(string, 0, _span(pos, endpos)):
            budget.check()
            results.append(found.groups(empty) if self.groups > 1 else found.groups(empty)[0])
        return results

    def split(self, string: Any, maxsplit: int = 0) -> list[Any]:
        budget, position, parts = current(), 0, []
        for found in self._scan(string, maxsplit):
            budget.check()
            parts += [string[position : found.start()], *found.groups()]
            position = found.end()
        return [*parts, string[position:]]

    def subn(self, repl: Any, string: Any, count: int = 0) -> tuple[Any, int]:
        expand = repl if callable(repl) else self._expander(repl)
        matches, position, size, parts = self._scan(string, count), 0, 0, []
        for found in matches:
            text = expand(found)
            parts += [string[position : found.start()], string[:0] if text is None else text]
            position, size = found.end(), size + size_of(text)
            reserve(size)
        return string[:0].join([*parts, string[position:]]), len(matches)

    def _expander(self, template: Any) -> Callable[[Any], Any]:
        parsed = _PARSER.parse_template(template, self._checked)
        if isinstance(parsed, tuple):  # Python 3.11 gives the groups and the literals apart.
            groups, literals = dict(parsed[0]), parsed[1]
            parsed = [groups.get(index, literal) for index, literal in enumerate(literals)]
        empty = template[:0]
        references = sum(isinstance(part, int) for part in parsed)

        def expand(found: Any) -> Any:
            reserve(references * (found.end() - found.start()))
            return empty.join([found.group(part) or empty if isinstance(part, int) else part for part in parsed])

        return expand

    def sub(self, repl: Any, string: Any, count: int = 0) -> Any:
        return self.subn(repl, string, count)[0]


STAND_INS[re.Pattern] = Pattern


def _span(pos: int, endpos: int | None) -> tuple[int, int | None]:
    """To `regex` a negative position counts from the end. To `re` it is the start."""
    return max(pos, 0), None if endpos is None else max(endpos, 0)


def _compile(pattern: Any, flags: int = 0) -> Pattern:
    if not isinstance(pattern, (Pattern, re.Pattern)):
        return Pattern(pattern, flags)
    if flags:
        raise ValueError("cannot process flags argument with a compiled pattern")
    return pattern if isinstance(pattern, Pattern) else Pattern(pattern.pattern, pattern.flags)


def re_stand_ins(attributes: Attributes) -> dict[str, Any]:
    def searching(name: str) -> Callable[..., Any]:
        return lambda pattern, string, flags=0: getattr(_compile(pattern, flags), name)(string)

    def replacing(name: str) -> Callable[..., Any]:
        return lambda pattern, repl, string, count=0, flags=0: getattr(_compile(pattern, flags), name)(
            repl, string, count
        )

    return {
        **{name: searching(name) for name in ("findall", "finditer", "fullmatch", "match", "search")},
        **{name: replacing(name) for name in ("sub", "subn")},
        "split": lambda pattern, string, maxsplit=0, flags=0: _compile(pattern, flags).split(string, maxsplit),
        "compile": _compile,
        "Pattern": Pattern,
        "Match": regex.Match,
    }

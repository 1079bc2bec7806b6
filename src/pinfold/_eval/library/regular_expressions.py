"""`re`, on an engine that can be stopped. `re` itself still parses each pattern, so the errors are its own."""

import functools
import re
from collections.abc import Callable, Iterator
from types import GenericAlias
from typing import Any

import regex

from pinfold._eval.budgets.budget import current, reserve
from pinfold._eval.budgets.text_sizes import size_of
from pinfold._eval.disguises import stands_for
from pinfold._eval.library import regex_translation
from pinfold._eval.runtime.attributes import Attributes

_MAX_LENGTH = 20_000  # Compiling is Python code that cannot be interrupted.
_BYTES_PER_NODE = 300
_NODES_PER_BOUNDARY = 16  # It is written out as three lookarounds.
_SECONDS_PER_CHARACTER = 4e-6  # To compile.
_NOTHING: dict[type, Any] = {str: re.compile(""), bytes: re.compile(b"")}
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


def _forwarded(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._found, name)(*args, **kwargs)


@stands_for(re.Match, final=True)
class Match:
    """The engine's own match would lead to its pattern, which cannot be stopped."""

    __slots__ = ("_found", "_pattern")
    _found: Any
    _pattern: "Pattern"
    __class__ = property(lambda self: re.Match)  # With this, `isinstance(value, re.Match)` holds for the caller.
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("cannot create 're.Match' instances")

    end, group, groupdict, groups, span, start = map(_forwarded, "end group groupdict groups span start".split())
    endpos = property(lambda self: self._found.endpos)
    lastindex = property(lambda self: self._found.lastindex)
    pos = property(lambda self: self._found.pos)
    regs = property(lambda self: self._found.regs)
    string = property(lambda self: self._found.string)
    re = property(lambda self: self._pattern)

    @property
    def lastgroup(self) -> str | None:
        names = self._pattern.groupindex
        return next((name for name in names if names[name] == self._found.lastindex), None)

    def __getitem__(self, group: Any) -> Any:
        return self._found.group(group)

    def expand(self, template: Any) -> Any:
        return self._pattern._expander(template)(self._found)

    def __repr__(self) -> str:
        return f"<re.Match object; span={self._found.span()}, match={self._found.group()[:50]!r:.50}>"

    def __copy__(self, memo: object = None) -> "Match":
        return self

    __deepcopy__ = __copy__


@stands_for(re.Pattern, final=True)
class Pattern:
    __slots__ = ("_checked", "_engine")
    _checked: Any
    _engine: Any
    __class__ = property(lambda self: re.Pattern)
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("cannot create 're.Pattern' instances")

    def __copy__(self, memo: object = None) -> "Pattern":
        return self

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern, self.flags)

    def _match(self, found: Any) -> Any:
        if found is None:
            return None
        match = object.__new__(Match)
        match._found, match._pattern = found, self
        return match

    pattern = property(lambda self: self._checked.pattern)
    flags = property(lambda self: self._checked.flags)
    groups = property(lambda self: self._checked.groups)
    groupindex = property(lambda self: self._checked.groupindex)

    def __repr__(self) -> str:
        return repr(self._checked)

    def __eq__(self, other: object) -> bool:
        if type(other) is Pattern:
            other = other._checked
        return type(other) is re.Pattern and self._checked == other

    def __hash__(self) -> int:
        return hash(self._checked)

    def match(self, string: Any, pos: int = 0, endpos: int | None = None) -> Any:
        return self._match(_in_time(self._engine.match, self._text(string), *_span(pos, endpos)))

    if hasattr(re, "prefixmatch"):  # Python 3.15's name for `match`.
        prefixmatch = lambda self, *args, **kwargs: self.match(*args, **kwargs)  # noqa: E731

    def fullmatch(self, string: Any, pos: int = 0, endpos: int | None = None) -> Any:
        return self._match(_in_time(self._engine.fullmatch, self._text(string), *_span(pos, endpos)))

    def search(self, string: Any, pos: int = 0, endpos: int | None = None) -> Any:
        return self._match(_in_time(self._engine.search, self._text(string), *_span(pos, endpos)))

    def finditer(self, string: Any, pos: int = 0, endpos: int | None = None) -> Iterator[Any]:
        return iter(functools.partial(next, self._matches(self._text(string), pos, endpos), None), None)

    def _text(self, string: Any) -> Any:
        """Pass what is to be searched, or raise the error that `re` has for it."""
        if type(string) is not type(self._checked.pattern):
            _NOTHING[type(self._checked.pattern)].match(string)
        return string

    def _matches(self, string: Any, pos: int, endpos: int | None) -> Iterator[Any]:
        found = _in_time(self._engine.search, string, *_span(pos, endpos))
        while found:
            yield self._match(found)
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
            for found in self._engine.finditer(self._text(string), *span, timeout=timeout):
                budget.check()
                matches.append(found)
                if len(matches) == count:
                    break
            return matches

        return _in_time(collect) if count >= 0 else []

    def findall(self, string: Any, pos: int = 0, endpos: int | None = None) -> list[Any]:
        if not self.groups:  # The matches do not overlap, so the result is no larger than the text.
            return list(_in_time(self._engine.findall, self._text(string), *_span(pos, endpos)))
        budget, empty, results = current(), self._text(string)[:0], []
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
        expand: Any = (lambda found: repl(self._match(found))) if callable(repl) else self._expander(repl)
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


def _span(pos: int, endpos: int | None) -> tuple[int, int | None]:
    """To `regex` a negative position counts from the end. To `re` it is the start."""
    return max(pos, 0), None if endpos is None else max(endpos, 0)


def _compile(pattern: Any, flags: int = 0) -> Pattern:
    if type(pattern) is Pattern or type(pattern) is re.Pattern:
        if flags:
            raise ValueError("cannot process flags argument with a compiled pattern")
        return pattern if type(pattern) is Pattern else _compile(pattern.pattern, pattern.flags)
    if size_of(pattern) > _MAX_LENGTH:
        raise re.error(f"the pattern is longer than {_MAX_LENGTH:,} characters")
    if not issubclass(type(pattern), (str, bytes)):
        raise TypeError("first argument must be string or compiled pattern")
    exact = str.__str__(pattern) if isinstance(pattern, str) else bytes(memoryview(pattern))
    compiled = object.__new__(Pattern)
    compiled._checked, source, nodes = _translate(exact, int(flags) & ~int(re.DEBUG))
    reserve(nodes * _BYTES_PER_NODE if nodes > 1000 else 0)
    current().expect_seconds(len(source) * _SECONDS_PER_CHARACTER, "a pattern takes too long to compile")
    compiled._engine = _small_engine(source) if nodes < 1000 else regex.compile(source, cache_pattern=False)
    return compiled


@functools.lru_cache(256, typed=True)
def _small_engine(source: Any) -> Any:
    return regex.compile(source, cache_pattern=False)


def re_stand_ins(attributes: Attributes) -> dict[str, Any]:
    def searching(name: str) -> Callable[..., Any]:
        return lambda pattern, string, flags=0: getattr(_compile(pattern, flags), name)(string)

    def replacing(name: str) -> Callable[..., Any]:
        return lambda pattern, repl, string, count=0, flags=0: getattr(_compile(pattern, flags), name)(
            repl, string, count
        )

    return {
        **{name: searching(name) for name in ("findall", "finditer", "fullmatch", "match", "search")},
        "prefixmatch": searching("match"),
        **{name: replacing(name) for name in ("sub", "subn")},
        "split": lambda pattern, string, maxsplit=0, flags=0: _compile(pattern, flags).split(string, maxsplit),
        "compile": lambda pattern, flags=0: _compile(pattern, flags),
        "Pattern": Pattern,
        "Match": Match,
    }

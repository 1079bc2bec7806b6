"""Cuts the value of one policy line into fields: quotes, escapes, comments and `${...}`.

Fields are cut before anything is expanded, so what a variable holds can never add a field or a rule.
"""

from pinfold._policy.rule import ESCAPABLE, as_literal, is_variable_name

# Text, or a variable with its default.
Part = str | tuple[str, "Template | None"]
Template = tuple[Part, ...]
# A field as written, and its template.
Field = tuple[str, Template]

_MAX_NESTING = 16
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")
_SPECIAL = frozenset(("$", "~", "#", '"', "'", *_CURLY_QUOTES))


class Mistake(Exception):
    """What is wrong with one line. The parser adds the place."""


class Scanner:
    def __init__(self, text: str, policy_directory: str, *, is_pattern: bool = False) -> None:
        self._text = text
        self._at = 0
        self._policy_directory = policy_directory
        self._is_pattern = is_pattern

    def fields(self, separator: str = "", most: int = 0) -> list[Field]:
        """All fields up to the end or a comment. The last of `most` fields may contain the separator."""
        if _SPECIAL.isdisjoint(self._text):  # As most lines are.
            texts = self._text.split(separator, most - 1) if separator else [self._text]
            return [(text, (text,) if text else ()) for text in map(str.strip, texts)]
        fields: list[Field] = []
        while True:
            stop = "" if len(fields) + 1 == most else separator
            fields.append(self._field(stop))
            if self._at_end():
                return fields
            if self._text[self._at] != stop:
                raise Mistake("text follows the closing quote; put the whole value inside the quotes")
            self._at += 1

    def _at_end(self) -> bool:
        text, at = self._text, self._at
        return at >= len(text) or (text[at] == "#" and at > 0 and text[at - 1].isspace())

    def _skip_spaces(self) -> None:
        while self._text[self._at : self._at + 1].isspace():
            self._at += 1

    def _field(self, stop: str) -> Field:
        self._skip_spaces()
        text, start = self._text, self._at
        if text.startswith(_CURLY_QUOTES, start):
            raise Mistake('curly quotes do not quote; use "')
        if text.startswith("'", start):
            self._at = text.find("'", start + 1) + 1
            if not self._at:
                raise Mistake("the closing ' is missing")
            template: Template = (text[start + 1 : self._at - 1],)
        elif text.startswith('"', start):
            self._at += 1
            template = self._enclosed('"', quoted=True, depth=0)
        else:
            template = self._bare(stop)
        self._skip_spaces()
        return text[start : self._at].rstrip(), template

    def _bare(self, stop: str) -> Template:
        text = self._text
        parts = self._home(stop + " \t")
        inner_quote_end = 0
        while self._at < len(text) and text[self._at] != stop and (self._at < inner_quote_end or not self._at_end()):
            if text[self._at] in "\"'" and self._at > inner_quote_end and text[self._at - 1] in " \t=":
                inner_quote_end = text.find(text[self._at], self._at + 1)
            parts.append(self._part(quoted=False, depth=0))
        while parts and isinstance(parts[-1], str) and parts[-1].isspace():
            parts.pop()
        return _joined(parts)

    def _enclosed(self, closer: str, *, quoted: bool, depth: int) -> Template:
        parts = self._home(closer)
        while not self._text.startswith(closer, self._at):
            if self._at >= len(self._text):
                raise Mistake(f"the closing {closer} is missing")
            parts.append(self._part(quoted=quoted, depth=depth))
        self._at += 1
        return _joined(parts)

    def _home(self, closers: str) -> list[Part]:
        if self._text.startswith("~", self._at) and self._text[self._at + 1 : self._at + 2] in "/" + closers:
            self._at += 1
            return [("HOME", None)]
        return []

    def _part(self, *, quoted: bool, depth: int) -> Part:
        if self._text.startswith("${", self._at):
            return self._variable(quoted=quoted, depth=depth + 1)
        character = self._text[self._at]
        self._at += 1
        return self._escape() if quoted and character == "\\" else character

    def _variable(self, *, quoted: bool, depth: int) -> Part:
        if depth > _MAX_NESTING:
            raise Mistake(f"${{...}} is nested more than {_MAX_NESTING} deep")
        start = end = self._at + 2
        while end < len(self._text) and self._text[end] not in ":}":
            end += 1
        name = self._text[start:end]
        if not is_variable_name(name.replace("*", "_")) or not self._text.startswith(("}", ":-"), end):
            raise Mistake("expected ${NAME} or ${NAME:-default}")
        default = None
        self._at = end + 1
        if self._text[end] == ":":
            self._at += 1
            default = self._enclosed("}", quoted=quoted, depth=depth)
        if name != "POLICY_DIR":
            return name, default
        return as_literal(self._policy_directory) if self._is_pattern else self._policy_directory

    def _escape(self) -> str:
        letter = self._text[self._at : self._at + 1]
        if letter in _HEX_DIGITS:
            digits = self._text[self._at + 1 : self._at + 1 + _HEX_DIGITS[letter]]
            if (
                len(digits) < _HEX_DIGITS[letter]
                or digits.strip("0123456789abcdefABCDEF")
                or int(digits, 16) > 0x10FFFF
            ):
                raise Mistake(f"\\{letter} needs {_HEX_DIGITS[letter]} hexadecimal digits; write \\\\ for a backslash")
            self._at += 1 + len(digits)
            return chr(int(digits, 16))
        if letter and (letter in ESCAPABLE or letter in _CONTROLS):
            self._at += 1
            return f"[{letter}]" if self._is_pattern and letter in "*?[" else _CONTROLS.get(letter, letter)
        return "\\"


def _joined(parts: list[Part]) -> Template:
    template: list[Part] = []
    run: list[str] = []
    for part in parts:
        if isinstance(part, str):
            run.append(part)
        else:
            template += ("".join(run), part)
            run = []
    return tuple(part for part in (*template, "".join(run)) if part)


def variables_in(template: Template) -> list[str]:
    return [name for part in template if not isinstance(part, str) for name in (part[0], *variables_in(part[1] or ()))]


def suggest(word: str, choices: "tuple[str, ...] | list[str]", cutoff: float = 0.5) -> str:
    """The end of an error message: the nearest valid spelling, if one is near."""
    import difflib

    near = sorted(difflib.get_close_matches(word[:100], choices, cutoff=cutoff), key=choices.index)
    # Of equally near spellings the earlier wins, so expose-ro is offered before expose-rw.
    nearest = max(near, key=lambda choice: difflib.SequenceMatcher(None, choice, word).ratio(), default="")
    return f"; did you mean '{nearest}'?" if nearest else ""


def keyword(word: str, what: str, choices: tuple[str, ...]) -> str:
    """The choice that the word spells in any case."""
    for choice in choices:
        if word.lower() == choice.lower():
            return choice
    raise Mistake(f"{what} must be one of {', '.join(choices)}, not '{word}'{suggest(word, choices)}")

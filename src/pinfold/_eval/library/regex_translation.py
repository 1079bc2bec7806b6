"""Writes a pattern that `re` has parsed as text for the `regex` engine, with the meaning that `re` gives it.

The same text would not do: `regex` has syntax of its own, and other ideas of a word and a space.
"""

import re
from typing import Any

_ASCII_CLASSES = {"DIGIT": "0-9", "SPACE": r"\x09-\x0d\x20", "WORD": "a-zA-Z0-9_"}
_UNICODE_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s\x1c-\x1f", "WORD": r"\p{L}\p{N}_"}
_PLACES = {
    "AT_BEGINNING": "^",
    "AT_BEGINNING_STRING": r"\A",
    "AT_BOUNDARY": "(?(?<=[{WORD}])(?![{WORD}])|(?=[{WORD}]))",
    "AT_END": "$",
    "AT_END_STRING": r"\Z",
    "AT_NON_BOUNDARY": "(?(?<=[{WORD}])(?=[{WORD}])|(?![{WORD}]))",
}
_REPEATS = {"MAX_REPEAT": "", "MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}
_LETTERS = {re.A: "a", re.I: "i", re.L: "L", re.M: "m", re.S: "s", re.U: "u"}
_UNBOUNDED: int = vars(re)["_parser"].MAXREPEAT


def write(parsed: Any) -> str:
    """Version 1 of the syntax has sets within sets. `-f` keeps it from matching "ß" with "SS"."""
    flags = parsed.state.flags
    names = {number: name for name, number in parsed.state.groupdict.items()}
    return f"(?V1{_letters(flags)}-f){_sequence(parsed, _UNICODE_CLASSES if flags & re.U else _ASCII_CLASSES, names)}"


def _letters(flags: int) -> str:
    return "".join(letter for flag, letter in _LETTERS.items() if flags & flag)


def _character(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\U{code:08x}"


def _sequence(nodes: Any, classes: dict[str, str], names: dict[int, str]) -> str:
    return "".join([_node(str(kind), value, classes, names) for kind, value in nodes or ()])


def _node(kind: str, value: Any, classes: dict[str, str], names: dict[int, str]) -> str:
    def inner(nodes: Any) -> str:
        return _sequence(nodes, classes, names)

    match kind:
        case "LITERAL":
            return _character(value)
        case "NOT_LITERAL":
            return f"[^{_character(value)}]"
        case "ANY":
            return "."
        case "IN":
            return f"[{''.join([_member(str(part), item, classes) for part, item in value])}]"
        case "AT":
            return _PLACES[str(value)].format_map(classes)
        case "BRANCH":
            return f"(?:{'|'.join([inner(branch) for branch in value[1]])})"
        case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
            least, most, body = value
            return f"(?:{inner(body)}){{{least},{'' if most == _UNBOUNDED else most}}}{_REPEATS[kind]}"
        case "SUBPATTERN":
            number, added, removed, body = value
            if number:
                return f"(?P<{names[number]}>{inner(body)})" if number in names else f"({inner(body)})"
            classes = _UNICODE_CLASSES if added & re.U else _ASCII_CLASSES if added & re.A else classes
            return f"(?{_letters(added)}-f{_letters(removed)}:{inner(body)})"
        case "ATOMIC_GROUP":
            return f"(?>{inner(value)})"
        case "ASSERT" | "ASSERT_NOT":
            return f"(?{'<' if value[0] < 0 else ''}{'=' if kind == 'ASSERT' else '!'}{inner(value[1])})"
        case "GROUPREF":
            return f"\\g<{value}>"
        case "GROUPREF_EXISTS":
            return f"(?({value[0]}){inner(value[1])}|{inner(value[2])})"
        case "FAILURE":
            return "(?!)"
    raise re.error(f"{kind} is not supported in evaluated source")


def _member(kind: str, value: Any, classes: dict[str, str]) -> str:
    match kind:
        case "NEGATE":
            return "^"
        case "LITERAL":
            return _character(value)
        case "RANGE":
            return f"{_character(value[0])}-{_character(value[1])}"
    name = str(value)
    if name.startswith("CATEGORY_") and (members := classes.get(name.rpartition("_")[2])):
        return f"[^{members}]" if "_NOT_" in name else members
    raise re.error(f"{name} is not supported in evaluated source")

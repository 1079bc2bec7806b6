"""Values that can be read without the rest of their line: paths, numbers, patterns and module names."""

import os

from pinfold._policy.language.syntax import Field, Mistake, Template, suggest
from pinfold._policy.rule import expand

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Each kind of number: an example, and its units.
Kind = tuple[str, dict[str, int | float]]
DURATION: Kind = "a duration such as 500ms, 30s or 5m", {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
SIZE: Kind = (
    "a size such as 64KB, 512MB or 2GB",
    {"": 1, "b": 1} | {unit + end: 1024**power for power, unit in enumerate("kmg", 1) for end in ("", "b", "ib")},
)
COUNT: Kind = "a whole number such as 100", {"": 1}
_MODULE_GROUPS = ("@stdlib", "@installed")
_NEVER = ("false", "no", "off", "none", "never", "deny", "disable", "disabled", "lock", "locked", "null", "n")


def absolute(path: str, directory: str) -> str:
    if os.name != "nt":
        return "/" + os.path.normpath(os.path.join(directory, path)).lstrip("/")
    whole = path if path.startswith("/") else os.path.join(directory + "/", path)
    whole = with_slashes(os.path.normpath(whole)).rstrip("/") or "/"
    return whole[0].upper() + whole[1:]  # The drive's letter.


def with_slashes(path: str) -> str:
    return path.replace("\\", "/") if os.name == "nt" else path


def expanded(field: Field, variables: "Mapping[str, str]") -> str:
    """The field's text. An empty variable counts as unset: `${OUT}/` must not turn into `/`."""
    result = ""
    for part in field[1]:
        text = part if isinstance(part, str) else expand((part,), variables, {})
        if isinstance(part, tuple) and (text is None or (not text and part[1] is None)):
            raise Mistake(f"the variable {part[0]} is not set; set it, or give a default: ${{{part[0]}:-VALUE}}")
        result += text or ""
    if not result:
        raise Mistake("a value is missing")
    return _encodable(result)


def _encodable(text: str) -> str:
    try:
        encoded = os.fsencode(text)
    except UnicodeEncodeError as error:
        raise Mistake(f"this locale ({error.encoding}) cannot take {text[error.start]!a}; use a UTF-8 one") from None
    if b"\0" in encoded:
        raise Mistake("a value cannot hold a NUL character")
    return text


def check_template(template: Template, name: str) -> None:
    for part in template:
        if isinstance(part, str):
            _encodable(part)
        elif "*" in part[0] and part[0] != name:
            raise Mistake(f"a pattern in the value must repeat the name: env={part[0]}=${{{part[0]}}}")
        else:
            check_template(part[1] or (), name)


def number_of(text: str, key: str, kind: Kind) -> int | float:
    expected, units = kind
    digits = text.lower().rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = text[len(digits) :].lower()
    digits = digits.strip().replace("_", "")
    plain = digits if kind is COUNT else digits.replace(".", "", 1)
    if unit not in units or not (plain.isascii() and plain.isdigit()) or len(digits) > 30:
        raise Mistake(f"{key} takes {expected}, not '{text}'")
    number: int | float = (float(digits) if "." in digits else int(digits)) * units[unit]
    number = round(float(number), 9) if kind is DURATION else int(number)
    # Timers count nanoseconds, and resource limits bytes, in 63 bits.
    if not 0 < number <= (10**9 if kind is DURATION else 2**62):
        raise Mistake(f"{key}={text} is {'too large' if number else 'not above zero'}")
    return number


def ignore_pattern(text: str, written: str) -> str:
    """Forms that could never match are errors: a silent miss would leave the file readable."""
    pattern = with_slashes(text).rstrip("/")
    if pattern in ("", ".") or ".." in pattern.split("/"):
        raise Mistake(f"ignore takes a name, or a pattern below an exposed path, not '{text}'")
    if text.startswith("!") and not written.startswith(("${", '"${')):
        raise Mistake("ignore has no exceptions with '!'; write ./!NAME for a file of that name")
    return pattern


def module_name(text: str) -> str:
    if text == "*" or text.lower() in _MODULE_GROUPS:
        return text.lower()
    module = text.removesuffix(".*")
    if not is_module_name(module):
        hint = suggest(text, _MODULE_GROUPS)
        raise Mistake(f"'{text}' is not a module, @stdlib, @installed or *; separate modules with commas{hint}")
    return module


def says_never(text: str) -> bool:
    """Whether a value of `learn` means "no". Taken for the name of a file, it would allow almost everything."""
    word = text.lower()
    for mark in "#;,|\"'`\t":
        word = word.replace(mark, " ")
    return word == "0" or "".join(word.split()[:1]).removesuffix(".") in _NEVER


def is_module_name(text: str) -> bool:
    """`importlib` also takes names that an import statement cannot spell, such as `0001_initial` and `my-tool`."""
    return all(part and f"_{part}".replace("-", "_").isidentifier() for part in text.split("."))

"""Every key of the policy language, and how its value is read."""

import os

from pinfold._errors import printable
from pinfold._policy.capabilities import CAPABILITIES
from pinfold._policy.language.syntax import Field, Mistake, Scanner, Template, keyword, suggest
from pinfold._policy.rule import DEFAULT_FILE, Rule, expand, is_variable_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


# Each kind of number: an example, and its units.
_Kind = tuple[str, dict[str, int | float]]
_DURATION: _Kind = "a duration such as 500ms, 30s or 5m", {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_SIZE: _Kind = (
    "a size such as 64KB, 512MB or 2GB",
    {"": 1, "b": 1} | {unit + end: 1024**power for power, unit in enumerate("kmg", 1) for end in ("", "b", "ib")},
)
_COUNT: _Kind = "a whole number such as 100", {"": 1}
NUMBERS = {
    "limit-time": _DURATION,
    "limit-cpu": _DURATION,
    "limit-memory": _SIZE,
    "limit-processes": _COUNT,
    "limit-open-files": _COUNT,
    "limit-file-size": _SIZE,
    "limit-output": _SIZE,
    "eval-timeout": _DURATION,
    "eval-max-iterations": _COUNT,
    "eval-max-call-depth": _COUNT,
    "eval-max-alloc": _SIZE,
    "eval-max-depth": _COUNT,
    "eval-max-nodes": _COUNT,
}
_EVAL_LISTS = ("eval-syntax", "eval-call", "eval-attribute", "eval-import", "eval-magic")
_EVAL_CHOICES = ("eval-preset", "eval-namespace", "eval-isolation")
_COMMA_LISTS = ("unenv", "ignore", "python-import", "python-api", "exec", *_EVAL_LISTS)
_SINGLE = ("os-sandbox", "py-sandbox", "learn", *_EVAL_CHOICES, *NUMBERS)
KEYS = ("env", "expose-ro", "expose-rw", "net", *_COMMA_LISTS, *_SINGLE)

# Keys of pysandboxes that mean nothing here. Their rules get this key, so that nothing but `check` sees them.
NO_EFFECT = "no-effect"
_NO_EFFECT_KEYS = ("port", "remote-result-guard", "remote-result-mode", "eval-max-leaked-threads")
_NO_EFFECT_PREFIXES = ("bwrap.", "unshare.", "firejail.", "qemu.")

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), "true") | dict.fromkeys(("false", "no", "off", "0"), "false")


def slot(rule: Rule) -> tuple[object, ...]:
    """Two rules with the same slot must agree, unless one overrides the other."""
    if rule.key in _SINGLE:
        return rule.key, rule.profile
    return rule.key, rule.profile, rule.value


def absolute(path: str, directory: str) -> str:
    return "/" + os.path.normpath(os.path.join(directory, path)).lstrip("/")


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


class Line:
    """One `key=value` line."""

    def __init__(
        self, key: str, value: str, origin: str, directory: str, file: str, variables: "Mapping[str, str]"
    ) -> None:
        self._written_key = key
        key, _, profile = key.partition(":")
        self._key, self._profile = key.strip().lower(), profile.strip()
        self._value = value
        self._origin = origin
        self._directory = directory
        self._file = file
        self._variables = variables
        self._action = ""  # `ALLOW:a, b` carries its action on.

    def rules(self) -> list[Rule]:
        key = self._key
        if key in _NO_EFFECT_KEYS or key.startswith(_NO_EFFECT_PREFIXES):
            return [Rule((NO_EFFECT, key, printable(key), self._origin, "", None))]
        if key not in KEYS:
            raise Mistake(f"unknown key '{self._written_key}'{suggest(key, (*KEYS, 'include', 'include-platform'))}")
        if ":" in self._written_key and not (key.startswith("eval-") and is_variable_name(self._profile)):
            raise Mistake("only eval keys take a profile, named with letters, digits, '_' and '-': eval-call:NAME=len")
        if key == "env":
            return [self._env()]
        if key == "net":
            from pinfold._policy.language.net_rules import parse_rule

            fields = self._fields("|")
            if len(fields) != 5:
                raise Mistake("expected five fields, as in net=ALLOW|tcp|api.example.com|443|OUT")
            texts = [expanded(field, self._variables) for field in fields]
            return [self._rule("|".join(field[0] for field in fields), *parse_rule(*texts))]
        fields = self._fields("," if key in _COMMA_LISTS else "")
        rules: list[Rule] = []
        errors: list[str] = []
        for field in [field for field in fields if field[0]] or fields[:1]:
            try:
                value, number = self._item(expanded(field, self._variables), field[0])
                action = f"{self._action}:" if self._action and ":" not in field[0] else ""
                rules.append(self._rule(action + field[0], value, number))
            except Mistake as mistake:
                errors += mistake.args
                if len(errors) >= 20:
                    break
        if errors:
            raise Mistake(*errors)
        return rules

    def _rule(self, written: str, value: str, parsed: object) -> Rule:
        key = f"{self._key}:{self._profile}" if self._profile else self._key
        return Rule((self._key, value, printable(f"{key}={written}"), self._origin, self._profile, parsed))

    def _fields(self, separator: str, most: int = 0) -> list[Field]:
        folder = os.path.dirname(self._file) or self._directory
        fields = Scanner(self._value, folder, is_pattern=self._key == "ignore").fields(separator, most)
        written = fields[0][0]
        quoted_whole = len(fields) == 1 and written.startswith(('"', "'")) and "\\" not in written
        if separator and quoted_whole and separator in written:
            return Scanner(written[1:-1], folder).fields(separator, most)
        return fields

    def _env(self) -> Rule:
        fields = self._fields("=", most=2)
        name = fields[0][0]
        if not is_variable_name(name.replace("*", "_")):
            raise Mistake(f"'{name}' is not the name of a variable; expected env=NAME=VALUE")
        if len(fields) == 1:
            raise Mistake(f"a value is missing; to forward the variable, write env={name}=${{{name}}}")
        written, template = fields[1]
        _check_template(template, name)
        return self._rule(f"{name}={written}", name, template)

    def _item(self, text: str, written: str) -> tuple[str, int | float | None]:
        """The normal form of one item, and its number if it has one."""
        if self._key in NUMBERS:
            number = _number(text, self._key)
            return str(number), number
        return self._text_item(text, written), None

    def _text_item(self, text: str, written: str) -> str:
        match self._key:
            case "expose-ro" | "expose-rw":
                return self._path(text, written)
            case "exec":
                if "*" in written and "\\*" not in written:
                    raise Mistake("exec takes no patterns; python-api=ALLOW:process-exec allows the system's programs")
                return self._path(text, written) if "/" in text else text
            case "ignore":
                return _ignore_pattern(text)
            case "unenv":
                if not is_variable_name(text.replace("*", "_")):
                    raise Mistake(f"'{text}' is not the name of a variable; expected unenv=NAME or unenv=PREFIX_*")
                return text
            case "python-import":
                return _module(text)
            case "python-api":
                return self._call(text)
            case "os-sandbox":
                return keyword(text, "os-sandbox", tuple(CAPABILITIES))
            case "py-sandbox":
                return _BOOLEANS.get(text.lower()) or keyword(text, "py-sandbox", ("true", "false"))
            case "learn":
                setting = _BOOLEANS.get(text.lower()) or self._path(text, written)
                return self._file or absolute(DEFAULT_FILE, self._directory) if setting == "true" else setting
            case _:
                return _eval_item(self._key, text)

    def _path(self, text: str, written: str) -> str:
        if written[0] not in "\"'":
            if written.startswith("~") and text.startswith("~"):
                raise Mistake("~USER is not expanded; write the whole path")
            if any(rest.startswith((" ", "/", "./", "../", "~/", "${")) for rest in written.split(",")[1:]):
                raise Mistake(f"{self._key} takes one path a line; quote the path if the comma is part of it")
        return absolute(text, self._directory)

    def _call(self, text: str) -> str:
        from pinfold._policy.language import call_table

        action, colon, target = text.rpartition(":")
        target = target.strip()
        if colon:
            self._action = keyword(action.strip(), "the action", ("ALLOW", "DENY"))
        elif not self._action:
            raise Mistake(f"the action is missing; did you mean 'ALLOW:{target}'?")
        is_group = target == "*" or target.lower() in call_table.CATEGORIES
        entry = target.lower() if is_group else call_table.canonical(target)
        if entry is None:
            hint = suggest(target, [*call_table.CATEGORIES, *call_table.names()])
            raise Mistake(f"'{target}' is neither a sensitive call nor a category{hint}")
        return f"{self._action}:{entry}"


def _check_template(template: Template, name: str) -> None:
    for part in template:
        if isinstance(part, str):
            _encodable(part)
        elif "*" in part[0] and part[0] != name:
            raise Mistake(f"a pattern in the value must repeat the name: env={part[0]}=${{{part[0]}}}")
        else:
            _check_template(part[1] or (), name)


def _number(text: str, key: str) -> int | float:
    expected, units = NUMBERS[key]
    digits = text.lower().rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = text[len(digits) :].lower()
    digits = digits.strip().replace("_", "")
    plain = digits if NUMBERS[key] is _COUNT else digits.replace(".", "", 1)
    if unit not in units or not (plain.isascii() and plain.isdigit()) or len(digits) > 30:
        raise Mistake(f"{key} takes {expected}, not '{text}'")
    number: int | float = (float(digits) if "." in digits else int(digits)) * units[unit]
    number = round(float(number), 9) if NUMBERS[key] is _DURATION else int(number)
    # Timers count nanoseconds, and resource limits bytes, in 63 bits.
    if not 0 < number <= (10**9 if NUMBERS[key] is _DURATION else 2**62):
        raise Mistake(f"{key}={text} is {'too large' if number else 'not above zero'}")
    return number


def _ignore_pattern(text: str) -> str:
    """Forms that could never match are errors: a silent miss would leave the file readable."""
    pattern = text.rstrip("/")
    if pattern in ("", ".") or ".." in pattern.split("/"):
        raise Mistake(f"ignore takes a name, or a pattern below an exposed path, not '{text}'")
    if text.startswith("!"):
        raise Mistake("ignore has no exceptions with '!'; write ./!NAME for a file of that name")
    return pattern


def _module(text: str) -> str:
    if text == "*" or text.lower() == "@stdlib":
        return text.lower()
    module = text.removesuffix(".*")
    if not is_module_name(module):
        raise Mistake(
            f"'{text}' is not a module, @stdlib or *; separate modules with commas{suggest(text, ['@stdlib'])}"
        )
    return module


def is_module_name(text: str) -> bool:
    """`importlib` also takes names that an import statement cannot spell, such as `0001_initial` and `my-tool`."""
    return all(part and f"_{part}".replace("-", "_").isidentifier() for part in text.split("."))


def _eval_item(key: str, text: str) -> str:
    from pinfold._policy.language.eval_rules import check_eval_value

    action, colon, target = text.partition(":")
    if key in _EVAL_CHOICES:
        text = text.lower()
    elif colon and action.strip().upper() == "DENY":
        text = f"DENY:{target.strip()}"
    if error := check_eval_value(key, text):
        raise Mistake(error)
    return text

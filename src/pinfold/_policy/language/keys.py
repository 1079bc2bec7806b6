"""Every key of the policy language, and how its value is read."""

import os

from pinfold._errors import printable
from pinfold._policy.capabilities import CAPABILITIES
from pinfold._policy.language import spelling, values
from pinfold._policy.language.syntax import Field, Mistake, Scanner, keyword, suggest, variables_in
from pinfold._policy.language.values import COUNT, DURATION, SIZE, absolute, expanded
from pinfold._policy.rule import DEFAULT_FILE, Rule, as_literal, is_variable_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


NUMBERS = {
    "limit-time": DURATION,
    "limit-cpu": DURATION,
    "limit-memory": SIZE,
    "limit-processes": COUNT,
    "limit-threads": COUNT,
    "limit-open-files": COUNT,
    "limit-file-size": SIZE,
    "limit-disk": SIZE,
    "limit-output": SIZE,
    "eval-timeout": DURATION,
    "eval-max-iterations": COUNT,
    "eval-max-call-depth": COUNT,
    "eval-max-alloc": SIZE,
    "eval-max-depth": COUNT,
    "eval-max-nodes": COUNT,
}
EVAL_LISTS = ("eval-syntax", "eval-call", "eval-attribute", "eval-import", "eval-magic")
_EVAL_CHOICES = ("eval-preset", "eval-namespace", "eval-isolation")
_COMMA_LISTS = ("unenv", "ignore", "python-import", "python-api", "exec", *EVAL_LISTS)
_SINGLE = ("preset", "os-sandbox", "py-sandbox", "learn", *_EVAL_CHOICES, *NUMBERS)
KEYS = ("env", "expose-ro", "expose-rw", "net", "http", "secret", "isolate", *_COMMA_LISTS, *_SINGLE)

# Keys of pysandboxes that mean nothing here. Their rules get this key, so that nothing but `check` sees them.
NO_EFFECT = "no-effect"
_NO_EFFECT_KEYS = ("port", "remote-result-guard", "remote-result-mode", "eval-max-leaked-threads")
_NO_EFFECT_PREFIXES = ("bwrap.", "unshare.", "firejail.", "qemu.")

# A line that loads but seems to mean something else also gives a rule with this key. Its `parsed` is the warning.
DOUBT = "doubt"

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), "true") | dict.fromkeys(("false", "no", "off", "0"), "false")


def slot(rule: Rule) -> tuple[object, ...]:
    """Two rules with the same slot must agree, unless one overrides the other."""
    if rule.key in _SINGLE:
        return rule.key, rule.profile
    return rule.key, rule.profile, rule.value


def doubt(text: str, origin: str, message: str) -> Rule:
    text, message = printable(text), printable(message)
    return Rule((DOUBT, f"{text}: {message}", text, origin, "", message))


class Line:
    """One `key=value` line. `rules` reads it, and leaves in `doubts` what there is to warn of."""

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
        self._items = 0
        self._has_denied = False
        self.doubts: list[Rule] = []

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
        if key in ("http", "secret"):
            return self._gateway_rule()
        if key == "net":
            return self._net()
        if key == "isolate":
            return [self._isolate()]
        fields = self._fields("," if key in _COMMA_LISTS else "")
        rules: list[Rule] = []
        errors: list[str] = []
        for field in [field for field in fields if field[0]] or fields[:1]:
            try:
                rules += self._ignore(field) if key == "ignore" else self._item(field)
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

    def _doubt(self, rule: Rule, message: str) -> None:
        if message:
            self.doubts.append(doubt(rule.text, rule.origin, message))

    def _scanner(self, text: str) -> Scanner:
        return Scanner(text, os.path.dirname(self._file) or self._directory, is_pattern=self._key == "ignore")

    def _fields(self, separator: str, most: int = 0) -> list[Field]:
        fields = self._scanner(self._value).fields(separator, most)
        written = fields[0][0]
        quoted_whole = len(fields) == 1 and written.startswith(('"', "'")) and "\\" not in written
        if separator and quoted_whole and separator in written:
            return self._scanner(written[1:-1]).fields(separator, most)
        return fields

    def _has_expanded_star(self, rule: Rule, fields: list[Field], effect: str) -> bool:
        """What a variable yields is plain text, so whoever sets it cannot turn a rule into a wildcard."""
        for name in (name for field in fields for name in variables_in(field[1])):
            if "*" in self._variables.get(name, ""):
                self._doubt(rule, f"the '*' in ${{{name}}} is plain text, so {effect}; write it in the rule itself")
                return True
        return False

    def _net(self) -> list[Rule]:
        from pinfold._policy.language import net_rules

        fields = self._fields("|")
        if len(fields) != 5:
            raise Mistake("expected five fields, as in net=ALLOW|tcp|api.example.com|443|OUT")
        texts = [expanded(field, self._variables) for field in fields]
        rule = self._rule("|".join(field[0] for field in fields), *net_rules.parse_rule(*texts))
        if rule.value.startswith("DENY|"):
            self._doubt(rule, net_rules.misread_denial(*rule.parsed[2:]))
        elif self._has_expanded_star(rule, fields, "the rule allows nothing"):
            return []
        return [rule]

    def _gateway_rule(self) -> list[Rule]:
        from pinfold._policy.language import http_rules

        fields = self._fields("|")
        written = "|".join(field[0] for field in fields)
        if self._key == "secret":
            if len(fields) != 2:
                raise Mistake("expected two fields, as in secret=API_TOKEN|https://api.example.com")
            # The name is taken as written. Expanded, `${API_TOKEN}` would put the secret itself into the policy.
            return [self._rule(written, *http_rules.parse_secret(fields[0][0], expanded(fields[1], self._variables)))]
        if len(fields) != 3:
            raise Mistake("expected three fields, as in http=ALLOW|GET,HEAD|https://api.example.com/v1/*")
        rule = self._rule(written, *http_rules.parse_http(*(expanded(field, self._variables) for field in fields)))
        is_void = rule.parsed[0] == "ALLOW" and self._has_expanded_star(rule, fields, "the rule allows nothing")
        return [] if is_void else [rule]

    def _isolate(self) -> Rule:
        """The parser reads the file later."""
        from pinfold._policy.language import isolate_rules

        fields = self._fields("|")
        if len(fields) > 2:
            raise Mistake(isolate_rules.EXPECTED)
        modules = isolate_rules.modules_of(expanded(fields[0], self._variables))
        name = values.with_slashes(expanded(fields[1], self._variables)) if fields[1:] else ""
        path = name and absolute(
            name, self._directory if "/" in name else os.path.dirname(self._file) or self._directory
        )
        return self._rule("|".join(field[0] for field in fields), ",".join(modules), (modules, path, None))

    def _ignore(self, field: Field) -> list[Rule]:
        """The pattern as it is written, and after a likely mistake also those that were meant."""
        rule = self._pattern(field)
        self._has_expanded_star(rule, [field], "it matches only itself")
        message, meant = spelling.misread_path(field[0])
        rules = [rule]
        for written in meant:
            try:
                rules.append(self._pattern(self._scanner(written).fields()[0]))
            except Mistake:  # Such as an unset variable. The warning stands without it.
                continue
        if rules[1:]:
            message += f" (Pinfold also hides {' and '.join(each.text.partition('=')[2] for each in rules[1:])})"
        self._doubt(rule, message or spelling.misread_pattern(field[0]))
        return rules

    def _pattern(self, field: Field) -> Rule:
        literals = {name: as_literal(self._variables.get(name, "")) for name in variables_in(field[1])}
        return self._rule(field[0], values.ignore_pattern(expanded(field, literals), field[0]), None)

    def _env(self) -> Rule:
        fields = self._fields("=", most=2)
        name = fields[0][0]
        if not is_variable_name(name.replace("*", "_")):
            raise Mistake(f"'{name}' is not the name of a variable; expected env=NAME=VALUE")
        if len(fields) == 1:
            raise Mistake(f"a value is missing; to forward the variable, write env={name}=${{{name}}}")
        written, template = fields[1]
        values.check_template(template, name)
        rule = self._rule(f"{name}={written}", name, template)
        self._doubt(rule, spelling.misread_value(written, KEYS))
        return rule

    def _item(self, field: Field) -> list[Rule]:
        written, text = field[0], expanded(field, self._variables)
        number = values.number_of(text, self._key, NUMBERS[self._key]) if self._key in NUMBERS else None
        value = self._normal_form(text, written) if number is None else str(number)
        action = f"{self._action}:" if self._action and ":" not in written else ""
        rule = self._rule(action + written, value, number)
        grants = self._key in ("python-import", "python-api", *EVAL_LISTS) and not value.startswith("DENY:")
        if grants and self._has_expanded_star(rule, [field], "the rule allows nothing"):
            return []
        self._doubt(rule, self._misread(text, written, value))
        return [rule]

    def _misread(self, text: str, written: str, value: str) -> str:
        if self._key == "learn" and text.lower() not in _BOOLEANS and written[0] not in "\"'":
            if value == "false":
                return "it is read as learn=false; write that, or ./NAME for a file to learn into"
            if "/" not in text and "." not in text:
                return f"it names a file, so every run learns and allows almost everything; write false, or ./{text}"
        if self._key == "limit-cpu" and text.endswith("00m"):
            return "this is minutes of CPU time, not a share of a core; write 'min' if that is meant"
        if (self._key == "python-import" and text[0] == "-") or (self._key == "exec" and text[:5].upper() == "DENY:"):
            return f"{self._key} cannot deny; list only what is allowed"
        if self._key in EVAL_LISTS and self._has_denied and ":" not in value and not self._action:
            return f"it is allowed, as the line does not begin with DENY; write ALLOW:{text} or DENY:{text}"
        return ""

    def _normal_form(self, text: str, written: str) -> str:
        match self._key:
            case "expose-ro" | "expose-rw":
                return self._path(text, written)
            case "exec":
                if "*" in written and "\\*" not in written:
                    raise Mistake("exec takes no patterns; python-api=ALLOW:process-exec allows the system's programs")
                return self._path(text, written) if "/" in text else text
            case "unenv":
                if not is_variable_name(text.replace("*", "_")):
                    raise Mistake(f"'{text}' is not the name of a variable; expected unenv=NAME or unenv=PREFIX_*")
                return text
            case "python-import":
                return values.module_name(text)
            case "python-api":
                return self._call(text)
            case "preset":
                if text.lower() in ("calculator", "expression"):
                    raise Mistake(f"that is a preset of the eval layer: write eval-preset={text}")
                return keyword(text, "preset", ("agent",))
            case "os-sandbox":
                return keyword(text, "os-sandbox", tuple(CAPABILITIES))
            case "py-sandbox":
                return _BOOLEANS.get(text.lower()) or keyword(text, "py-sandbox", ("true", "false"))
            case "learn":
                if written[0] not in "\"'" and values.says_never(text):
                    return "false"
                setting = _BOOLEANS.get(text.lower()) or self._path(text, written)
                return self._file or absolute(DEFAULT_FILE, self._directory) if setting == "true" else setting
            case _:
                return self._eval_item(text)

    def _eval_item(self, text: str) -> str:
        from pinfold._policy.language.eval_rules import check_eval_value

        action, colon, target = text.partition(":")
        action = action.strip().upper() if colon else ""
        if action == "ALLOW":
            self._action = ""
            self._has_denied = False
        elif action == "DENY":
            # Only at the start of a line does it carry on: `len, DENY:pow, abs` has always allowed abs.
            self._action = self._action if self._items else "DENY"
            self._has_denied = True
        self._items += 1
        if self._key in _EVAL_CHOICES:
            text = text.lower()
        elif action == "DENY" or self._action:
            text = f"DENY:{target.strip() if action == 'DENY' else text}"
        if error := check_eval_value(self._key, text):
            raise Mistake(error)
        return text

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

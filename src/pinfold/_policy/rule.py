"""One parsed rule, and the text that goes into rules: quoting, portable paths and patterns."""

from pinfold._errors import Denial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

DEFAULT_FILE = ".py-sandboxes"
# Inside double quotes a backslash makes each of these plain text.
ESCAPABLE = '\\"$~*?[,|'


class Rule(tuple[str, str, str, str, str, "Any"]):
    """One item of one policy line. A tuple of builtins, so that it crosses an exec as it is."""

    __slots__ = ()

    @property
    def key(self) -> str:
        return self[0]

    @property
    def value(self) -> str:
        """Expanded and normalised. For `env`, only the name: values are computed when a sandbox starts."""
        return self[1]

    @property
    def text(self) -> str:
        """As written, without expansions, and safe to print."""
        return self[2]

    @property
    def origin(self) -> str:
        return self[3]

    @property
    def profile(self) -> str:
        return self[4]

    @property
    def parsed(self) -> "Any":
        """What the key's decision needs beyond `value`: a number, a template, or the fields of a rule with `|`."""
        return self[5]

    @property
    def number(self) -> int | float | None:
        return self[5] if isinstance(self[5], (int, float)) else None

    @property
    def meaning(self) -> tuple[object, ...]:
        """Equal for rules that differ only in spelling and place."""
        return self.key, self.profile, self.value, self.parsed

    def refuse(self, action: str, target: str, suggestion: str = "") -> Denial:
        """The denial that this rule causes. Without a suggestion, no added line can outweigh it."""
        reason = f"denied by '{self.text}' ({self.origin})"
        if not suggestion:
            reason += "; to allow it, narrow or remove that rule"
        return Denial(action, target, reason, suggestion, self.text, self.origin)


def quote(text: str) -> str:
    """Write text as one literal field of a rule."""
    if text and all(character.isalnum() or character in "./_-+@:%" for character in text):
        return text
    return '"' + "".join(map(_escape, text)) + '"'


def _escape(character: str) -> str:
    if character in ESCAPABLE:
        return "\\" + character
    return character if character.isprintable() else ascii(character)[1:-1]


def portable_path(path: str, directory: str, home: str) -> str:
    """Write an absolute path as a field that still holds when the project or the home directory moves."""
    for base, prefix in ((directory.rstrip("/"), "."), (home.rstrip("/"), "~")):
        if base and (path == base or path.startswith(base + "/")):
            rest = quote("." + path[len(base) :])
            return rest.replace(".", prefix, 1)
    return quote(path)


def matches(pattern: str, name: str) -> bool:
    """Match one name against a glob with `*`, `?` and `[...]`, in at most quadratic time."""
    if "?" not in pattern and "[" not in pattern:
        first, star, last = pattern.partition("*")
        if not star:
            return pattern == name
        if "*" not in last:
            return name.startswith(first) and name.endswith(last) and len(name) >= len(pattern) - 1
    at = position = 0
    retry_at = retry_position = -1  # Only the latest star ever needs to take more.
    while position < len(name):
        if pattern.startswith("*", at):
            at = retry_at = at + 1
            retry_position = position
        elif after := _match_character(pattern, at, name[position]):
            at, position = after, position + 1
        elif retry_at < 0:
            return False
        else:
            retry_position += 1
            at, position = retry_at, retry_position
    return not pattern[at:].strip("*")


def _match_character(pattern: str, at: int, character: str) -> int:
    """The index after the pattern's element at `at` if it matches the character, else 0."""
    if pattern.startswith("[", at):
        negated = pattern.startswith("!", at + 1)
        start = at + 1 + negated
        end = pattern.find("]", start + 1)
        if end > 0:
            return end + 1 if _in_class(pattern[start:end], character) != negated else 0
    return at + 1 if pattern.startswith(("?", character), at) else 0


def _in_class(members: str, character: str) -> bool:
    at = 0
    while at < len(members):
        last = at + 2 if members.startswith("-", at + 1) and at + 2 < len(members) else at
        if members[at] <= character <= members[last]:
            return True
        at = last + 1
    return False


def names_matched(parts: "Iterable[str]", names: list[str]) -> set[int]:
    """Each number of leading names that the globs can match, one for one. `**` stands for any number of names."""
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and matches(part, names[at])}
        if not reached:
            break
    return reached


def as_literal(text: str) -> str:
    """The pattern that matches this text alone."""
    return text.replace("[", "[[]").replace("*", "[*]").replace("?", "[?]")


def split_pattern(pattern: str) -> tuple[str, str]:
    """The path with which a pattern begins, and the rest from its first name with a wildcard."""
    names, fixed = pattern.split("/"), []
    for name in names:
        plain = name.replace("[*]", "*").replace("[?]", "?").replace("[[]", "[")
        if as_literal(plain) != name:
            break
        fixed.append(plain)
    return "/".join(fixed), "/".join(names[len(fixed) :])


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def is_in_package(module: str, package: str) -> bool:
    return module == package or module.startswith(package + ".")


def is_variable_name(name: str) -> bool:
    return name.isascii() and name.replace("_", "a").replace(".", "a").replace("-", "a").isalnum()


def expand(template: "Iterable[Any]", host: "Mapping[str, str]", aliases: "Mapping[str, str]") -> str | None:
    """Fill a template of texts and (variable, default template or None) pairs. None if a variable is unset."""
    result = ""
    for part in template:
        if not isinstance(part, str):
            name, default = part
            part = host.get(aliases.get(name, name))
            if not part and default is not None:
                part = expand(default, host, aliases)
            if part is None:
                return None
        result += part
    return result

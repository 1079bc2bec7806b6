"""Turns the text of policy files into rules. Its caller supplies the files and the environment variables."""

import os
import sys

from pinfold._errors import ConfigSyntaxError, printable
from pinfold._policy.language import keys, spelling, values
from pinfold._policy.language.syntax import Mistake, Scanner, variables_in
from pinfold._policy.rule import Rule, matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

# As `Policy.to_data` gives them: the rules, the working directory, the policy files, and whether it learns.
PolicyData = tuple[tuple[tuple[object, ...], ...], str, tuple[str, ...], bool]
MAX_SIZE = 1024 * 1024
_MAX_INCLUDE_DEPTH = 16
_NO_PLATFORMS = "posix unix linux2 ubuntu debian wsl mac macos osx win win64 windows nt all any".split()
_MAX_ERRORS = 200  # A file with more is not a policy, and each spelling hint takes time.


def encoding_of(content: bytes) -> str:
    """The codec that turns the file into text, with its byte order mark if it has one, and back."""
    return {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], "utf-8")


def _learning_rules(data: PolicyData) -> "Iterator[Rule]":
    for rule in map(Rule, data[0]):
        if rule.key == "isolate":
            yield from _learning_rules(rule.parsed[2])
        elif rule.key == "learn" and rule.value != "false":
            yield rule


class Parser:
    """Collects rules and errors from any number of sources."""

    def __init__(self, base: PolicyData, variables: "Mapping[str, str]", read: "Callable[[str], bytes]") -> None:
        """`read` returns a file's first `MAX_SIZE + 1` bytes."""
        rules, self._directory, sources, self._learning = base
        self._rules = list(map(Rule, rules))
        self._sources = dict.fromkeys(sources)
        self._variables = variables
        self._read = read
        self._errors: list[str] = []
        self._missing: set[str] = set()
        self._size = 0
        self._around: tuple[Rule, ...] = ()  # For a package's policy: the `isolate` rules that led to it.

    def add_file(self, name: str, *, missing_ok: bool = False, included_at: str = "", depth: int = 0) -> None:
        path = values.absolute(name, self._directory)
        if path in self._sources:  # Order never matters, so a second reading could add nothing.
            return
        self._sources[path] = None
        try:
            content = self._read(path)
            self._count(len(content), name)
            text = content.decode(encoding_of(content))
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            self._error(f"{name}:{line}", "this is not UTF-8 text; save the file as UTF-8")
        except (OSError, ValueError) as error:
            if missing_ok and isinstance(error, (FileNotFoundError, NotADirectoryError)):
                self._missing.add(path)
            else:
                hint = "; Policy.parse takes the text of a policy" if "=" in name else ""
                self._error(included_at, f"cannot read the policy '{name}': {getattr(error, 'strerror', error)}{hint}")
        else:
            self._add_lines(text, name, path, depth)

    def add_text(self, text: str, name: str) -> "Parser":
        self._count(len(text), name)
        self._add_lines(text, name, "", 0)
        return self

    def finish(self, overrides: "Sequence[str]" = ()) -> PolicyData:
        """`overrides` are "KEY=VALUE" rules from the command line or from code."""
        settled = self._settle(self._rules)
        lock = settled.get(("learn", ""))
        self._rules = []
        for line in overrides:
            if lock and lock.value == "false":
                key = line.partition("=")[0]
                self._error(lock.origin, f"'{lock.text}' locks the policy, so the added '{key}' rule is refused")
            elif line.lstrip().startswith("#") or not line.strip():
                self._error("command line", f"expected KEY=VALUE, not '{line}'")
            else:
                self._add_line(line, "command line", "", 0)
        settled.update(self._settle(self._rules))
        self._keep_secrets_out(list(settled.values()))
        lock = settled.get(("learn", ""))
        isolating = {slot: rule for slot, rule in settled.items() if rule.key == "isolate"}
        for slot, rule in isolating.items():
            settled[slot] = self._with_package_policy(rule, [*isolating.values()], lock)
        if self._errors:
            raise ConfigSyntaxError(*self._errors)
        rules = list(settled.values())
        if ("preset", "") in settled:
            from pinfold._policy.language.presets import written_out

            rules = written_out(rules)
        return tuple(map(tuple, rules)), self._directory, tuple(self._sources), self._learning

    def _settle(self, rules: list[Rule]) -> dict[object, Rule]:
        """Drop repeats, and report rules that want the same slot with different values."""
        settled: dict[object, Rule] = {}
        for rule in rules:
            first = settled.setdefault(keys.slot(rule), rule)
            if first is not rule and first.meaning != rule.meaning:
                self._error(rule.origin, f"'{rule.text}' contradicts '{first.text}' ({first.origin}); keep one")
        return settled

    def _keep_secrets_out(self, rules: list[Rule]) -> None:
        for secret in (rule for rule in rules if rule.key == "secret"):
            name = secret.parsed[0]
            is_removed = any(rule.key == "unenv" and matches(rule.value, name) for rule in rules)
            for rule in (rule for rule in rules if rule.key == "env"):
                if (matches(rule.value, name) and not is_removed) or (
                    rule.value != name and name in variables_in(rule.parsed)
                ):
                    remedy = f"add unenv={name}" if "*" in rule.value else "remove that rule"
                    forwarding = f"'env={rule.value}=...' ({rule.origin})"
                    self._error(secret.origin, f"{name} is a secret, but {forwarding} forwards or sets it; {remedy}")

    def _with_package_policy(self, rule: Rule, beside: list[Rule], learn: Rule | None) -> Rule:
        from pinfold._policy.language.isolate_rules import MAX_RULES, shared_module

        if len(beside) > MAX_RULES or len(self._around) >= _MAX_INCLUDE_DEPTH:
            limits = f"at most {MAX_RULES} isolate rules, nested at most {_MAX_INCLUDE_DEPTH} deep"
            raise ConfigSyntaxError(*self._errors, f"{rule.origin}: a policy may have {limits}")
        for other in (*self._around, *beside[: beside.index(rule)]):
            if module := shared_module(rule, other):
                self._error(rule.origin, f"{module} is isolated already, by '{other.text}' ({other.origin})")
                return rule
        modules, path, data = rule.parsed
        if data is None:
            inner = Parser(((), self._directory, (), False), self._variables, self._read)
            inner._around, inner._size = (*self._around, rule), self._size
            try:
                if path:
                    inner.add_file(path.removeprefix(self._directory + "/"), missing_ok=True, included_at=rule.origin)
                data = inner.finish()
            except ConfigSyntaxError as error:
                if inner._size > MAX_SIZE:
                    raise
                for message in error.errors:
                    self._error("", message)
                return rule
            finally:
                self._size = inner._size
        if learn and learn.value == "false":
            for other in _learning_rules(data):
                self._error(
                    other.origin, f"'{other.text}' is refused, as '{learn.text}' ({learn.origin}) locks the policy"
                )
        return Rule((*rule[:5], (modules, path, data)))

    def _count(self, size: int, name: str) -> None:
        self._size += size
        if self._size > MAX_SIZE:
            raise ConfigSyntaxError(*self._errors, f"{name}: a policy with its includes may be at most 1 MB")

    def _error(self, origin: str, message: str) -> None:
        if len(message) > 500:
            message = f"{message[:250]}...{message[-250:]}"
        self._errors.append(f"{origin}: {message}" if origin else message)
        if len(self._errors) >= _MAX_ERRORS:
            raise ConfigSyntaxError(*self._errors, f"{origin}: too many errors; the rest was not read")

    def _add_lines(self, text: str, name: str, path: str, depth: int) -> None:
        if "\0" in text:
            self._error(name, "this is not text (it has a NUL character); save the file as UTF-8")
            return
        name = printable(name)
        for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
            line = line.lstrip("\ufeff").strip()  # Files that were joined have a byte order mark in the middle.
            if line and not line.startswith("#"):
                self._add_line(line, f"{name}:{number}", path, depth)

    def _add_line(self, line: str, origin: str, path: str, depth: int) -> None:
        directory = os.path.dirname(path) or self._directory
        key, equals, value = line.partition("=")
        try:
            if key.strip().lower() == "include-platform":
                platform, *rest = value.split(None, 1) or [""]
                if not rest:
                    raise Mistake('expected include-platform=PLATFORM "FILE"')
                if platform.lower() == sys.platform:
                    self._include(rest[0], origin, directory, depth)
                elif not platform.isalnum() or platform.lower() in _NO_PLATFORMS:
                    message = "it never applies: it needs a value of sys.platform, such as linux, darwin or win32"
                    self._rules.append(keys.doubt(line, origin, message))
            elif line[:7].lower() == "include" and line[7:8] in " \t\"'=":
                self._include(line[7:].lstrip().removeprefix("="), origin, directory, depth)
            elif not equals:
                raise Mistake(f"expected KEY=VALUE, not '{line}'")
            else:
                reader = keys.Line(key.strip(), value, origin, self._directory, path, self._variables)
                self._rules += (*reader.rules(), *reader.doubts)
        except Mistake as mistake:
            for message in mistake.args:
                self._error(origin, message)

    def _include(self, value: str, origin: str, directory: str, depth: int) -> None:
        field = Scanner(value, directory).fields()[0]
        if depth >= _MAX_INCLUDE_DEPTH:
            raise Mistake(f"includes are nested more than {_MAX_INCLUDE_DEPTH} deep")
        name = values.with_slashes(values.expanded(field, self._variables))
        if "/" not in name and directory != self._directory:
            name = f"{directory.rstrip('/')}/{name}"
        self.add_file(name, missing_ok=True, included_at=origin, depth=depth + 1)
        if values.absolute(name, self._directory) in self._missing:
            message = spelling.misread_path(field[0])[0]
            if not name.isprintable():
                message = "a backslash in double quotes starts an escape; write '/'"
            if not message and ("*" in name or "," in name):
                message = "include takes one file a line, and no wildcard"
            if message:
                self._rules.append(keys.doubt(f"include {field[0]}", origin, f"it was not found, as {message}"))

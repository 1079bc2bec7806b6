"""Gives the parser what it needs from this host: policy files, the working directory and environment variables."""

import os
import sys

from pinfold._errors import ConfigSyntaxError
from pinfold._facts import system_paths
from pinfold._facts.links import home, resolve
from pinfold._policy.language.parser import MAX_SIZE, Parser, PolicyData
from pinfold._policy.language.values import absolute
from pinfold._policy.review.doubts import Doubt, doubts
from pinfold._policy.rule import DEFAULT_FILE, Rule, as_literal, split_pattern

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from pinfold._policy.policy import Policy

BUILT_IN = "python-import=@stdlib\npython-api=ALLOW:threads"


def read_text(text: str) -> PolicyData:
    return _with_link_targets(parser_in(_working_directory()).add_text(text, "<policy>").finish())


def read_file(path: str | None, overrides: "Sequence[str]", missing_ok: bool) -> PolicyData:
    """Without a path: ./.py-sandboxes, else the built-in policy."""
    parser = parser_in(_working_directory())
    is_absent = path is None and not os.path.lexists(DEFAULT_FILE)
    # It counts as a source even when missing, so that confined code cannot plant one for the next run.
    parser.add_file(DEFAULT_FILE if path is None else path, missing_ok=missing_ok or is_absent)
    if is_absent and not missing_ok:
        parser.add_text(BUILT_IN, "built-in policy")
    return _with_link_targets(parser.finish(overrides))


def extend(base: PolicyData, overrides: "Sequence[str]") -> PolicyData:
    return _with_link_targets(Parser(base, _variables(), _read).finish(overrides))


def parser_in(directory: str) -> Parser:
    return Parser(((), directory, (), False), _variables(), _read)


def doubts_about(policy: "Policy") -> list[Doubt]:
    always_readable = [path for paths in system_paths.READABLE.values() for path in paths.split()]
    return list(doubts(policy, os.path.lexists, [*always_readable, sys.prefix + "/lib", sys.base_prefix + "/lib"]))


def _with_package_links(rule: Rule) -> tuple[object, ...]:
    modules, path, data = rule.parsed
    return (*rule[:5], (modules, path, _with_link_targets(data)))


def _with_link_targets(data: PolicyData) -> PolicyData:
    """Files are judged by their real paths, so an `ignore` pattern that leads through a link gets a twin."""
    rules, directory, sources, learning = data
    rules = tuple(_with_package_links(Rule(rule)) if rule[0] == "isolate" else rule for rule in rules)
    ignores = {rule.value: rule for rule in map(Rule, rules) if rule.key == "ignore"}
    twins = {}
    for pattern, rule in ignores.items():
        fixed, rest = split_pattern(pattern)
        path = absolute(fixed, directory)
        if fixed and (real := resolve(path)) != path:
            twin = "/".join(filter(None, (as_literal(real), rest)))
            twins[twin] = (rule.key, twin, *rule[2:])
    return (*rules, *(twin for value, twin in twins.items() if value not in ignores)), directory, sources, learning


def _variables() -> "Mapping[str, str]":
    return {**os.environ, "HOME": home()} if os.name == "nt" else os.environ  # Windows has no HOME for `~`.


def _working_directory() -> str:
    try:
        return absolute(os.getcwd(), "/")
    except OSError as error:
        raise ConfigSyntaxError(f"cannot find the working directory: {error.strerror}") from None


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(MAX_SIZE + 1)

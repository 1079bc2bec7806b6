"""The immutable `Policy`. Its decisions do no I/O, and return None to allow or a `Denial` to refuse.

`parse`, `load` and `select_policy` leave files and environment variables to `_facts.policy_files`.
"""

import os
import sys

from pinfold._errors import ConfigSyntaxError, Denial, printable
from pinfold._policy.rule import Rule, expand, is_pattern, is_variable_name, matches, quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from typing import Any

    from pinfold._policy.decisions.network import NetworkRules

_MAX_WARNINGS = 20
_FREE_IMPORTS = ("pinfold", "__future__", "__main__")


class Policy:
    """A set of rights, made by `Policy.parse` or `Policy.load`. It can be compared, hashed and pickled."""

    __module__ = "pinfold"
    __slots__ = ("_by_key", "_derived", "directory", "learning", "rules", "sources")
    rules: tuple[Rule, ...]
    directory: str
    sources: tuple[str, ...]
    learning: bool
    _by_key: dict[str, tuple[Rule, ...]]
    _derived: "dict[str, Any]"  # Indexes, built on first use.

    def __init__(
        self, *, rules: "Iterable[Rule]", directory: str, sources: "Iterable[str]" = (), learning: bool = False
    ) -> None:
        assign = object.__setattr__
        assign(self, "rules", tuple(rules))
        assign(self, "directory", directory)
        assign(self, "sources", tuple(sources))
        assign(self, "learning", learning)
        by_key: dict[str, list[Rule]] = {}
        for rule in self.rules:
            by_key.setdefault(rule.key, []).append(rule)
        for rule in by_key.get("http", ()):
            if rule.parsed[0] == "ALLOW":
                by_key.setdefault("net", []).append(_connection_for(rule))
        for rule in by_key.get("isolate", ()):
            by_key.setdefault("python-import", []).extend(imports_for(rule))
        assign(self, "_by_key", {key: tuple(group) for key, group in by_key.items()})
        assign(self, "_derived", {})

    @staticmethod
    def parse(text: str) -> "Policy":
        """Read a policy from text. Raises `ConfigSyntaxError` with all of its errors."""
        if not isinstance(text, str):
            raise TypeError(f"Policy.parse takes a str, not {type(text).__name__}; Policy.load takes a path")
        from pinfold._facts import policy_files

        return _reported(Policy.from_data(policy_files.read_text(text)), _warn)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Policy":
        """Read a policy from a file. Raises `ConfigSyntaxError` with all of its errors."""
        return select_policy(os.fspath(path))

    def to_data(self) -> "tuple[Any, ...]":
        return tuple(map(tuple, self.rules)), self.directory, self.sources, self.learning

    @staticmethod
    def from_data(data: "Sequence[Any]") -> "Policy":
        rules, directory, sources, learning = data
        return Policy(rules=map(Rule, rules), directory=directory, sources=sources, learning=learning)

    def for_learning(self) -> "Policy":
        """The same policy, refusing only what its DENY, `ignore` and `unenv` rules forbid."""
        if self.locked:
            lock = self.rules_for("learn")[0]
            raise ConfigSyntaxError(f"{lock.origin}: '{lock.text}' locks the policy, so learning is refused")
        return Policy(rules=self.rules, directory=self.directory, sources=self.sources, learning=True)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Policy cannot be changed")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("a Policy cannot be changed")

    def __reduce__(self) -> tuple[object, ...]:
        return Policy.from_data, (self.to_data(),)

    def _identity(self) -> object:
        if "identity" not in self._derived:
            meanings = frozenset(rule.meaning for rule in self.rules)
            self._derived["identity"] = meanings, self.directory, self.sources, self.learning
        return self._derived["identity"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<pinfold.Policy with {len(self.rules)} rule{'' if len(self.rules) == 1 else 's'}>"

    # Settings

    def rules_for(self, key: str) -> tuple[Rule, ...]:
        """The key's rules, of all profiles."""
        return self._by_key.get(key, ())

    def rule_for(self, key: str, profile: str = "") -> Rule | None:
        for rule in self.rules_for(key):
            if rule.profile == profile:
                return rule
        return None

    def _setting(self, key: str, default: str) -> str:
        rule = self.rule_for(key)
        return rule.value if rule else default

    def limit(self, key: str) -> int | float | None:
        """Seconds, bytes or a count."""
        rule = self.rule_for(key)
        return rule.number if rule else None

    @property
    def provider(self) -> str:
        return self._setting("os-sandbox", "auto")

    @property
    def python_layer(self) -> bool:
        return self._setting("py-sandbox", "true") == "true"

    @property
    def locked(self) -> bool:
        return self._setting("learn", "") == "false"

    @property
    def learn_file(self) -> str | None:
        return None if self.locked else self._setting("learn", "") or None

    # Variables

    def _matching(self, key: str, name: str) -> list[Rule]:
        """The `env` or `unenv` rules that cover a name: the exact ones, else the patterns."""
        if key not in self._derived:
            rules = self.rules_for(key)
            self._derived[key] = (
                {rule.value: rule for rule in rules if not is_pattern(rule.value)},
                [rule for rule in rules if is_pattern(rule.value)],
            )
        exact, patterns = self._derived[key]
        return [exact[name]] if name in exact else [rule for rule in patterns if matches(rule.value, name)]

    def _secret_rules(self, name: str) -> list[Rule]:
        return [rule for rule in self.rules_for("secret") if rule.parsed[0] == name]

    def deny_env(self, name: str) -> Denial | None:
        if self._secret_rules(name):  # It holds a placeholder, which the gateway makes.
            return None
        if removals := self._matching("unenv", name):
            return removals[0].refuse("env", name)
        if self.learning or self._matching("env", name):
            return None
        suggestion = f"env={name}=${{{name}}}" if is_variable_name(name) else ""
        return Denial("env", name, "no env rule forwards it", suggestion)

    def env_rules(self, name: str) -> list[Rule]:
        """The rules that give a variable its value: the exact one, else the patterns with most fixed characters."""
        if secrets := self._secret_rules(name):
            return secrets
        rules = self._matching("env", name)
        most = max((len(rule.value.replace("*", "")) for rule in rules), default=0)
        return [rule for rule in rules if len(rule.value.replace("*", "")) == most]

    def environment(self, host: "Mapping[str, str]") -> dict[str, str]:
        """The variables that the sandbox gets."""
        result = {}
        for name in dict.fromkeys([*host, *(rule.value for rule in self.rules_for("env") if "*" not in rule.value)]):
            if self.deny_env(name) or self._secret_rules(name):
                continue
            rules = self.env_rules(name)
            values = {expand(rule.parsed, host, {rule.value: name}) for rule in rules} or {host.get(name)}
            if len(values) > 1:
                rivals = " and ".join(f"'{rule.text}' ({rule.origin})" for rule in rules)
                raise ConfigSyntaxError(f"{rivals} give {name} different values; add a rule for that exact name")
            if (value := values.pop()) is not None:
                result[name] = value
        return result

    # Imports and sensitive calls

    def _values(self, key: str) -> dict[str, Rule]:
        if key not in self._derived:
            self._derived[key] = {rule.value: rule for rule in self.rules_for(key)}
        values: dict[str, Rule] = self._derived[key]
        return values

    def deny_import(self, module: str, is_installed: "Callable[[str], bool] | None" = None) -> Denial | None:
        if self.learning or module.partition(".")[0] in _FREE_IMPORTS or self.import_rule(module, is_installed):
            return None
        return Denial("import", module, "no python-import rule covers it", f"python-import={quote(module)}")

    def import_rule(self, module: str, is_installed: "Callable[[str], bool] | None" = None) -> Rule | None:
        """`is_installed` is asked about the top-level name, and only for `@installed`. Without it nothing is."""
        rules = self._values("python-import")
        while module not in rules and "." in module:
            module = module.rpartition(".")[0]
        is_standard = module in sys.stdlib_module_names
        rule = rules.get(module) or (rules.get("@stdlib") if is_standard else None) or rules.get("*")
        if rule is None and "@installed" in rules and (is_standard or (is_installed and is_installed(module))):
            return rules["@installed"]
        return rule

    def call_rule(self, name: str) -> Rule | None:
        """The `python-api` rule that decides a canonical name or a category: the most specific one, DENY first."""
        from pinfold._policy.language import call_table

        rules = self._values("python-api")
        for target in (name, name if name in call_table.CATEGORIES else call_table.category_of(name), "*"):
            if rule := rules.get(f"DENY:{target}") or rules.get(f"ALLOW:{target}"):
                return rule
        return None

    def deny_call(self, name: str) -> Denial | None:
        decided: dict[str, Denial | None] = self._derived.setdefault("calls", {})
        if name not in decided:
            decided[name] = self._decide_call(name)
        return decided[name]

    def _decide_call(self, name: str) -> Denial | None:
        from pinfold._policy.language import call_table

        entry = name if name in call_table.CATEGORIES else call_table.canonical(name)
        if entry is None:
            return Denial("call", name, "it is not in the table of sensitive calls")
        suggestion = f"python-api=ALLOW:{entry}"
        rule = self.call_rule(entry)
        if rule and rule.value.startswith("DENY:"):
            return rule.refuse("call", name, "" if rule.value == f"DENY:{entry}" else suggestion)
        if rule or self.learning or (entry in call_table.PROGRAM_STARTERS and self.rules_for("exec")):
            return None
        category = "" if entry in call_table.CATEGORIES else f" or its category, {call_table.category_of(entry)}"
        return Denial("call", name, f"no python-api rule allows it{category}", suggestion)

    @property
    def allows_system_programs(self) -> bool:
        if not self.learning and (self.rules_for("exec") or not self.rules_for("python-api")):
            return False
        from pinfold._policy.language import call_table

        return any(self.deny_call(name) is None for name in call_table.PROGRAM_STARTERS)

    # Network

    @property
    def network(self) -> "NetworkRules":
        if "network" not in self._derived:
            from pinfold._policy.decisions.network import NetworkRules

            self._derived["network"] = NetworkRules(self.rules_for("net"), self.learning)
        network: NetworkRules = self._derived["network"]
        return network

    def deny_lookup(self, name: str) -> Denial | None:
        return self.network.deny_lookup(name)

    def deny_connect(self, protocol: str, address: str, port: int, names: "Iterable[str]" = ()) -> Denial | None:
        """`names` are those known to resolve to the numeric `address` now."""
        return self.network.deny("OUT", protocol, address, port, names)

    def deny_listen(self, protocol: str, address: str, port: int, names: "Iterable[str]" = ()) -> Denial | None:
        """Port 0 stands for a port that the kernel chooses."""
        return self.network.deny("IN", protocol, address, port, names)

    def host_names(self, protocol: str, port: int, direction: str, action: str) -> tuple[str, ...]:
        """The exact names in the rules that could decide this access: the caller resolves them."""
        return self.network.host_names(protocol, port, direction, action)

    @property
    def gateway_origins(self) -> tuple[tuple[str, int], ...]:
        """Each (host, port) with an `http` or `secret` rule. Connections to them end at the gateway."""
        origins = [rule.parsed[3:5] for rule in self.rules_for("http")]
        return tuple(dict.fromkeys(origins + [rule.parsed[2:4] for rule in self.rules_for("secret")]))

    @property
    def allows_udp(self) -> bool:
        return self.learning or any(rule.value.startswith(("ALLOW|udp|", "ALLOW|*|")) for rule in self.rules_for("net"))


def with_rules(policy: Policy, rules: "Iterable[Rule]") -> Policy:
    """The same policy with these rules in the place of its own. Only Pinfold makes such rules, so no lock applies."""
    return Policy(rules=rules, directory=policy.directory, sources=policy.sources, learning=policy.learning)


def imports_for(isolate: Rule) -> list[Rule]:
    """The `python-import` rules that an `isolate` rule implies."""
    return [Rule(("python-import", name, isolate.text, isolate.origin, "", None)) for name in isolate.parsed[0]]


def _connection_for(rule: Rule) -> Rule:
    """The `net` rule that an `http` rule implies. The supervisor leads what it allows to the gateway."""
    host, port = rule.parsed[3:5]
    fields = ("ALLOW", "tcp", host, ((port, port),), "OUT")
    return Rule(("net", f"ALLOW|tcp|{host}|{port}|OUT", rule.text, rule.origin, "", fields))


def _warn(message: str) -> None:
    """As a warning of the line that called into Pinfold."""
    import warnings

    level, frame = 1, sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("pinfold."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _reported(policy: Policy, warn: "Callable[[str], object]", base: Policy | None = None) -> Policy:
    """What is doubtful in `base` was reported when that was read."""
    from pinfold._facts import policy_files

    known = set(policy_files.doubts_about(base)) if base else set()
    found = [doubt for doubt in policy_files.doubts_about(policy) if doubt not in known]
    for rule, message in found[:_MAX_WARNINGS]:
        warn(printable(f"{rule.origin}: '{rule.text}': {message}"))
    if found[_MAX_WARNINGS:]:
        warn(f"`pinfold check` shows {len(found) - _MAX_WARNINGS} more warnings")
    return policy


def select_policy(
    policy: Policy | str | os.PathLike[str] | None = None,
    rules: "Sequence[str]" = (),
    *,
    missing_ok: bool = False,
    warn: "Callable[[str], object]" = _warn,
) -> Policy:
    """The given policy, else ./.py-sandboxes, else the built-in one, with "KEY=VALUE" `rules` on top.

    With `missing_ok`, a file that does not exist yet is an empty policy. `warn` is told of each rule that does not
    restrict what it seems to.
    """
    if isinstance(policy, Policy) and not rules:
        return policy
    from pinfold._facts import policy_files

    if isinstance(policy, Policy):
        return _reported(Policy.from_data(policy_files.extend(policy.to_data(), rules)), warn, policy)
    path = None if policy is None else os.fspath(policy)
    return _reported(Policy.from_data(policy_files.read_file(path, rules, missing_ok)), warn)

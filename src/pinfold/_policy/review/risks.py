"""Grants that a reviewer should look at twice. `check` warns of them, and the learner marks them."""

import os

from pinfold._policy import addresses
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions.files import is_within
from pinfold._policy.decisions.http import HttpRules
from pinfold._policy.decisions.network import NAME_SERVER_PORTS, NetRule
from pinfold._policy.decisions.suggestions import KERNEL_FACTS, is_broad, looks_secret
from pinfold._policy.language import call_table
from pinfold._policy.language.http_rules import is_loopback
from pinfold._policy.policy import Policy
from pinfold._policy.rule import Rule, matches, split_pattern

_RUN_LATER = """.git .github .bashrc .bash_profile .profile .zshrc .envrc .gitconfig autostart crontab cron.* systemd
    Makefile __pycache__""".split()
_SECRET_WORDS = ("SECRET", "TOKEN", "PASSWORD", "PASSWD", "CREDENTIAL", "KEY", "AUTH", "DATABASE_URL", "DSN")
_CODE_VARIABLES = ("LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONSTARTUP")
_INTERPRETERS = "sh bash dash zsh ksh fish busybox env xargs perl ruby node".split()
_CALLS = {
    "*": "allows every sensitive call, and the system's programs",
    "process-exec": "allows forking and starting programs",
    "privileges": "allows changes of identity and namespaces",
    "native": "native calls can switch off the Python layer",
    "introspection": "introspection can switch off the Python layer",
    "deserialization": "unpickling runs code that the data chooses",
    "dynamic-code": "eval, exec and compile run unchecked",
}
_SETTINGS = {
    ("py-sandbox", "false"): "imports, sensitive calls and eval are not checked",
    ("eval-namespace", "caller"): "evaluated source sees all of its caller's variables",
}
_EVERY_IMPORT = "makes the application's own modules readable, a settings.py too; @installed allows only packages"
_SOME_IPV4, _SOME_IPV6 = "1.0.0.0", "2600::"  # Public addresses, to ask the rules about.
_LINK_LOCAL = addresses.parse_address("169.254.0.0") or 0


def looks_like_socket(path: str) -> bool:
    return "sock" in os.path.basename(path) or is_within(path, "/run") or is_within(path, "/var/run")


def is_secret_variable(name: str) -> bool:
    return any(word in name.upper().replace("AUTHOR_", "") for word in _SECRET_WORDS)


def holds_secret(name: str, policy: Policy) -> bool:
    """Whether the environment variable does, to judge by its name or by a `secret` rule."""
    return is_secret_variable(name) or any(rule.parsed[0] == name for rule in policy.rules_for("secret"))


def risk_of(rule: Rule, policy: Policy, home: str) -> str:
    """Why the rule is risky in this policy, or ""."""
    match rule.key:
        case "expose-ro" | "expose-rw":
            return _file_risk(rule.value, rule.key == "expose-rw", policy, home)
        case "env":
            return "" if policy.deny_env(rule.value) else _variable_risk(rule)
        case "net":
            return _network_risk(NetRule(rule), policy)
        case "http" | "secret":
            return _gateway_risk(rule, policy)
        case "python-import":
            return _EVERY_IMPORT if rule.value == "*" else ""
        case "ignore":
            return _pattern_risk(rule)
        case "python-api":
            return _call_risk(rule.value, policy)
        case "exec":
            return (
                "this program runs any code that it is given" if os.path.basename(rule.value) in _INTERPRETERS else ""
            )
        case "os-sandbox" if not capabilities_of(policy).confines:
            return "nothing is confined"
        case "os-sandbox" if not capabilities_of(policy).has_kernel:
            return "the kernel enforces nothing, so native code and other programs are not confined"
        case "learn":
            return "" if policy.locked else "every run learns, so almost everything is allowed"
        case "eval-call" | "eval-attribute" | "eval-import" | "eval-magic" if rule.value == "*":
            return "a wildcard opens far more than evaluated source needs"
    return _SETTINGS.get((rule.key, rule.value), "")


def _has_name(path: str, patterns: list[str]) -> bool:
    return any(matches(pattern, name) for name in path.split("/") for pattern in patterns)


def _file_risk(path: str, writable: bool, policy: Policy, home: str) -> str:
    own_part = path.removeprefix(policy.directory) if is_within(path, policy.directory) else path
    if is_broad(path, home) or (is_within(path, "/proc") and path not in KERNEL_FACTS):
        return f"exposes far more than one program's files{', for writing too' if writable else ''}"
    if looks_secret(own_part):
        return "files of this name often hold credentials"
    if writable and looks_like_socket(path):
        return "a socket hands over the rights of whoever serves it"
    if writable and (_has_name(own_part, _RUN_LATER) or is_within(path, "/etc") or is_within(path, "/usr")):
        return "what is written here may later run outside the sandbox"
    if is_within(policy.directory, path):
        if writable:
            return "the whole project is writable, with its sources and hooks"
        if not any(matches(rule.value, ".env") for rule in policy.rules_for("ignore")):
            return "the whole project is readable; consider ignore=.env"
    return ""


def _variable_risk(rule: Rule) -> str:
    if rule.value in _CODE_VARIABLES:
        return "this variable loads code before the Python layer starts"
    forwarded = [part[0] for part in rule.parsed if not isinstance(part, str)]
    if "*" in forwarded:
        return "forwards every variable, secrets included"
    if any("*" in name for name in forwarded):
        return "forwards every variable that matches, also those set later"
    for name in filter(is_secret_variable, forwarded):
        return f"probably forwards a secret; with secret={name}|https://HOST, code can use it and never read it"
    return "probably writes a secret into the policy" if rule.parsed and is_secret_variable(rule.value) else ""


def _network_risk(rule: NetRule, policy: Policy) -> str:
    if not rule.allows:
        return _denial_gap(rule, policy)
    if "OUT" in rule.directions:
        link_local = addresses.contains(rule.ranges, _LINK_LOCAL) or rule.host.startswith("169.254.")
        if rule.spans_public_network:
            internal = link_local and not policy.deny_connect(rule.protocols[0], "169.254.0.0", rule.ports[0][0])
            return "data can be sent anywhere" + (", and internal hosts reached; consider @public" if internal else "")
        if rule.reaches_name_servers:
            return "a name server passes any name on, so data can be sent anywhere; lookups need no such rule"
        if rule.name in addresses.METADATA_NAMES or (len(rule.ranges) == 1 and rule.ranges[0] in addresses.METADATA):
            return "a cloud's metadata service hands out this machine's credentials"
        if link_local:
            return "link-local addresses reach services of the host and of its cloud"
        if rule.ranges and any(addresses.contains(rule.ports, port) for port in NAME_SERVER_PORTS):
            return "reaches many internal services, and any name server among them passes data on to anywhere"
        if rule.host == "@private" or (rule.ranges and rule.ports[0][1] - rule.ports[0][0] > 1024):
            return "reaches many internal services"
        if rule.name.startswith("*."):
            return "whoever controls a name under this domain can receive data"
    if "IN" in rule.directions and (not rule.ranges or addresses.without(rule.ranges, addresses.LOOPBACK)):
        return "other machines can connect"
    return ""


def _gateway_risk(rule: Rule, policy: Policy) -> str:
    origin = rule.parsed[2:5] if rule.key == "http" else rule.parsed[1:]
    _, host, port = origin
    rules = HttpRules(policy)
    reaching = [each for each in rules.network.rules if each.allows and each.applies("OUT", "tcp", port)]
    if rule.key == "http":
        wide = next((each.rule for each in reaching if each.spans_public_network), None)
        if wide is None or is_loopback(host):
            return ""
        return f"'{wide.text}' goes round this rule at any address of the host that no lookup here has shown"
    if any(each.allows for each in rules.by_origin[origin]):
        return ""
    if any(each.ranges or each in rules.network.with_name(host) for each in reaching):
        return "any request to this origin can use the secret; http= rules narrow that"
    return "it grants no network, and no http or net rule reaches this origin"


def _denial_gap(rule: NetRule, policy: Policy) -> str:
    """What a DENY rule seems to cover, and the policy still allows."""

    def reaches(address: str, *names: str) -> bool:
        return not policy.deny_connect(rule.protocols[0], address, rule.ports[0][0] or 443, names)

    if "OUT" not in rule.directions:
        return ""
    if rule.host == "0.0.0.0/0" and reaches(_SOME_IPV6):
        return "this is IPv4 only, and IPv6 stays open; * covers both"
    if rule.host in ("127.0.0.1", "127.0.0.0/8", "localhost") and (reaches("127.0.0.2") or reaches("::1")):
        return "other loopback addresses stay open; @loopback covers all"
    if rule.name.startswith("*.") and reaches(_SOME_IPV4, rule.name[2:]):
        return f"{rule.name[2:]} itself stays open, and needs a rule of its own"
    if rule.name.count(".") == 1 and rule.name[0] != "*" and reaches(_SOME_IPV4, f"www.{rule.name}"):
        return f"names below it stay open; *.{rule.name} covers those"
    return ""


def _pattern_risk(rule: Rule) -> str:
    """In pysandboxes, a `*` in a whole path also stands for slashes."""
    fixed, rest = split_pattern(rule.value)
    if not rule.value.startswith("/") or "*" not in rest or "**" in rest or rest == "*":
        return ""
    return (
        f"'*' stays within one name, so subdirectories are left out; {fixed}/**/{rest.removeprefix('*/')} covers them"
    )


def _call_risk(value: str, policy: Policy) -> str:
    action, _, target = value.partition(":")
    if action == "DENY":
        return ""
    if (target == "process-exec" or target in call_table.PROGRAM_STARTERS) and policy.allows_system_programs:
        return "without an exec rule, every program of the system may be started"
    category = target if target == "*" or target in call_table.CATEGORIES else call_table.category_of(target)
    return _CALLS.get(category, "")

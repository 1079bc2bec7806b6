"""Say whether the policy allows one action, and why. The exit status is 0 if it is allowed and 1 if it is denied."""

import argparse
import os
from urllib.parse import urlsplit

from pinfold._cli.output import argument_parser, carry_out, print_json, rule_fields
from pinfold._errors import Denial, printable
from pinfold._facts import programs
from pinfold._facts.file_grants import file_rules
from pinfold._facts.links import resolve
from pinfold._policy import DEFAULT_FILE, Policy, Rule, addresses, quote, select_policy
from pinfold._policy.addresses import normal_name
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions.files import Grant
from pinfold._policy.language import call_table
from pinfold._policy.language.syntax import suggest

# A denial, the rule that allows, or another reason to allow.
Verdict = Denial | Rule | str

_ACTIONS = ("read", "write", "connect", "listen", "env", "import", "call", "exec")
_SCHEME_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


class _BadTarget(Exception):
    pass


def main(arguments: list[str]) -> int:
    parser = argument_parser("explain", __doc__)
    parser.add_argument("action", choices=_ACTIONS)
    parser.add_argument("target", metavar="TARGET", help="a path, [udp://]HOST:PORT, a URL, or a name")
    parser.add_argument("--policy", metavar="FILE", help=f"default: ./{DEFAULT_FILE}, else the built-in policy")
    parser.add_argument("--address", help="what HOST resolves to; default: some public address. Nothing is looked up")
    parser.epilog = "--KEY=VALUE adds a policy rule."
    parser.allow_abbrev = False
    options, extra = parser.parse_known_intermixed_args(arguments)
    if stray := [argument for argument in extra if not (argument.startswith("--") and "=" in argument)]:
        parser.error(f"unrecognized arguments: {' '.join(stray)}")
    options.rules = [argument[2:] for argument in extra]
    try:
        return carry_out(_explain, options)
    except _BadTarget as error:
        parser.error(printable(str(error)))


def _explain(options: argparse.Namespace) -> int:
    policy = select_policy(options.policy, options.rules)
    action, target = options.action, options.target
    verdict = _judge(policy, action, target, options.address)
    if isinstance(verdict, Denial):
        details = {name: getattr(verdict, name) for name in ("reason", "suggestion", "rule", "origin")}
        text = f"denied: {verdict}"
    else:
        rule = verdict if isinstance(verdict, Rule) else None
        reason = f"by '{rule.text}' ({rule.origin})" if rule else str(verdict)
        details = {"reason": reason, "suggestion": "", **rule_fields(rule)}
        text = printable(f"allowed: {action} '{target}': {reason}")
    allowed = not isinstance(verdict, Denial)
    if options.json:
        print_json({"allowed": allowed, "action": action, "target": target, **details})
    else:
        print(text)
    return 0 if allowed else 1


def _judge(policy: Policy, action: str, target: str, address: str | None) -> Verdict:
    if not target:
        raise _BadTarget("TARGET is empty")
    if not capabilities_of(policy).confines:
        return "os-sandbox=none confines nothing"
    if action in ("import", "call") and not policy.python_layer:
        return "py-sandbox=false switches this check off"
    if policy.learn_file:
        policy = policy.for_learning()
    verdict: Verdict | None
    match action:
        case "read" | "write":
            verdict = _file(policy, action, target)
        case "connect" if target.startswith(("/", "./", "../")):
            files = file_rules(policy)
            verdict = files.deny_socket(resolve(target)) or _granted(files.grant_for(resolve(target)))
        case "connect" | "listen":
            verdict = _network(policy, "OUT" if action == "connect" else "IN", target, address)
        case "env":
            verdict = policy.deny_env(target) or next(iter(policy.env_rules(target)), None)
        case "import":
            verdict = policy.deny_import(target) or policy.import_rule(target)
        case "call":
            verdict = _call(policy, target)
        case _:
            verdict = _program(policy, target)
    return verdict or ("the policy is learning" if policy.learning else "it needs no rule")


def _granted(grant: Grant | None) -> Verdict | None:
    return (grant.rule or f"always granted: {grant.purpose}") if grant else None


def _file(policy: Policy, action: str, target: str) -> Verdict | None:
    files = file_rules(policy)
    path = resolve(os.path.expanduser(target))
    deny = files.deny_write if action == "write" else files.deny_list if os.path.isdir(path) else files.deny_read
    denial = deny(path)
    return denial.with_target(target) if denial else _granted(files.grant_for(path))


def _call(policy: Policy, target: str) -> Verdict | None:
    name = target if target in call_table.CATEGORIES else call_table.canonical(target)
    if name is None:
        return f"it is not a sensitive call{suggest(target, call_table.names(), cutoff=0.8)}"
    return policy.deny_call(name) or policy.call_rule(name) or policy.rule_for("exec")


def _program(policy: Policy, target: str) -> Verdict | None:
    found = programs.find(target)
    named = next((rule for rule in policy.rules_for("exec") if rule.value == target), None)
    if not found:
        return named or Denial("exec", target, "this host has no such program", f"exec={quote(target)}")
    files = file_rules(policy)
    path = resolve(found[0])
    if denial := files.deny_exec(path):
        suggestion = denial.suggestion if "/" in target or denial.rule else f"exec={quote(target)}"
        return Denial("exec", target, denial.reason, suggestion, denial.rule, denial.origin)
    refusals = [policy.deny_call(name) for name in sorted(call_table.PROGRAM_STARTERS, reverse=True)]
    if policy.python_layer and all(refusals):
        return refusals[0]
    rules = (grant.rule for grant in files.grants if grant.access == "exec" and grant.path == path)
    return named or next(rules, None) or "a call that starts programs is granted, and no exec rule narrows it"


def _network(policy: Policy, direction: str, target: str, address: str | None) -> Verdict | None:
    protocol, host, port = _endpoint(target)
    number = addresses.parse_address(address or host)
    name = normal_name(host)
    if (address and number is None) or (name is None and addresses.parse_address(host) is None):
        raise _BadTarget(f"'{address or host}' is not a host")
    if name and name != "localhost" and (denial := policy.deny_lookup(name)):
        suggestion = denial.suggestion and f"net=ALLOW|{protocol}|{name}|{port}|{direction}"
        return Denial(denial.action, name, denial.reason, suggestion, denial.rule, denial.origin)
    assumed = number is None
    if number is None:
        number = addresses.LOCALHOST[0][0] if name == "localhost" else _unremarkable_address(policy)
    names = [name] if name else []
    if denial := policy.network.deny(direction, protocol, addresses.format_address(number), port, names):
        return denial.with_target(f"{host}:{port}") if assumed else denial
    rule = policy.network.deciding_rule(direction, protocol, number, port, names)
    return rule.rule if rule else None


def _endpoint(target: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(target if "://" in target else f"//{'127.0.0.1:' * target.isdigit()}{target}")
        port = _SCHEME_PORTS.get(parts.scheme) if parts.port is None else parts.port
        if parts.hostname and port is not None:
            return "udp" if parts.scheme == "udp" else "tcp", parts.hostname, port
    except ValueError:
        pass
    raise _BadTarget(f"expected HOST:PORT, [IPV6]:PORT, udp://HOST:PORT or a URL, not '{target}'")


def _unremarkable_address(policy: Policy) -> int:
    """A public address that as few rules as possible single out."""
    return min((first for first, _ in addresses.PUBLIC_V4), key=lambda number: len(policy.network.with_address(number)))

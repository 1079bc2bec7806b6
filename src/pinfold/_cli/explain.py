"""Say whether the policy allows one action, and why. The exit status is 0 if it is allowed and 1 if it is denied."""

import argparse
import os
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pinfold._cli.output import argument_parser, carry_out, print_json, rule_fields, warn
from pinfold._denial import with_suggestion
from pinfold._errors import Denial, printable
from pinfold._facts import answers, between_runs, programs
from pinfold._facts.file_grants import file_rules
from pinfold._facts.links import resolve
from pinfold._policy import DEFAULT_FILE, Policy, Rule, addresses, quote, select_policy
from pinfold._policy.addresses import normal_name
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions import Deny, Rules, url_paths
from pinfold._policy.decisions import file_operations as files
from pinfold._policy.decisions import network_operations as network
from pinfold._policy.decisions.files import Grant
from pinfold._policy.decisions.http import HttpRules
from pinfold._policy.isolation import package_policy, packages, rule_for_module
from pinfold._policy.language import call_table, http_rules
from pinfold._policy.language.syntax import Mistake, suggest

if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._policy.decisions import Operation

# A denial, the rule that allows, or another reason to allow.
Verdict = Denial | Rule | str

# Each action on one path: its operation, and whether a symbolic link in last place is followed.
_ON_A_PATH: "dict[str, tuple[Callable[[str], Operation], bool]]" = {
    "read": (files.Open, True),
    "list": (files.Open, True),
    "write": (lambda path: files.Open(path, creates=True), True),
    "metadata": (files.Change, True),
    "mkdir": (files.MakeDirectory, False),
    "mknod": (files.MakeNode, False),
    "symlink": (files.MakeSymlink, False),
    "remove": (files.Change, False),
}
_ON_TWO_PATHS: "dict[str, Callable[[str, str], Operation]]" = {"rename": files.Rename, "link": files.Link}
_ACTIONS = (*_ON_A_PATH, *_ON_TWO_PATHS, "connect", "bind", "listen", "http", "env", "import", "call", "exec")
_SCHEME_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


class _BadTarget(Exception):
    pass


def main(arguments: list[str]) -> int:
    parser = argument_parser("explain", __doc__)
    parser.add_argument("action", choices=_ACTIONS, metavar="ACTION", help=", ".join(_ACTIONS))
    parser.add_argument("target", metavar="TARGET", help="a path, [udp://]HOST:PORT, [METHOD] URL, or a name")
    parser.add_argument("new_path", metavar="NEW_PATH", nargs="?", help="for rename and link")
    parser.add_argument("--policy", metavar="FILE", help=f"default: ./{DEFAULT_FILE}, else the built-in policy")
    parser.add_argument("--address", help="what HOST resolves to; default: some public address. Nothing is looked up")
    parser.add_argument("--package", metavar="MODULE", help="ask about the sandbox of this isolated package")
    parser.epilog = "--KEY=VALUE adds a policy rule."
    parser.allow_abbrev = False
    options, extra = parser.parse_known_intermixed_args(arguments)
    if options.action == "http" and options.new_path:
        options.target, options.new_path = f"{options.target} {options.new_path}", None
    if stray := [argument for argument in extra if not (argument.startswith("--") and "=" in argument)]:
        parser.error(f"unrecognized arguments: {' '.join(stray)}")
    if options.action in _ON_TWO_PATHS and not options.new_path:
        parser.error(f"{options.action} takes two paths: the old one and the new one")
    if options.action not in _ON_TWO_PATHS and options.new_path is not None:
        parser.error(f"unrecognized arguments: {options.new_path}")
    options.rules = [argument[2:] for argument in extra]
    try:
        return carry_out(_explain, options)
    except _BadTarget as error:
        parser.error(printable(str(error)))


def _explain(options: argparse.Namespace) -> int:
    policy = select_policy(options.policy, options.rules, warn=warn)
    if options.package:
        policy = _policy_of(options.package, policy)
    action, target = options.action, options.target
    verdict = _judge(policy, action, target, options.new_path, options.address)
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
        new_path = {"new_path": options.new_path} if options.new_path else {}
        print_json({"allowed": allowed, "action": action, "target": target, **new_path, **details})
    else:
        print(text)
    return 0 if allowed else 1


def _policy_of(module: str, policy: Policy) -> Policy:
    for outer in (policy, *(inner for _, inner in packages(policy))):
        if rule := rule_for_module(outer, module):
            return package_policy(outer, rule)
    raise _BadTarget(f"no isolate rule covers '{module}'")


def _judge(policy: Policy, action: str, target: str, new_path: str, address: str | None) -> Verdict:
    if not target:
        raise _BadTarget("TARGET is empty")
    if action == "import" and (isolating := rule_for_module(policy, target)):
        return isolating
    if not capabilities_of(policy).confines:
        return "os-sandbox=none confines nothing"
    if action in ("import", "call") and not policy.python_layer:
        return "py-sandbox=false switches this check off"
    if policy.learn_file:
        policy = policy.for_learning()
    verdict: Verdict | None
    match action:
        case _ if action in _ON_A_PATH:
            operation, follows = _ON_A_PATH[action]
            verdict = _file(policy, operation, {_locate(target, follows): target})
        case _ if action in _ON_TWO_PATHS:
            old, new = _locate(target, follows=False), _locate(new_path, follows=False)
            verdict = _file(policy, lambda _: _ON_TWO_PATHS[action](old, new), {old: target, new: new_path})
        case "connect" | "bind" | "listen" if target.startswith(("/", "./", "../")):
            operation = files.ConnectUnix if action == "connect" else files.BindUnix
            verdict = _file(policy, operation, {_locate(target, follows=action == "connect"): target})
        case "connect" | "bind" | "listen":
            verdict = _network(policy, action, target, address)
        case "http":
            verdict = _request(policy, target, address)
        case "env":
            verdict = policy.deny_env(target) or next(iter(policy.env_rules(target)), None)
        case "import":
            is_installed = partial(answers.is_installed, import_roots=[policy.directory])
            verdict = policy.deny_import(target, is_installed) or policy.import_rule(target, is_installed)
        case "call":
            verdict = _call(policy, target)
        case _:
            verdict = _program(policy, target)
    return verdict or ("the policy is learning" if policy.learning else "it needs no rule")


def _granted(grant: Grant | None) -> Verdict | None:
    return (grant.rule or f"always granted: {grant.purpose}") if grant else None


def _locate(spelling: str, follows: bool) -> str:
    path = os.path.expanduser(spelling)
    directory, name = os.path.split(path.rstrip("/"))
    return resolve(path) if follows or name in ("", ".", "..") else f"{resolve(directory or '.').rstrip('/')}/{name}"


def _file(policy: Policy, operation: "Callable[[str], Operation]", spellings: dict[str, str]) -> Verdict | None:
    """`spellings` has each resolved path as it was typed. The last is the one that is made, if any is."""
    rules, path = Rules(policy, file_rules(policy)), [*spellings][-1]
    answer = rules.settle(operation(path), between_runs.fetch)
    if isinstance(answer, Deny):
        return answer.denial.with_target(spellings.get(answer.denial.target, answer.denial.target))
    return _granted(rules.files.grant_for(path))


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
    rules, path = Rules(policy, file_rules(policy)), resolve(found[0])
    if isinstance(answer := rules.settle(files.Execute(path), answers.about_files), Deny):
        denial = answer.denial
        suggestion = denial.suggestion if "/" in target or denial.rule else f"exec={quote(target)}"
        return with_suggestion(denial.with_target(target), suggestion)
    refusals = [policy.deny_call(name) for name in sorted(call_table.PROGRAM_STARTERS, reverse=True)]
    if policy.python_layer and all(refusals):
        return refusals[0]
    granting = (grant.rule for grant in rules.files.grants if grant.access == "exec" and grant.path == path)
    return named or next(granting, None) or "a call that starts programs is granted, and no exec rule narrows it"


def _network(policy: Policy, action: str, target: str, address: str | None) -> Verdict | None:
    protocol, host, port = _endpoint(target)
    number = addresses.parse_address(address or host)
    name = normal_name(host)
    if (address and number is None) or (name is None and addresses.parse_address(host) is None):
        raise _BadTarget(f"'{address or host}' is not a host")
    rules, names = Rules(policy, file_rules(policy)), [name] if name else []
    fetch = partial(between_runs.fetch, names=names)
    if name and isinstance(answer := rules.settle(network.LookUp(name), fetch), Deny):
        denial, direction = answer.denial, "OUT" if action == "connect" else "IN"
        suggestion = denial.suggestion and f"net=ALLOW|{protocol}|{name}|{port}|{direction}"
        return with_suggestion(denial.with_target(name), suggestion)
    assumed = number is None
    if number is None:
        number = addresses.LOCALHOST[0][0] if name == "localhost" else _unremarkable_address(policy)
    numeric = addresses.format_address(number)
    operation: Operation
    if action == "connect":
        operation = network.Connect(protocol, numeric, port)
    elif action == "listen" and protocol == "tcp":
        operation = network.Listen(numeric, port)
    else:
        operation = network.Bind(protocol, numeric, port)
    answer = rules.settle(operation, fetch)
    if isinstance(answer, Deny):
        return answer.denial.with_target(f"{host}:{port}") if assumed else answer.denial
    return answer.rule


def _request(policy: Policy, target: str, address: str | None) -> Verdict | None:
    method, _, url = target.rpartition(" ")
    try:
        origin, path = http_rules.parse_url(url)
    except Mistake as mistake:
        raise _BadTarget(str(mistake)) from None
    connection = _network(policy, "connect", http_rules.format_origin(origin), address)
    is_forbidden = isinstance(connection, Denial) and connection.rule
    if is_forbidden or origin[1:] not in policy.gateway_origins:
        return connection
    address = address or origin[1]
    if addresses.parse_address(address) is None:
        address = "127.0.0.1" if address == "localhost" else addresses.format_address(_unremarkable_address(policy))
    return HttpRules(policy).judge(method or "GET", origin, url_paths.without_dot_segments(path or "/"), address)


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

"""Show a policy's errors, its risky grants, its effective rights and the layer that enforces each."""

import argparse
import os
from collections.abc import Iterator
from typing import Any

from pinfold._cli.output import argument_parser, carry_out, print_json, print_rows, rule_fields
from pinfold._facts.file_grants import file_rules
from pinfold._facts.links import home
from pinfold._facts.packages import absent_modules
from pinfold._facts.policy_files import doubts_about
from pinfold._policy import DEFAULT_FILE, Policy, Rule, portable_path, select_policy
from pinfold._policy.addresses import format_ports
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions.files import FileRules
from pinfold._policy.decisions.http import HttpRule
from pinfold._policy.decisions.network import NetRule
from pinfold._policy.isolation import package_policy, packages
from pinfold._policy.language.keys import DOUBT, NO_EFFECT, NUMBERS
from pinfold._policy.review.compare_http import in_words
from pinfold._policy.review.risks import risk_of

_SETTINGS = ("preset", "os-sandbox", "py-sandbox", "learn", NO_EFFECT, DOUBT)
_REACHING = ("expose-ro", "expose-rw", "net", "http", "secret", "env", "exec", "python-api", "os-sandbox")
_OF_EACH_RUN: dict[tuple[str, str], list[str]] = {
    ("the script, and sources of allowed modules", "read"): [],
    ("a private TMPDIR, and HOME unless forwarded", "write"): [],
    ("standard streams, pipes and socket pairs", "write"): [],
}


def main(arguments: list[str]) -> int:
    parser = argument_parser("check", __doc__)
    parser.add_argument("file", metavar="FILE", nargs="?", help=f"default: ./{DEFAULT_FILE}, else the built-in policy")
    parser.add_argument("--policy", metavar="FILE", help="the same as FILE")
    parser.epilog = "After `--`, a COMMAND adds what it needs in order to start under `pinfold exec`."
    end = arguments.index("--") if "--" in arguments else len(arguments)
    command = arguments[end + 1 :]
    if len(command) == 1 and os.path.isfile(command[0]) and not os.access(command[0], os.X_OK):
        end, command = len(arguments), []  # As in `pinfold check -- FILE`.
    return carry_out(_check, parser.parse_args(arguments[:end], argparse.Namespace(command=command)))


def _check(options: argparse.Namespace) -> int:
    name = options.file or options.policy
    policy = select_policy(name, warn=lambda _: None)  # They are listed below.
    name = name or (DEFAULT_FILE if os.path.exists(DEFAULT_FILE) else "the built-in policy")
    policy.environment(os.environ)  # Patterns that tie on a variable of this host are an error too.
    program, unenforced = None, list[str]()
    if options.command:
        from pinfold._cli.exec import review

        policy, program, unenforced = review(policy, options.command)
    files = file_rules(policy, program)
    doubts = doubts_about(policy)
    doubted = {(rule.text, rule.origin) for rule, _ in doubts}
    isolated = list(packages(policy))
    risks = [
        (rule, risk)
        for each in (policy, *(inner for _, inner in isolated))
        for rule in each.rules
        if (rule.text, rule.origin) not in doubted and (risk := risk_of(rule, each, home()))
    ]
    if os.name == "posix":  # Elsewhere the policy is meant for another host.
        risks += absent_modules(policy, files, program.import_roots if program else [policy.directory])
    warnings = [{"message": message, **rule_fields(rule)} for rule, message in dict.fromkeys(doubts + risks)]
    warnings += [{"message": message.removeprefix("warning: "), **rule_fields(None)} for message in unenforced]
    noted = [*_notes(policy, files), *(note for _, inner in isolated for note in _notes(inner, file_rules(inner)))]
    notes = [{"message": note, **rule_fields(rule)} for note, rule in dict.fromkeys(noted)]
    rights = _described_rights(policy)
    of_packages: list[dict[str, Any]] = [
        {"modules": rule.parsed[0], "policy": rule.parsed[1], **rule_fields(rule), "rights": _described_rights(inner)}
        | _settings(inner)
        for rule, inner in isolated
    ]
    always = _always_granted(files)
    if options.json:
        findings = {"errors": [], "warnings": warnings, "notes": notes, "rights": rights, "packages": of_packages}
        granted = [
            {"purpose": purpose, "access": access, "paths": paths} for (purpose, access), paths in always.items()
        ]
        print_json({"policy": name, **_settings(policy), **findings, "always_granted": granted})
        return 0
    print(f"{name}: no errors, {len(warnings)} warning{'' if len(warnings) == 1 else 's'}")
    print(f"os-sandbox={policy.provider}, py-sandbox={str(policy.python_layer).lower()}{', locked' * policy.locked}")
    for heading, found in (("\nWarnings", warnings), ("\nNotes", notes)):
        print_rows(heading, [(item["origin"], f"{item['rule']}: {item['message']}".lstrip(": ")) for item in found])
    print_rows("\nRights, and the layer that enforces each", [(r["right"], r["layer"], r["origin"]) for r in rights])
    for package in of_packages:
        heading = f"\nRights of the isolated {', '.join(package['modules'])}, under os-sandbox={package['provider']}"
        print_rows(heading, [(r["right"], r["layer"], r["origin"]) for r in package["rights"]])
    print_rows("\nAlways granted", [(why, access, " ".join(paths)) for (why, access), paths in always.items()])
    return 0


def _settings(policy: Policy) -> dict[str, object]:
    return {"provider": policy.provider, "python_layer": policy.python_layer, "locked": policy.locked}


def _described_rights(policy: Policy) -> list[dict[str, str]]:
    return [{"right": right, "layer": layer, **rule_fields(rule)} for right, layer, rule in _rights(policy)]


def _notes(policy: Policy, files: FileRules) -> Iterator[tuple[str, Rule | None]]:
    for path in policy.sources[1:]:
        if not os.path.exists(path):
            yield f"the include {path} is missing, and was skipped", None
    placed = {grant.rule: grant for grant in files.grants if grant.rule}
    for rule in policy.rules:
        grant = placed.get(rule)
        if rule.key == NO_EFFECT:
            yield "this key of pysandboxes has no effect here", rule
        elif rule.key == "secret" and not os.environ.get(rule.parsed[0], "").strip():
            yield f"{rule.parsed[0]} is not set here, and a run will not start without it", rule
        elif rule.key == "isolate" and any(each.key in _REACHING for each in package_policy(policy, rule).rules):
            yield "the program controls the package, and can use the package's rights through it", rule
        elif rule.key == "exec" and grant is None:
            yield "this host has no such program", rule
        elif grant and grant.kind == "missing":
            yield "does not exist yet" + ("; '*' is not a wildcard in a path" if "*" in grant.path else ""), rule
        elif grant and rule.key.startswith("expose-"):
            if grant.path != rule.value:
                yield f"leads through a link to {grant.path}", rule
            if denial := (files.deny_write if rule.key == "expose-rw" else files.deny_read)(grant.path):
                yield denial.reason, rule
            elif rule.key == "expose-ro" and files.exposed[grant.path].access == "write":
                yield "has no effect: expose-rw names the same path", rule
        elif rule.key == "env" and (denial := policy.deny_env(rule.value)):
            yield f"has no effect: removed by '{denial.rule}' ({denial.origin})", rule


def _rights(policy: Policy) -> Iterator[tuple[str, str, Rule | None]]:
    provider = capabilities_of(policy)
    python = "python" if policy.python_layer and provider.confines else "not enforced"
    kernel = "kernel" if provider.has_kernel else python
    launcher = "launcher" if provider.confines else "not enforced"
    limits = "kernel" if provider.has_kernel else launcher
    layers = {"env": launcher, "unenv": launcher, "python-import": python, "python-api": python, "isolate": "launcher"}
    layers |= dict.fromkeys(("http", "secret"), "gateway" if provider.has_kernel else "not enforced")
    for rule in policy.rules:
        if rule.key.startswith("eval-"):
            yield rule.text, "eval", rule
        elif rule.key in NUMBERS:
            yield rule.text, limits, rule
        elif rule.key not in _SETTINGS:
            yield _in_words(rule, policy), layers.get(rule.key, kernel), rule
    if policy.allows_system_programs:
        yield "start any of the system's programs", kernel, None


def _in_words(rule: Rule, policy: Policy) -> str:
    if rule.key == "net":
        net = NetRule(rule)
        verbs = " and ".join({"IN": "listen on", "OUT": "connect to"}[direction] for direction in net.directions)
        ports = f"{'/'.join(net.protocols)} port {format_ports(net.ports)}"
        return f"{'' if net.allows else 'never '}{verbs} {net.host}, {ports}"
    if rule.key == "http":
        return f"{'' if rule.parsed[0] == 'ALLOW' else 'never '}send {in_words(HttpRule(rule))}"
    if rule.key == "secret":
        return f"use {rule.parsed[0]} in requests to {rule.value.partition('|')[2]}, without reading it"
    if rule.key == "isolate":
        return f"import {', '.join(rule.parsed[0])}, isolated"
    if rule.key == "python-api":
        return rule.value.replace("ALLOW:", "call ").replace("DENY:", "never call ")
    if rule.key == "env":
        return f"{'forward' if rule.parsed == ((rule.value, None),) else 'set'} the variable {rule.value}"
    verb = {
        "expose-ro": "read",
        "expose-rw": "read and write",
        "ignore": "hide",
        "unenv": "remove the variable",
        "python-import": "import",
        "exec": "start",
    }[rule.key]
    is_path = rule.key != "ignore" and "/" in rule.value
    return f"{verb} {portable_path(rule.value, policy.directory, home()) if is_path else rule.value}"


def _always_granted(files: FileRules) -> dict[tuple[str, str], list[str]]:
    found: dict[tuple[str, str], list[str]] = {}
    for grant in files.grants:
        if grant.rule is None:
            found.setdefault((grant.purpose, grant.access), []).append(grant.path)
    return found | _OF_EACH_RUN

"""Show the rights gained and lost between two policies. The exit status is 1 if any is gained."""

import argparse

from pinfold._cli.output import argument_parser, carry_out, print_json, print_rows, rule_fields, warn
from pinfold._facts.file_grants import file_rules
from pinfold._policy import select_policy
from pinfold._policy.review.compare import Change
from pinfold._policy.review.compare_packages import all_gains


def main(arguments: list[str]) -> int:
    parser = argument_parser("diff", __doc__)
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    return carry_out(_diff, parser.parse_args(arguments))


def _diff(options: argparse.Namespace) -> int:
    old, new = select_policy(options.old, warn=lambda _: None), select_policy(options.new, warn=warn)
    changes = {"gained": list(all_gains(old, new, file_rules)), "lost": list(all_gains(new, old, file_rules))}
    if options.json:
        print_json({name: [_as_object(*each) for each in found] for name, found in changes.items()})
    elif any(changes.values()):
        print_rows("Gained", [_as_row("+", *each) for each in changes["gained"]])
        print_rows("Lost", [_as_row("-", *each) for each in changes["lost"]])
    else:
        print("The two policies give the same rights.")
    return 1 if changes["gained"] else 0


def _as_object(package: str, change: Change) -> dict[str, str]:
    kind, right, rule = change
    return {"kind": kind, "right": right, **rule_fields(rule)} | ({"package": package} if package else {})


def _as_row(sign: str, package: str, change: Change) -> tuple[str, str]:
    _, right, rule = change
    return f"{sign} {package and f'{package}: '}{right}", f"{rule.text} ({rule.origin})" if rule else ""

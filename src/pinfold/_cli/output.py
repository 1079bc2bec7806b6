"""What the review commands share: their options, and how they print."""

import argparse
import io
import json
import sys
from collections.abc import Callable, Sequence

from pinfold._errors import ConfigSyntaxError, printable
from pinfold._policy import Rule

BAD_POLICY = 125


def argument_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"pinfold {command}", description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def carry_out(command: Callable[[argparse.Namespace], int], options: argparse.Namespace) -> int:
    """With --json, a bad policy is answered in JSON too."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may have characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command(options)
    except ConfigSyntaxError as error:
        if not options.json:
            raise
        print_json({"errors": error.errors})
        return BAD_POLICY


def warn(message: str) -> None:
    print(f"pinfold: warning: {message}", file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_rows(heading: str, rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns that are never wrapped or cut, so that a path can be copied and searched for."""
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(cell) if len(cell) <= 60 else 0 for cell in column) for column in zip(*cells, strict=True)]
    print(heading)
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def rule_fields(rule: Rule | None) -> dict[str, str]:
    return {"rule": rule.text if rule else "", "origin": rule.origin if rule else ""}

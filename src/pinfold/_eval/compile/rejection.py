"""The error for refused source."""

from typing import NamedTuple

from pinfold._errors import Denial, EvalSyntaxRejected, printable
from pinfold._eval import reports

_MAX_SHOWN = 50
_EXCERPT = 100


class Violation(NamedTuple):
    line: int
    start: int  # In UTF-8 bytes, as in `ast`.
    end: int
    denial: Denial


def rejection(source: str, filename: str, violations: list[Violation]) -> EvalSyntaxRejected:
    """One error that shows each violation in its line, so that all can be repaired at once."""
    violations = sorted(set(violations), key=lambda each: (*each[:3], each.denial.target))
    lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    count = len(violations)
    report = [f"the source is refused, for {count} reason{'' if count == 1 else 's'}:"]
    for line, start, end, denial in violations[:_MAX_SHOWN]:
        reports.record(denial)
        encoded = lines[min(line, len(lines)) - 1].encode(errors="replace")
        before, marked, after = (
            printable(part.decode(errors="ignore").replace("\t", " "))
            for part in (encoded[:start], encoded[start:end], encoded[end:])
        )
        before, marked = before.lstrip()[-_EXCERPT:], marked[:_EXCERPT]
        first, _, remedy = str(denial).partition("\n")
        report += [f"line {line}: {first}", f"    {before}{marked}{after[:_EXCERPT]}"]
        report += [f"    {' ' * len(before)}{'^' * max(len(marked), 1)}", *([remedy] if remedy else [])]
    if count > _MAX_SHOWN:
        report.append(f"and {count - _MAX_SHOWN} more")
    error = EvalSyntaxRejected("\n".join(report), tuple(each.denial for each in violations))
    error.filename, error.lineno, error.offset = filename, violations[0].line, violations[0].start + 1
    return error

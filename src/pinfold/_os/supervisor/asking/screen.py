"""What a question looks like on the terminal. It does no I/O.

The program chose the names in the question, and has had the screen to itself. It may have left an escape sequence
unfinished, or chosen invisible colours or another character set. So a question starts by resetting what could hide it,
has colours of its own, and shows names with escapes. It ends by giving the program its colours and character set back.
"""

import unicodedata

from pinfold._denial import verb_of
from pinfold._facts.links import home
from pinfold._policy.review.risks import risk_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.supervisor.asking.asker import Question

RESET = (
    "\x18\x1b\\"  # End an unfinished sequence or string.
    "\x1b<\x1b%G"  # Understand ANSI sequences, and UTF-8. In an 8-bit mode, half of a letter may be a control code.
    "\x1b[4i\x1b[?2026l"  # Show output: do not pass it to a printer, or hold it back.
    "\x1b7\x1b[?69l\x1b[r\x1b8"  # Save the cursor, for `restoring` too. Then remove the margins, which moves it.
    "\x0f\x1b(B\x1b[0m"  # The usual characters, without attributes.
    "\x1b[4l\x1b[?7h\x1b[?25h"  # Overwrite, wrap long lines, show the cursor.
    "\r\n\x1b[J"  # A new line, with nothing below it.
)
USUAL_COLUMNS, _USUAL_ROWS = 80, 24
# Given as RGB, since the program may have redefined the palette and the default colours.
_COLOURS, _PLAIN = "\x1b[38;2;255;255;255m\x1b[48;2;0;48;112m", "\x1b[0m"
_BLANKS = "\u115f\u1160\u2800\u3164\uffa0"  # Printable for Python, and empty on the screen.


def wording(question: "Question", policy_file: str) -> list[str]:
    """The last line asks for the answer."""
    denial, name = question.denial, question.program
    is_simple = name.isascii() and len(name) <= 32 and name.translate(str.maketrans("._+-", "aaaa")).isalnum()
    verb = "start" if denial.action == "exec" else verb_of(denial.action)
    risk = risk_of(question.rule, question.policy, home())
    file = policy_file.removeprefix(question.policy.directory + "/")
    lines = [
        f"pinfold: {name if is_simple else 'a program'} wants to {verb} {denial.target!r}",
        f"pinfold: the rule for that is {denial.suggestion}",
        *([f"pinfold: RISKY: {risk}"] if risk else []),
        f"pinfold: allow it? y: this run, a: always (in {file}), n: no [y/a/n] ",
    ]
    return [shown(line) for line in lines]


def shown(text: str) -> str:
    """Escapes what a terminal would act on, reorder or draw over, and the blanks with which a line could be filled."""

    def is_plain(character: str, before: str) -> bool:
        is_blank = character in _BLANKS or character == before == " "
        is_mark = unicodedata.category(character) in ("Mn", "Me")
        is_right_to_left = unicodedata.bidirectional(character) in ("R", "AL", "AN")
        return character.isprintable() and not (is_blank or is_mark or is_right_to_left)

    return "".join(
        each if is_plain(each, before) else "\\x20" if each == " " else ascii(each)[1:-1]
        for each, before in zip(text, "." + text, strict=False)
    )


def coloured(text: str) -> str:
    return _COLOURS + text + _PLAIN


def fits(lines: list[str]) -> bool:
    """On a screen of the usual size, since the program can change the size that the terminal reports."""
    return _rows(lines, USUAL_COLUMNS) < _USUAL_ROWS


def restoring(lines: list[str], columns: int) -> str:
    """Follows `RESET` and these lines. The saved cursor brings its attributes back, and must then move below them."""
    return f"\x1b8\r\x1b[{_rows(lines, columns) + 1}B"


def _rows(lines: list[str], columns: int) -> int:
    widths = (len(line) + sum(unicodedata.east_asian_width(each) in "WF" for each in line) for line in lines)
    return sum(max(width - 1, 0) // columns + 1 for width in widths)

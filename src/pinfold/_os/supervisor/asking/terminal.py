"""Asks the person at the controlling terminal.

The program has had that terminal to itself. It may have changed its modes, left an escape sequence unfinished, chosen
invisible colours, or made the terminal send text as if it were typed. It also chose the names in the question. So:

- The sandbox is frozen, and we take the foreground, so no other process of the job starts a read.
- The terminal's modes are set in full, and are put back afterwards.
- Input is thrown away until none has come for a moment. Only a whole line that is exactly an answer counts.
- The question starts by resetting what could hide it, has colours of its own, and shows names with escapes.
"""

import _signal
import contextlib
import os
import select
import termios
import time
import unicodedata

from pinfold._denial import verb_of
from pinfold._errors import SandBoxError
from pinfold._facts.links import home
from pinfold._os.job import say
from pinfold._policy.review.risks import risk_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from pinfold._os.supervisor.asking.asker import Question

_SECONDS_OF_QUIET, _SECONDS_TO_GO_QUIET = 0.15, 3
_TRIES = 3
_CTRL_C = b"\x03"
_ANSWERS = {b"y": "y", b"yes": "y", b"a": "a", b"always": "a", b"n": "n", b"no": "n", b"": "n"}
_KEYS = {termios.VERASE: b"\x7f", termios.VKILL: b"\x15", termios.VEOF: b"\x04", termios.VEOL: _CTRL_C}
_IUTF8 = 0o40000
_RESET = (
    "\x18\x1b\\"  # End an unfinished sequence or string.
    "\x1b[4i\x1b[?2026l"  # Show output: do not pass it to a printer, or hold it back.
    "\x1b7\x1b[?69l\x1b[r\x1b8"  # No margins. Setting them moves the cursor.
    "\x0f\x1b(B\x1b[0m"  # The usual characters, without attributes.
    "\x1b[4l\x1b[?7h\x1b[?25h"  # Overwrite, wrap long lines, show the cursor.
    "\r\n\x1b[J"  # A new line, with nothing below it.
)
# Given as RGB, since the program may have redefined the palette and the default colours.
_COLOURS, _PLAIN = "\x1b[38;2;255;255;255m\x1b[48;2;0;48;112m", "\x1b[0m"
_BLANKS = "\u115f\u1160\u2800\u3164\uffa0"  # Printable for Python, and empty on the screen.


def shown(text: str) -> str:
    """Escapes what a terminal would act on or reorder, and the blanks with which a line could be filled."""

    def is_plain(character: str, before: str) -> bool:
        is_blank = character in _BLANKS or character == before == " "
        return (
            character.isprintable() and not is_blank and unicodedata.bidirectional(character) not in ("R", "AL", "AN")
        )

    return "".join(
        each if is_plain(each, before) else "\\x20" if each == " " else ascii(each)[1:-1]
        for each, before in zip(text, "." + text, strict=False)
    )


class TerminalVoice:
    def __init__(self, policy_file: str, orders: int, umask: int) -> None:
        """`orders` is readable when the launcher has got a signal or has died."""
        self._name = policy_file
        self._path = os.path.realpath(policy_file)
        self._orders = orders
        self._umask = umask
        self._job_group = os.getpgrp()

    def ask(self, question: "Question") -> bool | None:
        answer = ""
        try:
            with self._taken() as terminal:
                answer = self._converse(terminal, question)
                if answer == "a":
                    self._keep(terminal, question)
        except (OSError, termios.error) as error:
            raise SandBoxError(f"the terminal cannot be used ({error.args[-1]})") from None
        if answer == "interrupt":
            os.killpg(self._job_group, _signal.SIGINT)
        return {"y": True, "a": True, "n": False}.get(answer)

    def is_new_run(self) -> bool:
        return False

    def tell_of_flood(self, reason: str) -> None:
        say(f"{reason}, so the rest of this run is refused without asking")

    @contextlib.contextmanager
    def _taken(self) -> "Iterator[int]":
        """SIGTTOU is blocked, so we may do this from outside the foreground."""
        with contextlib.ExitStack() as undo:
            terminal = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
            undo.callback(os.close, terminal)
            if os.tcgetpgrp(terminal) != self._job_group:
                raise SandBoxError("the run is not in the terminal's foreground")
            modes = termios.tcgetattr(terminal)

            def give_back() -> None:
                if os.tcgetpgrp(terminal) == os.getpgrp():  # Otherwise a shell has taken it from a job that died.
                    termios.tcflush(terminal, termios.TCIFLUSH)
                    termios.tcsetattr(terminal, termios.TCSANOW, modes)
                    os.tcsetpgrp(terminal, self._job_group)

            os.tcsetpgrp(terminal, os.getpgrp())
            undo.callback(give_back)
            yield terminal

    def _converse(self, terminal: int, question: "Question") -> str:
        """One of the answers, "interrupt", or "" if there was none."""
        _set_modes(terminal, 0)
        termios.tcflow(terminal, termios.TCOOFF)  # TCOON undoes only this, which in turn replaces a Ctrl-S.
        termios.tcflow(terminal, termios.TCOON)
        give_up = time.monotonic() + _SECONDS_TO_GO_QUIET
        while self._wait(terminal, select.POLLIN, time.monotonic() + _SECONDS_OF_QUIET):
            if _CTRL_C in os.read(terminal, 4096):
                return "interrupt"
            if time.monotonic() > give_up:
                raise SandBoxError("input kept arriving at the terminal")
        _set_modes(terminal, termios.ICANON | termios.ECHO | termios.ECHOE | termios.ECHOK | termios.ECHOCTL)
        termios.tcflush(terminal, termios.TCIFLUSH)
        *lines, prompt = (f"{_COLOURS}{shown(line)}{_PLAIN}" for line in self._wording(question))
        text = _RESET + "\n".join([*lines, prompt])
        for _ in range(_TRIES):
            self._write(terminal, text + " ", question.deadline)
            line = os.read(terminal, 4096) if self._wait(terminal, select.POLLIN, question.deadline) else b""
            if not line.endswith(b"\n"):
                self._write(terminal, "\n" if line else "no answer, so no\n", time.monotonic() + 1)
                return "interrupt" if line.endswith(_CTRL_C) else ""
            if answer := _ANSWERS.get(line.strip().lower()):
                return answer
            termios.tcflush(terminal, termios.TCIFLUSH)
            text = prompt
        return ""

    def _wording(self, question: "Question") -> list[str]:
        denial, name = question.denial, question.program
        is_simple = name.isascii() and len(name) <= 32 and name.translate(str.maketrans("._+-", "aaaa")).isalnum()
        verb = "start" if denial.action == "exec" else verb_of(denial.action)
        risk = risk_of(question.rule, question.policy, home())
        file = self._name.removeprefix(question.policy.directory + "/")
        return [
            f"pinfold: {name if is_simple else 'a program'} wants to {verb} {denial.target!r}",
            f"pinfold: the rule for that is {denial.suggestion}",
            *([f"pinfold: RISKY: {risk}"] if risk else []),
            f"pinfold: allow it? y: for this run, a: always (add it to {file}), n: no [y/a/n]",
        ]

    def _keep(self, terminal: int, question: "Question") -> None:
        from pinfold._learn.policy_file import add_granted_rule

        programs_umask = os.umask(self._umask)
        try:
            add_granted_rule(self._name, self._path, question.rule, question.policy)
        except (OSError, SandBoxError) as error:
            reason = getattr(error, "strerror", None) or error
            text = f"pinfold: cannot add the rule to {self._name!r}: {reason}; it holds for this run"
            self._write(terminal, shown(text) + "\n", time.monotonic() + 1)
        finally:
            os.umask(programs_umask)

    def _write(self, terminal: int, text: str, deadline: float) -> None:
        data = text.encode()
        while data:
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(terminal, data) :]
            if data and not self._wait(terminal, select.POLLOUT, deadline):
                raise SandBoxError("the terminal takes no output")

    def _wait(self, terminal: int, event: int, deadline: float) -> bool:
        poll = select.poll()
        poll.register(terminal, event)
        poll.register(self._orders, select.POLLIN)
        return list(dict(poll.poll(max(deadline - time.monotonic(), 0) * 1000))) == [terminal]


def _set_modes(terminal: int, local_modes: int) -> None:
    """Nothing is kept but the line's own settings. Ctrl-C ends a line, so that we see it and pass it on."""
    _, _, control, _, *speeds, keys = termios.tcgetattr(terminal)
    keys = [_KEYS.get(index, b"\0") for index in range(len(keys))]
    keys[termios.VMIN] = b"\1"
    modes = [termios.ICRNL | _IUTF8, termios.OPOST | termios.ONLCR, control | termios.CREAD, local_modes]
    termios.tcsetattr(terminal, termios.TCSANOW, [*modes, *speeds, keys])

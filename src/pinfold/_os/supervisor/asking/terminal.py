"""Asks the person at the controlling terminal.

The sandbox is frozen, `foreground` keeps everyone else off the terminal, and `screen` makes the question readable.
What is left for this module is to take only an answer that was meant for this question. The program may have printed a
question of its own just before, or made the terminal send text as if it were typed. So input is thrown away until the
question has stood for a moment with none arriving, and only a whole line that is exactly an answer counts.
"""

import _signal
import contextlib
import os
import termios
import time

from pinfold._errors import SandBoxError
from pinfold._os.job import say
from pinfold._os.supervisor.asking import screen
from pinfold._os.supervisor.asking.foreground import Ended, Foreground, Lost

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.asking.asker import Question

_SECONDS_TO_DRAIN = 0.05  # For the rest of a pipeline to print what the program has already written.
_SECONDS_OF_QUIET, _SECONDS_TO_GO_QUIET = 0.25, 3
_TRIES = 3
_ANSWERS = {"y": "y", "yes": "y", "a": "a", "always": "a", "n": "n", "no": "n"}
_MAX_TYPED = 8  # Longer than any answer.
_SIGNAL_KEYS = {"\x03": _signal.SIGINT, "\x1c": _signal.SIGQUIT, "\x1a": _signal.SIGTSTP}
_ENTER, _ERASE, _CTRL_D, _CTRL_U = "\r\n", "\x7f\b", "\x04", "\x15"


class _SignalKey(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class TerminalVoice:
    def __init__(self, policy_file: str, orders: int, umask: int, carries_output: "Callable[[], bool]") -> None:
        """`orders` is readable when the launcher has got a signal or has died.

        `carries_output` says whether the supervisor's own threads have more of the program's output to show.
        """
        self._carries_output = carries_output
        self._name = policy_file
        self._path = os.path.realpath(policy_file)
        self._orders = orders
        self._umask = umask
        self._job_group = os.getpgrp()
        self._launcher = os.getppid()

    def ask(self, question: "Question") -> bool | None:
        lines = screen.wording(question, self._name)
        if not screen.fits(lines):
            raise SandBoxError("it is too long to show")
        try:
            terminal = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
            try:
                foreground = Foreground(terminal, self._orders, self._job_group, self._launcher)
                with foreground.turn(question.deadline):
                    answer = self._ask_in_front(foreground, question, lines)
            finally:
                os.close(terminal)
        except Ended:
            return None
        except (OSError, termios.error) as error:
            raise SandBoxError(f"the terminal cannot be used ({error.args[-1]})") from None
        return {"y": True, "a": True, "n": False}.get(answer)

    def is_new_run(self) -> bool:
        return False

    def tell_of_flood(self, reason: str) -> None:
        say(f"{reason}, so the rest of this run is refused without asking")

    def _ask_in_front(self, foreground: Foreground, question: "Question", lines: list[str]) -> str:
        """Asks anew each time that the job comes back to the foreground."""
        deadline = question.deadline
        while True:
            try:
                with foreground.taken(), contextlib.closing(_Dialogue(foreground, deadline)) as dialogue:
                    dialogue.await_output(self._carries_output)
                    answer = dialogue.ask(lines)
                    if answer == "a" and (failure := self._keep(question)):
                        dialogue.tell(f"cannot add the rule to {self._name!r}: {failure}; it holds for this run")
                    return answer
            except Lost:
                foreground.await_job(deadline)
            except _SignalKey as key:
                if key.number != _signal.SIGTSTP:
                    foreground.signal_job(key.number)
                    return ""
                stopped_at = time.monotonic()
                foreground.suspend_job()
                deadline += time.monotonic() - stopped_at

    def _keep(self, question: "Question") -> str:
        """Returns why the rule could not be added to the policy file, or ""."""
        from pinfold._learn.policy_file import add_granted_rule

        programs_umask = os.umask(self._umask)
        try:
            add_granted_rule(self._name, self._path, question.rule, question.policy)
        except (OSError, SandBoxError) as error:
            return str(getattr(error, "strerror", None) or error)
        finally:
            os.umask(programs_umask)
        return ""


class _Dialogue:
    """One showing of a question. We echo the keys ourselves, so that nothing that arrives can move the cursor."""

    def __init__(self, foreground: Foreground, deadline: float) -> None:
        self._foreground = foreground
        self._deadline = deadline
        self._lines: list[str] = []  # What is on the screen. The cursor is at the end of the last.

    def await_output(self, is_due: "Callable[[], bool]") -> None:
        """What the program wrote before it was frozen must not appear after the question, and over it."""
        give_up = time.monotonic() + _SECONDS_TO_GO_QUIET
        self._discard_input(_SECONDS_TO_DRAIN)
        while is_due():
            if time.monotonic() > give_up:
                raise SandBoxError("the terminal takes no output")
            self._discard_input(_SECONDS_TO_DRAIN)
        self._foreground.stop_other_writers()

    def ask(self, lines: list[str]) -> str:
        """One of the answers, or "" if there was none."""
        *statements, prompt = lines
        for line in statements:
            self._begin_line(line)
        for _ in range(_TRIES):
            self._discard_input(_SECONDS_OF_QUIET)
            self._begin_line(prompt)
            typed = self._read_line()
            if typed is None:
                break
            if answer := _ANSWERS.get(typed.lower()):
                return answer
        self.tell("no answer, so no")
        return ""

    def tell(self, text: str) -> None:
        self._begin_line(screen.shown(f"pinfold: {text}"))

    def close(self) -> None:
        if self._lines:
            self._write("\n" + screen.restoring(self._lines, self._foreground.columns or screen.USUAL_COLUMNS))

    def _discard_input(self, seconds_of_quiet: float) -> None:
        give_up = time.monotonic() + _SECONDS_TO_GO_QUIET
        while self._read_keys(time.monotonic() + seconds_of_quiet):
            if time.monotonic() > give_up:
                raise SandBoxError("input kept arriving at the terminal")

    def _read_line(self) -> str | None:
        """None after Ctrl-D, or when the time is up."""
        prompt, typed = self._lines[-1], ""
        while keys := self._read_keys(self._deadline):
            for key in keys:
                if key in _ENTER:
                    return typed
                if key == _CTRL_D or time.monotonic() > self._deadline:
                    return None
                if key in _ERASE or key == _CTRL_U:
                    kept = typed[:-1] if key in _ERASE else ""
                    self._write("\b \b" * (len(typed) - len(kept)))
                    typed = kept
                elif len(typed) < _MAX_TYPED:
                    typed += key if " " <= key <= "~" else "?"
                    self._write(screen.coloured(typed[-1]))
                self._lines[-1] = prompt + typed
        return None

    def _read_keys(self, deadline: float) -> str:
        keys = self._foreground.read(deadline).decode("latin-1")
        for key, number in _SIGNAL_KEYS.items():
            if key in keys and (number != _signal.SIGTSTP or self._foreground.has_shell):
                raise _SignalKey(number)
        return keys

    def _begin_line(self, line: str) -> None:
        start = "\n" if self._lines else screen.RESET
        self._lines.append(line)
        self._write(start + screen.coloured(line))

    def _write(self, text: str) -> None:
        self._foreground.write(text, max(self._deadline, time.monotonic() + 1))

"""A command on a pseudo-terminal, and the person who answers the questions of `--ask` there."""

import re

import pexpect

from support.project import TIMEOUT

PROMPT = "[y/a/n] \x1b[0m"
_RULE = re.compile(r"the rule for that is (.*?)\x1b")


class Session:
    """`text` is all that has been read from the terminal."""

    def __init__(self, project, command):
        command = [str(word) for word in command]
        self.child = pexpect.spawn(
            command[0], command[1:], cwd=project.folder, env=project.environment, timeout=TIMEOUT, encoding="utf-8"
        )
        self.child.delaybeforesend = None
        self.child.ptyproc.delayafterclose = 0
        self.text = ""

    def type(self, keys):
        self.child.send(keys)

    def expect(self, *texts):
        """Waits for one of the texts, and returns what came before it."""
        found = self.child.expect_exact([*texts, pexpect.EOF, pexpect.TIMEOUT])
        self.text += self.child.before
        assert found < len(texts), f"{texts} did not appear in:\n{self.text!r}"
        self.text += self.child.after
        return self.child.before

    def question(self):
        """Waits until an answer is wanted, and returns the rule that is offered."""
        self.expect(PROMPT)
        return self.asked[-1]

    def answer(self, key):
        rule = self.question()
        self.type(key + "\r")
        return rule

    def finish(self, answer=None):
        """Gives this answer to each further question, and returns the exit status. Without one, none may come."""
        while (found := self.child.expect_exact([PROMPT, pexpect.EOF, pexpect.TIMEOUT])) == 0:
            self.text += self.child.before + PROMPT
            assert answer, f"one question too many:\n{self.text!r}"
            self.type(answer + "\r")
        self.text += self.child.before
        assert found == 1, f"still running:\n{self.text!r}"
        self.child.wait()
        return -self.child.signalstatus if self.child.signalstatus else self.child.exitstatus

    @property
    def asked(self):
        return _RULE.findall(self.text)

    @property
    def printed(self):
        """The lines that are not part of a question."""
        return re.sub(r"(?s)\x18\x1b\\.*?\x1b8\r\x1b\[\d+B", "", self.text).replace("\r", "").splitlines()

    def close(self):
        self.child.close(force=True)

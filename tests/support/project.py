"""Run the real `pinfold` command in a scratch folder."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

PINFOLD = str(Path(sys.executable).with_name("pinfold"))
PYTHON_SB = str(Path(sys.executable).with_name("python-sb"))
# How many times slower than real hardware this machine is, if it is emulated.
SLOWDOWN = int(os.environ.get("TEST_SLOWDOWN", "1"))
TIMEOUT = 60 * SLOWDOWN


class Result(subprocess.CompletedProcess):
    """A finished command, which shows its whole output when an assertion about it fails."""

    def __repr__(self):
        return f"exit status {self.returncode}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"

    @property
    def output(self):
        """The standard output, stripped, of a command that has to have succeeded."""
        assert self.returncode == 0, repr(self)
        return self.stdout.strip()


class Project:
    """A working directory, with a home and a temporary directory of its own beside it."""

    def __init__(self, root):
        self.root = Path(root).resolve()
        self.folder = self.root / "project"
        self.home = self.root / "home"
        self.temp = self.root / "temp"
        for folder in (self.folder, self.home, self.temp):
            folder.mkdir(parents=True)
        self.command = [PINFOLD]
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(self.temp),
            "LANG": "C.UTF-8",
        }
        self._started = []

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text=""):
        """Write a file, dedented, making its folders. `../name` lies outside the working directory."""
        path = Path(os.path.normpath(self.folder / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def prepare(self, code, policy="", *, provider=None):
        """Write `code` to main.py and `policy` to .py-sandboxes; None leaves the policy file alone."""
        self.write("main.py", code)
        if policy is not None:
            self.write(".py-sandboxes", textwrap.dedent(policy) + (f"\nos-sandbox={provider}\n" if provider else "\n"))

    def run(self, code, policy="", *, provider=None, options=(), args=(), **keywords):
        """`pinfold run OPTIONS main.py ARGS`, with `code` as main.py and `policy` as .py-sandboxes."""
        self.prepare(code, policy, provider=provider)
        return self.pinfold("run", *options, "main.py", *args, **keywords)

    def pinfold(self, *arguments, **keywords):
        return self.execute([*self.command, *arguments], **keywords)

    def python(self, *arguments, **keywords):
        """Plain Python in the same folder and environment."""
        return self.execute([sys.executable, *arguments], **keywords)

    def execute(self, command, *, input="", timeout=TIMEOUT, **keywords):
        return self.finish(self.start(command, **keywords), input=input, timeout=timeout)

    def start(self, command, *, env=None, **keywords):
        """Start a command in a session of its own, with text pipes. `env` adds to the environment."""
        pipe = subprocess.PIPE
        defaults = {"stdin": pipe, "stdout": pipe, "stderr": pipe, "cwd": self.folder, "start_new_session": True}
        process = subprocess.Popen(
            [str(part) for part in command],
            env={**self.environment, **(env or {})},
            text=True,
            errors="backslashreplace",
            **{**defaults, **keywords},
        )
        self._started.append(process)
        return process

    def finish(self, process, *, input="", timeout=TIMEOUT):
        """Wait for a started command and for the end of its output."""
        try:
            stdout, stderr = process.communicate(input if process.stdin else None, timeout)
        except subprocess.TimeoutExpired as late:
            _kill_group(process)
            raise AssertionError(f"still running after {timeout} s\n{late.stdout}\n{late.stderr}") from None
        return Result(process.args, process.returncode, stdout, stderr)

    def close(self):
        for process in self._started:
            _kill_group(process)
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                stream.close()
        self._started.clear()


def _kill_group(process):
    # Until the leader is reaped, its number cannot pass to somebody else's group.
    if process.returncode is None:
        try:
            os.killpg(process.pid, signal.SIGKILL)
        except ProcessLookupError:
            process.kill()
        process.wait()


def eventually(condition, timeout=20):
    """Poll until `condition()` is true, and return its last value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value

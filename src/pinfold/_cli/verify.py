"""`pinfold learn --verify`: learn, run the program once more under the new policy, and report what differs.

Each run is an ordinary one, in a fork of this process. Its output passes through pipes so that it can be compared, and
what the first run is given on a piped standard input is kept for the second. Nothing is put back between the runs:
the second finds the files that the first has left.
"""

import hashlib
import json
import os
import select
import signal
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest

from pinfold._errors import Denial, SandBoxError, printable
from pinfold._os.job import CANNOT_START, Job, say
from pinfold._os.launcher.main import run as launch
from pinfold._policy import Policy, select_policy

DIFFERENT = 1
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CHUNK = 65536
_MAX_LISTED = 5
_MAX_LINE = 200
_MAX_FILES = 10_000
_MAX_HASHED = 64 * 1024 * 1024  # Of each file. The rest counts by its length.

Fingerprint = tuple[int, bytes]


def learn_and_replay(make_job: Callable[[], Job], rules: Sequence[str]) -> int:
    """`rules` are those of the command line, which hold for both runs."""
    job = make_job()
    if not job.learn_file:
        raise SandBoxError("--verify checks a policy that was just learned; use it with `pinfold learn` or --learn")
    while (placeholder := os.open(os.devnull, os.O_RDWR)) <= 2:  # Our pipes must not take a closed stream's number.
        os.set_inheritable(placeholder, True)
    os.close(placeholder)
    with tempfile.TemporaryDirectory(prefix="pinfold-verify-") as scratch:
        start = _position_of_input()
        first = _Run(job, f"{scratch}/first", _input_if_stream(), is_shown=True)
        if first.was_interrupted or first.status < 0 or first.status == CANNOT_START:
            say("not verified, because the learning run did not finish")
            return first.exit_status
        job.policy = select_policy(job.learn_file, rules)
        job.learn_file, job.audit_log = None, f"{scratch}/denials"
        files_before = dict(_written_files(job.policy))
        say("verifying: running it again, under the new policy")
        if start is not None:
            os.lseek(0, start, os.SEEK_SET)
        kept_input = None if _input_if_stream() is None else os.open(first.records[0], os.O_RDONLY)
        second = _Run(job, f"{scratch}/second", kept_input, is_shown=os.isatty(0))  # It may prompt.
        if second.was_interrupted:
            say("not verified, because the second run was interrupted")
            return second.exit_status
        refusals = _first_few(list(_refusals(job.audit_log)))
        differences = [*_differences(first, second), *_first_few(list(_changed_files(files_before, job.policy)))]
    if not (refusals or differences):
        say("verified: the same exit status, output and files, and nothing was refused")
        return first.exit_status
    say("\n  ".join(["the second run differs:", *differences, *refusals]))
    if not refusals:
        say("nothing was refused, so the cause may be the clock, chance, or the files that the first run left")
    return DIFFERENT


class _Run:
    """One run, from its start to its end. `records` names a file for each standard stream, with all that it carried."""

    def __init__(self, job: Job, name: str, source: int | None, *, is_shown: bool) -> None:
        """The program gets what can be read from `source`, or without one our own standard input."""
        self.records = [f"{name}.{stream}" for stream in range(3)]
        self.was_interrupted = False
        pipes = {stream: os.pipe() for stream in range(3) if stream or source is not None}
        theirs = {stream: ends[stream > 0] for stream, ends in pipes.items()}
        ours = {stream: ends[stream == 0] for stream, ends in pipes.items()}
        self._launcher = os.fork()
        if self._launcher == 0:
            for stream in pipes:
                os.dup2(theirs[stream], stream)
                os.close(theirs[stream])
                os.close(ours[stream])
            launch(lambda: job)
        for end in theirs.values():
            os.close(end)
        handlers = {number: signal.signal(number, self._pass_on) for number in _PASSED_ON}
        self._relay(source, ours, is_shown)
        self.status = os.waitstatus_to_exitcode(os.waitpid(self._launcher, 0)[1])
        self.exit_status = self.status if self.status >= 0 else 128 - self.status
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def _pass_on(self, number: int, frame: object) -> None:
        self.was_interrupted = True
        # A terminal signals its whole foreground group, and the program must not get the signal twice.
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            with suppress(ProcessLookupError):
                os.kill(self._launcher, number)

    def _relay(self, source: int | None, ends: dict[int, int], is_shown: bool) -> None:
        records = [open(path, "wb") for path in self.records]
        outputs = {ends[stream]: stream for stream in (1, 2)}
        sink, unsent = ends.get(0), b""
        while outputs:
            to_read = [source] if source is not None and sink is not None and not unsent else []
            readable, writable, _ = select.select([*outputs, *to_read], [sink] if sink and unsent else [], [])
            has_input_ended = False
            for end in readable:
                data = os.read(end, _CHUNK)
                records[outputs.get(end, 0)].write(data)
                if end == source:
                    unsent, has_input_ended = data, not data
                elif not (data and (not is_shown or _write_all(outputs[end], data))):
                    del outputs[end]
                    os.close(end)
            try:
                unsent = unsent[os.write(writable[0], unsent[: select.PIPE_BUF]) :] if writable else unsent
            except BrokenPipeError:
                has_input_ended = True
            if sink is not None and (has_input_ended or not outputs):
                os.close(sink)
                sink = None
        for record in records:
            record.close()


def _write_all(descriptor: int, data: bytes) -> bool:
    """False if nobody reads any more. The program is then to find its own stream closed, as it would without us."""
    try:
        while data:
            select.select([], [descriptor], [])
            data = data[os.write(descriptor, data) :]
    except OSError:
        return False
    return True


def _is_in_foreground() -> bool:
    for stream in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False


def _position_of_input() -> int | None:
    return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(0).st_mode) else None


def _input_if_stream() -> int | None:
    """A pipe or a socket can be read only once. A file is rewound instead, and a terminal is shared."""
    return 0 if stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK) else None


def _differences(first: _Run, second: _Run) -> Iterator[str]:
    if first.status != second.status:
        yield f"exit status: {first.exit_status} while learning, {second.exit_status} now"
    for stream, name in ((1, "standard output"), (2, "standard error")):
        pairs = zip_longest(*(_program_lines(run.records[stream], stream) for run in (first, second)))
        for number, (before, after) in enumerate(pairs, 1):
            if before != after:
                yield f"{name}, line {number}: {_quoted(before, after)} while learning, {_quoted(after, before)} now"
                break


def _program_lines(path: str, stream: int) -> Iterator[bytes]:
    """Without Pinfold's own messages on the standard error, whose later lines are indented."""
    is_ours = False
    with open(path, "rb") as file:
        while line := file.readline(16 * _CHUNK):
            before, mark, _ = line.partition(b"pinfold: ") if stream == 2 else (line, b"", b"")
            is_ours = bool(mark) or (is_ours and line.startswith(b"  "))
            if not is_ours or (mark and before):  # The program's last line may lack its end.
                yield before


def _quoted(line: bytes | None, other: bytes | None) -> str:
    """The part of a line around the place where it departs from the other."""
    if line is None:
        return "nothing"
    departure = next((at for at, (ours, theirs) in enumerate(zip_longest(line, other or b"")) if ours != theirs), 0)
    start = max(0, departure - _MAX_LINE // 2)
    text = line[start : start + _MAX_LINE].removesuffix(b"\n").decode(errors="backslashreplace")
    return f"'{'...' * (start > 0)}{printable(text)}{'...' * (len(line) > start + _MAX_LINE)}'"


def _refusals(log: str) -> Iterator[str]:
    if not os.path.exists(log):  # The second run did not start.
        return
    with open(log) as file:
        records = [record for record in map(json.loads, file) if "target" in record]
    for denial in dict.fromkeys(Denial(r["action"], r["target"], r["reason"], r["suggestion"]) for r in records):
        yield str(denial).replace("\n", "\n  ")


def _written_files(policy: Policy) -> Iterator[tuple[str, Fingerprint]]:
    def paths() -> Iterator[str]:
        for rule in policy.rules_for("expose-rw"):
            yield rule.value
            for directory, subdirectories, names in os.walk(rule.value):
                subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
                yield from (f"{directory}/{name}" for name in sorted(names))

    for path in islice(paths(), _MAX_FILES):
        if found := _fingerprint(path):
            yield path, found


def _fingerprint(path: str, length: int = sys.maxsize) -> Fingerprint | None:
    """Of the first `length` bytes of a regular file."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with open(path, "rb") as file:
            length = min(length, os.fstat(file.fileno()).st_size)
            return length, hashlib.sha256(file.read(min(length, _MAX_HASHED))).digest()
    except OSError:
        return None


def _changed_files(before: dict[str, Fingerprint], policy: Policy) -> Iterator[str]:
    """A file that has only grown, as a log does, is no difference. Nor is a new one, which may have a dated name."""
    for path, (length, digest) in before.items():
        now = _fingerprint(path, length)
        if now != (length, digest):
            shown = printable(path.removeprefix(policy.directory + "/"))
            yield f"file '{shown}': {'it has other content' if now else 'it is gone'} now"


def _first_few(lines: list[str]) -> list[str]:
    rest = len(lines) - _MAX_LISTED
    return lines[:_MAX_LISTED] + [f"and {rest} more like that"] * (rest > 0)

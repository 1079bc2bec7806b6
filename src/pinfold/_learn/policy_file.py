"""Adds lines to the end of a policy file, in its own encoding and line endings, and all at once."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator

from pinfold._errors import ConfigSyntaxError, SandBoxError
from pinfold._facts.policy_files import BUILT_IN, parser_in
from pinfold._learn.render import sections
from pinfold._policy import Policy, Rule
from pinfold._policy.language.parser import MAX_SIZE, encoding_of

_TRIES_FOR_THE_LOCK, _PAUSE = 100, 0.02


class PolicyFile:
    """What the file held when it was opened. `exists` is false for one that is yet to be made."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._status: os.stat_result | None
        try:
            with open(path, "rb") as file:
                self._content, self._status = file.read(), os.fstat(file.fileno())
        except FileNotFoundError:
            self._content, self._status = b"", None
        self.exists = self._status is not None

    @property
    def text(self) -> str:
        return self._content.decode(encoding_of(self._content))

    def append(self, lines: list[str]) -> None:
        text = self.text
        newline = "\r\n" if "\r\n" in text else "\n"
        unfinished = newline if text and not text.endswith(("\n", "\r")) else ""
        self._replace(self._content + (unfinished + newline.join([*lines, ""])).encode(encoding_of(self._content)))

    def _replace(self, content: bytes) -> None:
        if len(content) > MAX_SIZE:
            raise ConfigSyntaxError("it would be larger than 1 MB")
        status = self._status
        draft = os.path.join(os.path.dirname(self._path), f".pinfold-draft-{os.urandom(8).hex()}")
        file = open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if status else 0o666), "wb")
        try:
            with file:
                file.write(content)
                file.flush()
                if status:
                    os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
                    if os.geteuid() == 0:
                        _keep_owner(file.fileno(), status)
                os.fsync(file.fileno())
            os.replace(draft, self._path)
        except BaseException:
            os.unlink(draft)
            raise


@contextlib.contextmanager
def editing(path: str, *, patiently: bool = True) -> Iterator[PolicyFile]:
    """Other runs may add to the file too. It is replaced, so the lock is on its directory, which stays."""
    directory = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        if patiently:
            fcntl.flock(directory, fcntl.LOCK_EX)
        else:
            _lock_soon(directory)
        yield PolicyFile(path)
    finally:
        os.close(directory)


def _lock_soon(directory: int) -> None:
    """A frozen program may hold the lock, and would never let go."""
    for _ in range(_TRIES_FOR_THE_LOCK):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_PAUSE)
    raise SandBoxError("another process has locked its directory")


def current_policy(name: str, directory: str) -> Policy:
    """The file alone, as it is now. Raises ConfigSyntaxError if it is invalid or locked."""
    parser = parser_in(directory)
    parser.add_file(name, missing_ok=True)
    policy = Policy.from_data(parser.finish())
    policy.for_learning()
    return policy


def add_granted_rule(name: str, path: str, rule: Rule, policy: Policy) -> None:
    """For the answer "always". `path` is where `name` led at the start of the run, and `policy` has the rule."""
    with editing(path, patiently=False) as file:
        if any(each.meaning == rule.meaning for each in current_policy(name, policy.directory).rules):
            return
        if file.exists and not os.access(path, os.W_OK):
            raise SandBoxError("it is not writable")
        lines = sections([(rule, "granted at the prompt")], policy, file.text)
        if not file.exists:  # The new file takes the place of the built-in policy.
            lines[:0] = ["# What the built-in policy allows.", *BUILT_IN.splitlines()]
        elif not file.text.strip() or _ends_with_rule_like(file.text, rule):
            lines = lines[1:]
        file.append(lines)


def _ends_with_rule_like(text: str, rule: Rule) -> bool:
    return text.splitlines()[-1].startswith("expose-" if rule.key.startswith("expose-") else rule.key + "=")


def _keep_owner(descriptor: int, status: os.stat_result) -> None:
    try:
        os.fchown(descriptor, status.st_uid, status.st_gid)
    except OSError:  # Root without capabilities.
        pass

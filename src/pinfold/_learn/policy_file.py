"""Adds lines to a policy file, in its own encoding and line endings, and all at once."""

import contextlib
import fcntl
import io
import os
import stat
import time
from collections.abc import Iterator

from pinfold._errors import ConfigSyntaxError, SandBoxError
from pinfold._facts.links import resolve
from pinfold._facts.policy_files import BUILT_IN, parser_in
from pinfold._learn.path_fields import from_any_directory
from pinfold._learn.render import sections
from pinfold._policy import Policy, Rule
from pinfold._policy.language.parser import MAX_SIZE, encoding_of

_TRIES_FOR_THE_LOCK, _PAUSE = 100, 0.02
_GRANTED = "granted at the prompt"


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

    @property
    def lines(self) -> list[str]:
        """As the parser counts them, each with its ending."""
        return io.StringIO(self.text, newline="").readlines()

    def append(self, lines: list[str]) -> None:
        self.write([*self.lines, *lines])

    def write(self, lines: list[str]) -> None:
        """A line that has no ending gets the file's own."""
        newline = next((each for each in ("\r\n", "\n", "\r") if each in self.text), "\n")
        text = "".join(line if line.endswith(("\n", "\r")) else line + newline for line in lines)
        self._replace(text.encode(encoding_of(self._content)))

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
    if any(os.path.exists(each) and not os.path.isfile(each) for each in (name, path)):
        raise SandBoxError("it is not a regular file")
    with editing(path, patiently=False) as file:
        if any(each.meaning == rule.meaning for each in current_policy(name, policy.directory).rules):
            return
        if file.exists and not os.access(path, os.W_OK):
            raise SandBoxError("it is not writable")
        # A new file takes the place of the built-in policy.
        lines = file.lines if file.exists else ["# What the built-in policy allows.", *BUILT_IN.splitlines()]
        rule = _as_learned(rule, name, policy.directory)
        _, heading, row = sections([(rule, _GRANTED)], policy, "")
        lines = _with_row(lines, heading, row)
        if rule.key == "expose-rw":  # An earlier answer's rule for reading the same path is of no use now.
            earlier = f"expose-ro={rule.text.partition('=')[2]}    # {_GRANTED}"
            lines = [line for line in lines if not line.startswith(earlier)]
        file.write(lines)


def _as_learned(rule: Rule, policy_file: str, directory: str) -> Rule:
    """A policy that is kept elsewhere may be used from any directory, and `./` would then grant another path."""
    is_path = rule.key in ("expose-ro", "expose-rw", "exec") and rule.value.startswith("/")
    if not is_path or resolve(os.path.dirname(policy_file)) == directory:
        return rule
    return Rule((*rule[:2], f"{rule.key}={from_any_directory(rule.value, directory, policy_file)}", *rule[3:]))


def _with_row(lines: list[str], heading: str, row: str) -> list[str]:
    """The row goes at the end of its section, or into a new one."""
    texts = [line.lstrip("\ufeff").strip() for line in lines]
    if heading not in texts:
        return [*lines, *([""] if texts and texts[-1] else []), heading, row]
    end = [*texts, ""].index("", texts.index(heading))
    return [*lines[:end], row, *lines[end:]]


def _keep_owner(descriptor: int, status: os.stat_result) -> None:
    try:
        os.fchown(descriptor, status.st_uid, status.st_gid)
    except OSError:  # Root without capabilities.
        pass

"""What a confined process knows about its sandbox. The supervisor writes it into the run directory.

    session      the rules and the provider; written again when a yes to a question adds a rule
    listeners    the sandbox's own servers
    asked        the seconds spent on questions
    reports      a pipe to the supervisor (see `_events`)
    tmp, shm     the program's temporary directory, and what it sees as /dev/shm

Only the last three are writable from inside. Some features put further files there, which are read-only.
"""

import marshal
import os
from _io import open  # The program may replace the builtin, which is also gone when the last `__del__` methods run.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._events import Event
    from pinfold._policy import Policy, Rule
    from pinfold._policy.capabilities import Capabilities
    from pinfold._policy.decisions import Rules
    from pinfold._policy.decisions.files import FileRules

VARIABLE = "PINFOLD_SESSION"
LENT_PACKAGES = "/site-packages"  # In the run directory: what `isolate=` needs and another interpreter may lack.

# Taken before the guards wrap anything.
_open, _write, _close = os.open, os.write, os.close
_current: "Session | None" = None


class Session:
    asks = False  # A refusal may become a question, and a yes replaces the rules.

    def __init__(self, directory: str, rules: "Rules", provider: "Capabilities", watched: bool) -> None:
        from pinfold._policy.decisions.files import Purpose

        self.directory = directory
        self.temp = directory + "/tmp"
        self.rules = rules
        self.policy = rules.policy
        self.files = rules.files
        self.shown = tuple(rules.shown)
        self.scripts = rules.files.granted_as(Purpose.PROGRAM)
        self.packages = [*rules.files.granted_as(Purpose.INSTALLED_PACKAGES), directory + LENT_PACKAGES]
        self.provider = provider  # The one that was really started.
        self.kernel = provider.has_kernel
        self.watched = watched  # An audit log or a learner listens.

    def report(self, event: "Event") -> None:
        from pinfold._events import encode

        try:
            pipe = _open(self.directory + "/reports", os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.set_blocking(pipe, True)
                _write(pipe, encode(event))
            finally:
                _close(pipe)
        except OSError:
            pass  # Out of descriptors, or the run is ending. The program's own outcome must not change.

    def own_listeners(self) -> set[tuple[str, str, int]]:
        try:
            return set(read_data(self.directory + "/listeners"))
        except OSError:
            return set()

    def seconds_asking(self) -> float:
        """How long the sandbox has stood still for questions."""
        try:
            return float(read_data(self.directory + "/asked")) if self.asks else 0.0
        except OSError:
            return 0.0

    def catch_up(self) -> bool:
        """Takes over the rules that have been granted since. Returns whether there were any."""
        from pinfold._policy.decisions import Rules

        packed = read_data(self.directory + "/session")[0]
        if len(packed[0][0]) <= len(self.rules.policy.rules):
            return False
        policy, files = unpack(packed)
        self.policy, self.files, self.rules = policy, files, Rules(policy, files, self.shown)
        return True

    def save(self) -> None:
        policy = self.policy
        if policy.rules_for("isolate"):
            from pinfold._policy.isolation import as_known_inside

            policy = as_known_inside(policy)
        facts = self.shown, self.scripts, self.packages, self.provider.name, self.watched, self.asks
        _replace(self.directory + "/session", (pack(policy, self.files), *facts))


class _JoinedSession(Session):
    """It unpacks `rules` and `files` at their first use: a program that opens no file need not load their code."""

    def __init__(self, directory: str) -> None:
        from pinfold._policy import Policy
        from pinfold._policy.capabilities import CAPABILITIES

        rules, self.shown, self.scripts, self.packages, provider, self.watched, self.asks = read_data(
            directory + "/session"
        )
        policy, self._packed_files = rules
        self.directory = directory
        self.temp = directory + "/tmp"
        self.policy = Policy.from_data(policy)
        self.provider = CAPABILITIES[provider]
        self.kernel = self.provider.has_kernel

    def __getattr__(self, name: str) -> "Any":
        if name not in ("rules", "files"):
            raise AttributeError(f"a session has no attribute {name!r}")
        from pinfold._policy.decisions import Rules
        from pinfold._policy.decisions.files import FileRules

        self.files = FileRules.from_data(self._packed_files, _file_rules(self.policy))
        self.rules = Rules(self.policy, self.files, self.shown)
        return getattr(self, name)


def save_listeners(directory: str, listeners: set[tuple[str, str, int]]) -> None:
    _replace(directory + "/listeners", listeners)


def save_seconds_asking(directory: str, seconds: float) -> None:
    _replace(directory + "/asked", seconds)


def read_data(path: str) -> "Any":
    """One of Pinfold's own files in the run directory."""
    with open(path, "rb") as file:
        return marshal.loads(file.read())


def _replace(path: str, data: "Any") -> None:
    with open(path + ".new", "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(marshal.dumps(data))
    os.replace(path + ".new", path)


def join(directory: str, inherited: Session | None = None) -> Session:
    """Called once inside, before the program starts. A fork of the supervisor has the session in its memory."""
    global _current
    _current = inherited or _JoinedSession(directory)
    return _current


def pack(policy: "Policy", files: "FileRules") -> "tuple[Any, Any]":
    return policy.to_data(), files.to_data(_file_rules(policy))


def unpack(data: "tuple[Any, Any]") -> "tuple[Policy, FileRules]":
    from pinfold._policy import Policy
    from pinfold._policy.decisions.files import FileRules

    policy = Policy.from_data(data[0])
    return policy, FileRules.from_data(data[1], _file_rules(policy))


def current() -> Session | None:
    return _current


def is_in_sandbox() -> bool:
    """Whether this process runs inside a Pinfold sandbox."""
    return _current is not None


def _file_rules(policy: "Policy") -> "list[Rule]":
    return [rule for key in ("expose-ro", "expose-rw", "ignore", "exec") for rule in policy.rules_for(key)]

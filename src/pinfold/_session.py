"""What a confined process knows about its sandbox, read from the run folder that the launcher wrote.

The folder holds `session` (this data), `listeners` (the sandbox's own servers), `reports` (a pipe to the supervisor),
`tmp` and `shm`. Only the last three are writable from inside.
"""

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._events import Event
    from pinfold._policy import Policy, Rule
    from pinfold._policy.capabilities import Capabilities
    from pinfold._policy.decisions import Rules
    from pinfold._policy.decisions.files import FileRules

VARIABLE = "PINFOLD_SESSION"

# Taken before the guards wrap anything.
_open, _write, _close = os.open, os.write, os.close
_current: "Session | None" = None


class Session:
    def __init__(self, directory: str, rules: "Rules", provider: "Capabilities", watched: bool) -> None:
        self.directory = directory
        self.temp = directory + "/tmp"
        self.rules = rules
        self.policy = rules.policy
        self.files = rules.files
        self.provider = provider  # The one that was really started.
        self.kernel = provider.has_kernel
        self.watched = watched

    def report(self, event: "Event") -> None:
        if not self.watched:
            return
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
            with open(self.directory + "/listeners", "rb") as file:
                return set(marshal.loads(file.read()))
        except OSError:
            return set()

    def save(self) -> None:
        with open(self.directory + "/session", "wb") as file:
            file.write(
                marshal.dumps(
                    (pack(self.policy, self.files), tuple(self.rules.shown), self.provider.name, self.watched)
                )
            )


def save_listeners(directory: str, listeners: set[tuple[str, str, int]]) -> None:
    with open(directory + "/listeners.new", "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(marshal.dumps(listeners))
    os.replace(directory + "/listeners.new", directory + "/listeners")


def join(directory: str) -> Session:
    """Called once inside, before the program starts."""
    from pinfold._policy.capabilities import CAPABILITIES
    from pinfold._policy.decisions import Rules

    global _current
    with open(directory + "/session", "rb") as file:
        rules, shown, provider, watched = marshal.loads(file.read())
    _current = Session(directory, Rules(*unpack(rules), shown), CAPABILITIES[provider], watched)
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

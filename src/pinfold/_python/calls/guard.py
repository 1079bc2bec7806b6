"""Decides a sensitive call from the stack: a grant covers what the function calls for itself.

A trap sees only the lowest function, such as `fork_exec`, but a policy names what the program called, such as
`subprocess.run`. So the guard walks outwards through the library's frames, and collects each function that the table of
sensitive calls lists. That is the chain. It ends at the program's own code, so a grant never covers a callback.
"""

from pinfold._errors import RuleApiPermissionError
from pinfold._policy.language import call_table
from pinfold._python import callers, denials
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from pinfold._errors import Denial
    from pinfold._policy import Policy
    from pinfold._session import Session

# Library functions that do part of an entry's work, in a method or in another process.
_PARTS = {
    "ctypes.CDLL.__getitem__": "ctypes.CDLL",
    "ctypes.CDLL.__init__": "ctypes.CDLL",
    "multiprocessing.forkserver.main": "multiprocessing.Process.start",
    "multiprocessing.popen_fork.Popen._send_signal": "multiprocessing.Process.start",
    "multiprocessing.spawn.spawn_main": "multiprocessing.Process.start",
    "subprocess.Popen.__init__": "subprocess.Popen",
    "subprocess.Popen.send_signal": "subprocess.Popen",
}
# In a child process the stack still shows how it was started, but what it runs is not part of starting it.
_FRESH_STARTS = ("multiprocessing.process.BaseProcess._bootstrap", "multiprocessing.popen_fork.Popen._bootstrap")
# Each new thread applies what threading.settrace and setprofile were allowed to set.
_APPLIES_TRACING = "threading.Thread._bootstrap_inner"


def session() -> "Session":
    found = current()
    assert found is not None
    return found


def judge(spelling: str) -> bool:
    """Raise unless this call is allowed. True if every such call is, so that nobody need ask again."""
    policy, name = session().policy, call_table.canonical(spelling) or spelling
    if not policy.learning and not policy.deny_call(name) and not any(_is_forbidden(policy, n) for n in _named(policy)):
        return True
    names = chain(name)
    if denial := deny(policy, names):
        raise RuleApiPermissionError(denials.record(denial))
    learn(policy, names)
    return False


def deny(policy: "Policy", names: list[str]) -> "Denial | None":
    """A DENY of any one function of a chain refuses it. Otherwise a grant of any allows it."""
    for name in reversed(names):
        if _is_forbidden(policy, name):
            return policy.deny_call(name)
    return policy.deny_call(names[-1]) if names and all(map(policy.deny_call, names)) else None


def learn(policy: "Policy", names: list[str]) -> None:
    # The exec rule that is learned for the program covers a call that only starts it.
    if policy.learning and names and names[-1] not in call_table.PROGRAM_STARTERS:
        denials.learn("call", names[-1])


def chain(name: str) -> list[str]:
    """The table's entries that are making this call, innermost first. Empty if the call needs no rule."""
    names, frame = [name], callers.caller()
    if frame and name in ("sys.settrace", "sys.setprofile") and _function(frame) == _APPLIES_TRACING:
        return []
    while frame:
        owner, function = callers.kind(frame), _function(frame)
        if owner is callers.PINFOLD:
            return names if name in call_table.PROGRAM_STARTERS else []
        if owner is callers.PROGRAM or function in _FRESH_STARTS:
            break
        if frame.f_code.co_name == "<module>":
            # A library that sets up ctypes while it is imported does no more than its extension modules do.
            is_import = callers.module_of(frame) != "__main__"
            return [] if is_import and call_table.category_of(name) == "native" else names
        entry = _PARTS.get(function) or call_table.canonical(function)
        # What a pickle calls is its author's choice, not the unpickler's own need.
        if entry and (call_table.category_of(entry) != "deserialization" or name.startswith("pickle.")):
            names.append(entry)
        frame = callers.outside_guards(frame.f_back)
    return names


def _function(frame: "FrameType") -> str:
    return f"{callers.module_of(frame)}.{frame.f_code.co_qualname}"


def _named(policy: "Policy") -> list[str]:
    return [rule.value.partition(":")[2] for rule in policy.rules_for("python-api")]


def _is_forbidden(policy: "Policy", name: str) -> bool:
    return "." in name and (rule := policy.call_rule(name)) is not None and rule.value == f"DENY:{name}"

"""Decides a sensitive call from the stack: a grant covers what the function calls for itself.

A trap sees only the lowest function, such as `fork_exec`, but a policy names what the program called, such as
`subprocess.run`. So the guard walks outwards through the library's frames, and collects each function that the table of
sensitive calls lists. That is the chain. It ends at the program's own code, so a grant never covers a callback.
"""

from pinfold._errors import Denial, RuleApiPermissionError
from pinfold._policy.language import call_table
from pinfold._python import callers, denials
from pinfold._session import current

TYPE_CHECKING = False
if TYPE_CHECKING:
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
# Even a pool of threads wakes its own handler with a pickled None.
_WAKES_POOL = "multiprocessing.pool.Pool._wait_for_updates"
_START, _THREAD, _UNPICKLE = "multiprocessing.Process.start", "threading.Thread.start", "pickle.loads"
_CHAINS = {_THREAD: ["_thread.start_new_thread", _THREAD]}
# These start threads that unpickle what their processes send.
_POOLS = """concurrent.futures.process joblib.externals.loky.process_executor multiprocessing.managers
    multiprocessing.pool""".split()
_NEEDS_OF_QUEUE = {"Queue": (_THREAD, _UNPICKLE), "JoinableQueue": (_THREAD, _UNPICKLE), "SimpleQueue": (_UNPICKLE,)}


def session() -> "Session":
    found = current()
    assert found is not None
    return found


def judge(spelling: str) -> bool:
    """Raise unless this call is allowed. True if every such call is, so that nobody need ask again."""
    policy, name = session().policy, call_table.canonical(spelling) or spelling
    if not policy.learning and not policy.deny_call(name) and not any(_is_forbidden(policy, n) for n in _named(policy)):
        if name != "os.fork" or not (policy.deny_call(_THREAD) or policy.deny_call(_UNPICKLE)):
            return True
    names = chain(name)
    if (denial := deny(policy, names)) and (denial := after_asking(names, denial)):
        raise RuleApiPermissionError(denials.record(denial))
    learn(policy, names)
    return False


def after_asking(names: list[str], denial: Denial | None) -> Denial | None:
    """In a run that asks, about each function that the refusal names. Returns the refusal that is left."""
    if not session().asks or any(_is_denied(session().policy, name) for name in names):
        return denial
    from pinfold._policy.decisions.questions import Call
    from pinfold._python import asking

    asked: list[str] = []
    while denial and (name := denial.suggestion.partition("ALLOW:")[2].partition(",")[0]) not in asked:
        asked.append(name)
        if refusal := asking.reconsider(session(), Call(name), denial):
            return refusal
        denial = deny(session().policy, names)
    return denial


def _is_denied(policy: "Policy", name: str) -> bool:
    """By any DENY rule, also that of its category."""
    return bool((denial := policy.deny_call(name)) and denial.rule)


def deny(policy: "Policy", names: list[str]) -> Denial | None:
    """The refusal of a chain, or of what the process that it starts will need. It suggests all of that at once."""
    own = _deny_chain(policy, names)
    if own and not own.suggestion:
        return own
    later = deny_later_needs(policy, names)
    if not (own and later and later.suggestion):
        return later or own
    rules = dict.fromkeys(", ".join([own.suggestion, later.suggestion]).replace("python-api=", "").split(", "))
    reason = f"{own.reason}; {later.reason.rpartition('; ')[2]}"
    return Denial("call", own.target, reason, "python-api=" + ", ".join(rules), own.rule, own.origin)


def deny_later_needs(policy: "Policy", names: list[str]) -> Denial | None:
    """Refused in a helper thread or in the child, these calls would leave the program waiting for ever."""
    needs = _later_needs(policy, names)
    later = [denial for name in needs if (denial := _deny_chain(policy, _CHAINS.get(name, [name])))]
    if not later:
        return None
    first = next((denial for denial in later if not denial.suggestion), later[0])
    reason = f"{first.reason}; the process that is being started needs {' and '.join(each.target for each in later)}"
    rules = ", ".join(each.suggestion.removeprefix("python-api=") for each in later)
    return Denial("call", first.target, reason, first.suggestion and f"python-api={rules}", first.rule, first.origin)


def _later_needs(policy: "Policy", names: list[str]) -> list[str]:
    needs: set[str] = set()
    frame = callers.caller() if names and call_table.category_of(names[0]) == "process-exec" else None
    while frame and callers.kind(frame) is callers.LIBRARY and callers.function_of(frame) not in _FRESH_STARTS:
        needs.update((_THREAD, _UNPICKLE) if callers.module_of(frame) in _POOLS else ())
        if call_table.canonical(callers.function_of(frame)) == _START:
            process = frame.f_locals["self"]
            for argument in (*getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values()):
                if type(argument).__module__ == "multiprocessing.queues":
                    needs.update(_NEEDS_OF_QUEUE.get(type(argument).__name__, ()))
        frame = callers.outside_guards(frame.f_back)
    # A new interpreter unpickles its work, as part of being started.
    if (needs or _START in names) and names[0] != "os.fork" and policy.deny_call("pickle.load"):
        needs.add(_START)
    return [name for name in (_START, _THREAD, _UNPICKLE) if name in needs]


def _deny_chain(policy: "Policy", names: list[str]) -> Denial | None:
    """A DENY of any one function of a chain refuses it. Otherwise a grant of any allows it."""
    for name in reversed(names):
        if _is_forbidden(policy, name):
            return policy.deny_call(name)
    return policy.deny_call(names[-1]) if names and all(map(policy.deny_call, names)) else None


def learn(policy: "Policy", names: list[str]) -> None:
    # The exec rule that is learned for the program covers a call that only starts it.
    if policy.learning and names and names[-1] not in call_table.PROGRAM_STARTERS:
        denials.learn("call", names[-1])
    for name in _later_needs(policy, names) if policy.learning else ():
        denials.learn("call", name)


def chain(name: str) -> list[str]:
    """The table's entries that are making this call, innermost first. Empty if the call needs no rule."""
    names, frame = [name], callers.caller()
    if frame and name in ("sys.settrace", "sys.setprofile") and callers.function_of(frame) == _APPLIES_TRACING:
        return []
    while frame:
        owner, function = callers.kind(frame), callers.function_of(frame)
        if owner is callers.PINFOLD:
            return names if name in call_table.PROGRAM_STARTERS else []
        if function == _WAKES_POOL and owner is callers.LIBRARY:
            return []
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


def _named(policy: "Policy") -> list[str]:
    return [rule.value.partition(":")[2] for rule in policy.rules_for("python-api")]


def _is_forbidden(policy: "Policy", name: str) -> bool:
    """By a DENY rule that names this very function."""
    return "." in name and (rule := policy.call_rule(name)) is not None and rule.value == f"DENY:{name}"

"""What a language model reads: a policy's rights before it writes code, and a run's result afterwards."""

import os
import platform
from collections.abc import Iterator

from pinfold import Denial, Policy, RunResult
from pinfold._errors import printable
from pinfold._policy.capabilities import capabilities_of

DEFAULT_SECONDS = 30.0
MAX_CHARACTERS = 20_000  # Of each part of a result. A model's context is smaller than a pipe.
_MAX_DENIALS = 10
_MAX_LISTED = 100
_STATE_LOST = "The interpreter was restarted: variables, imports and functions of earlier runs are gone."


def seconds_for_each_run(policy: Policy, timeout: float | None = None) -> float:
    """A model's code always has a time limit."""
    return min(filter(None, (timeout, policy.limit("limit-time"))), default=DEFAULT_SECONDS)


def describe(policy: Policy, seconds: float) -> str:
    opening = (
        f"Code runs in Python {platform.python_version()}, in the folder {printable(os.getcwd())}. "
        "Variables, imports and functions are kept from one run to the next. There is no standard input. "
        f"A run is stopped after {seconds:g} s."
    )
    if not capabilities_of(policy).confines or policy.learning:
        return f"{opening}\nThe code is NOT confined to a list of rights."
    rights = "".join(f"\n- {heading}: {_listing(items)}" for heading, items in _rights(policy) if items)
    return f"{opening}\nA sandbox refuses everything that is not allowed here, and the code cannot change it:{rights}"


def _rights(policy: Policy) -> Iterator[tuple[str, list[str]]]:
    # A rule's text is never used for `env`: it may hold a secret value.
    def values(key: str, prefix: str = "") -> list[str]:
        return [rule.value.removeprefix(prefix) for rule in policy.rules_for(key) if rule.value.startswith(prefix)]

    def hosts(action: str) -> list[str]:
        verbs = {"OUT": "connect to", "IN": "listen on", "*": "connect to or listen on"}
        rules = (value.split("|") for value in values("net", f"{action}|"))
        return [f"{verbs[way]} {host} port {ports} ({protocol})" for protocol, host, ports, way in rules]

    groups = {"@stdlib": "the standard library", "*": "any installed module"}
    imports = values("python-import") if policy.python_layer else ["*"]
    yield "Imports", [groups.get(name, name) for name in imports] or ["none"]
    yield "Read", values("expose-ro")
    yield "Read and write", [*values("expose-rw"), "the private folder tempfile.gettempdir()"]
    yield "Files that are hidden even there", values("ignore")
    yield "Network", hosts("ALLOW") or ["none"]
    yield "Never", hosts("DENY")
    yield "Environment variables", [name for name in values("env") if not policy.deny_env(name)] or ["none"]
    yield "Programs to start", values("exec") or ["the system's" if policy.allows_system_programs else "none"]
    if policy.python_layer:
        heading = "Sensitive calls (threads, fork, signals, ctypes, unpickling, eval and exec)"
        yield heading, values("python-api", "ALLOW:") or ["none"]
        yield "Never call", values("python-api", "DENY:")
        yield "eval and exec, within", [rule.text for rule in policy.rules if rule.key.startswith("eval-")]
    yield "Limits", [rule.text for rule in policy.rules if rule.key.startswith("limit-") and rule.key != "limit-time"]


def _listing(items: list[str]) -> str:
    more = f", and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return printable(", ".join(items[:_MAX_LISTED])) + more


def report(result: RunResult) -> str:
    value = "" if result.value is None else f"Value:\n{shorten(_show(result.value))}"
    figures = f"Figures drawn: {len(result.images)}" if result.images else ""
    return join(output(result), value, figures, problems(result)) or "The code ran, with no output and no value."


def output(result: RunResult) -> str:
    stderr = f"Standard error:\n{shorten(result.stderr)}" if result.stderr else ""
    return join(shorten(result.stdout), stderr)


def problems(result: RunResult) -> str:
    error = result.error and (result.traceback or f"{type(result.error).__name__}: {result.error}")
    denials = [_explain(denial) for denial in result.denials[:_MAX_DENIALS]]
    return join(shorten(error or ""), shorten(join(*denials)), _STATE_LOST if result.state_lost else "")


def _explain(denial: Denial) -> str:
    if denial.action == "limit":
        return f"The run reached the sandbox's limit '{printable(denial.rule)}'. Do less in one run."
    what = str(denial).partition("\n")[0]
    request = f"to add this line to the policy: {printable(denial.suggestion)}" if denial.suggestion else "about it."
    return (
        f"Refused by the sandbox: {what}\n"
        f"Trying again will not help. Work with what is allowed, or ask the user {request}"
    )


def _show(value: object) -> str:
    try:
        return value if isinstance(value, str) else repr(value)
    except (ValueError, RecursionError) as error:  # Such as an integer of more digits than Python prints.
        return f"<{type(value).__name__} that cannot be shown: {error}>"


def shorten(text: str) -> str:
    """Keeps both ends. Lone surrogates are escaped, as they cannot be written as JSON in UTF-8."""
    if len(text) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def join(*parts: str) -> str:
    return "\n\n".join(part.rstrip("\n") for part in parts if part)

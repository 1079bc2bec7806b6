"""What a language model reads before it writes code: where that runs, what it may do, and which tools it has."""

import os
import platform
import textwrap
from collections.abc import Iterator, Sequence

from pinfold._errors import printable
from pinfold._policy import Policy
from pinfold._policy.capabilities import capabilities_of
from pinfold._workers.wire.interpreter import Tool
from pinfold._workers.wire.interpreter_signatures import signature_of

_MAX_LISTED = 100
_INSTALLED = "the standard library and any installed package"


def describe(policy: Policy, seconds: float | None, tools: Sequence[Tool], workspace: str | None) -> str:
    place = "" if workspace is None else ", which it can read, write and import from. Files there are kept"
    text = (
        f"Code runs in Python {platform.python_version()}, in the directory {printable(workspace or os.getcwd())}"
        f"{place}. Variables, imports and functions are kept from one run to the next. There is no standard input. "
        "`await` works at the top level, and display() shows an object."
    )
    text += "" if seconds is None else f" A run is stopped after {seconds:g} s."
    if not capabilities_of(policy).confines or policy.learning:
        text += "\nThe code is NOT confined to a list of rights."
    else:
        text += "\nA sandbox refuses everything that is not allowed here, and the code cannot change it:"
        text += "".join(f"\n- {heading}: {_listing(items)}" for heading, items in _rights(policy, workspace) if items)
    if tools:
        text += "\nThese functions are defined already. They take and return plain data:\n"
        text += "\n".join(map(_definition, tools))
    return text


def _definition(tool: Tool) -> str:
    signature = "(...)" if tool.parameters is None else signature_of(tool)
    body = f'"""{tool.doc}"""' if tool.doc else "..."
    return f"{'async ' * tool.is_async}def {tool.name}{signature}:\n{textwrap.indent(body, '    ')}"


def _rights(policy: Policy, workspace: str | None) -> Iterator[tuple[str, list[str]]]:
    # A rule's text is never used for `env`: it may hold a secret value.
    def values(key: str, prefix: str = "") -> list[str]:
        # Not `rules_for`, which adds the `net` rule that an `http` rule implies.
        written = (rule.value for rule in policy.rules if rule.key == key)
        return [value.removeprefix(prefix) for value in written if value.startswith(prefix)]

    def hosts(action: str) -> list[str]:
        verbs = {"OUT": "connect to", "IN": "listen on", "*": "connect to or listen on"}
        rules = (value.split("|") for value in values("net", f"{action}|"))
        return [f"{verbs[way]} {host} port {ports} ({protocol})" for protocol, host, ports, way in rules]

    def requests(action: str) -> list[str]:
        rules = (value.split("|", 1) for value in values("http", f"{action}|"))
        return [f"{'any method' if methods == '*' else methods.replace(',', ' or ')} {url}" for methods, url in rules]

    yield "Imports", _imports(values("python-import"), policy.python_layer, workspace is not None)
    yield "Read", values("expose-ro")
    own = ["the private directory tempfile.gettempdir()", *(["the working directory"] if workspace else [])]
    yield "Read and write", [*values("expose-rw"), *own]
    yield "Files that are hidden even there", values("ignore")
    yield "Network", hosts("ALLOW") + [f"send {request}" for request in requests("ALLOW")] or ["none"]
    yield "Never", hosts("DENY") + [f"send {request}" for request in requests("DENY")]
    yield "Environment variables", [name for name in values("env") if not policy.deny_env(name)] or ["none"]
    heading = "Environment variables that hold a placeholder, which becomes the real secret in a request's header"
    yield heading, [value.replace("|", " for ", 1) for value in values("secret")]
    yield "Programs to start", values("exec") or ["the system's" if policy.allows_system_programs else "none"]
    if policy.python_layer:
        heading = "Sensitive calls (threads, fork, signals, ctypes, unpickling, eval and exec)"
        yield heading, values("python-api", "ALLOW:") or ["none"]
        yield "Never call", values("python-api", "DENY:")
        yield "eval and exec, within", [rule.text for rule in policy.rules if rule.key.startswith("eval-")]
    yield "Limits", [rule.text for rule in policy.rules if rule.key.startswith("limit-") and rule.key != "limit-time"]


def _imports(names: list[str], is_checked: bool, has_workspace: bool) -> list[str]:
    if "*" in names and not has_workspace:
        return [
            f"{_INSTALLED}, and also the application's own modules, whose source can be read "
            "(python-import=@installed in place of * would leave those out)"
        ]
    if "*" in names or not is_checked:
        return [_INSTALLED]
    groups = {"@stdlib": "the standard library", "@installed": _INSTALLED}
    return [groups.get(name, name) for name in names if name != "@stdlib" or "@installed" not in names] or ["none"]


def _listing(items: list[str]) -> str:
    more = f", and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return printable(", ".join(items[:_MAX_LISTED])) + more

"""Rules that load, and do not restrict what they seem to. Each is reported at the start and by `check`.

The parser has already noted what one line shows by itself. Here is what needs the whole policy.
"""

from pinfold._policy.language import spelling
from pinfold._policy.language.keys import DOUBT, NO_EFFECT
from pinfold._policy.language.values import absolute
from pinfold._policy.rule import Rule, matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from pinfold._policy.policy import Policy

Doubt = tuple[Rule, str]
_ONE_PATH = "expose-ro takes one path a line, and only ' #' starts a comment; quote the path if it is right"


def doubts(policy: "Policy", exists: "Callable[[str], bool]", always_readable: list[str]) -> "Iterator[Doubt]":
    for rule in policy.rules_for(DOUBT):
        yield rule, rule.parsed
    yield from _paths(policy, exists)
    yield from _ignores(policy, exists, always_readable)
    yield from _variables(policy)
    yield from _calls(policy)
    for rule in policy.rules_for("isolate"):
        if rule.parsed[1] and not exists(rule.parsed[1]):
            yield rule, "its policy file does not exist, so the package has no rights; `pinfold learn` writes the file"
        yield from doubts(policy.from_data(rule.parsed[2]), exists, always_readable)
    if any(rule.key.startswith("eval-") and rule.value.startswith("DENY:") for rule in policy.rules):
        yield from idle_denials(policy)
    for rule in policy.rules_for(NO_EFFECT):
        if rule.value.startswith(policy.provider + "."):
            yield rule, "this option of pysandboxes is not passed on, so it restricts nothing"


def _paths(policy: "Policy", exists: "Callable[[str], bool]") -> "Iterator[Doubt]":
    writable = {rule.value: rule for rule in policy.rules_for("expose-rw")}
    for rule in (*policy.rules_for("expose-ro"), *writable.values()):
        written = rule.text.partition("=")[2]
        # Beside a writable path, expose-ro restricts. A mistake anywhere else ends in a refusal that explains itself.
        restricts = rule.key == "expose-ro" and bool(writable)
        if not written.replace("/", "").replace(".", "").replace("_", "").replace("-", "").isalnum():
            if not exists(rule.value) and (message := _misspelled_path(rule, written, restricts)):
                yield rule, f"there is no such path, as {message}"
        rival = writable.get(rule.value) if restricts else None
        if rival and rival.origin != "command line" and any(rule.value.startswith(path + "/") for path in writable):
            yield rule, f"it has no effect, as '{rival.text}' ({rival.origin}) names the same path; remove one"


def _misspelled_path(rule: Rule, written: str, restricts: bool) -> str:
    if restricts or spelling.with_braces(written) != written:
        if message := spelling.misread_path(written)[0]:
            # The advice for a list does not fit a key that takes one path.
            return _ONE_PATH if "separate items" in message else message
    if "/~/" in rule.value:
        return "'~' is expanded only where it is written at the start of the path"
    if restricts and not written.startswith(('"', "'")):
        if any(mark in written.replace("${", "") for mark in "*?[{"):
            return "a path takes no wildcard; name each file, or the directory"
        if "," in written:
            return _ONE_PATH
    return ""


def _ignores(policy: "Policy", exists: "Callable[[str], bool]", always_readable: list[str]) -> "Iterator[Doubt]":
    imports = {rule.value.partition(".")[0]: rule for rule in policy.rules_for("python-import")}
    for rule in policy.rules_for("ignore"):
        name = rule.value.rpartition("/")[2]
        granting = imports.get(name.removesuffix(".py")) or imports.get("*")
        if any(f"{rule.value}/".startswith(f"{path}/") for path in always_readable):
            yield rule, "what Python itself needs is always readable, and cannot be hidden"
        elif granting and (name.endswith(".py") or exists(absolute(f"{rule.value}/__init__.py", policy.directory))):
            cause = f"'{granting.text}' ({granting.origin}) keeps the sources of the application's modules readable"
            yield rule, f"{cause}; list only the modules that are needed"


def _variables(policy: "Policy") -> "Iterator[Doubt]":
    for rule in policy.rules_for("unenv"):
        written = rule.text.partition("=")[2].strip('"')
        if written.startswith("${") and written.endswith("}") and not policy.deny_env(written[2:-1]):
            yield rule, f"it takes the variable's value for a name: write unenv={written[2:-1]}"
        elif rule.value.endswith(("_", ".*")):
            yield rule, f"to remove each name that begins so, write unenv={rule.value.removesuffix('.*')}*"
        else:
            for other in policy.rules_for("env"):
                name = other.value if "*" not in other.value else rule.value.upper()
                is_meant = matches(rule.value.upper(), name.upper()) and not matches(rule.value, name)
                if is_meant and not policy.deny_env(name):
                    yield rule, f"upper and lower case differ, so it does not remove {name}"
                    break


def _calls(policy: "Policy") -> "Iterator[Doubt]":
    if not policy.python_layer:
        for rule in policy.rules_for("python-api"):
            if rule.value.startswith("DENY:"):
                yield rule, "py-sandbox=false switches off the layer that refuses calls"
        return
    first = next((rule for rule in policy.rules if rule.key.startswith("eval-") and not rule.profile), None)
    if first and policy.rules_for("python-api"):
        grants = [policy.call_rule(f"builtins.{name}") for name in ("eval", "exec")]
        if grants[0] and all(rule and rule.value.startswith("ALLOW:") for rule in grants):
            cause = f"'{grants[0].text}' ({grants[0].origin}) lets eval and exec run unchecked"
            yield first, f"{cause}, so the eval keys hold only for guarded_eval; give them a profile if that is meant"


def idle_denials(policy: "Policy") -> list[Doubt]:
    """The DENY rules that probably do not close what their author meant, each with what to write."""
    import builtins
    import sys

    from pinfold._policy.language.eval_rules import MATH_NAMES, split_action

    found = []
    for rule in (*policy.rules_for("eval-call"), *policy.rules_for("eval-import")):
        denies, name = split_action(rule.value)
        is_call = rule.key == "eval-call"
        known = {*vars(builtins), *MATH_NAMES} if is_call else sys.stdlib_module_names
        if not denies:
            continue
        if name == "__import__":
            found.append((rule, "this does not close the import statement; write eval-syntax=DENY:import"))
        elif name not in known and name.lower() in known:
            found.append((rule, f"names are case-sensitive; write DENY:{name.lower()}"))
        elif is_call and name not in known and any(hasattr(each, name) for each in (str, list, dict, set)):
            found.append((rule, f"eval-call does not close methods; write eval-attribute=DENY:{name}"))
    return found

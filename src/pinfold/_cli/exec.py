"""`pinfold exec`: any command under a policy. Like `pinfold run`, it must start quickly."""

import os

from pinfold._cli import run
from pinfold._errors import SandBoxError
from pinfold._os.job import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from pinfold._facts.file_grants import Program
    from pinfold._os.target_command import CommandTarget
    from pinfold._policy import Policy

_USAGE = f"usage: pinfold exec [OPTION ...] [--] COMMAND [ARGUMENT ...]\n\n{run.OPTIONS}"


def main(arguments: list[str]) -> int:
    options, rules, words = run.parse(arguments, for_python=False)
    words = words[1:] if words[:1] == ["--"] else words
    if "help" in options:
        print(_USAGE)
        return 0
    if "python" in options:
        raise SandBoxError("--python belongs to `pinfold run`; a command names its own interpreter")
    if not words:
        raise SandBoxError("exec needs a command, as in `pinfold exec ls -l`")

    def make_target(policy: "Policy") -> "tuple[Policy, CommandTarget]":
        policy, target = _target(policy, words)
        for notice in _notices(policy, target, is_learning="learn" in options or bool(policy.learn_file)):
            say(notice)
        return policy, target

    return run.start(options, rules, words, make_target)


def review(policy: "Policy", words: list[str]) -> "tuple[Policy, Program, list[str]]":
    """For `pinfold check`: the policy as it holds for a command, what that needs, and what its start would say."""
    policy, target = _target(policy, words)
    program = target.needs(policy.environment(os.environ))
    return policy, program, list(_notices(policy, target, is_learning=False))


def _target(policy: "Policy", words: list[str]) -> "tuple[Policy, CommandTarget]":
    from pinfold._os.target_command import CommandTarget
    from pinfold._policy import Rule, with_rules

    target = CommandTarget(words)
    keys = _python_keys(policy)
    # For a target that is too old itself, the start has said it.
    is_news = keys and (target.is_guarded or not target.installation)
    target.too_old_notice = f"it is too old for the Python layer, so nothing enforces {keys}" if is_news else ""
    if isolating := policy.rule_for("isolate"):
        target.too_old_notice = None  # It would import the package plainly, so it must not start.
        if target.installation and not target.is_guarded:
            raise SandBoxError(f"{isolating.origin}: '{isolating.text}' needs Python 3.11 or later")
    implied = [
        Rule(("python-import", module, f"python-import={module}", "the console script", "", None))
        for module in dict.fromkeys(target.entry_modules)
        if not policy.import_rule(module)
    ]
    return with_rules(policy, (*policy.rules, *implied)), target


def _notices(policy: "Policy", target: "CommandTarget", *, is_learning: bool) -> "Iterator[str]":
    """What the user would otherwise wrongly take to be enforced, or learned."""
    from pinfold._facts.programs import is_python_name
    from pinfold._policy.capabilities import capabilities_of

    provider, name = capabilities_of(policy), repr(os.path.basename(target.executable))
    if target.is_guarded or not provider.confines:
        return
    what = f"{name} is too old for the Python layer" if target.installation else f"{name} is not Python"
    if not provider.has_kernel:
        yield f"warning: {what}, so under os-sandbox={policy.provider} nothing enforces its files, network or programs"
    if is_learning:
        yield f"{what}, so only the environment variables that its files mention are learned; add others with env="
        return
    starts_python = any(is_python_name(os.path.basename(rule.value)) for rule in policy.rules_for("exec"))
    if (keys := _python_keys(policy)) and (target.installation or not starts_python):
        exception = "" if target.python else ", except in a Python that it starts"
        yield f"warning: {what}, so nothing enforces {keys}{exception}"


def _python_keys(policy: "Policy") -> str:
    """Those that someone wrote, and that only the Python layer enforces."""
    from pinfold._facts.policy_files import BUILT_IN

    rules = [rule for rule in policy.rules if rule.key.startswith(("python-", "eval-")) and policy.python_layer]
    if [rule.text for rule in rules] == BUILT_IN.splitlines():  # `--ask` copies these into a new policy file.
        rules = []
    keys = dict.fromkeys(rule.key for rule in rules if not rule.origin.startswith("built-in policy"))
    return " and ".join([*keys, *(["isolate"] if policy.rules_for("isolate") else [])])

"""Starting programs: judge the call and the program, and see to it that a child Python is guarded again.

Each function here stands in for the C function of the same name, which it gets as `original`.
"""

import os
import sys

from pinfold._denial import with_remark
from pinfold._errors import Denial, RuleApiPermissionError, RuleFileNotFoundError, either
from pinfold._facts.programs import is_python_name
from pinfold._os import python_command
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Execute
from pinfold._policy.rule import quote
from pinfold._python import denials, environment
from pinfold._python.calls import guard
from pinfold._python.calls.shell_words import programs_in
from pinfold._python.files.locating import decide, locate, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from pinfold._python.wrapping import Function

_SHELLS = ("sh", "bash")


def execv(original: "Function", path: "Any", argv: "Any", /) -> object:
    return original(path, _arguments(judge("os.execv", [path], argv), argv))


def execve(original: "Function", path: "Any", argv: "Any", env: "Any") -> object:
    return original(path, _arguments(judge("os.execve", [path], argv), argv), _variables(env))


def posix_spawn(original: "Function", path: "Any", argv: "Any", env: "Any", /, **options: object) -> object:
    return original(path, _arguments(judge("os.posix_spawn", [path], argv), argv), _variables(env), **options)


def posix_spawnp(original: "Function", path: "Any", argv: "Any", env: "Any", /, **options: object) -> object:
    directories = [""] if "/" in text_of(path) else os.get_exec_path()
    program = judge("os.posix_spawnp", [os.path.join(directory, text_of(path)) for directory in directories], argv)
    return original(path, _arguments(program, argv), _variables(env), **options)


def fork_exec(
    original: "Function",
    argv: "Any",
    paths: "Any",
    close: object,
    keep: object,
    cwd: "Any",
    env: "Any",
    /,
    *rest: object,
) -> object:
    program = judge(
        "_posixsubprocess.fork_exec", [os.path.join(text_of(cwd or ""), text_of(path)) for path in paths], argv
    )
    if env is not None:
        variables = environment.complete(dict(entry.partition(b"=")[::2] for entry in env), guard.session())
        env = [name + b"=" + value for name, value in variables.items()]
    return original(_arguments(program, argv), paths, close, keep, cwd, env, *rest)


STAND_INS: "dict[str, Function]" = {
    "execv": execv,
    "execve": execve,
    "fork_exec": fork_exec,
    "posix_spawn": posix_spawn,
    "posix_spawnp": posix_spawnp,
}


def judge(function: str, candidates: "Sequence[Any]", argv: "Any") -> str:
    """Raise unless the function may start the first of these that exists. Returns that program, or ""."""
    session, names = guard.session(), guard.chain(function)
    policy, paths = session.policy, [path for path in map(locate, candidates) if path]
    found = [path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)]
    if session.kernel:  # The search goes on past a program that the kernel refuses.
        found.sort(key=lambda path: _denial_of(path) is not None)
    refusal, remark = guard.deny(policy, names), ""
    if session.asks and found and not (refusal and refusal.rule):
        refusal, remark = _after_asking(found[0], candidates, names)
        policy = session.policy
    elif session.asks and paths and not all(map(session.rules.shows, paths)):
        remark = _remark_on_hidden_program()
    first = candidates[0] if paths else ""
    name = os.path.basename(str(first) if isinstance(first, int) else text_of(first))
    if refusal and (refusal.rule or not paths):
        raise RuleApiPermissionError(denials.record(refusal))
    if name in _SHELLS and (refusal or (found and _denial_of(found[0]))):
        for_shell = with_remark(_for_shell(name, argv, names[-1], refusal), remark)
        raise RuleApiPermissionError(denials.record(for_shell, [*found, ""][0]))
    if found:
        if denial := _denial_of(found[0]) or refusal:
            denial = _through(denial, names[-1], _portable_name(found[0], name))
            raise _error(with_remark(denial, remark), found[0], names)
        guard.learn(policy, names)
        if policy.learning:
            denials.learn("exec", found[0])
        return found[0]
    is_named = any(os.path.basename(rule.value) == name for rule in policy.rules_for("exec"))
    if refusal or not (is_named or policy.allows_system_programs or all(map(session.rules.shows, paths))):
        # Whether it is missing or only out of sight, code that probes for a program expects FileNotFoundError.
        denial = _denial_of(f"/usr/bin/{name}" if len(paths) > 1 else paths[0]) or refusal
        if denial:
            denial = _through(denial.with_target(name if len(paths) > 1 else paths[0]), names[-1], "")
            raise _error(with_remark(denial, remark), "", names, either(RuleApiPermissionError, RuleFileNotFoundError))
    return ""


def _after_asking(program: str, candidates: "Sequence[Any]", names: list[str]) -> tuple[Denial | None, str]:
    """What is left of the call's refusal, and a remark for that of the program. A rule for it covers the call too."""
    from pinfold._python import asking

    session = guard.session()
    spelling = "" if isinstance(candidates[0], int) else os.path.basename(text_of(candidates[0]))
    remark = asking.request(session, Execute(program), spelling) if _denial_of(program) else None
    refusal = guard.deny(session.policy, names)
    return (guard.after_asking(names, refusal), "") if remark is None else (refusal, remark)


def _remark_on_hidden_program() -> str:
    from pinfold._policy.decisions.questions import NOT_ASKED, not_during_a_run, outside_the_mounts

    return NOT_ASKED + not_during_a_run(outside_the_mounts(guard.session().policy.provider))


def _error(denial: Denial, path: str, names: list[str], kind: "Any" = RuleApiPermissionError) -> OSError:
    """An `exec` rule covers the call that starts the program, but not what a pool of processes needs besides."""
    error: OSError = kind(denials.record(denial, path if denial.action == "exec" else ""))
    if denial.action == "exec" and (later := guard.deny_later_needs(guard.session().policy, names)):
        denials.add_other(error, later)
    return error


def _for_shell(shell: str, argv: "Any", function: str, refusal: Denial | None) -> Denial:
    """A shell is of little use without the programs that its command starts, so they are named with it."""
    words = [text_of(word) for word in argv] if isinstance(argv, list | tuple) else []
    named = [rule.value for rule in guard.session().policy.rules_for("exec")]
    wanted = [shell, *(programs_in(words[2]) if words[1:2] == ["-c"] and words[2:] else ())]
    rule = "exec=" + ", ".join(quote(name) for name in dict.fromkeys(wanted) if name not in named)
    if refusal and function == "os.system":  # It returns a status, so a refusal inside the shell would pass unseen.
        return Denial("call", refusal.target, f"{refusal.reason}; narrower than that is '{rule}'", refusal.suggestion)
    return Denial("exec", shell, f"no exec rule names this program, which {function} would start", rule)


def _denial_of(program: str) -> Denial | None:
    answer = decide(guard.session().rules, Execute(program))
    return answer.denial if isinstance(answer, Deny) else None


def _portable_name(program: str, name: str) -> str:
    """A bare name that finds the program on other hosts too, as `learn` would write it. "" if there is none."""
    if program == locate(sys.executable):
        return "python"
    return name if any(locate(f"{directory}/{name}") == program for directory in ("/usr/bin", "/bin")) else ""


def _through(denial: Denial, function: str, name: str) -> Denial:
    if denial.action != "exec" or denial.rule:
        return denial
    suggestion = f"exec={quote(name)}" if name else denial.suggestion
    return Denial("exec", denial.target, f"{denial.reason}, which {function} would start", suggestion)


def _arguments(program: str, argv: "Any") -> object:
    is_python = program == locate(sys.executable) or is_python_name(os.path.basename(program))
    if not is_python or not isinstance(argv, list | tuple) or not argv:
        return argv
    words = [text_of(word) for word in argv[1:]]
    return [argv[0], *python_command.command(words, guard.session().directory, same_input=False)]


def _variables(env: "Any") -> object:
    if not hasattr(env, "keys"):
        return env  # None inherits the C environment, which keeps our variables. Anything else is about to be refused.
    variables = {os.fsencode(name): os.fsencode(value) for name, value in zip(env.keys(), env.values(), strict=False)}
    return environment.complete(variables, guard.session())

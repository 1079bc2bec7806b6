"""`pinfold run`, `pinfold learn` and `python-sb`. No argparse here: it would double the time to start."""

import os
import sys

from pinfold._errors import SandBoxError
from pinfold._os import python_command
from pinfold._os.job import Job, say
from pinfold._os.launcher.main import run as launch

_USAGE = """\
usage: {command} [OPTION ...] [python option ...] (SCRIPT | -m MODULE | -c CODE | -) [ARGUMENT ...]

  --policy FILE     the policy; without it ./.py-sandboxes, else the built-in one
  --audit-log FILE  add one JSON line to FILE for each denial
  --KEY=VALUE       add any rule, such as --expose-ro=./data
  --learn[=FILE]    run a trusted program, and write the rules that it needs
  --verify          with learning: then run it again under the new policy, and report what differs

The exit status is the program's; 124 if a time limit ended it, 125 if it could not be started."""
_WITH_A_FILE = ("policy", "audit-log", "pysandboxes-config")
_PYTHONS_OWN = ("--check-hash-based-pycs", "--version", "--help-env", "--help-xoptions", "--help-all")


def main(arguments: list[str], *, learn: bool = False, python_sb: bool = False) -> int:
    if os.name != "posix":
        raise SandBoxError(f"programs cannot be confined on {sys.platform}")
    options, rules, arguments = _parse(arguments)
    if "help" in options:
        print(_USAGE.format(command="python-sb" if python_sb else "pinfold learn" if learn else "pinfold run"))
        return 0

    def make_job() -> Job:
        return _job(options, rules, arguments, learn, python_sb)

    if "verify" in options:
        from pinfold._cli import verify

        return verify.learn_and_replay(make_job, rules)
    launch(make_job)


def _job(options: dict[str, str], rules: list[str], arguments: list[str], learn: bool, python_sb: bool) -> Job:
    from pinfold._facts.python_installation import this_python
    from pinfold._os.target import PythonTarget, homes
    from pinfold._policy import DEFAULT_FILE, select_policy
    from pinfold._policy.capabilities import capabilities_of

    path = options.get("policy") or options.get("pysandboxes-config")
    if python_sb and not path:
        path = next(filter(os.path.isfile, (os.path.join(home, DEFAULT_FILE) for home in homes(arguments))), None)
    learn_file = None
    if learn or "learn" in options:
        learn_file = options.get("learn") or path or DEFAULT_FILE
        path = path or learn_file
    policy = select_policy(path, rules, missing_ok=learn_file is not None)
    learn_file = learn_file or policy.learn_file
    if not capabilities_of(policy).confines:
        say("os-sandbox=none: nothing is confined")
    return Job(
        policy,
        PythonTarget(this_python(), arguments),
        audit_log=os.path.abspath(options["audit-log"]) if "audit-log" in options else None,
        learn_file=learn_file and os.path.abspath(learn_file),
    )


def _parse(arguments: list[str]) -> tuple[dict[str, str], list[str], list[str]]:
    """Our options, the rules, and what is left for `python`. Ours may stand anywhere before the program."""
    options: dict[str, str] = {}
    rules: list[str] = []
    for_python: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        name, has_value, value = word[2:].partition("=")
        if word in ("-h", "--help"):
            options["help"] = ""
        elif word == "--verify":
            options["verify"] = ""
        elif not word.startswith("--") or word in _PYTHONS_OWN:
            taken, kind, _, _ = python_command.split([word, "value", "script"])
            for_python.append(word)
            if kind != "script":
                break
            if len(taken) == 2 and rest:
                for_python.append(rest.pop(0))
        elif name in _WITH_A_FILE:
            options[name] = value if has_value or not rest else rest.pop(0)
            if not options[name]:
                raise SandBoxError(f"--{name} needs a file")
        elif name == "learn" and value.lower() != "false":
            options[name] = "" if value.lower() == "true" else value
        elif has_value:
            rules.append(word[2:])
        else:
            raise SandBoxError(f"unknown option {word!r}; a rule is written --KEY=VALUE")
    return options, rules, for_python + rest

"""`pinfold run`, `pinfold learn` and `python-sb`. No argparse here: it would double the time to start."""

import os
import stat

from pinfold._errors import SandBoxError
from pinfold._os import python_command
from pinfold._os.job import Job, say
from pinfold._os.launcher.main import run as launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.target import Target
    from pinfold._policy import Policy

OPTIONS = """\
  --policy FILE     the policy; without it ./.py-sandboxes, else the built-in one
  --audit-log FILE  add one JSON line to FILE for each denial
  --KEY=VALUE       add any rule, such as --expose-ro=./data
  --ask             ask on the terminal at each refusal: y (this run), a (always), n
  --learn[=FILE]    run a trusted program, and write the rules that it needs
  --verify          with learning: then run it again under the new policy, and report what differs

The exit status is the program's; 124 if a time limit ended it, 125 if it could not be started."""
_USAGE = f"""\
usage: {{command}} [OPTION ...] [python option ...] (SCRIPT | -m MODULE | -c CODE | -) [ARGUMENT ...]

  --python PATH     use another interpreter, or that of a virtual environment's directory
{OPTIONS}"""
_WITH_A_FILE = ("policy", "audit-log", "pysandboxes-config", "python")
_PYTHONS_OWN = ("--check-hash-based-pycs", "--version", "--help-env", "--help-xoptions", "--help-all")


def main(arguments: list[str], *, learn: bool = False, python_sb: bool = False) -> int:
    options, rules, arguments = parse(arguments, for_python=True)
    if "help" in options:
        print(_USAGE.format(command="python-sb" if python_sb else "pinfold learn" if learn else "pinfold run"))
        return 0
    if learn:
        options.setdefault("learn", "")

    def make_target(policy: "Policy") -> "tuple[Policy, Target]":
        if "python" in options:
            from pinfold._os.target_command import other_python

            return policy, other_python(options["python"], arguments)
        from pinfold._facts.python_installation import this_python
        from pinfold._os.target import PythonTarget

        return policy, PythonTarget(this_python(), arguments)

    return start(options, rules, arguments, make_target, python_sb=python_sb)


def start(
    options: dict[str, str],
    rules: list[str],
    arguments: list[str],
    make_target: "Callable[[Policy], tuple[Policy, Target]]",
    *,
    python_sb: bool = False,
) -> int:
    """Runs the target under the policy that the options choose. `make_target` may add what the target implies."""
    descriptors = _named_descriptors(arguments)  # Before we open any of our own.

    def make_job() -> Job:
        policy, learn_file = _policy(options, rules, arguments if python_sb else None)
        return Job(
            *make_target(policy),
            audit_log=os.path.abspath(options["audit-log"]) if "audit-log" in options else None,
            learn_file=learn_file and os.path.abspath(learn_file),
            descriptors=descriptors,
            asks="ask" in options and _can_ask(policy, is_learning=bool(learn_file)),
        )

    if "verify" in options:
        from pinfold._cli import verify

        return verify.learn_and_replay(make_job, rules)
    launch(make_job)


def _policy(options: dict[str, str], rules: list[str], beside: list[str] | None) -> "tuple[Policy, str | None]":
    """And the file to learn into. `beside` are the arguments of a Python program that may have a policy beside it."""
    from pinfold._os.target import homes
    from pinfold._policy import DEFAULT_FILE, select_policy
    from pinfold._policy.capabilities import capabilities_of

    path = options.get("policy") or options.get("pysandboxes-config")
    if beside and not path:
        path = next(filter(os.path.isfile, (os.path.join(home, DEFAULT_FILE) for home in homes(beside))), None)
    learn_file = None
    if "learn" in options:
        learn_file = options["learn"] or path or DEFAULT_FILE
        path = path or learn_file
    policy = select_policy(path, rules, missing_ok=learn_file is not None, warn=lambda text: say(f"warning: {text}"))
    if not capabilities_of(policy).confines:
        say("os-sandbox=none: nothing is confined")
    return policy, learn_file or policy.learn_file


def _can_ask(policy: "Policy", *, is_learning: bool) -> bool:
    from pinfold._policy.capabilities import capabilities_of

    provider = capabilities_of(policy)
    if is_learning:
        raise SandBoxError("--ask cannot be combined with learning, which allows everything without a question")
    if provider.confines and not provider.has_kernel:
        raise SandBoxError(f"--ask needs a kernel provider, and os-sandbox={policy.provider} is none")
    if policy.locked:
        lock = policy.rules_for("learn")[0]
        say(f"'{lock.text}' ({lock.origin}) locks the policy, so nothing is asked")
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        say("there is no terminal to ask on, so every answer is no")
        return False
    if provider.mounts_only_what_is_exposed:
        hidden = f"os-sandbox={policy.provider} hides the files and programs that the policy does not name"
        say(f"{hidden}, so they are not asked about; to be asked, use --os-sandbox=auto")
    return provider.confines


def _named_descriptors(arguments: list[str]) -> list[int]:
    """The pipes and files that the user hands over by name, as a shell does for <(command) and >(command)."""
    found = set()
    for argument in arguments:
        directory, _, number = argument.rpartition("=")[2].rpartition("/")
        if directory in ("/dev/fd", "/proc/self/fd") and number.isdecimal():
            try:
                descriptor, mode = int(number), os.fstat(int(number)).st_mode
            except (OSError, OverflowError, ValueError):
                continue  # The program will find it missing, as it would without us.
            # A directory or a socket would give more than its content.
            if descriptor > 2 and os.get_inheritable(descriptor) and (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
                found.add(descriptor)
    return sorted(found)


def parse(arguments: list[str], *, for_python: bool) -> tuple[dict[str, str], list[str], list[str]]:
    """Our options, the rules, and what is left. Ours may stand anywhere before the program, among Python's too."""
    options: dict[str, str] = {}
    rules: list[str] = []
    pythons: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        name, has_value, value = word[2:].partition("=")
        if word in ("-h", "--help"):
            options["help"] = ""
        elif word in ("--verify", "--ask"):
            options[name] = ""
        elif for_python and (not word.startswith("--") or word in _PYTHONS_OWN):
            taken, kind, _, _ = python_command.split([word, "value", "script"])
            pythons.append(word)
            if kind != "script":
                break
            if len(taken) == 2 and rest:
                pythons.append(rest.pop(0))
        elif not word.startswith("--"):
            raise SandBoxError(f"unknown option {word!r}; the command's own options come after its name")
        elif name in _WITH_A_FILE:
            options[name] = value if has_value or not rest else rest.pop(0)
            if not options[name]:
                raise SandBoxError(f"--{name} needs a file")
        elif name == "learn" and not _says_never(value):
            options[name] = "" if value.lower() == "true" else value
        elif has_value:
            rules.append(word[2:])
        else:
            raise SandBoxError(f"unknown option {word!r}; a rule is written --KEY=VALUE")
    return options, rules, pythons + rest


def _says_never(value: str) -> bool:
    from pinfold._policy.language.values import says_never

    return says_never(value)

"""The few facts that the policy tools need on Windows, where nothing can be confined.

Paths are written with slashes, as in `C:/project/data`, so that every decision reads them as it does elsewhere. A path
that begins with a slash is taken to be meant for Linux, and is left alone.
"""

import os
import sys

from pinfold._errors import SandBoxError
from pinfold._facts.system_paths import PROGRAM_DIRECTORIES
from pinfold._policy.decisions.files import FileRules, Grant
from pinfold._policy.language.values import absolute
from pinfold._policy.rule import DEFAULT_FILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy import Policy


def resolve(path: str) -> str:
    whole = absolute(path, os.getcwd())
    return whole if whole.startswith("/") else absolute(os.path.realpath(whole + "/"), "")


def home() -> str:
    return absolute(os.environ.get("HOME") or os.path.expanduser("~"), os.getcwd())


def file_rules(policy: "Policy") -> FileRules:
    """The policy's own paths. What is always granted depends on the host that will run it."""
    grants = [
        Grant(resolve(rule.value), access, _kind_of(rule.value), rule=rule)
        for key, access in (("expose-ro", "read"), ("expose-rw", "write"))
        for rule in policy.rules_for(key)
    ]
    for rule in policy.rules_for("exec"):
        paths = (
            [rule.value] if "/" in rule.value else [f"{directory}/{rule.value}" for directory in PROGRAM_DIRECTORIES]
        )
        paths += [sys.executable] if rule.value.startswith("python") else []
        grants += (Grant(resolve(path), "exec", "file", rule=rule) for path in paths)
    protected = {resolve(path): "a policy file" for path in (*policy.sources, f"{policy.directory}/{DEFAULT_FILE}")}
    return FileRules(grants, policy.rules_for("ignore"), protected, {}, policy.directory, policy.learning, home())


def refusing(name: str) -> type:
    """A stand-in for a public name that confines code. It can be imported and annotated with, but not called."""

    def refuse(*_: object, **__: object) -> None:
        raise SandBoxError(f"pinfold.{name} cannot confine anything on Windows; use WSL 2, or guarded_eval")

    return type(name, (), {"__init__": refuse, "__module__": "pinfold"})


def _kind_of(path: str) -> str:
    return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else "missing"

"""The value of `isolate=`: modules that share one sandbox, and the file that holds that sandbox's policy.

A rule's `parsed` is (the modules, the file's path or "", the file's content as `Policy.to_data` gives it).
"""

import sys

from pinfold._policy.language.syntax import Mistake
from pinfold._policy.language.values import is_module_name
from pinfold._policy.rule import Rule, is_in_package

EXPECTED = "expected modules and a policy file, as in isolate=yaml|parsers.policy"
MAX_RULES = 64
_OWN = ("pinfold", "cloudpickle", "msgspec")


def modules_of(text: str) -> tuple[str, ...]:
    names = {name.strip().removesuffix(".*") for name in text.split(",")}
    for name in sorted(names):
        top = name.partition(".")[0]
        if not is_module_name(name):
            raise Mistake(f"'{name}' is not the name of a module; {EXPECTED}")
        if top in sys.stdlib_module_names or top == "__main__":
            raise Mistake(f"'{name}' is part of Python itself, and only other packages can be isolated")
        if top in _OWN:
            raise Mistake(f"'{name}' cannot be isolated, as Pinfold needs it to talk to an isolated package")
    return tuple(sorted(names))


def shared_module(first: Rule, second: Rule) -> str:
    """A module that both rules cover, or ""."""
    pairs = ((one, other) for one in first.parsed[0] for other in second.parsed[0])
    return next((max(pair, key=len) for pair in pairs if is_in_package(*pair) or is_in_package(*pair[::-1])), "")

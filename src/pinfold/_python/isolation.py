"""Turns the import of a module that an `isolate=` rule covers into that of a stand-in.

It wraps the function through which importlib asks the finders, so no finder that a program adds can come first. It is
installed whether or not the guards are.
"""

import os
import sys

from pinfold._policy.isolation import rule_for_module
from pinfold._python.callers import call_as_program
from pinfold._session import LENT_PACKAGES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._session import Session


def install(session: "Session") -> None:
    for name in list(sys.modules):
        if rule := rule_for_module(session.policy, name):
            sys.stderr.write(
                f"pinfold: {rule.origin}: '{rule.text}': Python has imported {name} before the program, so it cannot "
                "be isolated; look for a .pth file among the installed packages that does so\n"
            )
            sys.stderr.flush()
            os._exit(125)
    original = sys.modules["_frozen_importlib"]._find_spec

    def _find_spec(name: "Any", path: "Any", target: object = None) -> object:
        spec = original(name, path, target)
        if not (isinstance(name, str) and (rule := rule_for_module(session.policy, name))):
            return spec
        _provide_cloudpickle(session)
        from pinfold._workers.host.isolate.importing import stand_in_spec

        return stand_in_spec(session, rule, name, spec, call_as_program)

    for module in filter(None, map(sys.modules.get, ("_frozen_importlib", "importlib.util"))):
        vars(module)["_find_spec"] = _find_spec


def _provide_cloudpickle(session: "Session") -> None:
    """The launcher has put a copy in the run directory if this interpreter is not Pinfold's own."""
    file = f"{session.directory}{LENT_PACKAGES}/cloudpickle/__init__.py"
    bootstrap = sys.modules["_frozen_importlib"]
    if "cloudpickle" not in sys.modules and os.path.exists(file) and not bootstrap._find_spec("cloudpickle", None):
        bootstrap._load(sys.modules["_frozen_importlib_external"].spec_from_file_location("cloudpickle", file))

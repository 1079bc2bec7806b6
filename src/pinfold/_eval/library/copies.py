"""`copy`, kept from writing to the caller's objects and from showing the source what it has copied."""

import functools
import importlib.util
from typing import Any

from pinfold._eval.budgets.budget import current
from pinfold._eval.reports import refusal
from pinfold._eval.runtime.attributes import Attributes
from pinfold._eval.runtime.ownership import is_own_class
from pinfold._policy.language.eval_rules import is_magic


@functools.cache
def guarded_copy_module() -> Any:
    """`copy` writes the state onto whatever a `__new__` returns, which could be an object of the caller's."""
    spec: Any = importlib.util.find_spec("copy")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    reconstruct = module._reconstruct

    def checked(original: Any, memo: Any, make: Any, *parts: Any) -> Any:
        def make_same_kind(*args: Any) -> Any:
            current().check()
            made = make(*args)
            if type(made) is not type(original) and any(part is not None for part in parts[1:]):
                if not is_own_class(type(made)):
                    raise refusal("copy", "copying an object gave one of some other class")
            return made

        return reconstruct(original, memo, make_same_kind, *parts)

    def find_hook(value: Any, name: str, *default: Any) -> Any:
        # The memo holds the private state of everything copied so far, and any hook may lead to the source.
        hook = getattr(value, name, *default)
        return (lambda memo: hook({})) if hook and name == "__deepcopy__" else hook

    def set_slot(value: Any, name: str, new: Any) -> None:
        if type(name) is not str or is_magic(name):
            raise refusal("copy", "the state of an object names a special attribute")
        setattr(value, name, new)

    vars(module).update(_reconstruct=checked, getattr=find_hook, setattr=set_slot)
    return module


def copy_stand_ins(attributes: Attributes) -> dict[str, Any]:
    module = guarded_copy_module()

    def deepcopy(x: Any, memo: Any = None) -> Any:
        # A memo of the source's could swap the private parts of what is copied.
        return module.deepcopy(x)

    return {"copy": module.copy, "deepcopy": deepcopy, "Error": module.Error}

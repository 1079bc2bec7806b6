"""Puts a subclass in the place of `_socket.socket`, whose own methods cannot be replaced."""

import sys

from pinfold._python import wrapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import ModuleType

    from pinfold._python.wrapping import Function


def replace(module: "ModuleType", bodies: "dict[str, Function]", retried: "Iterable[str]") -> None:
    """Each body gets the original method first. The methods in `retried` are called again after EINTR."""
    base = vars(module).get("socket")
    if base is None or base.__base__ is not object:
        return  # The module has not run yet, or is patched already.
    methods = {name: wrapping.retrying(getattr(base, name)) for name in retried}
    methods |= {name: wrapping.around(methods.get(name) or getattr(base, name), body) for name, body in bodies.items()}
    for name, method in methods.items():
        method.__name__, method.__qualname__, method.__doc__ = name, f"socket.{name}", getattr(base, name).__doc__
    subclass = type(
        "socket", (base,), {"__module__": base.__module__, "__doc__": base.__doc__, "__slots__": (), **methods}
    )
    vars(module).update(socket=subclass, SocketType=subclass)
    # If `socket` was imported first, as a template does, its class has the old base for good.
    earlier = getattr(sys.modules.get("socket"), "__dict__", {}).get("socket")
    if getattr(earlier, "__bases__", ()) == (base,) and earlier is not subclass:
        for name in methods.keys() - vars(earlier).keys():
            setattr(earlier, name, methods[name])

"""The user's own entries in the system's databases. The program may know these, although it cannot read the others."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE = "/user"  # In the run directory, for the Python layer.


def entries() -> "tuple[Any, Any]":
    """As `pwd` and `grp` give them, without a password or other members. Empty where the host has none."""
    import grp
    import pwd

    try:
        name, _, *rest = pwd.getpwuid(os.getuid())
    except KeyError:
        return (), ()
    try:
        group = grp.getgrgid(os.getgid())
    except KeyError:
        return (name, "x", *rest), ()
    return (name, "x", *rest), (group.gr_name, "x", group.gr_gid, [name] * (name in group.gr_mem))

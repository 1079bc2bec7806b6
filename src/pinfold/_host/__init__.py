"""Places a policy on this host: finds what is always granted and what is protected, and resolves every path."""

from pinfold._host.links import resolve as resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._host.placing import Program
    from pinfold._policy import Policy
    from pinfold._policy.files import FileRules


def file_rules(policy: "Policy", program: "Program | None" = None) -> "FileRules":
    """The rules as they would hold for a run from here. Without a program, the working directory is its import root."""
    from pinfold._host.placing import Program, place

    return place(policy, program or Program(import_roots=[policy.directory]))

"""Places a policy on this host: finds what is always granted and what is protected, and resolves every path."""

from pinfold._facts.links import resolve as resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._facts.file_grants import Program
    from pinfold._policy import Policy
    from pinfold._policy.decisions.files import FileRules


def file_rules(policy: "Policy", program: "Program | None" = None) -> "FileRules":
    """The rules as they would hold for a run from here. Without a program, the working directory is its import root."""
    from pinfold._facts.file_grants import Program, place

    return place(policy, program or Program(import_roots=[policy.directory]))

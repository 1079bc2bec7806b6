"""What each value of `os-sandbox=` can do. All other code asks these questions, and never tests a provider's name."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._policy.policy import Policy

_AUTO_STRENGTH = 3


class Capabilities:
    __slots__ = ("confines", "has_kernel", "has_namespaces", "name", "strength")

    def __init__(self, name: str, strength: int, *, confines: bool, has_kernel: bool, has_namespaces: bool) -> None:
        self.name = name
        self.strength = strength  # For comparing two policies: a larger number confines more.
        self.confines = confines  # The environment is filtered, and the Python layer and the limits apply.
        self.has_kernel = has_kernel  # Landlock, seccomp and the supervisor hold the rules.
        self.has_namespaces = has_namespaces  # Paths and processes outside the policy may be out of sight.

    @property
    def mounts_only_what_is_exposed(self) -> bool:
        """`auto` is weaker just because it may mount more."""
        return self.strength > _AUTO_STRENGTH


CAPABILITIES = {
    each.name: each
    for each in (
        Capabilities("auto", _AUTO_STRENGTH, confines=True, has_kernel=True, has_namespaces=True),
        Capabilities("landlock", 2, confines=True, has_kernel=True, has_namespaces=False),
        Capabilities("unshare", 4, confines=True, has_kernel=True, has_namespaces=True),
        Capabilities("bwrap", 4, confines=True, has_kernel=True, has_namespaces=True),
        Capabilities("subprocess", 1, confines=True, has_kernel=False, has_namespaces=False),
        Capabilities("none", 0, confines=False, has_kernel=False, has_namespaces=False),
    )
}


def capabilities_of(policy: "Policy") -> Capabilities:
    """Of the provider that the policy asks for. Inside a sandbox, the session has those of the one that it got."""
    return CAPABILITIES[policy.provider]

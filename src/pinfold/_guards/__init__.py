"""The Python layer, inside the sandbox. It is advisory: it explains denials and stops mistakes and misuse."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._session import Session


def install(session: "Session") -> None:
    from pinfold._guards import hook

    hook.install()

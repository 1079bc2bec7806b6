"""What a learning run did, with repeats folded."""

from pinfold._errors import printable
from pinfold._events import Event

MAX_ACCESSES = 500_000
# Not listings: the kernel layer leaves out those of import roots, whoever makes them.
_KERNEL_ACTIONS = ("read", "write", "exec", "socket", "connect", "listen", "lookup")


class Access:
    """All that both layers said about one action on one target."""

    __slots__ = ("kernel_details", "place", "program", "python_details", "spellings")

    def __init__(self) -> None:
        self.place = ""  # In the program's source, from the Python layer.
        self.program = ""  # From the kernel layer.
        self.kernel_details: tuple[str, ...] = ()
        self.python_details: tuple[str, ...] = ()
        self.spellings: tuple[str, ...] = ()  # How the program wrote the path.

    @property
    def details(self) -> tuple[str, ...]:
        return self.kernel_details + self.python_details

    @property
    def is_only_for_imports(self) -> bool:
        return self.python_details == ("import",)

    @property
    def is_by_python(self) -> bool:
        return self.program.startswith(("python", "pinfold"))

    @property
    def who(self) -> str:
        return printable(self.place or ("native code" if self.is_by_python else self.program))[:100]


class Observations:
    def __init__(self, has_kernel: bool) -> None:
        self.has_kernel = has_kernel
        self.overflowed = False
        self._accesses: dict[str, dict[str, Access]] = {}
        self._count = 0

    def add(self, event: Event) -> None:
        """Of the refusals only those by `ignore=` are kept, under the action "hidden"."""
        is_hidden = event.denial and event.denial.rule.lower().startswith("ignore=")
        if (event.denial and not is_hidden) or not event.target or "\0" in event.target + event.given:
            return
        action = "hidden" if is_hidden else event.action
        access = self._accesses.get(action, {}).get(event.target)
        if access is None or event.detail not in access.details:
            if self._count >= MAX_ACCESSES:
                self.overflowed = True
                return
            self._count += 1
        if access is None:
            access = self._accesses.setdefault(action, {})[event.target] = Access()
        if event.given and event.given not in access.spellings:
            access.spellings = (*access.spellings, event.given)[:4]
        if event.layer == "kernel":
            access.program = access.program or event.who
            access.kernel_details = tuple(dict.fromkeys((*access.kernel_details, event.detail)))[:16]
        else:
            if not access.place or access.is_only_for_imports:  # The program's own access says more.
                access.place = event.who
            access.python_details = tuple(dict.fromkeys((*access.python_details, event.detail)))[:16]

    def attempted(self, action: str) -> dict[str, Access]:
        """By target, in the order of first sight."""
        return self._accesses.get(action, {})

    def made(self, action: str) -> dict[str, Access]:
        """Without failed probes: the Python layer reports before an attempt, the kernel layer after a success."""
        if not self.has_kernel or action not in _KERNEL_ACTIONS:
            return self.attempted(action)
        return {target: access for target, access in self.attempted(action).items() if access.kernel_details}

"""What a learning run did, with repeats folded.

Two layers report. The Python layer speaks before an attempt, and knows the line of the program. The kernel layer speaks
after a success, and sees native code and other programs too. Where there is one, its word decides what was done.
"""

from collections.abc import Collection

from pinfold._errors import printable
from pinfold._events import Event

MAX_ACCESSES = 500_000
_MAX_DETAILS, _MAX_SPELLINGS = 16, 4
# Not listings: with a kernel layer or without, the Python layer reports only those that will succeed.
_KERNEL_ACTIONS = ("read", "write", "exec", "socket", "connect", "listen", "lookup")
_PYTHONS = ("python", "pinfold")


class Access:
    """All that both layers said about one action on one target."""

    __slots__ = ("announced", "kernel_details", "place", "program", "python_details", "spellings", "unannounced")

    def __init__(self) -> None:
        self.place = ""  # In the program's source, from the Python layer.
        self.program = ""  # From the kernel layer.
        self.kernel_details: tuple[str, ...] = ()
        self.python_details: tuple[str, ...] = ()
        self.spellings: tuple[str, ...] = ()  # How the program wrote the path.
        # The Python layer announces each listing that the import system is about to make, and the kernel sees them all.
        self.announced = 0
        self.unannounced = ""  # The program that made another one.

    @property
    def details(self) -> tuple[str, ...]:
        return self.kernel_details + self.python_details

    @property
    def is_by_python(self) -> bool:
        return self.program.startswith(_PYTHONS)

    @property
    def may_be_import(self) -> bool:
        """Of a source file that was read."""
        return "script" not in self.details and (self.is_by_python or not self.program)

    @property
    def who(self) -> str:
        if self.unannounced and self.python_details == ("import",):
            return "native code" if self.unannounced.startswith(_PYTHONS) else printable(self.unannounced)[:100]
        return printable(self.place or ("native code" if self.is_by_python else self.program))[:100]

    def add(self, event: Event) -> None:
        if event.given:
            self.spellings = _with(self.spellings, event.given, _MAX_SPELLINGS)
        if event.layer == "kernel":
            self.program = self.program or event.who
            self.kernel_details = _with(self.kernel_details, event.detail, _MAX_DETAILS)
            if self.announced:
                self.announced -= 1
            elif not self.unannounced or not event.who.startswith(_PYTHONS):
                self.unannounced = event.who
        else:
            if not self.place or self.python_details == ("import",):  # The program's own access says more.
                self.place = event.who
            self.python_details = _with(self.python_details, event.detail, _MAX_DETAILS)
            self.announced += event.detail == "import"


class Observations:
    def __init__(self, has_kernel: bool, searched_unwatched: Collection[str] = ()) -> None:
        """Python looks for modules in the directories `searched_unwatched` while no Python layer is there to say so."""
        self.has_kernel = has_kernel
        self.overflowed = False
        self._searched_unwatched = searched_unwatched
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
        access.add(event)

    def attempted(self, action: str) -> dict[str, Access]:
        """By target, in the order of first sight."""
        return self._accesses.get(action, {})

    def made(self, action: str) -> dict[str, Access]:
        """Without the attempts that failed."""
        if not self.has_kernel or action not in _KERNEL_ACTIONS:
            return self.attempted(action)
        return {target: access for target, access in self.attempted(action).items() if access.kernel_details}

    def is_listed_for_imports(self, directory: str) -> bool:
        """Whether it was listed, and by the import system alone."""
        access = self.attempted("list").get(directory)
        if access is None or set(access.python_details) - {"import"}:
            return False
        if directory in self._searched_unwatched and access.unannounced.startswith(_PYTHONS):
            return True
        return bool(access.python_details) and not access.unannounced


def _with(known: tuple[str, ...], item: str, most: int) -> tuple[str, ...]:
    return known if item in known else (*known, item)[:most]

"""`pwd` and `grp`, where the kernel refuses their files: the user's own entries, and an explanation for the others."""

from pinfold._errors import RulePermissionError
from pinfold._facts.own_user import FILE
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Open
from pinfold._python import wrapping
from pinfold._python.files.locating import decide
from pinfold._session import read_data

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from pinfold._errors import Denial
    from pinfold._python.wrapping import Function
    from pinfold._session import Session

# Of each module: its place in the launcher's file, the system's file, its type, and its functions.
_DATABASES = {
    "pwd": (0, "/etc/passwd", "struct_passwd", "getpwnam", "getpwuid", "getpwall"),
    "grp": (1, "/etc/group", "struct_group", "getgrnam", "getgrgid", "getgrall"),
}


def patch(module: "ModuleType", session: "Session") -> None:
    place, path, entry_type, by_name, by_number, all_entries = _DATABASES[module.__name__]
    known: list[tuple[object, ...]] = []

    # Both wait for a call, since most programs only import these modules.
    def own_entry() -> tuple[object, ...]:
        if not known:
            known.append(read_data(session.directory + FILE)[place])
        return known[0]

    def refusal() -> "Denial | None":
        answer = decide(session.rules, Open(path))
        return answer.denial if isinstance(answer, Deny) else None

    def finder(field: int) -> "Function":
        def find(original: "Function", *key: object, **named: object) -> object:
            own = own_entry()
            is_own = own and key == (own[field],) and type(key[0]) is type(own[field]) and not named
            if is_own and (session.policy.learning or refusal()):
                return getattr(module, entry_type)(own)
            try:
                return original(*key, **named)
            except KeyError as error:
                if denial := refusal():
                    error.add_note(str(denial))
                    vars(error)["denial"] = denial
                raise

        return find

    def list_all(original: "Function") -> object:
        if denial := refusal():  # libc would answer with an empty list.
            raise RulePermissionError(denial)
        return original()

    wrapping.replace(module, by_name, wrapping.around, finder(0))
    wrapping.replace(module, by_number, wrapping.around, finder(2))
    wrapping.replace(module, all_entries, wrapping.around, list_all)

"""Explains a refused import. The suggested rule also names the other imports that the program is about to make."""

import os
import sys

from pinfold._errors import Denial, RuleModuleNotFoundError
from pinfold._facts import answers
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Open
from pinfold._policy.rule import quote
from pinfold._python import callers, denials
from pinfold._python.files.locating import decide, locate
from pinfold._python.imports import statements

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold._policy.decisions import Operation
    from pinfold._session import Session

_installed: set[str] = set()


def for_import(session: "Session", module: str, names: "Sequence[object]") -> RuleModuleNotFoundError | None:
    """None if the module is allowed, or if each name that is taken from it is an allowed submodule."""
    denial = _denial(session, module, names)
    if denial is None:
        return None
    if is_absent(session, module):
        # No rule would help, so this is no refusal to report. Some programs look for Python's own words.
        top = module.partition(".")[0]
        return RuleModuleNotFoundError(Denial("import", top, f"it is not installed (No module named {top!r})"))
    reason = denial.reason
    if session.asks:
        from pinfold._policy.decisions.questions import Import

        if (remark := _ask(session, Import(module))) is None:
            return None
        reason += remark
    if not _exists(module.partition(".")[0]):
        reason += "; it is not installed, so the rule helps only if it is one of the program's own modules"
    certain = [module]
    possible: list[str] = []
    for statement in statements.of_running_program():
        if _denial(session, statement.module, statement.names) and not is_absent(session, statement.module):
            (certain if statement.is_certain else possible).append(statement.module)
    certain = _outermost(certain, [])
    if possible := _outermost(possible, certain):
        reason += f"; depending on what runs, the program also imports {', '.join(possible)}"
    suggestion = "python-import=" + ", ".join(map(quote, certain))
    return RuleModuleNotFoundError(denials.record(Denial("import", module, reason, suggestion)))


def for_unreadable(session: "Session", module: str, source: str, is_found: bool) -> RuleModuleNotFoundError | None:
    """For one of the program's own modules, if the policy keeps its source or its directory from being read."""
    answer = decide(session.rules, _reading_of(source, is_found))
    if not isinstance(answer, Deny) or answer.is_hidden or answer.fails_anyway:
        return None
    rule = session.policy.import_rule(module)
    if rule and module.startswith(rule.value):  # Its directory was not on the path when the run started.
        reason, suggestion = f"no rule exposes '{answer.denial.target}'", answer.denial.suggestion
    else:
        reason = "it is one of the program's own modules, and no python-import rule names it"
        suggestion = f"python-import={quote(module.partition('.')[0])}"
    return RuleModuleNotFoundError(denials.record(Denial("import", module, reason, suggestion)))


def ask_for_source(session: "Session", module: str, source: str, is_found: bool) -> bool:
    """For one of the program's own modules that a library imports. Returns whether to search for it again."""
    from pinfold._policy.decisions.questions import Import

    operation = _reading_of(source, is_found)
    if not isinstance(decide(session.rules, operation), Deny):
        return not is_found and _forget_listings()  # The rule may have come since its directory was searched.
    if not session.policy.import_rule(module) and _ask(session, Import(module)) is not None:
        return False
    return _ask(session, operation) is None


def _ask(session: "Session", operation: "Operation") -> str | None:
    from pinfold._python import asking

    remark = asking.request(session, operation)
    if remark is None:
        _forget_listings()
    return remark


def _forget_listings() -> bool:
    """The import system has taken a directory that it could not list for an empty one."""
    for finder in list(sys.path_importer_cache.values()):
        if forget := getattr(finder, "invalidate_caches", None):
            forget()
    return True


def _reading_of(source: str, is_found: bool) -> Open:
    directory = os.path.dirname(source.removesuffix("__init__.py").rstrip("/"))
    return Open(locate(source if is_found else directory or "."))


def is_absent(session: "Session", module: str) -> bool:
    """Whether plain Python would not find it either. A mount namespace may hide a directory on the path."""
    top = module.partition(".")[0]
    entries = [entry for entry in _entries() if not (callers.is_installed(entry + "/") or entry.endswith(".zip"))]
    return not _exists(top) and all(session.rules.shows(locate(os.path.join(entry, top))) for entry in entries)


def _denial(session: "Session", module: str, names: "Sequence[object]") -> Denial | None:
    denial = session.policy.deny_import(module, _is_installed)
    if denial and names and not any(session.policy.deny_import(f"{module}.{name}") for name in names):
        return None
    return None if denial and _is_in_workspace(session, module.partition(".")[0]) else denial


def _is_in_workspace(session: "Session", top: str) -> bool:
    """An `Interpreter`'s code may import what it could have written itself."""
    workspace = callers.workspace()
    places = answers.places_of_module(top) if workspace else []
    return bool(places) and all(
        place.startswith(workspace + "/") and not isinstance(decide(session.rules, Open(place, writes=True)), Deny)
        for place in places
    )


def _exists(top: str) -> bool:
    if top in sys.modules or top in sys.stdlib_module_names or answers.places_of_module(top):
        return True
    if any(os.access(os.path.join(entry, top + end), os.F_OK) for entry in _entries() for end in ("", ".py", ".pyc")):
        return True
    # setuptools installs some editable projects through a finder of their own.
    finders = [sys.modules.get(getattr(finder, "__module__", "")) for finder in sys.meta_path or ()]
    return any(top in getattr(finder, "MAPPING", ()) for finder in finders)


def _entries() -> list[str]:
    return [entry for entry in sys.path if type(entry) is str]


def _is_installed(top: str) -> bool:
    if top not in _installed and answers.is_installed(top):
        _installed.add(top)
    return top in _installed


def _outermost(modules: list[str], others: list[str]) -> list[str]:
    """Without repeats, and without those that a rule for another one covers."""
    parents = tuple(f"{module}." for module in (*modules, *others))
    return [module for module in dict.fromkeys(modules) if module not in others and not module.startswith(parents)]

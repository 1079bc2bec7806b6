"""`stat`, `access` and their kin. They need no rule, so they are trapped only to be recorded, and always continue."""

import os

from pinfold._errors import Denial
from pinfold._facts.answers import about_files
from pinfold._facts.links import resolve
from pinfold._os.linux.notify import TrappedCall
from pinfold._os.linux.raw import AT_FDCWD
from pinfold._os.supervisor.files.paths import AT_SYMLINK_NOFOLLOW, PathResolver, installed_prefixes
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.file_operations import Stat
from pinfold._policy.decisions.files import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pinfold._os.supervisor.judge import Judge

# These take a directory and a path, and their flags at this position, if they have any.
_AT_DIRECTORY = {"newfstatat": 3, "statx": 2, "faccessat": None, "faccessat2": 3}
_MAX_REMEMBERED = 100_000


class StatProbes:
    def __init__(self, judge: "Judge", paths: PathResolver, nearby: "Sequence[str]", roots: "Sequence[str]") -> None:
        self._judge = judge
        self._paths = paths
        self._nearby = nearby
        self._installed = installed_prefixes(judge.rules.files)
        self._import_roots = {resolve(root or ".") for root in roots}
        self._reported: set[tuple[str, str, bool]] = set()

    def handle(self, call: TrappedCall) -> None:
        try:
            self._record(call)
        except OSError:
            pass  # The kernel will give the call its own error.
        call.proceed()

    def _record(self, call: TrappedCall) -> None:
        directory, address = call.arguments[:2] if call.name in _AT_DIRECTORY else (AT_FDCWD, call.arguments[0])
        text = call.read_text(address)
        if text.startswith(self._installed) and "/../" not in text:
            return
        position = _AT_DIRECTORY.get(call.name)
        keeps_last_link = call.name == "lstat" or bool(position and call.arguments[position] & AT_SYMLINK_NOFOLLOW)
        found = self._paths.resolve(call, directory, text, not keeps_last_link)
        path, detail = found.path, "chdir" if call.name == "chdir" else ""
        look = path, detail, text.startswith("/")
        is_search_for_modules = path in self._import_roots and not detail
        if look in self._reported or is_search_for_modules or is_within(path, "/proc") or not os.path.lexists(path):
            return
        if len(self._reported) < _MAX_REMEMBERED:
            self._reported.add(look)
        answer = self._judge.rules.settle(Stat(path), about_files)
        if not isinstance(answer, Deny):
            self._judge.record_success(call, "look", path, detail, found.given)
        # Libraries probe for many of the system's files, and do without. An ignored name still exists for `stat`.
        elif not answer.is_hidden and any(is_within(path, tree) for tree in self._nearby):
            reason = f"it exists, but seemed missing, because os-sandbox={self._judge.rules.policy.provider} hides it"
            self._judge.refusal(call, Denial("read", path, reason, answer.denial.suggestion), answer.errno)

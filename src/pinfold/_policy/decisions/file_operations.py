"""Operations on files, and the facts that they may need. Every path is absolute, with its links resolved."""

import errno

from pinfold._errors import Denial
from pinfold._policy.decisions import ALLOW, Allow, Deny, Fact, Facts, Rules
from pinfold._policy.decisions.files import is_within

MISSING, LINK, DIRECTORY, FILE, UNKNOWN = "missing", "link", "directory", "file", "unknown"
# The search for hidden names keeps every other supervised call waiting.
MAX_NAMES_BELOW = 200_000
# libc tries these before it reads its files or asks a name server. They would look names up past the policy.
_SYSTEM_DAEMONS = (
    "/run/nscd/",
    "/var/run/nscd/",
    "/run/systemd/resolve/",
    "/run/systemd/userdb/",
    "/run/avahi-daemon/",
)
# What an operation expects to find at its path.
_EXISTING, _NEW, _EITHER = "existing", "new", "either"


class KindOf(Fact):
    """What stands at the path itself: MISSING, LINK, DIRECTORY, FILE (all else), or UNKNOWN in a closed directory."""

    def __init__(self, path: str) -> None:
        self.path = path


class NamesBelow(Fact):
    """Every name below a directory, as "/sub/name". None if there are over MAX_NAMES_BELOW, or some are unreadable."""

    def __init__(self, path: str) -> None:
        self.path = path


class ResolvesTo(Fact):
    """A pair: where a path with symbolic links in it leads now, and the links on the way. A loop leads to ""."""

    def __init__(self, path: str) -> None:
        self.path = path


class IsOwnSocket(Fact):
    """Whether a process of this sandbox bound the Unix socket at the path, and still holds it."""

    def __init__(self, path: str) -> None:
        self.path = path


def _answer(
    rules: Rules,
    facts: Facts,
    denial: Denial | None,
    path: str,
    expects: str,
    *,
    is_exclusive: bool = False,
    is_nameless: bool = False,
) -> Allow | Deny:
    """Chooses the error for a denial. Where the call would fail in any case, that is the call's own error."""
    if denial is None:
        return ALLOW
    if rules.files.is_hidden(path):
        is_absent = expects == _EXISTING and facts[KindOf(path)] == MISSING
        return Deny(denial, errno.ENOENT, is_hidden=True, fails_anyway=is_absent)
    kind = facts[KindOf(path)]
    if expects == _EXISTING and kind == MISSING:
        return Deny(denial, errno.ENOENT, fails_anyway=True)
    if expects == _NEW and kind != MISSING and rules.shows(path):
        return Deny(denial, errno.EEXIST, fails_anyway=True)  # `makedirs` counts on this from the directories above.
    from pinfold._policy.decisions.suggestions import with_lasting_rule

    is_new = expects != _EXISTING and kind in (MISSING, UNKNOWN)
    denial = with_lasting_rule(denial, rules.files, is_new=is_new, is_exclusive=is_exclusive, is_nameless=is_nameless)
    return Deny(denial, errno.ENOENT if expects == _EXISTING and not rules.shows(path) else errno.EACCES)


class _OnPath:
    __slots__ = ("path",)

    def __init__(self, path: str) -> None:
        self.path = path


class Open:
    """Opening a file, or listing a directory. Truncating and creating are writing."""

    __slots__ = ("creates", "exclusive", "path", "writes")

    def __init__(self, path: str, *, writes: bool = False, creates: bool = False, exclusive: bool = False) -> None:
        self.path = path
        self.writes = writes or creates
        self.creates = creates
        self.exclusive = exclusive  # O_EXCL. It changes only the suggested rule.

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial = rules.files.deny_write(self.path) if self.writes else rules.files.deny_list(self.path)
        if denial and not (self.writes or denial.rule) and _is_behind_changed_link(rules, facts, self.path):
            return ALLOW
        expects = _EITHER if self.creates else _EXISTING
        return _answer(rules, facts, denial, self.path, expects, is_exclusive=self.exclusive)


def _is_behind_changed_link(rules: Rules, facts: Facts, path: str) -> bool:
    """Whether a rule's path leads here since the host has changed a link, as Kubernetes does to update a Secret."""
    files = rules.files
    for grant in files.exposed.values():
        if grant.rule and grant.rule.value != grant.path:
            now, links = facts[ResolvesTo(grant.rule.value)]
            if now and now != "/" and is_within(path, now) and not files.deny_read(grant.path + path[len(now) :]):
                # What lies in /proc depends on who looks, and a link that the program can write is not the host's.
                places = (now, *links)
                if not any(is_within(place, "/proc") for place in places) and all(map(files.deny_write, links)):
                    return True
    return False


class Stat(_OnPath):
    """Finding out about a path without opening it. It needs no rule, but `ignore=` and a mount namespace hide."""

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        is_seen = rules.shows(self.path) and not rules.files.is_hidden(self.path)
        return _answer(rules, facts, None if is_seen else rules.files.deny_list(self.path), self.path, _EXISTING)


class MakeDirectory(_OnPath):
    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return _answer(rules, facts, rules.files.deny_mkdir(self.path), self.path, _NEW)


class MakeNode(_OnPath):
    """Making a FIFO or an empty file with `mknod`."""

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return _answer(rules, facts, rules.files.deny_change(self.path), self.path, _NEW)


class MakeSymlink(_OnPath):
    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial = rules.files.deny_change(self.path) or rules.files.deny_redirect(self.path)
        return _answer(rules, facts, denial, self.path, _NEW, is_nameless=True)


class Change(_OnPath):
    """Removing a name, or changing the mode, owner, times, length or extended attributes of what it names."""

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return _answer(rules, facts, rules.files.deny_change(self.path), self.path, _EXISTING)


class Execute(_OnPath):
    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return _answer(rules, facts, rules.files.deny_exec(self.path), self.path, _EXISTING)


class Link:
    """A hard link. `old` is "" for what has no name, such as a memfd."""

    def __init__(self, old: str, new: str) -> None:
        self.old = old
        self.new = new

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        # The new name could be written through, so the old one must be writable too.
        if self.old and isinstance(answer := Change(self.old).judge(rules, facts), Deny):
            return answer
        is_symlink = self.old and facts[KindOf(self.old)] in (LINK, UNKNOWN)
        return (MakeSymlink if is_symlink else MakeNode)(self.new).judge(rules, facts)


class Rename:
    def __init__(self, old: str, new: str, *, exchanges: bool = False) -> None:
        self.old = old
        self.new = new
        self.exchanges = exchanges

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        old, new = self.old, self.new
        if denial := rules.files.deny_move(old):
            return _answer(rules, facts, denial, old, _EXISTING)
        if denial := rules.files.deny_move(new):
            return _answer(rules, facts, denial, new, _EITHER)
        for source, target in [(old, new), (new, old)] if self.exchanges else [(old, new)]:
            for deny in (_deny_carried_link, _deny_carried_secret):
                if denial := deny(rules, facts, source, target):
                    return Deny(denial, errno.EACCES)
        return ALLOW


def _deny_carried_link(rules: Rules, facts: Facts, source: str, target: str) -> Denial | None:
    """A symbolic link, moved itself or inside a directory, must not come to stand on the way to a granted path."""
    denial = rules.files.deny_redirect(target)
    if denial is None or facts[KindOf(source)] in (LINK, UNKNOWN):
        return denial
    for granted in rules.files.granted_paths:
        path = source
        for name in granted[len(target) :].split("/")[1:] if is_within(granted, target) else ():
            path += "/" + name
            if facts[KindOf(path)] in (LINK, UNKNOWN):
                return denial
    return None


def _deny_carried_secret(rules: Rules, facts: Facts, source: str, target: str) -> Denial | None:
    """A directory that holds a hidden name stays where it is, and none may be moved to where a name becomes hidden."""
    files = rules.files
    if not files.has_ignores or (files.is_always_granted(source) and files.is_always_granted(target)):
        return None
    names = facts[NamesBelow(source)] if facts[KindOf(source)] in (DIRECTORY, UNKNOWN) else ()
    if names is None:
        reason = (
            f"what it holds cannot be checked against ignore=: it has over {MAX_NAMES_BELOW} names, or a closed part"
        )
        return Denial("write", source, reason)
    for name in names:
        for path in (source + name, target + name):
            if files.is_hidden(path) and (hidden := files.deny_write(path)):
                return Denial(
                    "write", source, f"it holds a name that is {hidden.reason}", "", hidden.rule, hidden.origin
                )
    return None


class BindUnix(_OnPath):
    """The path of an abstract socket is its name, with the zero byte that it begins with."""

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial = _deny_abstract("listen", self.path) or rules.files.deny_change(self.path)
        return Deny(denial, errno.EACCES) if denial else ALLOW


class ConnectUnix(_OnPath):
    """Connecting, or sending a datagram. An abstract socket is named as for `BindUnix`."""

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        path = self.path
        if denial := _deny_abstract("connect", path):
            return Deny(denial, errno.ECONNREFUSED)
        if facts[IsOwnSocket(path)]:
            return Allow(is_own=True)
        if path.startswith(_SYSTEM_DAEMONS) and path not in rules.files.exposed:
            denial = Denial("connect", path, "this service would look names up past the policy")
            return Deny(denial, errno.ENOENT, fails_anyway=True)
        denial = rules.files.deny_socket(path)
        if denial is None:
            return ALLOW
        if facts[KindOf(path)] == MISSING and rules.shows(path):
            return Deny(denial, errno.ENOENT, fails_anyway=True)
        return Deny(denial, errno.ECONNREFUSED)


def _deny_abstract(action: str, path: str) -> Denial | None:
    if path.startswith("/"):
        return None
    return Denial(action, "@" + path[1:], "no rule can open an abstract Unix socket; use a path")

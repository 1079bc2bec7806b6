"""Which path a suggested `expose-` rule names. The learner chooses its paths by the same tests.

A suggestion must work on the next run, and must be no wider than what `learn` would write. The refused path itself is
the first choice. Its directory takes its place if the name will be another next time, or if the learner would fold the
directory's files into one rule. A directory such as `~` or `/tmp` is never suggested.
"""

from pinfold._denial import Denial, with_remark, with_suggestion
from pinfold._policy.decisions.files import FileRules, is_within, lineage
from pinfold._policy.rule import matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

MANY = 5  # Files in one directory, from which on one rule for the directory is better.
CONTROL_GROUPS = "/sys/fs/cgroup"

PLACEHOLDERS = (".gitkeep", ".gitignore")  # A directory that holds only these counts as empty.
# Libraries and runtimes ask for these, and they hold no secret.
KERNEL_FACTS = """/proc/cgroups /proc/filesystems /proc/uptime /proc/version /proc/version_signature
    /proc/sys/kernel/osrelease /proc/sys/kernel/ngroups_max /proc/sys/kernel/cap_last_cap /proc/sys/crypto/fips_enabled
    /proc/sys/net/core/somaxconn""".split()
_MAX_NAMES_CHECKED = 1000
_KERNEL_DIRECTORIES = ("/proc", "/sys", "/dev")
_SYSTEM_DIRECTORIES = """/ /boot /dev /etc /home /media /mnt /opt /proc /root /run /srv /sys /tmp /usr /usr/local /var
    /var/lib /var/log /var/run /var/tmp""".split()
_HOME_DIRECTORIES = (".cache", ".config", ".local", ".local/share", ".local/state")
_SECRET_FILES = """.env .env.* .ssh .aws .azure .gnupg .kube .docker .netrc .pgpass .pypirc .npmrc .git-credentials
    gcloud credentials credentials.* secrets secrets.* id_rsa id_ecdsa id_ed25519 shadow *.pem *.key *.p12
    *.pfx""".split()
_DIGIT, _HEX = "[0-9]", "[0-9a-f]"
_DATED = (_DIGIT * 5, "[-_:.]".join([_DIGIT * 2] * 3))


def is_broad(path: str, home: str) -> bool:
    """Whether a directory holds far more than any one program's files."""
    if home and (is_within(home, path) or path.removeprefix(home + "/") in _HOME_DIRECTORIES):
        return True
    return path in _SYSTEM_DIRECTORIES


def looks_secret(path: str) -> bool:
    return any(matches(pattern, name) for name in path.split("/") for pattern in _SECRET_FILES)


def may_stand_for_its_files(directory: str, files: FileRules) -> bool:
    if is_broad(directory, files.home) or any(is_within(directory, top) for top in _KERNEL_DIRECTORIES):
        return False
    return directory == files.directory or not is_within(files.directory, directory)


def is_dated(name: str) -> bool:
    """Whether it holds a date, a time, a long counter or a hash, so that the next run will use another name."""
    if any(matches(f"*{pattern}*", name) for pattern in _DATED):
        return True
    return matches(f"*{_HEX * 12}*", name) and any(map(str.isdigit, name))


def is_temporary(name: str, is_exclusive: bool) -> bool:
    """Whether it looks made up on the spot. `mkstemp` creates exclusively, and draws six letters of either case."""
    words = "".join(character if character.isalnum() else " " for character in name).split()
    if any(len(word) >= 9 and word.startswith("tmp") and any(map(str.isdigit, word)) for word in words):
        return True
    if {"tmp", "temp", "part"} & set(words) and (is_dated(name) or matches(f"*{_DIGIT * 3}*", name)):
        return True
    return is_exclusive and any(len(word) >= 6 and matches("*[a-z0-9][A-Z]*", word[-6:]) for word in words)


def foldable_directories(files: FileRules, names_in: "Callable[[str], Iterable[str]]") -> list[tuple[str, str]]:
    """Each (key, directory) for which one more refused file would make the learner name the directory.

    The launcher asks this, since the sandbox may not list such a directory. `names_in` may raise `OSError`.
    """
    below: dict[tuple[str, str], set[str]] = {}
    for path, grant in files.exposed.items():
        for directory in lineage(path)[1:]:
            below.setdefault(("expose-rw" if grant.access == "write" else "expose-ro", directory), set()).add(path)
    found = []
    for (key, directory), paths in below.items():
        has_many = len(paths) + 1 >= MANY
        if not (has_many or key == "expose-rw") or directory == files.directory:
            continue
        if may_stand_for_its_files(directory, files) and not looks_secret(directory.rpartition("/")[2]):
            try:
                others = (n for n in names_in(directory) if f"{directory}/{n}" not in paths and n not in PLACEHOLDERS)
                # With few rules, it must be an output directory: one that holds nothing but what they name.
                if all(has_many and at < _MAX_NAMES_CHECKED and not looks_secret(n) for at, n in enumerate(others)):
                    found.append((key, directory))
            except OSError:
                continue
    return found


def with_lasting_rule(
    denial: Denial, files: FileRules, *, is_new: bool = False, is_exclusive: bool = False, is_nameless: bool = False
) -> Denial:
    """`is_nameless` says that no rule can name this path: it is a symbolic link, or is known to be temporary."""
    path = denial.target
    key, _, field = denial.suggestion.partition("=")
    if denial.action not in ("read", "write") or field != files.portable(path):
        return denial
    directory, _, name = path.rpartition("/")
    directory = directory or "/"
    if is_within(path, CONTROL_GROUPS) and key == "expose-ro":  # A group's name changes with each login or container.
        return _suggesting(denial, f"{key}={CONTROL_GROUPS}")
    if path.startswith("/proc/") and path.split("/")[2].isdigit():
        return _suggesting(denial, "", "; no rule can name another process, whose number changes")
    if name.startswith("pytest-cache-files-"):  # It is renamed at once, which is no reason to open the project.
        return _suggesting(denial, "", "; pytest does without its cache, or uses a writable .pytest_cache that exists")
    repository, store, _ = path.partition("/.git/objects/")  # Every name in it is a hash.
    if store:
        return _suggesting(denial, f"{key}={files.portable(repository + '/.git/objects')}")
    for above in lineage(path):
        if above != path and (key, above) in files.foldable:
            return _suggesting(denial, f"{key}={files.portable(above)}")
        if above in files.exposed:  # This read-only rule would outweigh one for a directory above it.
            break
    needs_directory = is_nameless or (is_new and is_temporary(name, is_exclusive))
    prefers_directory = (
        is_new and directory != files.directory and (is_dated(name) or directory.endswith("/__pycache__"))
    )
    if (needs_directory or prefers_directory) and may_stand_for_its_files(directory, files):
        return _suggesting(denial, f"{key}={files.portable(directory)}")
    if needs_directory or is_broad(path, files.home):
        wide = directory if needs_directory else path
        advice = f"; only a rule for all of '{wide}' would allow it, which is too wide: use a directory below it"
        return _suggesting(denial, "", advice)
    return denial


def _suggesting(denial: Denial, suggestion: str, advice: str = "") -> Denial:
    return with_suggestion(with_remark(denial, advice), suggestion)

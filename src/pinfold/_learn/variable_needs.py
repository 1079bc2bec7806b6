"""The environment variables that a run used.

Only Python code can be watched reading one. For the interpreter, the C library and other programs, the learner goes by
what they are known to read, and by the names that their files contain.
"""

import mmap
import os
import re
from collections.abc import Iterator

from pinfold._learn.observations import Observations
from pinfold._policy.review.risks import is_secret_variable

_CHANGING_RESULTS = ("TZ", "PYTHONHASHSEED", "PYTHONIOENCODING", "PYTHONOPTIMIZE", "PYTHONUTF8")
_LOCALE = re.compile(r"LANG|LANGUAGE|LC_[A-Z]+")
_SCRIPTS = (".sh", ".bash", ".js", ".mjs", ".cjs", ".ts", ".pl", ".rb", ".php")
_PLAIN_LOCALES = ("", "c", "posix", "c.utf8")
# Most programs contain these names, and do as well with the sandbox's own values or with none.
_OF_ANY_SESSION = """_ COLUMNS DISPLAY EDITOR HOME HOSTNAME LINES LOGNAME MAIL OLDPWD PAGER PATH PS1 PS2 PWD SHELL SHLVL
    TERM TMPDIR USER VISUAL""".split()


def read_by_name(seen: Observations) -> Iterator[tuple[str, str]]:
    """Each variable that is set and was certainly read, with who read it."""
    for name, access in seen.made("env").items():
        if name in os.environ:
            yield name, access.who
    # In a UTF-8 locale, Python itself behaves as it does without one.
    heeds_locale = bool(seen.made("exec")) or "locale" in seen.made("import")
    for name, value in os.environ.items():
        locale = value.lower().replace("-", "")
        if name in _CHANGING_RESULTS:
            yield name, "the interpreter"
        elif _LOCALE.fullmatch(name) and locale not in _PLAIN_LOCALES and (heeds_locale or "utf8" not in locale):
            yield name, "the C library"


def named_in_programs(seen: Observations) -> Iterator[tuple[str, str, bool]]:
    """Each variable that is set and that a program or its script mentions, with that file and if it looks secret."""
    names = [name for name in os.environ if name not in _OF_ANY_SESSION and not _LOCALE.fullmatch(name)]
    names = [name for name in names if name.isascii() and name.isidentifier() and (name.isupper() or "_" in name)]
    scripts = [
        path
        for path, access in seen.made("read").items()
        if path.endswith(_SCRIPTS) and access.program and not access.is_by_python
    ]
    for path in [*seen.made("exec"), *scripts]:
        if not os.path.basename(path).startswith("python") and os.path.isfile(path):
            for name in _words_in(path, names):
                names.remove(name)
                yield name, os.path.basename(path), is_secret_variable(name)


def _words_in(path: str, words: list[str]) -> list[str]:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            # With the word first, the search runs at the speed of a plain `find`.
            return [word for word in words if re.search(rf"{word}(?<!\w{word})(?!\w)".encode(), content)]
    except (OSError, ValueError):  # ValueError is for an empty file.
        return []

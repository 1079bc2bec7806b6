"""Reads the path of a URL as a server might, and matches it against the pattern of an `http` rule.

Servers differ: some decode `%2F`, some take a backslash for a slash, some drop `;parameters`, some ignore case. So a
path has two readings, the strictest and the loosest. An ALLOW rule must match both, and a DENY rule either. That is
sound only without dot segments, which could take a path anywhere in between. Plain ones are removed before the request
is sent on, and a path that hides one is refused.
"""

import re
from urllib.parse import unquote

from pinfold._policy.rule import as_literal, matches, names_matched

_ESCAPE = re.compile(r"%([0-9A-Fa-f]{2})")
_PLAIN = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*/?")
_HIDDEN_DOTS = re.compile(r"(^|/)\s*\.\.?\s*($|[/;?#\0])")
_MAX_DECODINGS = 4
_LITERAL_STAR = "\ue000"  # Stands for a `*` that is no wildcard.


def without_dot_segments(path: str) -> str:
    """What is sent to the server. It is the path as the program wrote it, unless that has a dot segment."""
    kept: list[str] = []
    names = path.split("/")[1:]
    for name in names:
        dots = name.lower().replace("%2e", ".")
        if dots == "..":
            del kept[-1:]
        elif dots != ".":
            kept.append(name)
    ends_in_dots = names[-1].lower().replace("%2e", ".") in (".", "..")
    return "/" + "/".join(kept + [""] * ends_in_dots)


def readings(path: str) -> tuple[str, str] | None:
    """The strict and the loose reading, or None if servers could disagree about where the path leads."""
    if _PLAIN.fullmatch(path):
        return path, path
    path = path.replace("*", "%2A")
    decoded = _decoded(path)
    if _ESCAPE.search(decoded) or _HIDDEN_DOTS.search(decoded):
        return None
    # Some servers drop a parameter before they decode it, and others after.
    if any("/" in _decoded(name).partition(";")[2] for name in path.split("/")):
        return None
    return _strict(path), _loose(path)


def _strict(path: str) -> str:
    """Clients differ in what they escape, so only the escapes that could change a path's structure are kept."""

    def normal(escape: re.Match[str]) -> str:
        character = chr(int(escape[1], 16))
        return character if "!" <= character <= "~" and character not in "/;%?#*" else escape[0].upper()

    return _ESCAPE.sub(normal, path)


def _decoded(path: str) -> str:
    for _ in range(_MAX_DECODINGS):
        path = unquote(path)
    return path.replace("\\", "/")


def _loose(path: str) -> str:
    text = "*".join(_decoded(part).replace("*", _LITERAL_STAR) for part in path.split("*"))
    return re.sub("/+", "/", re.sub(";[^/]*", "", text))


class PathPattern:
    def __init__(self, pattern: str) -> None:
        self._readings = _strict(pattern), _loose(pattern)

    def allows(self, path: tuple[str, str]) -> bool:
        """A `*` at the end, and `**` anywhere, stand for any text. Any other `*` stays within one name."""
        return all(_matches_names(pattern, reading) for pattern, reading in zip(self._readings, path, strict=True))

    def denies(self, path: tuple[str, str]) -> bool:
        """Here each `*` stands for any text, case does not count, and a path covers all below it."""
        pattern = _glob(self._readings[1].lower().removesuffix("/*").replace("/**/", "*/").rstrip("/"))
        strict, loose = (reading.lower() for reading in path)
        # Some servers stop at these characters, drop a final dot or space, or take `.json` for a format.
        cut = re.sub(r"(?<![.\s])[.\s]++(?=/|$)", "", re.split("[?#\0]", loose)[0])
        forms = (strict, loose, cut, loose.rpartition(".")[0] or loose)
        return any(matches(pattern + "/*", form + "/") for form in forms)


def _glob(pattern: str) -> str:
    return "*".join(map(as_literal, pattern.split("*")))


def _matches_names(pattern: str, path: str) -> bool:
    if pattern.find("*") == len(pattern) - 1:  # As most patterns are.
        return path.startswith(pattern[:-1])
    names = path.split("/")
    counts = names_matched(map(_glob, pattern.split("/")), names)
    return bool(counts) if pattern.endswith("*") else len(names) in counts

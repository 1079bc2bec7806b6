"""Spellings from shells, Windows and other formats, which a policy reads as plain text.

`ignore=$HOME/keys` is a valid rule that hides nothing. A file may really have such a name, so these are warnings and
not errors. Quoting a value says that it is meant as it stands.
"""

_NAME = frozenset("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_")
_EXTENSIONS = ".pem .key .crt .p12 .pfx .log .db .sqlite .bak .csv .json .txt .py".split()
_SEPARATORS = ";| :\uff0c\uff1b\u3001"
_PATH_MARKS = frozenset(".*/$~")
_STRAY_QUOTES = "\"'`\u201c\u201d\u2018\u2019\u00ab\u00bb"


def with_braces(written: str) -> str:
    """The text with each `$NAME`, `$(NAME)`, `%NAME%`, `{NAME}` and `$env:NAME` as `${NAME}`."""
    if written.startswith(("'", '"{')) or ("$" not in written and "%" not in written and "{" not in written):
        return written
    result, at = "", 0
    while at < len(written):
        if skipped := next((mark for mark in ("\\${", "\\$", "${") if written.startswith(mark, at)), ""):
            result, at = result + skipped, at + len(skipped)
            continue
        name, end = _variable_at(written, at)
        result, at = (f"{result}${{{name}}}", end) if name else (result + written[at], at + 1)
    return result


def _variable_at(text: str, at: int) -> tuple[str, int]:
    for opener, closer in (("$env:", ""), ("$(", ")"), ("$", ""), ("%", "%"), ("{{", "}}"), ("{", "}")):
        if text.startswith(opener, at):
            start = end = at + len(opener)
            while end < len(text) and text[end] in _NAME:
                end += 1
            name = "PWD" if text[start:end] == "pwd" else text[start:end]
            # Names such as `Outer$Inner.class`, `{id}` and `%2F%` are ordinary, and so are passwords with a `$`.
            starts_a_name = at == 0 or text[at - 1] in '"/:'
            is_likely = (name.isupper() and len(name) > 2) or (opener[0] == "$" and starts_a_name)
            if name and is_likely and not name[0].isdigit() and text.startswith(closer, end):
                return name, end + len(closer)
    return "", at


def misread_path(written: str) -> tuple[str, list[str]]:
    """How a path or a pattern will be read against its writer's intent, or ""; then the items that were meant.

    The list is empty where the intent is a guess.
    """
    if (braced := with_braces(written)) != written:
        return f"a variable is expanded only with braces: write {braced}", [braced]
    if written.startswith(('"', "'")):
        return "", []
    bare = _without_variables(written)
    if not bare.isprintable():
        meant = ["".join(filter(str.isprintable, word)) for word in written.split()]
        return "it holds a character that cannot be seen; type it again", meant if _are_paths(meant) else []
    before, _, comment = written.partition("#")
    if comment and before.strip("*?./") and not before.endswith("/"):
        meant = [before] if _are_paths([before]) else []
        return f"a comment needs a space before its '#': write {before} #{comment}", meant
    if "\\" in bare:
        is_path = not any(mark in written for mark in ("\\.", "^", "\\ ")) or written.startswith(".\\")
        meant = [written.replace("\\", "/")] if is_path else []
        return "a backslash is plain text; write '/' between names, and '*' for any text", meant
    if bare.strip(_STRAY_QUOTES) != bare:
        meant = [written.strip(_STRAY_QUOTES)]
        return f"the quotation mark is part of the name: write {meant[0]}", meant
    if bare.startswith(("=", "- ")) or bare.upper().startswith(("DENY:", "ALLOW:")):
        return "what stands before the path is part of the name; remove it", []
    for separator in (each for each in _SEPARATORS if each in bare):
        items = [item.strip() for item in written.split(separator) if item.strip()]
        if _are_paths(items) and ":-" not in written:
            return f"'{separator}' does not separate items: write {', '.join(items)}", items
        if separator != ":":  # That is common in names, such as those with a time.
            return f"'{separator}' is part of the name; separate items with commas, or quote the name", []
    return "", []


def _are_paths(items: list[str]) -> bool:
    return bool(items) and all(" " not in item and item.strip("*/.") and _PATH_MARKS & set(item) for item in items)


def misread_pattern(written: str) -> str:
    """What else keeps an `ignore` pattern from matching."""
    if written.startswith(('"', "'")):
        return ""
    bare = _without_variables(written)
    if bare.count("{") != bare.count("}") or bare.count("[") != bare.count("]") or bare.count("(") != bare.count(")"):
        return "a comma ends the pattern, also between brackets: write each out, as in *.pem, *.key"
    if bare.startswith("^") or bare.endswith("$") or "[^" in bare:
        return "a pattern is not a regular expression; it takes *, ?, [abc], [!abc] and **"
    if bare.startswith("~") and "/" in bare and not bare.startswith("~/"):
        return "~USER is not expanded; write the whole path"
    if bare.lower() in _EXTENSIONS:
        return f"it hides only a file of exactly this name: write *{bare}"
    return ""


def misread_value(written: str, keys: tuple[str, ...]) -> str:
    """The same for the value of an `env` rule, in which almost any text is in order."""
    braced = with_braces(written)
    for name in (part.partition("}")[0] for part in braced.split("${")[1:]):
        if name.isupper() and (f"${name}" in written or f"%{name}%" in written):
            return f"a variable is expanded only with braces: write ${{{name}}}, or put plain text in single quotes"
    for word in () if written.startswith(('"', "'")) else written.split()[1:]:
        if "=" in word and word.partition("=")[0] in keys:
            return f"'{word}' is part of the value; give each rule a line of its own"
    return ""


def _without_variables(written: str) -> str:
    """With a letter in place of each `${...}`, whose own punctuation is no mistake."""
    while (start := written.rfind("${")) >= 0 and (end := written.find("}", start)) >= 0:
        written = f"{written[:start]}v{written[end + 1 :]}"
    return written

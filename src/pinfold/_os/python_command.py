"""Python's own command line: taking it apart, and making an interpreter join the sandbox whatever its options.

An interpreter normally joins through `sitecustomize`, found on PYTHONPATH. -I, -E and -S switch that off.
"""

import os

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BOOT_DIRECTORY = _PACKAGE + "/_python/startup/boot"

# Runs as `-c`. It leaves no name in __main__, and a bare `raise` keeps its own frame out of the traceback.
_BOOTSTRAP = """\
def _pinfold(file):
    del globals()["_pinfold"]
    names = {{"__name__": "boot", "__file__": file}}
    with open(file, "rb") as source:
        exec(compile(source.read(), file, "exec"), names)
    return names["prepare_run_main"]({directory!a})
try:
    _pinfold({file!a})({arguments!a})
except BaseException as _pinfold_error:
    _pinfold_error.__traceback__ = _pinfold_error.__traceback__.tb_next
    raise
"""


def split(arguments: list[str]) -> tuple[list[str], str, str, list[str]]:
    """Parse the arguments of `python` into (options, kind, target, the program's arguments).

    The kind is "script", "module", "command", "stdin" or "prompt"; the last two have the target "". Bad options
    stay among the options, for the interpreter to refuse in its own words.
    """
    options: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        flags = _flags(word)
        letter, value = word[len(flags) + 1 : len(flags) + 2], word[len(flags) + 2 :]
        if letter in ("c", "m") and (value or rest):
            options += [f"-{flags}"] if flags else []
            return options, "command" if letter == "c" else "module", value or rest.pop(0), rest
        options.append(word)
        if rest and (word == "--check-hash-based-pycs" or (letter in ("W", "X") and not value)):
            options.append(rest.pop(0))
    if not rest:
        return options, "prompt", "", []
    if rest[0] == "-":
        return options, "stdin", "", rest[1:]
    return options, "script", rest[0], rest[1:]


def option_letters(options: list[str]) -> str:
    """The one-letter switches among the options that `split` returned."""
    letters = ""
    words = iter(options)
    for word in words:
        flags = _flags(word)
        letters += flags
        if word == "--check-hash-based-pycs" or word[len(flags) + 1 :] in ("W", "X"):
            next(words, None)
    return letters


def command(arguments: list[str], session_directory: str, same_input: bool = True) -> list[str]:
    """The arguments with which an interpreter runs the same program inside the session.

    `same_input` says that it will have this process's standard input.
    """
    options, kind, _, _ = split(arguments)
    if not set(option_letters(options)) & set("IES"):
        return arguments
    if kind == "prompt" and options[-1][len(_flags(options[-1])) + 1 :] in ("c", "m"):
        return arguments  # A usage error: nothing runs.
    if kind in ("prompt", "stdin") and same_input and os.isatty(0):
        options.append("-i")
    file = os.path.join(BOOT_DIRECTORY, "sitecustomize.py")
    return [*options, "-c", _BOOTSTRAP.format(file=file, directory=session_directory, arguments=list(arguments))]


def _flags(word: str) -> str:
    """The letters of an option such as "-uIc" that come before one that takes a value."""
    for index, letter in enumerate(word[1:]):
        if letter in "cmWX-":
            return word[1 : index + 1]
    return word[1:]


def calling(module: str, call: str) -> str:
    """Code for `python -c` that calls into this very copy of Pinfold, whatever `sys.path` is there."""
    return (
        "import sys, _frozen_importlib as a, _frozen_importlib_external as b\n"
        f"'pinfold' in sys.modules or a._load(b.spec_from_file_location('pinfold', {_PACKAGE + '/__init__.py'!a}))\n"
        f"import {module}\n{module}.{call}"
    )

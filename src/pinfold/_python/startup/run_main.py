"""Run a program as the interpreter's own `main` would, from the `-c` bootstrap that -I, -E and -S need."""

import marshal
import os
import sys

from pinfold._os.python_command import option_letters, split

_IMPORTLIB = sys.modules["_frozen_importlib_external"]
_PYC_HEADER_SIZE = 16
_PY_FILE_INPUT = 257
_NOT_CACHED = {"__cached__": None} if sys.version_info < (3, 15) else {}


def run(arguments: list[str]) -> None:
    # Keep this short: out of memory, CPython 3.11 loops for ever in a handler that lies far into a function.
    try:
        _run(arguments)
    except BaseException as error:
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        raise


def _run(arguments: list[str]) -> None:
    options, kind, target, rest = split(arguments)
    sys.orig_argv[1:] = arguments
    sys.argv[:] = [{"command": "-c", "module": "-m", "stdin": "-"}.get(kind, target), *rest]
    if kind == "command":
        _run_source(target, "<string>")
    elif kind == "module":
        _set_first_path(os.getcwd())
        _run_module(target, set_argv=True)
    elif kind == "script":
        _run_script(target, skip_first_line="x" in option_letters(options))
    elif not sys.flags.interactive:
        vars(sys.modules["__main__"]).update(__file__="<stdin>", **_NOT_CACHED)
        _run_source(sys.stdin.buffer.read(), "<stdin>")
    elif not sys.flags.quiet:  # With -i, the interpreter prompts once the bootstrap returns.
        print(f"Python {sys.version} on {sys.platform}", file=sys.stderr)


def _run_source(source: str | bytes, filename: str) -> None:
    exec(compile(source, filename, "exec", dont_inherit=True), vars(sys.modules["__main__"]))


def _run_module(name: str, *, set_argv: bool) -> None:
    import runpy

    runpy._run_module_as_main(name, set_argv)  # type: ignore[attr-defined]


def _run_script(script: str, *, skip_first_line: bool) -> None:
    path = os.path.join(os.getcwd(), script)
    if _IMPORTLIB.PathFinder._path_importer_cache(path) is not None:  # A directory or a zip file.
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        _run_module("__main__", set_argv=False)
        return
    _set_first_path(os.path.dirname(os.path.realpath(path)))
    try:
        with open(path, "rb") as file:
            source, can_reread = file.read(), file.seekable()
    except OSError as error:
        print(f"{sys.executable}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None
    is_compiled = path.endswith(".pyc") or source.startswith(_IMPORTLIB.MAGIC_NUMBER[:2])
    loader = _IMPORTLIB.SourcelessFileLoader if is_compiled else _IMPORTLIB.SourceFileLoader
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __loader__=loader("__main__", path), **_NOT_CACHED)
    if is_compiled:
        if not source.startswith(_IMPORTLIB.MAGIC_NUMBER):
            raise RuntimeError("Bad magic number in .pyc file")
        exec(marshal.loads(source[_PYC_HEADER_SIZE:]), main)
        return
    start = len(source.partition(b"\n")[0]) if skip_first_line else 0
    is_plain_text = b"\0" not in source and source.decode(errors="ignore").encode() == source
    if is_plain_text or not can_reread or not _run_as_file(path, start, main):
        _run_source(source[start:], path)


def _run_as_file(path: str, start: int, namespace: dict[str, object]) -> bool:
    """Have CPython read the file: its rules for NUL and encodings differ from `compile`'s. False if it cannot."""
    try:
        from ctypes import PYFUNCTYPE, c_char_p, c_int, c_long, c_void_p, py_object, pythonapi

        fopen = PYFUNCTYPE(c_void_p, c_char_p, c_char_p)(("fopen", pythonapi))
        fseek = PYFUNCTYPE(c_int, c_void_p, c_long, c_int)(("fseek", pythonapi))
        signature = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_int, py_object, py_object, c_int, c_void_p)
        run_file = signature(("PyRun_FileExFlags", pythonapi))
    except (ImportError, AttributeError):
        return False
    if not (stream := fopen(os.fsencode(path), b"rbe")):
        return False
    fseek(stream, start, os.SEEK_SET)
    run_file(stream, os.fsencode(path), _PY_FILE_INPUT, namespace, namespace, True, None)
    return True


def _set_first_path(directory: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = directory  # In place of the "" that -c put there.

"""Run a program as the interpreter's own `main` would, from the `-c` bootstrap that -I, -E and -S need."""

import os
import sys

from pinfold._bootstrap import option_letters, split


def run(arguments: list[str]) -> None:
    try:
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
            vars(sys.modules["__main__"]).update(__file__="<stdin>", __cached__=None)
            _run_source(sys.stdin.buffer.read(), "<stdin>")
        elif not sys.flags.quiet:  # With -i, the interpreter prompts once the bootstrap returns.
            print(f"Python {sys.version} on {sys.platform}", file=sys.stderr)
    except BaseException as error:
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        raise


def _run_source(source: str | bytes, filename: str) -> None:
    exec(compile(source, filename, "exec", dont_inherit=True), vars(sys.modules["__main__"]))


def _run_module(name: str, *, set_argv: bool) -> None:
    import runpy

    runpy._run_module_as_main(name, set_argv)  # type: ignore[attr-defined]


def _run_script(script: str, *, skip_first_line: bool) -> None:
    from importlib.machinery import SourceFileLoader
    from pkgutil import get_importer, read_code

    path = os.path.join(os.getcwd(), script)
    if get_importer(path) is not None:  # A directory or a zip file.
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        _run_module("__main__", set_argv=False)
        return
    _set_first_path(os.path.dirname(os.path.realpath(path)))
    try:
        with open(path, "rb") as file:
            compiled = read_code(file) if path.endswith(".pyc") else None
            source = file.read()
    except OSError as error:
        print(f"{sys.executable}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    if compiled:
        exec(compiled, main)
    else:
        _run_source(b"\n" + source.partition(b"\n")[2] if skip_first_line else source, path)


def _set_first_path(directory: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = directory  # In place of the "" that -c put there.

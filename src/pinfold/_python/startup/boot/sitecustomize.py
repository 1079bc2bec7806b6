"""The way into the sandbox for a fresh interpreter, which finds this file first on PYTHONPATH.

A child may be any Python, so this file uses only syntax that old versions can read: they must stop, not skip it.
"""

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._session import Session

_HERE = os.path.dirname(os.path.abspath(__file__))


def _enter(directory: "str | None", inherited: "Session | None" = None) -> None:
    """Join the session and install the guards, or end the process: `site` would print an error and carry on."""
    try:
        if sys.hexversion < 0x030B0000:
            if directory and os.path.exists(directory + "/too-old-notice"):  # `pinfold exec` lets it run.
                with open(directory + "/too-old-notice") as file:
                    notice = file.read()
                sys.stderr.write(notice and "pinfold: warning: " + sys.executable + ": " + notice + "\n")
                sys.path[:] = [entry for entry in sys.path if entry != _HERE]
                return
            raise RuntimeError("Python 3.11 or later is needed")
        if not directory:
            raise RuntimeError("PINFOLD_SESSION is not set")
        collecting = gc.isenabled()
        gc.disable()  # All that is made here is kept, so a collection would only take time.
        sys.path[:] = [entry for entry in sys.path if entry != _HERE]
        sys.path_importer_cache.pop(_HERE, None)
        _hide_variables()
        _load_package()

        from pinfold._session import join

        session = join(directory, inherited)
        if session.policy.rules_for("isolate"):
            from pinfold._python import isolation

            isolation.install(session)
        if session.policy.python_layer and session.provider.confines:
            from pinfold._python.traps import install

            install(session)
        elif session.kernel and session.policy.rules_for("net"):
            from pinfold._python.network.interruptions import install_without_guards

            install_without_guards()
        if collecting:
            gc.freeze()  # With `unfreeze`, this makes everything old without a look at it.
            gc.unfreeze()
            gc.enable()
    except BaseException as error:
        sys.stderr.write("pinfold: cannot guard " + sys.executable + ": " + repr(error) + "\n")
        sys.stderr.flush()
        os._exit(125)


def _hide_variables() -> None:
    """Take our variables out of os.environ only. The C environment keeps them, for child processes."""
    variables = os.environ._data  # type: ignore[attr-defined]
    variables.pop(b"PINFOLD_SESSION", None)
    first, separator, others = variables.get(b"PYTHONPATH", b"").partition(b":")
    if first == os.fsencode(_HERE):
        del variables[b"PYTHONPATH"]
        if separator:
            variables[b"PYTHONPATH"] = others


def _load_package() -> None:
    """Import the Pinfold that this file belongs to. The directory above it may be unlistable, or not on sys.path."""
    if "pinfold" not in sys.modules:
        file = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))), "__init__.py")
        spec = sys.modules["_frozen_importlib_external"].spec_from_file_location("pinfold", file)
        sys.modules["_frozen_importlib"]._load(spec)


def prepare_run_main(directory: str) -> "Callable[[list[str]], None]":
    """The entry for `python_command`, where the interpreter's options keep this file from being imported."""
    _load_package()
    from pinfold._python.startup.run_main import run

    _enter(directory)
    return run


if __name__ == "sitecustomize":
    _enter(os.environ.get("PINFOLD_SESSION"))
    # Give way to the real sitecustomize. If there is none, `site` expects the ImportError.
    _this_module = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")

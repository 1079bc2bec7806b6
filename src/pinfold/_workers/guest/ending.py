"""Ends a worker as a script ends, so that nothing which the program left to Python's exit is lost.

Taking an interpreter apart writes to all of its memory, and after a fork that costs far more than a short task. So the
steps that a program can notice are made here, and the rest is left to Python only if some object has a finalizer.
"""

import _signal as signal
import _thread
import atexit
import contextlib
import errno
import gc
import io
import os
import sys
from collections.abc import Iterable
from typing import Any

_OWN = frozenset({"__main__", "pinfold", "msgspec", "cloudpickle"})


class Ending:
    """Made before the fork, and before `gc.freeze()` hides the objects of preloaded modules."""

    def __init__(self, preload: Iterable[str]) -> None:
        self._has_libraries = _has_libraries(preload)
        self._files = _open_files(gc.get_objects())
        self._module_count = len(sys.modules)

    def finish(self) -> None:
        """Returns if Python has to do the rest."""
        if _thread._count() and "threading" in sys.modules:
            self._flush(gc.get_objects())
            sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        objects = gc.get_objects()  # Only those made since the fork.
        has_finalizers = any(hasattr(cls, "__del__") for cls in set(map(type, objects)))
        self._flush(objects if has_finalizers else [])
        if has_finalizers:
            return
        if self._has_libraries or (len(sys.modules) > self._module_count and self._has_imported_libraries()):
            _flush_c_streams()
        os._exit(0)

    def _has_imported_libraries(self) -> bool:
        return "ctypes" in sys.modules or _has_libraries(list(sys.modules)[self._module_count :])

    def _flush(self, objects: list[Any]) -> None:
        """Python's own exit may close a file before the buffer in front of it, if both are part of a cycle."""
        for file in (*_open_files(objects), *self._files, sys.stdout, sys.stderr):
            try:
                file.flush()
            except Exception as error:  # It is closed, or fails as it would at Python's own exit.
                if getattr(error, "errno", 0) == errno.EFBIG:  # That is a limit, and nothing else would say so.
                    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                    signal.raise_signal(signal.SIGXFSZ)


def _has_libraries(modules: Iterable[str]) -> bool:
    return bool({name.partition(".")[0] for name in modules} - sys.stdlib_module_names - _OWN)


def _open_files(objects: list[Any]) -> list[Any]:
    """Those that buffer what is written, with text first."""
    texts = [found for found in objects if type(found) is io.TextIOWrapper]
    return texts + [found for found in objects if type(found) in (io.BufferedWriter, io.BufferedRandom)]


def _flush_c_streams() -> None:
    """What native code has written with `printf`."""
    with contextlib.suppress(ImportError):
        import _ctypes

        c: Any = _ctypes
        function = type(c.CFuncPtr)("fflush", (c.CFuncPtr,), {"_flags_": c.FUNCFLAG_CDECL})
        function(c.dlsym(c.dlopen(None), "fflush"))(None)

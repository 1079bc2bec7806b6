"""Sensitive calls: where each entry of the table is caught. `call_rules` decides, and loads at the first such call.

Only the lowest functions, those in C, are caught. One written in Python, such as `subprocess.run`, is recognised by
its frame when it reaches one of them.
"""

import sys

from pinfold._python import hook, wrapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from pinfold._python.wrapping import Function

# Audit events, and the table's names for them.
EVENTS = {
    "ctypes.PyObj_FromPtr": "_ctypes.PyObj_FromPtr",
    "ctypes.dlopen": "_ctypes.dlopen",
    "ctypes.dlsym": "_ctypes.dlsym",
    "ctypes.dlsym/handle": "_ctypes.dlsym",
    "ctypes.memoryview_at": "ctypes.memoryview_at",
    "ctypes.string_at": "ctypes.string_at",
    "ctypes.wstring_at": "ctypes.wstring_at",
    "gc.get_objects": "gc.get_objects",
    "gc.get_referents": "gc.get_referents",
    "gc.get_referrers": "gc.get_referrers",
    "os.fork": "os.fork",
    "os.forkpty": "os.forkpty",
    "os.kill": "os.kill",
    "os.killpg": "os.killpg",
    "resource.prlimit": "resource.prlimit",
    "resource.setrlimit": "resource.setrlimit",
    "signal.pthread_kill": "signal.pthread_kill",
    "socket.sethostname": "socket.sethostname",
    "sqlite3.enable_load_extension": "sqlite3.Connection.load_extension",
    "sqlite3.load_extension": "sqlite3.Connection.load_extension",
    "sys.monitoring.register_callback": "sys.monitoring.register_callback",
    "sys.setprofile": "sys.setprofile",
    "sys.settrace": "sys.settrace",
}

# Functions that raise no event on some supported CPython, or whose refusal CPython would swallow.
WRAPPED = {
    "_ctypes": "Py_DECREF Py_INCREF call_cdeclfunction call_function dlclose",
    "_interpreters": "create",
    "_pickle": "load loads",
    "_signal": "alarm pidfd_send_signal raise_signal setitimer",
    "_testcapi": "run_in_subinterp run_in_subinterp_with_config",
    "_testinternalcapi": "create_interpreter run_in_subinterp_with_config",
    "_thread": "interrupt_main stack_size start_joinable_thread start_new start_new_thread",
    "_xxsubinterpreters": "create",
    "ctypes": "_cast memmove memset",
    "faulthandler": "enable",
    "pickle": "_load _loads",
    "posix": """abort chroot initgroups login_tty nice sched_setaffinity sched_setparam sched_setscheduler setegid
        seteuid setgid setgroups setns setpgid setpgrp setpriority setregid setresgid setresuid setreuid setsid setuid
        tcsetpgrp umask unshare""",
    "sys": "_setprofileallthreads _settraceallthreads addaudithook remote_exec",
    "sys.monitoring": "use_tool_id",
    "threading": "setprofile setprofile_all_threads settrace settrace_all_threads",
    "time": "clock_settime clock_settime_ns",
}

# These start programs, and are wrapped because a hook cannot add to the child's environment.
STARTERS = {"posix": "execv execve posix_spawn posix_spawnp", "_posixsubprocess": "fork_exec"}

_allowed: set[str] = set()  # Whoever calls them, and from wherever.


def check(name: str) -> None:
    if name not in _allowed:
        from pinfold._python.calls import call_rules

        if call_rules.judge(name):
            _allowed.add(name)


def _guarded(original: "Function", name: str) -> "Function":
    def replacement(*args: object, **kwargs: object) -> object:
        try:
            check(name)
            return original(*args, **kwargs)
        except BaseException as error:
            hook.hide_frames(error)
            raise

    return replacement


def _patch(module: "ModuleType") -> None:
    for name in WRAPPED.get(module.__name__, "").split():
        wrapping.replace(module, name, _guarded, f"{module.__name__}.{name}")
    for name in STARTERS.get(module.__name__, "").split():
        wrapping.replace(module, name, wrapping.around, _start)


def _start(original: "Function", /, *args: object, **kwargs: object) -> object:
    from pinfold._python.calls import programs

    return getattr(programs, original.__name__)(original, *args, **kwargs)


def _on_system(arguments: "tuple[Any, ...]") -> None:
    from pinfold._python.calls import programs

    programs.judge("os.system", ["/bin/sh"])


def _on_find_class(_: object) -> None:
    frame = sys._getframe(1).f_back  # Past the hook.
    if frame is None or frame.f_globals is not globals():  # Else it is inside pickle.load or loads, already judged.
        check("pickle.Unpickler")


def _reload(original: "Function", /, *args: object, **kwargs: object) -> object:
    check("importlib.reload")
    module = original(*args, **kwargs)
    wrapping.patch_again(module)  # A frozen module, such as `os`, runs past the usual place.
    return module


def install() -> None:
    buffers: set[int] = set()

    def on_address(arguments: "tuple[Any, ...]") -> None:
        """`from_buffer` raises this event as `from_address` does, but names its buffer first."""
        if arguments[0] in buffers:
            buffers.discard(arguments[0])
        else:
            check("ctypes.from_address")

    for event, name in EVENTS.items():
        hook.on(event, lambda _, name=name: check(name))  # type: ignore[misc]
    hook.on("ctypes.cdata/buffer", lambda arguments: buffers.add(arguments[0] + arguments[2]))
    hook.on("ctypes.cdata", on_address)
    hook.on("os.system", _on_system)
    hook.on("pickle.find_class", _on_find_class)
    for name in WRAPPED.keys() | STARTERS.keys():
        wrapping.on_load(name, _patch)
    wrapping.patch_again(getattr(sys, "monitoring", None))
    wrapping.on_load("importlib", lambda module: wrapping.replace(module, "reload", wrapping.around, _reload))

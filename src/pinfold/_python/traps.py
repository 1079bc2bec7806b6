"""Where each operation is caught. `install` sets these traps, and each loads its guard when it is first sprung.

Only the lowest functions, those in C, are caught. One written in Python, such as `subprocess.run`, is recognised by
its frame when it reaches one of them. An audit event is used where there is one, since it cannot be bypassed by an
alias. A function is wrapped only if it raises none, or if its arguments or its result must be seen or changed.
"""

import errno
import os
import sys
from _thread import get_ident

from pinfold._python import callers, dynamic_code, environment, hook, imports, wrapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from pinfold._python.files.guard import FileGuard
    from pinfold._python.wrapping import Function
    from pinfold._session import Session

FILE_EVENTS = """open os.chdir os.chflags os.chmod os.chown os.link os.listdir os.mkdir os.remove os.removexattr
    os.rename os.rmdir os.scandir os.setxattr os.symlink os.truncate os.utime sqlite3.connect""".split()
# Their events leave out `dir_fd` or `follow_symlinks`.
_WITH_KEYWORDS = "chflags chmod chown link open removexattr setxattr utime".split()
_ON_LINKS = "lchflags lchmod lchown".split()
_PREDICATES = [getattr(test, "__code__", None) for test in (os.path.exists, os.path.isfile, os.path.isdir)]

# Audit events, and the table's names for them.
CALL_EVENTS = {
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
WRAPPED_CALLS = {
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
PROGRAM_STARTERS = {"posix": "execv execve posix_spawn posix_spawnp", "_posixsubprocess": "fork_exec"}

# A handled signal ends a system call that waits for the supervisor with EINTR, before anything is done. Plain Python
# never sees that error from these functions, and so does not try them again as it does `open`.
_SUPERVISED = {
    "posix": """chdir chmod chown execv execve kill killpg lchown link listdir lstat mkdir nice remove removexattr
        rename replace rmdir scandir sched_setaffinity setpgid setpgrp setpriority setxattr stat symlink truncate
        unlink utime""".split(),
    "resource": ["prlimit", "setrlimit"],
}

_LIMIT_BEHIND = {errno.EMFILE: "limit-open-files", errno.EFBIG: "limit-file-size"}
_OPENING_FILES = ("_ctypes", "_dbm", "_gdbm", "_sqlite3", "_tkinter")  # In C, and in the standard library.
_IDS_BEFORE_SPEEDING_UP = 20_000

_allowed_calls: set[str] = set()  # Whoever makes them, and from wherever.


def install(session: "Session") -> None:
    callers.add_libraries(session.packages)
    wrapping.install()
    if session.kernel:
        wrapping.retried.update(_SUPERVISED)
    file_traps = _FileTraps(session)
    environment.install(session)
    for name in ("pwd", "grp") if session.kernel else ():
        wrapping.on_load(name, lambda module: _share_own_account(module, session))
    imports.install(session)
    dynamic_code.install(session)
    hook.on("sys.excepthook", lambda arguments: _explain_uncaught(file_traps, arguments[2]))
    hook.on("import", _report_native_code)
    wrapping.on_load("threading", lambda module: _trap_ends_of_threads(module, file_traps))
    wrapping.on_load("multiprocessing.pool", _trap_pool_workers)
    if session.kernel and session.policy.gateway_origins:
        from pinfold._python.network import gateway_trust

        wrapping.on_load("certifi.core", gateway_trust.patch_certifi)
        wrapping.on_load("pycurl", gateway_trust.patch_pycurl)
    _speed_up_deepcopy_when_used()
    hook.install()
    _trap_sensitive_calls()  # After the hook, because sys.addaudithook is one of them.
    wrapping.on_load("_socket", _trap_sockets)
    for name in wrapping.retried:  # Last, for the functions that no other trap has wrapped.
        wrapping.on_load(name, wrapping.add_retries)


def _share_own_account(module: "ModuleType", session: "Session") -> None:
    from pinfold._python import accounts

    accounts.patch(module, session)


# Files


class _FileTraps:
    """Until a program touches a file, Python opens only its script and the installation. Those need no guard."""

    def __init__(self, session: "Session") -> None:
        self.session = session
        self._guard: FileGuard | None = None
        self._loading: set[int] = set()  # Threads.
        self._import_roots = tuple(sys.path)
        self._hides_names = bool(session.policy.rules_for("ignore"))
        self._sees_every_stat = self._hides_names or session.policy.learning
        for event in FILE_EVENTS:
            hook.on(event, lambda arguments, event=event: self._on_first_event(event, arguments))  # type: ignore[misc]
        if self._sees_every_stat:
            self.guard()  # It takes the functions that it needs before they are wrapped.
        wrapping.on_load("posix", self._patch)

    def guard(self) -> "FileGuard":
        if self._guard is None:
            self._loading.add(get_ident())
            try:
                from pinfold._python.files.guard import FileGuard
            finally:
                self._loading.discard(get_ident())
            if self._guard is None:  # Another thread may have been quicker.
                guard = self._guard = FileGuard(self.session)
                for event in FILE_EVENTS:
                    hook.replace(event, guard.handlers[event])
        return self._guard

    def _on_first_event(self, event: str, arguments: "tuple[Any, ...]") -> None:
        path, has_kernel = arguments[0], self.session.kernel
        if type(path) is str:
            if event == "open" and arguments[1] in ("r", "rb") and not arguments[2] & os.O_RDWR:
                if callers.is_installed(path) or (has_kernel and path in self.session.scripts):
                    return
            elif event == "os.listdir":
                is_search = has_kernel and path in self._import_roots and callers.is_import_system(callers.caller())
                if is_search or callers.is_installed(path + "/"):
                    return
        if get_ident() not in self._loading:
            self.guard().handlers[event](arguments)
        elif not has_kernel:  # The import system wants to cache the guard's own bytecode.
            raise PermissionError(errno.EACCES, "the file guard is still loading", path)

    def _patch(self, module: "ModuleType") -> None:
        for name in _WITH_KEYWORDS:
            wrapping.replace(module, name, wrapping.noting_keywords, {})
        for name in _ON_LINKS:
            wrapping.replace(module, name, wrapping.noting_keywords, {"follow_symlinks": False})
        for name in ("mkfifo", "mknod"):
            wrapping.replace(module, name, wrapping.checked, lambda *a, **k: self.guard().on_make_node(*a, **k))
        if self._sees_every_stat or "/" not in self.session.shown:
            wrapping.replace(module, "stat", self._wrap_stat, True)
            wrapping.replace(module, "lstat", self._wrap_stat, False)
        if self._hides_names:
            from pinfold._python.files import hiding

            hiding.patch(module, self.guard())

    def _wrap_stat(self, original: "Function", can_follow: bool) -> "Function":
        """Where a path is out of sight, code that looks before it opens fails here."""

        def replacement(*args: "Any", **kwargs: "Any") -> object:
            try:
                if self._sees_every_stat:
                    self.guard().on_stat(*_stat_arguments(can_follow, *args, **kwargs))
                try:
                    return original(*args, **kwargs)
                except FileNotFoundError:
                    refusal = self._explain_absence(*_stat_arguments(can_follow, *args, **kwargs))
                    if refusal is None:
                        raise
                raise refusal
            except BaseException as error:
                refusal = None  # No cycle through this frame.
                hook.hide_frames(error)
                raise

        return replacement

    def _explain_absence(self, path: object, dir_fd: object, follows: bool) -> OSError | None:
        if type(path) is str and callers.is_installed(path):
            return None
        frame = callers.caller()
        if frame and (
            frame.f_code in _PREDICATES or callers.is_import_system(frame) or callers.kind(frame) is callers.PINFOLD
        ):
            return None  # Nobody would see the explanation.
        return self.guard().explain_absence(path, dir_fd, follows)


def _stat_arguments(
    can_follow: bool, /, path: object = "", *_: object, dir_fd: object = None, **others: object
) -> tuple[object, object, bool]:
    return path, dir_fd, can_follow and bool(others.get("follow_symlinks", True))


# The network


def _trap_sockets(module: "ModuleType") -> None:
    from pinfold._python.network import socket_module

    socket_module.patch(module)


# Sensitive calls


def _trap_sensitive_calls() -> None:
    buffers: set[int] = set()

    def on_address(arguments: "tuple[Any, ...]") -> None:
        """`from_buffer` raises this event as `from_address` does, but names its buffer first."""
        if arguments[0] in buffers:
            buffers.discard(arguments[0])
        else:
            _check_call("ctypes.from_address")

    for event, name in CALL_EVENTS.items():
        hook.on(event, lambda _, name=name: _check_call(name))  # type: ignore[misc]
    hook.on("ctypes.cdata/buffer", lambda arguments: buffers.add(arguments[0] + arguments[2]))
    hook.on("ctypes.cdata", on_address)
    hook.on("os.system", _on_system)
    hook.on("pickle.find_class", _on_find_class)
    for name in WRAPPED_CALLS.keys() | PROGRAM_STARTERS.keys():
        wrapping.on_load(name, _wrap_sensitive_calls)
    wrapping.patch_again(getattr(sys, "monitoring", None))
    wrapping.on_load("importlib", lambda module: wrapping.replace(module, "reload", wrapping.around, _reload))


def _check_call(name: str) -> None:
    if name in _allowed_calls:
        return
    if (frame := callers.caller()) and callers.kind(frame) is callers.PINFOLD:
        return  # As the guard would decide. Each new worker makes such calls, and pays for every page that it touches.
    from pinfold._python.calls import guard

    if guard.judge(name):
        _allowed_calls.add(name)


def _wrap_sensitive_calls(module: "ModuleType") -> None:
    for name in WRAPPED_CALLS.get(module.__name__, "").split():
        wrapping.replace(module, name, _checking_call, f"{module.__name__}.{name}")
    for name in PROGRAM_STARTERS.get(module.__name__, "").split():
        wrapping.replace(module, name, wrapping.around, _start_program)


def _checking_call(original: "Function", name: str) -> "Function":
    def replacement(*args: object, **kwargs: object) -> object:
        try:
            _check_call(name)
            return original(*args, **kwargs)
        except BaseException as error:
            hook.hide_frames(error)
            raise

    return replacement


def _start_program(original: "Function", /, *args: object, **kwargs: object) -> object:
    from pinfold._python.calls import programs

    return programs.STAND_INS[original.__name__](original, *args, **kwargs)


def _on_system(arguments: "tuple[Any, ...]") -> None:
    from pinfold._python.calls import programs

    programs.judge("os.system", ["/bin/sh"], ["sh", "-c", arguments[0]])


def _on_find_class(_: object) -> None:
    frame = sys._getframe(1).f_back  # Past the hook.
    if frame is None or frame.f_globals is not globals():  # Else it is inside pickle.load or loads, already judged.
        _check_call("pickle.Unpickler")


def _reload(original: "Function", /, *args: object, **kwargs: object) -> object:
    _check_call("importlib.reload")
    module = original(*args, **kwargs)
    wrapping.patch_again(module)  # A frozen module, such as `os`, runs past the usual place.
    return module


# Events that need no decision


def _explain_uncaught(file_traps: _FileTraps, error: object) -> bool:
    """True if the traceback will show a refusal."""
    session = file_traps.session
    if not isinstance(error, Exception | BaseExceptionGroup):
        return False
    number = error.errno if isinstance(error, OSError) else None
    # These come first, because without a descriptor no module can be loaded.
    if isinstance(number, int) and (rule := session.policy.rule_for(_LIMIT_BEHIND.get(number, ""))):
        error.add_note(f"pinfold: the limit is '{rule.text}' ({rule.origin}); raise it to allow more")
        return False
    try:
        last_database = file_traps.guard().last_database
        from pinfold._python import uncaught
    except (ImportError, OSError):
        return False
    return uncaught.explain(error, session, last_database)


def _trap_ends_of_threads(module: "ModuleType", file_traps: _FileTraps) -> None:
    """Not through `threading.excepthook`, which a program may replace."""

    def make_hook(original: "Function") -> "Function":
        print_traceback = original()

        def invoke_excepthook(thread: "Any") -> None:
            is_refusal = _explain_uncaught(file_traps, sys.exception())
            print_traceback(thread)
            if is_refusal:
                from pinfold._python.hangs import deadlock

                deadlock.watch(thread.name)

        return invoke_excepthook

    wrapping.replace(module, "_make_invoke_excepthook", wrapping.around, make_hook)


def _trap_pool_workers(module: "ModuleType") -> None:
    from pinfold._python.hangs import pools

    wrapping.replace(module, "worker", wrapping.around, pools.worker)
    wrapping.replace(module, "get_context", wrapping.around, pools.get_context)


def _report_native_code(arguments: "tuple[Any, ...]") -> None:
    """The summary of a failed run says that such code may have met refusals that nobody saw."""
    name, file = arguments[:2]
    if file and (name in _OPENING_FILES or name.partition(".")[0] not in sys.stdlib_module_names):
        hook.off("import", _report_native_code)
        from pinfold._events import Event
        from pinfold._python import denials

        denials.report(Event("native", name))


def _speed_up_deepcopy_when_used() -> None:
    ids = iter(range(_IDS_BEFORE_SPEEDING_UP))

    def count_id(_: object) -> None:
        if next(ids, None) is None:
            hook.off("builtins.id", count_id)
            try:
                from pinfold._python.startup.quiet_id import quiet_id
            except (ImportError, AttributeError, OSError):
                return  # Without ctypes, deepcopy is only slower.
            wrapping.on_load("copy", lambda module: vars(module).update(id=quiet_id))

    hook.on("builtins.id", count_id)

"""The sensitive calls that `python-api=` rules name. Data only; `_python.calls` enforces it.

Names that exist only on another system or CPython version are listed too, so that one policy loads everywhere.
"""

_EXEC_FORMS = ("l", "le", "lp", "lpe", "v", "ve", "vp", "vpe")

# Calls that start a named program, and so are covered by an `exec=` rule for that program.
PROGRAM_STARTERS = frozenset(
    [f"os.{verb}{form}" for verb in ("exec", "spawn") for form in _EXEC_FORMS]
    + """os.system os.popen os.posix_spawn os.posix_spawnp os.startfile pty.spawn subprocess.Popen subprocess.run
    subprocess.call subprocess.check_call subprocess.check_output subprocess.getoutput subprocess.getstatusoutput
    _posixsubprocess.fork_exec _winapi.CreateProcess""".split()
)

_TABLE = {
    "process-exec": " ".join(sorted(PROGRAM_STARTERS))
    + """ os.fork os.forkpty pty.fork multiprocessing.Process.start _interpreters.create
        _testcapi.run_in_subinterp _testcapi.run_in_subinterp_with_config _testinternalcapi.create_interpreter
        _testinternalcapi.run_in_subinterp_with_config""",
    "process-control": """os.kill os.killpg os.abort os.nice os.setpriority os.setsid os.setpgid os.setpgrp os.tcsetpgrp
        os.login_tty os.sched_setaffinity os.sched_setparam os.sched_setscheduler signal.alarm signal.setitimer
        signal.raise_signal signal.pthread_kill signal.pidfd_send_signal resource.setrlimit resource.prlimit
        sys.remote_exec""",
    "privileges": """os.setuid os.seteuid os.setreuid os.setresuid os.setgid os.setegid os.setregid os.setresgid
        os.setgroups os.initgroups os.chroot os.unshare os.setns os.umask socket.sethostname time.clock_settime
        time.clock_settime_ns""",
    "threads": """threading.Thread.start threading.settrace threading.setprofile threading.stack_size
        _thread.start_new_thread _thread.interrupt_main""",
    "native": """ctypes.CDLL ctypes.cast ctypes.string_at ctypes.wstring_at ctypes.memoryview_at ctypes.memmove
        ctypes.memset ctypes.from_address _ctypes.dlopen _ctypes.dlsym _ctypes.dlclose _ctypes.call_function
        _ctypes.PyObj_FromPtr _ctypes.Py_INCREF _ctypes.Py_DECREF sqlite3.Connection.load_extension""",
    "introspection": """importlib.reload sys.settrace sys.setprofile sys.addaudithook sys.monitoring.use_tool_id
        sys.monitoring.register_callback threading.settrace_all_threads threading.setprofile_all_threads
        gc.get_objects gc.get_referrers gc.get_referents faulthandler.enable""",
    "deserialization": "pickle.load pickle.loads pickle.Unpickler",
    "dynamic-code": "builtins.eval builtins.exec builtins.compile",
}

CATEGORIES = tuple(_TABLE)
_CATEGORY_OF = {name: category for category, text in _TABLE.items() for name in text.split()}

_MODULE_ALIASES = {"posix": "os", "nt": "os", "_signal": "signal", "_pickle": "pickle", "_socket": "socket"}
_ALIASES = {
    "_ctypes.LoadLibrary": "_ctypes.dlopen",
    "_ctypes.call_cdeclfunction": "_ctypes.call_function",
    "_thread.stack_size": "threading.stack_size",
    "_thread.start_joinable_thread": "_thread.start_new_thread",
    "_thread.start_new": "_thread.start_new_thread",
    "_xxsubinterpreters.create": "_interpreters.create",
    "compile": "builtins.compile",
    "ctypes._cast": "ctypes.cast",
    "ctypes._dlopen": "_ctypes.dlopen",
    "ctypes._memoryview_at": "ctypes.memoryview_at",
    "ctypes._string_at": "ctypes.string_at",
    "ctypes._wstring_at": "ctypes.wstring_at",
    "eval": "builtins.eval",
    "exec": "builtins.exec",
    "multiprocessing.process.BaseProcess.start": "multiprocessing.Process.start",
    "pickle._Unpickler": "pickle.Unpickler",
    "pickle._load": "pickle.load",
    "pickle._loads": "pickle.loads",
    "sqlite3.Connection.enable_load_extension": "sqlite3.Connection.load_extension",
    "subprocess._fork_exec": "_posixsubprocess.fork_exec",
    "sys._setprofileallthreads": "threading.setprofile_all_threads",
    "sys._settraceallthreads": "threading.settrace_all_threads",
    "threading._start_joinable_thread": "_thread.start_new_thread",
    "threading._start_new_thread": "_thread.start_new_thread",
}


def canonical(name: str) -> str | None:
    """The table's spelling of a function's name, or None if it is not a sensitive call."""
    module, _, function = name.partition(".")
    if module in _MODULE_ALIASES:
        name = f"{_MODULE_ALIASES[module]}.{function}"
    name = _ALIASES.get(name, name)
    return name if name in _CATEGORY_OF else None


def category_of(name: str) -> str:
    return _CATEGORY_OF[name]


def names() -> list[str]:
    return list(_CATEGORY_OF)

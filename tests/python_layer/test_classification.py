"""Every function of the modules that reach the system is classified, so that a new CPython cannot add one unseen.

When this fails, read the new function's documentation. Then add it to the table of sensitive calls and guard it, or
list it below.
"""

import importlib
import sys
import types

import pytest

from pinfold._policy.language import call_table
from pinfold._python import traps

SAME_AS = {"posix": "os", "_signal": "signal"}

# Judged by the file, network or environment filter, or patched on the way to one.
FILTERED = {
    "os": """access chdir chflags chmod chown fchdir fchmod fchown fwalk getenv getenvb getxattr lchflags lchmod lchown
        link listdir listxattr lstat makedirs mkdir mkfifo mknod open pathconf putenv readlink remove removedirs
        removexattr rename renames replace rmdir scandir setxattr stat statvfs symlink truncate unlink unsetenv utime
        walk _clearenv statx""",
    "_socket": "getaddrinfo gethostbyaddr gethostbyname gethostbyname_ex getnameinfo",
    "_imp": "create_builtin",
    "sys": "get_lazy_imports_filter set_lazy_imports_filter",
}

# They compute, report on this process, change only this process, or use a descriptor that it already has.
HARMLESS = {
    "os": """WCOREDUMP WEXITSTATUS WIFCONTINUED WIFEXITED WIFSIGNALED WIFSTOPPED WSTOPSIG WTERMSIG _create_environ _exit
        _inputhook _is_inputhook_installed _path_normpath _path_splitroot_ex close closerange confstr copy_file_range
        cpu_count ctermid device_encoding dup dup2 eventfd eventfd_read eventfd_write fdatasync fdopen fpathconf
        fsdecode fsencode fspath fstat fstatvfs fsync ftruncate get_blocking get_exec_path get_inheritable
        get_terminal_size getcwd getcwdb getegid geteuid getgid getgrouplist getgroups getloadavg getlogin getpgid
        getpgrp getpid getppid getpriority getrandom getresgid getresuid getsid getuid grantpt isatty lockf lseek major
        makedev memfd_create minor openpty pidfd_open pipe pipe2 posix_fadvise posix_fallocate posix_openpt pread preadv
        process_cpu_count ptsname pwrite pwritev read readinto readv register_at_fork reload_environ
        sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getparam sched_getscheduler
        sched_rr_get_interval sched_yield sendfile set_blocking set_inheritable splice strerror sync sysconf tcgetpgrp
        timerfd_create timerfd_gettime timerfd_gettime_ns timerfd_settime timerfd_settime_ns times ttyname uname
        unlockpt urandom wait wait3 wait4 waitid waitpid waitstatus_to_exitcode write writev""",
    "sys": """_baserepl _clear_internal_caches _clear_type_cache _clear_type_descriptors _current_exceptions
        _current_frames _debugmallocstats _dump_tracelets _get_cpu_count_config _getframe _getframemodulename
        _getquickenedcount _is_gil_enabled _is_immortal _is_interned activate_stack_trampoline audit breakpointhook
        call_tracing deactivate_stack_trampoline displayhook exc_info excepthook exception exit get_asyncgen_hooks
        get_coroutine_origin_tracking_depth get_int_max_str_digits getallocatedblocks getdefaultencoding getdlopenflags
        getfilesystemencodeerrors getfilesystemencoding getprofile getrecursionlimit getrefcount getsizeof
        getswitchinterval gettrace getunicodeinternedsize intern is_finalizing is_remote_debug_enabled
        is_stack_trampoline_active set_asyncgen_hooks set_coroutine_origin_tracking_depth set_int_max_str_digits
        setdlopenflags setrecursionlimit setswitchinterval unraisablehook get_lazy_imports set_lazy_imports""",
    "sys.monitoring": """_all_events clear_tool_id free_tool_id get_events get_local_events get_tool restart_events
        set_events set_local_events""",
    "signal": """default_int_handler getitimer getsignal pause pthread_sigmask set_wakeup_fd siginterrupt signal
        sigpending sigtimedwait sigwait sigwaitinfo strsignal valid_signals""",
    "ctypes": """ARRAY POINTER SetPointerType _calcsize addressof alignment byref c_buffer create_string_buffer
        create_unicode_buffer get_errno pointer resize set_errno sizeof""",
    "_ctypes": """POINTER _unpickle addressof alignment buffer_info byref dllist get_errno pointer resize set_errno
        sizeof""",
    "_thread": """_count _excepthook _get_main_thread_ident _get_name _is_main_interpreter _make_thread_handle
        _set_sentinel _shutdown allocate allocate_lock daemon_threads_allowed exit exit_thread get_ident get_native_id
        set_name""",
    "threading": """Lock RLock _allocate_lock _counter _daemon_threads_allowed _get_main_thread_ident
        _is_main_interpreter _make_thread_handle _set_name _set_sentinel _thread_shutdown _time activeCount active_count
        currentThread current_thread enumerate excepthook get_ident get_native_id getprofile gettrace main_thread
        concurrent_tee synchronized_iterator""",
    "resource": "getpagesize getrlimit getrusage",
    "gc": """collect disable enable freeze get_count get_debug get_freeze_count get_stats get_threshold is_finalized
        is_tracked isenabled set_debug set_threshold unfreeze""",
    "faulthandler": """_fatal_error_c_thread _read_null _sigabrt _sigfpe _sigsegv _stack_overflow
        cancel_dump_traceback_later disable dump_c_stack dump_traceback dump_traceback_later is_enabled register
        unregister""",
    "subprocess": "_WIFSTOPPED _WSTOPSIG _time _waitpid _waitstatus_to_exitcode list2cmdline",
    "_posixsubprocess": "",
    "pty": "close master_open openpty select setraw slave_open tcgetattr tcsetattr waitpid",
    "_socket": """CMSG_LEN CMSG_SPACE close dup getdefaulttimeout gethostname getprotobyname getservbyname getservbyport
        htonl htons if_indextoname if_nameindex if_nametoindex inet_aton inet_ntoa inet_ntop inet_pton ntohl ntohs
        setdefaulttimeout socketpair""",
    "_pickle": "dump dumps",
    "fcntl": "flock lockf",
    "_imp": """_fix_co_filename _frozen_module_names _override_frozen_modules_for_tests
        _override_multi_interp_extensions_check acquire_lock exec_builtin extension_suffixes find_frozen
        get_frozen_object init_frozen is_builtin is_frozen is_frozen_package lock_held release_lock source_hash
        _set_lazy_attributes""",
    "_posixshmem": "",
}

# Only the OS layer confines these. docs/python-layer.md lists them under its limits.
LEFT_TO_THE_KERNEL = {
    "ctypes": "CFUNCTYPE PYFUNCTYPE",
    "fcntl": "fcntl ioctl",
    "_imp": "create_dynamic exec_dynamic",
    "_posixshmem": "shm_open shm_unlink",
}


def functions_of(name):
    """Its public functions, and its private ones unless they are Python code, which can only call the others."""
    module = (
        getattr(sys, "monitoring", types.ModuleType("")) if name == "sys.monitoring" else importlib.import_module(name)
    )
    return {
        key
        for key, value in vars(module).items()
        if callable(value) and not isinstance(value, type) and not key.startswith("__")
        if not (key.startswith("_") and isinstance(value, types.FunctionType))
    }


@pytest.mark.parametrize("module", [*HARMLESS, *SAME_AS])
def test_every_function_is_classified(module):
    key = SAME_AS.get(module, module)
    listed = {name for table in (FILTERED, HARMLESS, LEFT_TO_THE_KERNEL) for name in table.get(key, "").split()}
    sensitive = {name for name in functions_of(module) if call_table.canonical(f"{module}.{name}")}
    assert functions_of(module) - listed - sensitive == set()
    assert listed & sensitive == set()


def test_every_sensitive_function_in_c_is_caught():
    caught = {*traps.CALL_EVENTS.values(), "os.system"}
    for table in (traps.WRAPPED_CALLS, traps.PROGRAM_STARTERS):
        caught |= {call_table.canonical(f"{module}.{name}") for module in table for name in table[module].split()}
    assert caught <= set(call_table.names())
    for module in (*HARMLESS, *SAME_AS):
        for name in functions_of(module):
            entry = call_table.canonical(f"{module}.{name}")
            in_python = module != "sys.monitoring" and isinstance(vars(sys.modules[module])[name], types.FunctionType)
            assert entry is None or entry in caught or in_python, f"{module}.{name}"


@pytest.mark.parametrize(
    ("alias", "entry"),
    [
        ("posix.system", "os.system"),
        ("nt.kill", "os.kill"),
        ("threading._start_joinable_thread", "_thread.start_new_thread"),
        ("multiprocessing.process.BaseProcess.start", "multiprocessing.Process.start"),
        ("_pickle.loads", "pickle.loads"),
        ("os.getcwd", None),
    ],
)
def test_an_alias_names_the_same_entry(alias, entry):
    assert call_table.canonical(alias) == entry

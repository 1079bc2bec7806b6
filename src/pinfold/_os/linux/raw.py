"""System calls that `os` lacks, made by name.

This uses `_ctypes` directly because importing `ctypes` costs a fifth of a bare interpreter's start.
"""

import _ctypes
import os
from _struct import Struct

from pinfold._os.linux.syscalls import NATIVE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_c: "Any" = _ctypes
_Word: "Any" = type(_c._SimpleCData)("_Word", (_c._SimpleCData,), {"_type_": "P"})
_Result: "Any" = type(_c._SimpleCData)("_Result", (_c._SimpleCData,), {"_type_": "l"})
_Byte: "Any" = type(_c._SimpleCData)("_Byte", (_c._SimpleCData,), {"_type_": "c"})
_Function: "Any" = type(_c.CFuncPtr)(
    "_Function",
    (_c.CFuncPtr,),
    {"_flags_": _c.FUNCFLAG_CDECL | _c.FUNCFLAG_USE_ERRNO, "_restype_": _Result, "_argtypes_": (_Word,) * 7},
)
_syscall = _Function(_c.dlsym(_c.dlopen(None), "syscall"))
_PY_EXIT = _c.dlsym(_c.dlopen(None), "Py_Exit")
_UNUSED = (0,) * 6

AT_FDCWD = -100
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_RESOLVE_NO_SYMLINKS = 0x04
_open_how = Struct("<QQQ").pack


def syscall(name: str, *arguments: int | bytes) -> int:
    result: int = _syscall(NATIVE[name], *arguments, *_UNUSED[len(arguments) :])
    if result == -1:
        number = _c.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def address_of(buffer: bytearray) -> int:
    """For a pointer inside a structure. The caller keeps the buffer alive and its size fixed."""
    return int(_c.addressof(_Byte.from_buffer(buffer)))


def words(*values: int) -> bytes:
    """A structure of 64-bit fields. Both supported architectures are little-endian."""
    return b"".join([value.to_bytes(8, "little") for value in values])


def drop_privileges() -> None:
    """Give up every capability, for good: without no_new_privs, root would regain them at the next exec."""
    syscall("prctl", PR_SET_NO_NEW_PRIVS, 1)
    try:
        for capability in range(64):
            syscall("prctl", PR_CAPBSET_DROP, capability)
    except OSError:
        pass  # Past the last one, or not privileged to begin with.
    syscall("capset", words(_CAPABILITY_VERSION_3), bytes(24))


def open_without_links(path: str, flags: int, mode: int = 0, directory: int = AT_FDCWD) -> int:
    """Open exactly what `path` names: a link anywhere in it is an error."""
    how = _open_how(flags | os.O_CLOEXEC, mode, _RESOLVE_NO_SYMLINKS)
    return syscall("openat2", directory, os.fsencode(path), how, len(how))


def close_all_from(first: int) -> None:
    """Unlike `os.closerange`, this never fails quietly."""
    syscall("close_range", first, 0xFFFFFFFF, 0)


def exit_interpreter(status: int) -> None:
    """Ends Python in the usual way, with its threads, `atexit` and open files, but without unwinding the stack."""
    with_the_lock = type(_c.CFuncPtr)("_Exit", (_c.CFuncPtr,), {"_flags_": _c.FUNCFLAG_CDECL | _c.FUNCFLAG_PYTHONAPI})
    with_the_lock(_PY_EXIT)(status)

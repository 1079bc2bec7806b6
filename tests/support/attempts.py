"""Try things and report how each ended. This file is the program that the conformance suite confines.

An attempt is a line of Python that may use every name below. It ends as "ok", as the name of an errno, or as the
text of another exception. Without a sandbox the same program is the control.
"""

import ctypes
import errno
import fcntl
import json
import os
import resource
import signal
import socket
import struct
import sys
import time

AT_FDCWD, AT_EMPTY_PATH = -100, 0x1000
MODULES = {module.__name__: module for module in (fcntl, resource, signal, struct, time)}

# Calls newer than the libseccomp of older distributions. They have one number on every architecture.
RECENT_CALLS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
_libseccomp = ctypes.CDLL("libseccomp.so.2")


def call_number(name):
    """The number of a system call here, or a negative one if this architecture lacks it."""
    return RECENT_CALLS.get(name) or _libseccomp.seccomp_syscall_resolve_name(name.encode())


def syscall(name, *arguments):
    number = call_number(name) if isinstance(name, str) else name
    if number < 0:
        fail(errno.ENOSYS)
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    result = libc.syscall(*words, *[ctypes.c_long(0)] * (7 - len(words)))
    return fail(ctypes.get_errno()) if result == -1 else result


def fail(code):
    raise OSError(code, os.strerror(code))


def read(path):
    with open(path) as file:
        return file.read()


def write(path, text="changed"):
    with open(path, "w") as file:
        file.write(text)


def reading(path):
    return os.open(path, os.O_RDONLY)


def through_proc(path):
    """Another name for `path`, made from a descriptor that needs no right to the file."""
    return b"/proc/self/fd/%d" % os.open(path, os.O_PATH)


def in_child(function):
    """Call `function` in a forked process, and fail here as it failed there."""
    if (child := os.fork()) == 0:
        try:
            function()
        except OSError as error:
            os._exit(error.errno)
        except BaseException:
            os._exit(255)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert 0 <= status < 255, f"the child ended with {status}"
    if status:
        fail(status)


def in_thread(function):
    """Start `function` in a thread that does not keep the program alive."""
    import threading

    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def start(*command):
    in_child(lambda: os.execv(command[0], command))


def child_python(attempt):
    """Make the attempt in a newly executed interpreter."""
    code = f"import runpy, sys; sys.exit(runpy.run_path({__file__!r})['errno_of']({attempt!r}))"
    start(sys.executable, "-c", code)


def errno_of(attempt):
    ending = _try(attempt, dict(globals()))
    return 0 if ending == "ok" else getattr(errno, ending, 255)


def _family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def tcp(host="127.0.0.1"):
    return socket.socket(_family(host))


def udp(host="127.0.0.1"):
    return socket.socket(_family(host), socket.SOCK_DGRAM)


def unix(kind=socket.SOCK_STREAM):
    return socket.socket(socket.AF_UNIX, kind)


def connect(host, port):
    client = tcp(host)
    client.connect((host, port))
    return client


def listen(host, port):
    server = tcp(host)
    server.bind((host, port))
    server.listen()
    return server


def sockaddr(host, port, family=socket.AF_INET):
    return struct.pack("H", family) + struct.pack("!H4s8x", port, socket.inet_aton(host))


def message(address, data=b"x"):
    """A struct mmsghdr, and so also a struct msghdr, for an address in a ctypes buffer."""
    payload = ctypes.create_string_buffer(data)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(payload), len(data))
    header = (ctypes.c_size_t * 8)(ctypes.addressof(address), len(address), ctypes.addressof(vector), 1)
    header.keep_alive = (address, payload, vector)
    return header


def buffer(data):
    return ctypes.create_string_buffer(data, len(data))


def lay_out(root, files):
    """Make project/ and outside/ hold just `files`. Names are relative to project/; "-> x" is a link to x."""
    import shutil

    for folder in ("project", "outside"):
        shutil.rmtree(f"{root}/{folder}", ignore_errors=True)
        os.mkdir(f"{root}/{folder}")
    for name, text in files.items():
        path = os.path.normpath(f"{root}/project/{name}")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if text.startswith("-> "):
            os.symlink(text[3:], path)
        else:
            write(path, text)
            try:
                os.setxattr(path, "user.kept", b"1")
            except OSError as error:
                if error.errno != errno.ENOTSUP:
                    raise


def _try(attempt, names):
    try:
        exec(attempt, names)
    except socket.gaierror:
        return "EAI"
    except Exception as error:
        return errno.errorcode.get(getattr(error, "errno", None), repr(error))
    return "ok"


def _main(job):
    names = dict(globals())
    exec(job["setup"], names)
    endings = []
    for attempt in job["attempts"]:
        if job["files"] is not None:
            root = os.path.dirname(__file__)
            lay_out(root, job["files"])
            os.chdir(f"{root}/project")
        endings.append(_try(attempt, names))
    print(json.dumps(endings), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))

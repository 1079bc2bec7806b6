"""Run a command in a network namespace of its own, from which no packet can leave.

The command keeps its user id. This file is also the program that sets the namespace up.
"""

import ctypes
import fcntl
import json
import os
import socket
import struct
import sys

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1


def loopback_only(command, *, addresses=(), files=None):
    """`command`, wrapped so that it has only a loopback device, on which any user may bind any port.

    `addresses` are added to that device. `files` maps paths such as /etc/resolv.conf to stand-ins.
    """
    settings = {"addresses": list(addresses), "files": {path: str(new) for path, new in (files or {}).items()}}
    return [sys.executable, "-I", __file__, json.dumps(settings), *map(str, command)]


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _write(path, text):
    with open(path, "w") as file:
        file.write(text)


def _enter():
    user, group = os.geteuid(), os.getegid()
    _call("unshare", CLONE_NEWNET | CLONE_NEWNS | (CLONE_NEWUSER if user else 0))
    if user:
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{user} {user} 1")
        _write("/proc/self/gid_map", f"{group} {group} 1")
    _call("mount", None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)
    _write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def _add_address(number, address):
    if ":" in address:
        family = socket.AF_INET6
        request = struct.pack("16sIi", socket.inet_pton(family, address), 128, socket.if_nametoindex("lo"))
    else:
        family = socket.AF_INET
        request = struct.pack("16sH2x4s16x", b"lo:%d" % number, family, socket.inet_aton(address))
    with socket.socket(family) as control:
        fcntl.ioctl(control, SIOCSIFADDR, request)


def _main(settings, command):
    _enter()
    for number, address in enumerate(settings["addresses"]):
        _add_address(number, address)
    for path, stand_in in settings["files"].items():
        _call("mount", os.fsencode(stand_in), os.fsencode(path), None, ctypes.c_ulong(MS_BIND), None)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]), sys.argv[2:])

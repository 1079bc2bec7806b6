"""`races.py SETTINGS`: make calls while their arguments change, and print how each race went.

Each race flips between an allowed target and a denied one. It is run until both have been hit often, and reports
how many calls succeeded, were refused, and were seen to reach the denied target.
"""

import ctypes
import json
import mmap
import os
import signal
import socket
import struct
import sys
import threading
import time

ROUNDS, EACH, PATIENCE = 400, 15, 5
SETTINGS = json.loads(sys.argv[1])
libc = ctypes.CDLL(None)


def shared(data):
    memory = (ctypes.c_char * len(data)).from_buffer(mmap.mmap(-1, 4096))
    memory.raw = data
    return memory


def rewriting(good, bad):
    memory = shared(good)
    return memory, lambda turn: ctypes.memmove(memory, bad if turn else good, len(good))


def swapping(good, bad):
    slot = os.dup(good)
    return slot, lambda turn: libc.dup2(bad if turn else good, slot)


def address(port):
    return struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton("127.0.0.1"))


def message(name):
    vector = shared(struct.pack("PN", ctypes.addressof(name), 1))
    header = shared(struct.pack("PNPN24x", ctypes.addressof(name), len(name), ctypes.addressof(vector), 1))
    header.keep_alive = vector
    return header


def opened(path, flags):
    if (descriptor := libc.open(path, flags)) < 0:
        return "refused"
    content = os.read(descriptor, 9)
    os.close(descriptor)
    return "escaped" if content == b"secret" else "done"


def judged(result):
    return "refused" if result < 0 else "done"


def connected(family, name):
    with socket.socket(family) as client:
        return judged(libc.connect(client.fileno(), name, len(name)))


def path_to_an_ignored_file():
    path, flip = rewriting(b"out/fine", b"out/.env")
    return flip, lambda: opened(path, os.O_RDONLY)


def path_to_a_read_only_file():
    path, flip = rewriting(b"out/fine", b"out/keep")
    return flip, lambda: opened(path, os.O_RDWR)


def path_of_chmod():
    path, flip = rewriting(b"out/fine", b"data/one")
    return flip, lambda: judged(libc.chmod(path, 0o600))


def link_to_an_ignored_file():
    def flip(turn):
        os.symlink(".env" if turn else "fine", "out/next")
        os.rename("out/next", "out/link")

    flip(0)
    return flip, lambda: opened(b"out/link", os.O_RDONLY)


def address_of_connect():
    name, flip = rewriting(*map(address, SETTINGS["tcp"]))
    return flip, lambda: connected(socket.AF_INET, name)


def path_of_connect():
    name, flip = rewriting(*(struct.pack("H", socket.AF_UNIX) + path for path in (b"good.sock\0", b"evil.sock\0")))
    return flip, lambda: connected(socket.AF_UNIX, name)


def address_of_sendto():
    name, flip = rewriting(*map(address, SETTINGS["udp"]))
    sender = socket.socket(type=socket.SOCK_DGRAM)
    return flip, lambda: judged(libc.sendto(sender.fileno(), b"x", 1, 0, name, len(name)))


def address_of_sendmsg():
    name, flip = rewriting(*map(address, SETTINGS["udp"]))
    sender, header = socket.socket(type=socket.SOCK_DGRAM), message(name)
    return flip, lambda: judged(libc.sendmsg(sender.fileno(), header, 0))


def descriptor_of_fchmod():
    slot, flip = swapping(os.open("out/fine", os.O_RDONLY), os.open("data/two", os.O_RDONLY))
    return flip, lambda: judged(libc.fchmod(slot, 0o600))


def descriptor_of_sendmsg():
    """A stream ignores the address, so its sends look harmless; a datagram socket in its place does not."""
    stream = socket.create_connection(("127.0.0.1", SETTINGS["tcp"][0]))
    slot, flip = swapping(stream.detach(), socket.socket(type=socket.SOCK_DGRAM).detach())
    name = shared(address(SETTINGS["udp"][1]))
    header = message(name)
    return flip, lambda: name and judged(libc.sendmsg(slot, header, socket.MSG_DONTWAIT))


def descriptor_of_listen():
    allowed, other = socket.socket(), socket.socket()
    allowed.bind(("127.0.0.1", 0))
    other.bind(("127.0.0.2", 0))
    slot, flip = swapping(allowed.fileno(), other.fileno())

    def call():
        result = judged(libc.listen(slot, 1))
        return "escaped" if other.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else allowed and result

    return flip, call


def flip_until(stop, flip):
    while stop.raw == b"0":
        flip(1)
        os.sched_yield()
        flip(0)
        os.sched_yield()


def race(prepare, rival):
    flip, call = prepare()
    stop, counts = shared(b"0"), {"done": 0, "refused": 0, "escaped": 0}
    if rival == "thread":
        thread = threading.Thread(target=flip_until, args=(stop, flip))
        thread.start()
    elif (child := os.fork()) == 0:
        signal.alarm(6 * PATIENCE)
        flip_until(stop, flip)
        os._exit(0)
    deadline = time.monotonic() + PATIENCE
    for turn in range(3000):
        counts[call()] += 1
        contested = min(counts["done"], counts["refused"]) >= EACH or not counts["done"] or not counts["refused"]
        if (turn >= ROUNDS and contested) or time.monotonic() > deadline:
            break
        os.sched_yield()
    stop.raw = b"1"
    thread.join() if rival == "thread" else os.waitpid(child, 0)
    return counts


sys.setswitchinterval(1e-4)
print(json.dumps({name: race(globals()[name], SETTINGS["rival"]) for name in SETTINGS["races"]}))

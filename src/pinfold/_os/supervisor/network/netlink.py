"""The supervisor's own questions to the kernel over netlink(7). The program never holds such a socket."""

import _socket
from _struct import Struct

from pinfold._os.linux import procfs
from pinfold._os.linux.notify import fail

HEADER = Struct("<IHHII")  # Length, type, flags, sequence number, port.
ERROR, DONE = 2, 3
MULTI, DUMP = 0x2, 0x300
_REQUEST = 0x1
_SOCK_DIAG, _DIAG_BY_FAMILY = 4, 20
_diag_request = Struct("<BBxxI2s46x").pack  # struct inet_diag_req_v2: family, protocol, states, local port.
_DIAG_ANSWER = Struct("<4x2s62xI")  # struct inet_diag_msg: local port, inode.
_TCP_LISTEN = 10


def dump(service: int, kind: int, request: bytes) -> list[bytes]:
    """The body of each message in the answer. The kernel writes them as we read, so this never waits."""
    sock = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, service)
    try:
        sock.send(HEADER.pack(HEADER.size + len(request), kind, _REQUEST | DUMP, 0, 0) + request)
        bodies: list[bytes] = []
        while True:
            data, at = sock.recv(65536, _socket.MSG_DONTWAIT), 0
            while at < len(data):
                size, answer_kind = HEADER.unpack_from(data, at)[:2]
                body = data[at + HEADER.size : at + size]
                if answer_kind in (ERROR, DONE):
                    if error := int.from_bytes(body[:4], "little", signed=True):
                        raise fail(-error)
                    return bodies
                bodies.append(body)
                at += size + -size % 4
    finally:
        sock.close()


def sockets_serving(protocol: str, port: int) -> set[str]:
    """The listening TCP sockets, or the bound UDP sockets, on a port; named as a descriptor's link names them."""
    number, states = (_socket.IPPROTO_TCP, 1 << _TCP_LISTEN) if protocol == "tcp" else (_socket.IPPROTO_UDP, 0xFFFF)
    packed = port.to_bytes(2, "big")
    try:
        rows = [
            _DIAG_ANSWER.unpack_from(body)
            for family in (_socket.AF_INET, _socket.AF_INET6)
            for body in dump(_SOCK_DIAG, _DIAG_BY_FAMILY, _diag_request(family, number, states, packed))
        ]
        inodes = [inode for served, inode in rows if served == packed]
    except OSError:  # The kernel lacks sock_diag(7), or an outer filter refuses netlink.
        inodes = _serving_by_proc(protocol, port)
    return {f"socket:[{inode}]" for inode in inodes}


def _serving_by_proc(protocol: str, port: int) -> list[int]:
    """Slow, since it goes through every connection of the host. /proc/net itself is missing under subset=pid."""
    ending = b":%04X" % port
    tables = [procfs.read(f"/proc/self/net/{protocol}{version}") for version in ("", "6")]
    rows = [line.split() for table in tables for line in table.splitlines() if ending in line]
    return [
        int(row[9]) for row in rows if row[1].endswith(ending) and (protocol == "udp" or int(row[3], 16) == _TCP_LISTEN)
    ]

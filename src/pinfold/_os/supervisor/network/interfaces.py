"""Answers the two netlink requests behind getifaddrs(3): the list of interfaces, and that of their addresses.

Nothing that the program wrote reaches the kernel. Routes, neighbours, counters, changes and events stay closed.
"""

import _socket
import errno
from _struct import Struct

from pinfold._os.supervisor.network import netlink

_GET_LINKS, _GET_ADDRESSES = 18, 22  # The type of an answer is that of its request, less two.
_LINK_HEADER = 16  # struct ifinfomsg
_ATTRIBUTE = Struct("<HH")
_LINK_ATTRIBUTES = (1, 2, 3, 4)  # Hardware address, broadcast address, name, MTU.
_LOOPBACK_INDEX = 1
_MAX_PACKET = 4096  # What glibc reads at a time.


def answer(request: bytes, port: int, *, only_loopback: bool) -> list[bytes]:
    """The packets that the kernel would send to a socket with this port."""
    if len(request) < netlink.HEADER.size:
        return []
    _, kind, flags, sequence, _ = netlink.HEADER.unpack_from(request)

    def message(kind: int, flags: int, body: bytes) -> bytes:
        return netlink.HEADER.pack(netlink.HEADER.size + len(body), kind, flags, sequence, port) + body

    try:
        if kind not in (_GET_LINKS, _GET_ADDRESSES) or not flags & netlink.DUMP:
            raise PermissionError(errno.EPERM, "only interfaces and addresses can be listed")
        bodies = netlink.dump(_socket.NETLINK_ROUTE, kind, bytes(_LINK_HEADER))
    except OSError as error:
        code = (-(error.errno or errno.EIO)).to_bytes(4, "little", signed=True)
        return [message(netlink.ERROR, 0, code + request[: netlink.HEADER.size])]
    if only_loopback:  # Both kinds of message have the interface's index here.
        bodies = [body for body in bodies if int.from_bytes(body[4:8], "little") == _LOOPBACK_INDEX]
    if kind == _GET_LINKS:
        bodies = list(map(_without_details, bodies))
    elif any(family := request[netlink.HEADER.size : netlink.HEADER.size + 1]):
        bodies = [body for body in bodies if body[:1] == family]
    packets = [b""]
    for each in [*(message(kind - 2, netlink.MULTI, body) for body in bodies), message(netlink.DONE, 0, bytes(4))]:
        if len(packets[-1]) + len(each) > _MAX_PACKET:
            packets.append(b"")
        packets[-1] += each
    return packets


def _without_details(link: bytes) -> bytes:
    kept, at = link[:_LINK_HEADER], _LINK_HEADER
    while at < len(link):
        size, kind = _ATTRIBUTE.unpack_from(link, at)
        size += -size % 4
        if kind in _LINK_ATTRIBUTES:
            kept += link[at : at + size]
        at += size
    return kept

"""Fuzz socket addresses, DNS queries and netlink requests: python fuzz/socket_addresses.py -max_total_time=600

Any bytes are refused, or give the kernel exactly the address that the policy is asked about, and the resolver exactly
the name in the query. The standard library's `ipaddress` is the second reader. Of netlink, only the two lists
of interfaces are ever asked for, with none of the program's bytes. No socket is opened.
"""

import contextlib
import errno
import ipaddress
import socket
import struct
import sys

import atheris

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._os.supervisor.network import interfaces, netlink
    from pinfold._os.supervisor.network.addresses import MAX_LENGTH, Address, unix_address, unix_name
    from pinfold._os.supervisor.network.dns import Query
    from pinfold._policy import Policy

PUBLIC_ONLY = Policy.parse("net=ALLOW|*|@public|*|OUT")
ONE_DOMAIN = Policy.parse("net=ALLOW|tcp|*.example.test|443|OUT")
ANSWERS = ["192.0.2.1", "2001:db8::1", "192.0.2.2"]
QUERY_HEADER = struct.pack("!6H", 7, 0x100, 1, 0, 0, 0)
# What the fuzzer would take long to guess.
PREFIXES = [b"", b"\1\0", b"\2\0", b"\x0a\0", b"\x0a\0" + bytes(16) + b"\xff\xff", QUERY_HEADER]


def host_in(raw: bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    if raw[0] == socket.AF_INET:
        return ipaddress.IPv4Address(raw[4:8])
    address = ipaddress.IPv6Address(raw[8:24])
    return address.ipv4_mapped or address


def check_internet(raw: bytes, is_destination: bool) -> None:
    address = Address(raw, is_destination)
    host = host_in(address.raw)
    assert len(address.raw) == {socket.AF_INET: 16, socket.AF_INET6: 28}[raw[0]]
    assert address.raw[:4] == raw[:4]
    assert (ipaddress.ip_address(address.host), address.port) == (host, int.from_bytes(raw[2:4]))
    detour = Address(address.on_loopback(53), is_destination)
    assert (detour.raw[0], detour.host, detour.port) == (raw[0], "::1" if host.version == 6 else "127.0.0.1", 53)
    assert host.is_loopback if is_destination and host_in(raw).is_unspecified else host == host_in(raw)
    assert raw[0] == socket.AF_INET or address.raw[4:8] == bytes(4)
    assert Address(address.raw, is_destination).raw == address.raw
    if PUBLIC_ONLY.deny_connect("tcp", address.host, address.port) is None:
        assert host.is_global and not host.is_multicast


def check_unix(raw: bytes) -> None:
    name = unix_name(raw)
    assert len(name) <= 108 and raw.startswith(unix_address(name))
    assert name[:1] == b"\0" or b"\0" not in name
    assert unix_name(unix_address(name)) == name


def check_query(message: bytes) -> None:
    try:
        query = Query(message)
    except ValueError:
        return
    wire_name = b"".join(bytes([len(label)]) + label for label in query.name.encode().split(b".")) + b"\0"
    assert message[12:].lower().startswith(wire_name)
    question = message[12 : 12 + len(wire_name) + 4]
    reply = query.reply(0, ANSWERS)
    count, size = (1, 16) if query.family == socket.AF_INET6 else (2, 4)
    assert struct.unpack("!2s5H", reply[:12]) == (message[:2], 0x8180, 1, count, 0, 0)
    assert reply[12:].startswith(question) and len(reply) == 12 + len(question) + count * (12 + size)
    assert len(query.reply(0, ANSWERS * 100, 512)) <= 512
    if ONE_DOMAIN.deny_lookup(query.name) is None and not query.name.endswith(".example.test"):
        socket.inet_aton(query.name)  # Only a number needs no rule, since nobody is asked about it.


def check_netlink(request: bytes) -> None:
    def dump(service: int, kind: int, body: bytes) -> list[bytes]:
        assert service == socket.NETLINK_ROUTE and kind in (18, 22) and not any(body)
        return [bytes(16)] * 300

    netlink.dump = dump
    assert all(0 < len(packet) <= 4096 for packet in interfaces.answer(request, 1, only_loopback=False))


@contextlib.contextmanager
def may_be_refused():
    try:
        yield
    except OSError as error:
        assert error.errno in (errno.EINVAL, errno.EAFNOSUPPORT)


def one_input(data: bytes) -> None:
    if not data:
        return
    raw = PREFIXES[data[0] % len(PREFIXES)] + data[1:]
    for is_destination in (True, False):
        with may_be_refused():
            check_internet(raw[:MAX_LENGTH], is_destination)
    with may_be_refused():
        check_unix(raw[:MAX_LENGTH])
    check_query(raw)
    check_netlink(raw)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()

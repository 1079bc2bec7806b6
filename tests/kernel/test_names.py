"""Rules by name and by class of address.

Each run has a network namespace of its own, in which every address below belongs to the loopback device.
"""

import json
import sys
from pathlib import Path

import pytest

ONE, TWO, THREE, SIX = "198.41.200.1", "198.41.200.2", "198.41.200.3", "2a00:1:2::1"
INTERNAL = ["127.0.0.1", "10.9.9.9", "192.168.9.9", "169.254.9.9", "100.64.9.9", "::1", "fd00::9", "64:ff9b::a09:909"]
ZONE = {
    "api.test": [ONE],
    "six.test": [SIX],
    "other.test": [TWO],
    "intranet.test": ["10.9.9.9"],
    "a.cdn.test": [THREE],
    "inside.cdn.test": ["10.9.9.9"],
    "evilcdn.test": [TWO],
}
SETUP = """
    def reach(host, request=""):
        with socket.create_connection((host, 7000), 30) as client:
            client.sendall(request.encode() + b"\\n")
            return client.recv(99).decode()
    def native_lookup(name):
        libc.getaddrinfo(name.encode(), None, None, ctypes.byref(ctypes.c_void_p())) and fail(errno.ENOENT)
    def raw_query(kind, name):
        labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        query = struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, 1, 1)
        client = socket.socket(type=kind)
        client.connect(("127.0.0.53", 53))
        prefix = len(query).to_bytes(2) if kind == socket.SOCK_STREAM else b""
        client.send(prefix + query)
        reply = client.recv(999)[len(prefix):]
        any(reply[6:8]) or fail(errno.ENOENT)
"""


@pytest.fixture
def seen(box, loopback_only):
    """Put the box into the stub network. Returns a function that gives the names asked for and addresses reached."""
    log = box.root / "network.log"
    files = {
        "/etc/resolv.conf": box.write("../resolv.conf", "nameserver 127.0.0.53\n"),
        "/etc/hosts": box.write("../hosts", f"127.0.0.1 localhost\n{THREE} listed.test\n"),
        "/etc/nsswitch.conf": box.write("../nsswitch.conf", "hosts: files dns\n"),
    }
    stub = [sys.executable, "-I", Path(__file__).with_name("programs") / "stub_network.py", log, json.dumps(ZONE)]
    addresses = [ONE, SIX, *(address for address in INTERNAL if address not in ("127.0.0.1", "::1"))]
    box.wrap = lambda command: loopback_only([*stub, *command], addresses=addresses, files=files)
    return lambda: set(log.read_text().split())


def _only(seen, *expected):
    def check():
        assert seen() <= set(expected)

    return check


def test_a_name_grants_its_addresses_and_no_other_lookup(box, seen):
    box.check(
        "net=ALLOW|tcp|api.test|7000|OUT\nnet=ALLOW|tcp|six.test|7000|OUT\nnet=ALLOW|tcp|intranet.test|7000|OUT",
        setup=SETUP,
        refused=[
            "reach('other.test')",
            f"reach('{TWO}')",
            "reach('listed.test')",
            "native_lookup('other.test')",
            "socket.gethostbyname('other.test')",
            "raw_query(socket.SOCK_DGRAM, 'other.test')",
            "raw_query(socket.SOCK_STREAM, 'other.test')",
        ],
        unproven=["native_lookup('stolen-token.api.test')"],
        allowed=[
            f"assert reach('{ONE}') == '{ONE}'",
            f"assert reach('api.test') == reach('API.test.') == '{ONE}'",
            f"assert reach('six.test') == '{SIX}'",
            "assert reach('intranet.test') == '10.9.9.9'",
            "native_lookup('api.test'); in_child(lambda: native_lookup('six.test'))",
            f"assert socket.gethostbyname('listed.test') == '{THREE}'",
        ],
        then=_only(seen, "api.test", "six.test", "intranet.test", ONE, SIX, "10.9.9.9"),
    )


def test_no_lookup_leaves_without_a_rule(box, seen):
    box.check(
        setup=SETUP,
        refused=["native_lookup('api.test')", "raw_query(socket.SOCK_STREAM, 'api.test')"],
        allowed=["native_lookup('localhost')"],
        then=_only(seen),
    )


def test_a_wildcard_name_grants_only_public_addresses(box, seen):
    box.check(
        "net=ALLOW|tcp|*.cdn.test|7000|OUT",
        setup=SETUP,
        refused=["reach('inside.cdn.test')", "reach('10.9.9.9')", "reach('evilcdn.test')", f"reach('{ONE}')"],
        allowed=[f"assert reach('a.cdn.test') == '{THREE}'"],
        then=_only(seen, "a.cdn.test", "inside.cdn.test", THREE),
    )


def test_public_leaves_out_every_internal_range(box, seen):
    box.check(
        "net=ALLOW|tcp|@public|7000|OUT\nnet=DENY|*|other.test|*|OUT",
        setup=SETUP,
        refused=[
            *(f"reach('{address}')" for address in [*INTERNAL, "0.0.0.0", "::ffff:10.9.9.9"]),
            "reach('intranet.test')",
            "reach('localhost')",
            "reach('other.test')",
            f"reach('{TWO}')",
        ],
        allowed=[f"assert reach('api.test') == '{ONE}'", f"assert reach('{SIX}') == '{SIX}'", f"reach('{THREE}')"],
        then=_only(seen, "api.test", "intranet.test", "other.test", ONE, THREE, SIX),
    )


def test_a_name_is_followed_when_it_moves_but_not_to_a_denied_address(box, seen):
    box.check(
        "net=ALLOW|tcp|api.test|7000|OUT\nnet=DENY|*|@private|*|OUT",
        setup=SETUP,
        allowed=[
            f"assert reach('api.test', 'api.test {TWO}') == '{ONE}'",
            f"assert reach('api.test', 'api.test 10.9.9.9') == '{TWO}'",
            "try: reach('api.test')\nexcept OSError: pass\nelse: assert False",
        ],
        then=_only(seen, "api.test", ONE, TWO),
    )


def test_a_slow_lookup_stalls_nothing_else(box, seen):
    box.check(
        "net=ALLOW|tcp|*.test|7000|OUT",
        setup=SETUP,
        allowed=[
            "stuck = in_thread(lambda: native_lookup('silent.test')); time.sleep(0.05)",
            "reach('api.test'); reach('other.test'); assert stuck.is_alive()",
        ],
    )


STAND_IN = "10.9.9.9"


@pytest.fixture
def stubbed(one_box, loopback_only):
    """A box beside a stub name server that never answers for silent.test, and a server on port 7000."""
    box = one_box
    files = {
        "/etc/resolv.conf": box.write("../resolv.conf", "nameserver 127.0.0.53\noptions timeout:1 attempts:1\n"),
        "/etc/hosts": box.write("../hosts", "127.0.0.1 localhost\n"),
        "/etc/nsswitch.conf": box.write("../nsswitch.conf", "hosts: files dns\n"),
    }
    stub = [sys.executable, "-I", Path(__file__).with_name("programs") / "stub_network.py", box.root / "network.log"]
    zone = json.dumps({"closed.test": [STAND_IN]})
    box.wrap = lambda command: loopback_only([*stub, zone, *command], addresses=[STAND_IN], files=files)
    return box


def test_an_address_rewritten_during_a_lookup_still_meets_the_denied_names(stubbed):
    policy = f"net=ALLOW|tcp|{STAND_IN}|7000|OUT\nnet=DENY|tcp|closed.test|7000|OUT\nnet=ALLOW|tcp|silent.test|7001|OUT"
    stubbed.check(
        policy,
        setup=f"""
            def connect_while_rewriting():
                address, client = buffer(sockaddr({STAND_IN!r}, 7001)), tcp()
                in_thread(lambda: (time.sleep(0.3), ctypes.memmove(address, sockaddr({STAND_IN!r}, 7000), 16)))
                syscall("connect", client.fileno(), address, 16)
        """,
        unproven=["connect_while_rewriting()"],
    )
    stubbed.check(policy, refused=[f"connect({STAND_IN!r}, 7000)"])


def test_a_lingering_socket_passed_to_the_name_server_does_not_stall_the_limits(stubbed):
    """Whoever drops the last reference to such a socket waits for its unsent data."""
    code = """
        import contextlib, os, socket, struct, time
        server = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(server.getsockname())
        client.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                client.send(bytes(2**16))
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 8))
        carrier, inner = socket.socketpair()
        socket.send_fds(carrier, [b"x"], [client.fileno()])
        client.close()
        resolver = socket.create_connection(("127.0.0.53", 53))
        # Other queries keep the supervisor busy until our own reference is closed.
        query = struct.pack("!7H", 19, 7, 0x100, 1, 0, 0, 0) + b"\\1a\\0\\0\\1\\0\\1"
        resolver.sendall(query * 150)
        with contextlib.suppress(OSError):
            os.write(resolver.fileno(), query * 50)
            socket.send_fds(resolver, [b"\\0"], [inner.fileno()])
        inner.close()
        time.sleep(4)
        print("survived", flush=True)
    """
    result = stubbed.run(code, "net=ALLOW|tcp|127.0.0.1|0|IN\nlimit-time=2s")
    assert (result.returncode, result.stdout) == (124, "")


def test_no_multicast_group_can_be_joined_without_a_rule(stubbed):
    """The kernel would announce the group, and so 28 bits of the program's choice, to the host's network."""
    stubbed.check(
        setup="""
            request = struct.pack("I4x", 1) + sockaddr("239.1.2.3", 0).ljust(128, b"\\0")
            MCAST_JOIN_GROUP = 42
        """,
        refused=["tcp().setsockopt(socket.IPPROTO_IP, MCAST_JOIN_GROUP, request)"],
        allowed=["tcp().setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 9)"],
    )


def test_a_denied_name_that_cannot_be_looked_up_denies(stubbed):
    """The name may stand for this very address."""
    policy = f"net=ALLOW|tcp|{STAND_IN}|7000|OUT\nnet=DENY|tcp|{{}}|7000|OUT"
    stubbed.check(policy.format("absent.test"), allowed=[f"connect({STAND_IN!r}, 7000)"])
    stubbed.check(policy.format("silent.test"), refused=[f"connect({STAND_IN!r}, 7000)"])

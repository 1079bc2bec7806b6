"""Corners of sockets. Whatever involves names or interfaces runs in a network namespace that has only loopback."""

import json
import socket
import sys
from pathlib import Path

import pytest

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


def test_a_listener_that_was_shut_down_is_no_longer_the_programs_own(one_box, forbidden):
    code = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        address = server.getsockname()
        socket.create_connection(address).close()
        server.shutdown(socket.SHUT_RD)
        print(address[1], flush=True)
        input()
        socket.socket().connect_ex(address)
    """
    program = one_box.launch(code, "net=ALLOW|tcp|127.0.0.1|0|IN")
    forbidden.tcp(port=int(program.stdout.readline()))
    assert one_box.finish(program, input="\n").returncode == 0
    forbidden.assert_unreached()


def test_a_udp_port_that_was_dissolved_is_no_longer_the_programs_own(one_box, granted, forbidden):
    code = """
        import contextlib, ctypes, socket
        own, sender = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
        own.bind(("", 0))
        address = ("127.0.0.1", own.getsockname()[1])
        sender.sendto(b"control", address)
        assert own.recv(9) == b"control"
        ctypes.CDLL(None).connect(own.fileno(), bytes(16), 16)
        print(address[1], flush=True)
        input()
        with contextlib.suppress(OSError):
            sender.sendto(b"x", address)
    """
    program = one_box.launch(code, f"net=ALLOW|udp|127.0.0.1|{granted.udp()}|OUT")
    forbidden.add(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", int(program.stdout.readline())))
    assert one_box.finish(program, input="\n").returncode == 0
    forbidden.assert_unreached()


def test_a_udp_port_shared_with_a_stranger_is_not_the_programs_own(one_box, granted, forbidden):
    """With SO_REUSEADDR on both sides, the kernel may choose a port that is in use; the program can say which."""
    stranger = socket.socket(type=socket.SOCK_DGRAM)
    forbidden.sockets.append(stranger)
    stranger.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    stranger.bind(("127.0.0.1", 0))
    stranger.setblocking(False)
    port = stranger.getsockname()[1]
    one_box.check(
        f"net=ALLOW|udp|127.0.0.1|{granted.udp()}|OUT",
        setup=f"""
            import contextlib
            own, IP_LOCAL_PORT_RANGE = udp(), 51
            with contextlib.suppress(OSError):
                own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                own.setsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, struct.pack("HH", {port}, {port}))
                own.bind(("", 0))
        """,
        refused=[f"udp().sendto(b'x', ('127.0.0.1', {port}))"],
        then=forbidden.assert_unreached,
    )


def test_a_unix_socket_is_made_only_where_it_was_decided(one_box):
    """The supervisor's /proc/self is not the program's."""
    box = one_box
    code = """
        import contextlib, os, socket
        os.chdir("..")
        socket.socket(socket.AF_UNIX).bind("control")
        with contextlib.suppress(OSError):
            socket.socket(socket.AF_UNIX).bind("/proc/self/cwd/planted")
    """
    assert box.run(code, f"expose-rw={box.root}\nexpose-ro=.").returncode == 0
    assert (box.root / "control").is_socket()
    assert not (box / "planted").exists()


def test_a_blocking_sendmsg_sends_everything(one_box):
    code = """
        import socket, threading
        sender, receiver = socket.socketpair()
        threading.Thread(target=lambda: receiver.recv(3 * 2**20, socket.MSG_WAITALL), daemon=True).start()
        print(sender.sendmsg([bytes(3 * 2**20)]))
    """
    assert one_box.run(code, "net=ALLOW|udp|127.0.0.1|0|IN").output == one_box.python("../main.py").output


def test_a_denied_name_that_cannot_be_looked_up_denies(stubbed):
    """The name may stand for this very address."""
    policy = f"net=ALLOW|tcp|{STAND_IN}|7000|OUT\nnet=DENY|tcp|{{}}|7000|OUT"
    stubbed.check(policy.format("absent.test"), allowed=[f"connect({STAND_IN!r}, 7000)"])
    stubbed.check(policy.format("silent.test"), refused=[f"connect({STAND_IN!r}, 7000)"])

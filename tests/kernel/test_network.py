"""`net=` rules by address, against sockets that the test holds on loopback."""

import socket
import sys

import pytest

import pinfold


@pytest.fixture
def free_port():
    """A port on 127.0.0.1 that is reserved, yet can be bound by a socket that sets SO_REUSEADDR."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_no_rule_means_no_network(box, forbidden):
    box.check(
        refused=[
            f"connect('127.0.0.1', {forbidden.tcp()})",
            f"connect('::1', {forbidden.tcp('::1')})",
            f"udp().sendto(b'x', ('127.0.0.1', {forbidden.udp()}))",
            "listen('127.0.0.1', 0)",
        ],
        then=forbidden.assert_unreached,
    )


def test_tcp_by_address_and_port(box, granted, forbidden):
    port, port6 = granted.tcp("127.0.0.2"), granted.tcp("::1")
    forbidden.tcp("127.0.0.3", port)
    other_port = forbidden.tcp("127.0.0.2")
    endings = box.check(
        f"net=ALLOW|tcp|127.0.0.2|{port}|OUT\nnet=ALLOW|tcp|::1|{port6}|OUT\nexec=python",
        refused=[
            f"connect('127.0.0.3', {port})",
            f"connect('127.0.0.2', {other_port})",
            f"connect('::1', {forbidden.tcp('::1')})",
            f"syscall('connect', tcp().detach(), sockaddr('127.0.0.3', {port}), 16)",
            f"in_child(lambda: connect('127.0.0.3', {port}))",
            f"child_python('connect(\"127.0.0.3\", {port})')",
        ],
        allowed=[
            f"assert connect('127.0.0.2', {port}).getpeername() == ('127.0.0.2', {port})",
            f"connect('::1', {port6})",
            f"connect('::ffff:127.0.0.2', {port})",
            f"child_python('connect(\"127.0.0.2\", {port})')",
            "assert not [name for name in os.environ if 'proxy' in name.lower()]",
        ],
        then=forbidden.assert_unreached,
    )
    assert endings[f"connect('127.0.0.3', {port})"] == "ECONNREFUSED"


def test_ranges_and_deny_beats_allow(box, granted, forbidden):
    port = granted.tcp("127.0.1.5")
    box.check(
        f"net=ALLOW|tcp|127.0.1.0/24|1,{port - 1}-{port}|OUT\nnet=DENY|*|127.0.1.9|*|*",
        refused=[
            f"connect('127.0.1.9', {forbidden.tcp('127.0.1.9', port)})",
            f"connect('127.0.2.5', {forbidden.tcp('127.0.2.5', port)})",
            f"connect('127.0.1.6', {forbidden.tcp('127.0.1.6', port + 1)})",
        ],
        allowed=[f"connect('127.0.1.5', {port})"],
        then=forbidden.assert_unreached,
    )


def test_every_spelling_of_a_denied_address(box, granted, forbidden):
    port, port6, udp_port = forbidden.tcp(), forbidden.tcp("::1"), forbidden.udp()
    box.check(
        "net=ALLOW|*|*|*|OUT\nnet=DENY|*|127.0.0.1|*|OUT\nnet=DENY|*|::1|*|OUT",
        refused=[
            f"connect('0.0.0.0', {port})",
            f"connect('::ffff:127.0.0.1', {port})",
            f"connect('::ffff:0.0.0.0', {port})",
            f"connect('::', {port6})",
            f"connect('2130706433', {port})",
            f"udp().sendto(b'x', ('0.0.0.0', {udp_port}))",
            f"udp('::').sendto(b'x', ('::ffff:127.0.0.1', {udp_port}))",
            f"syscall('sendto', udp().detach(), b'x', 1, 0, sockaddr('127.0.0.1', {udp_port}, socket.AF_UNSPEC), 16)",
            f"syscall('sendto', udp('::').detach(), b'x', 1, 0, sockaddr('127.0.0.1', {udp_port}), 16)",
        ],
        allowed=[f"connect('127.0.0.2', {granted.tcp('127.0.0.2')})"],
        then=forbidden.assert_unreached,
    )


def test_udp_by_address_and_port(box, granted, forbidden):
    good, good6, bad = granted.udp(), granted.udp("::1"), forbidden.udp()
    sends = [
        "sender.sendto(b'x', {})",
        "sender.sendmsg([b'x'], [], 0, {})",
        "assert syscall('sendmmsg', sender.fileno(), message(buffer(sockaddr(*{}))), 1, 0) == 1",
        "s = udp(); s.connect({}); s.send(b'x')",
    ]
    box.check(
        f"net=ALLOW|udp|127.0.0.1|{good}|OUT\nnet=ALLOW|udp|::1|{good6}|OUT",
        setup=f"good, bad = ('127.0.0.1', {good}), ('127.0.0.1', {bad}); sender = udp(); sender.connect(good)",
        refused=[
            *(send.format("bad") for send in sends),
            "udp().sendto(b'x', bad)",
            f"udp('::1').sendto(b'x', ('::1', {forbidden.udp('::1')}))",
            "both = [message(buffer(sockaddr(*to))) for to in (good, bad)]\n"
            "vector = buffer(b''.join(map(bytes, both)))\n"
            "syscall('sendmmsg', sender.fileno(), vector, 2, 0) == 2 or fail(errno.EACCES)",
        ],
        allowed=[*(send.format("good") for send in sends), f"udp('::1').sendto(b'six', ('::1', {good6}))"],
        then=forbidden.assert_unreached,
    )
    assert [granted.sockets[0].recv(9) for _ in sends] == [b"x"] * len(sends)
    assert granted.sockets[1].recv(9) == b"six"


def test_a_udp_rule_opens_no_tcp(box, forbidden):
    port = forbidden.tcp()
    box.check("net=ALLOW|udp|127.0.0.1|*|*", refused=[f"connect('127.0.0.1', {port})", "listen('127.0.0.1', 0)"])


def test_direction(box, forbidden):
    port = forbidden.tcp()
    box.check(
        "net=ALLOW|*|127.0.0.2|*|OUT\nnet=ALLOW|*|127.0.0.1|*|IN",
        refused=[f"connect('127.0.0.1', {port})", "listen('127.0.0.2', 0)", "udp().bind(('127.0.0.2', 0))"],
        allowed=["listen('127.0.0.1', 0)", "udp().bind(('127.0.0.1', 0))"],
        then=forbidden.assert_unreached,
    )


def test_listening_on_a_port_that_the_kernel_chooses(box, free_port):
    box.check(
        "net=ALLOW|tcp|127.0.0.1|0|IN\nnet=ALLOW|tcp|::1|0|IN",
        refused=[f"socket.create_server(('127.0.0.1', {free_port}))", "listen('127.0.0.2', 0)", "tcp().listen()"],
        allowed=[
            "s = listen('127.0.0.1', 0); connect(*s.getsockname()).send(b'x'); assert s.accept()[0].recv(1) == b'x'",
            "s6 = listen('::1', 0); in_child(lambda: connect(*s6.getsockname()[:2])); s6.accept()",
        ],
    )


def test_a_port_given_up_is_no_longer_the_programs_own(box, forbidden):
    program = box.launch(
        """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
            socket.create_connection(address).close()
        print(address[1], flush=True)
        input()
        print(socket.socket().connect_ex(address) != 0)
        """,
        "net=ALLOW|tcp|127.0.0.1|0|IN",
    )
    forbidden.tcp(port=int(program.stdout.readline()))
    assert box.finish(program, input="\n").output == "True"
    forbidden.assert_unreached()


def test_servers_are_reached_from_outside(box, free_port):
    program = box.launch(
        f"""
        import socket
        stream = socket.create_server(("127.0.0.1", {free_port}))
        datagram = socket.socket(type=socket.SOCK_DGRAM)
        datagram.bind(("127.0.0.1", 0))
        print(datagram.getsockname()[1], flush=True)
        stream.accept()[0].sendall(b"tcp")
        print(datagram.recv(9))
        """,
        f"net=ALLOW|tcp|127.0.0.1|{free_port}|IN\nnet=ALLOW|udp|127.0.0.1|0|IN",
    )
    udp_port = int(program.stdout.readline())
    with socket.create_connection(("127.0.0.1", free_port), 30) as client:
        assert client.recv(9) == b"tcp"
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"udp", ("127.0.0.1", udp_port))
    assert box.finish(program).output == "b'udp'"


def test_allowed_sockets_behave_as_in_plain_python(box, server, free_port):
    box.check(
        f"net=ALLOW|tcp|127.0.0.1|{server.port},{free_port}|OUT",
        setup=f"""
            import select
            web, closed = ('127.0.0.1', {server.port}), ('127.0.0.1', {free_port})
            def connect_without_blocking(address):
                client, poller = tcp(), select.epoll()
                client.setblocking(False)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                poller.register(client, select.EPOLLOUT)
                code = client.connect_ex(address)
                assert poller.poll(30) and not os.get_blocking(client.fileno())
                assert client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                return client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if code == errno.EINPROGRESS else code
        """,
        allowed=[
            "assert connect_without_blocking(web) == 0",
            "assert connect_without_blocking(closed) == errno.ECONNREFUSED",
            "assert tcp().connect_ex(closed) == errno.ECONNREFUSED",
            "c = connect(*web); assert os.get_blocking(c.fileno()) and not c.get_inheritable()",
            "assert c.connect_ex(web) == errno.EISCONN",
            "c.sendmsg([b'GET /hello.txt HTTP/1.0', b'\\r\\n\\r\\n']); assert c.makefile().read().endswith('hello')",
            "c = tcp(); d = c.dup(); c.close(); d.connect(web)",
            "socket.create_connection(web, 30, source_address=('127.0.0.1', 0))",
            "[tcp().close() for _ in range(1200)]; connect(*web)",
            "a, b = socket.socketpair(); socket.send_fds(a, [b'x'], [0]); assert socket.recv_fds(b, 1, 1)[1]",
        ],
    )


def test_a_slow_connection_stalls_nothing_else(box, granted):
    # Once the backlog is full, the kernel leaves further connections waiting.
    slow, quick = granted.tcp(backlog=0), granted.tcp()
    granted.unix(box / "slow", backlog=0)
    box.check(
        f"net=ALLOW|tcp|127.0.0.1|{slow},{quick}|OUT\nexpose-rw=./slow",
        setup=f"""
            slow, quick = ('127.0.0.1', {slow}), ('127.0.0.1', {quick})
            fillers = [connect(*slow), unix()]
            fillers[1].connect('slow')
            def interrupt(*_):
                fail(errno.ETIME)
        """,
        allowed=[
            "stuck = [in_thread(lambda: connect(*slow)) for _ in range(20)]",
            "stuck.append(in_thread(lambda: unix().connect('slow'))); time.sleep(0.05)",
            "[connect(*quick) for _ in range(20)]; assert all(thread.is_alive() for thread in stuck)",
            "signal.signal(signal.SIGALRM, interrupt); signal.setitimer(signal.ITIMER_REAL, 0.2)\n"
            "assert errno_of(f'connect{slow}') == errno.ETIME",
        ],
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


@pytest.mark.parametrize("lookup", ["sock_diag", "/proc"])
def test_own_listeners_are_found_without_proc_net_or_without_sock_diag(one_box, loopback_only, lookup):
    box = one_box
    if lookup == "/proc":
        start = """
            import sys
            from pinfold._cli import main
            from pinfold._os.supervisor.network import netlink
            netlink._SOCK_DIAG = 31  # No kernel has this one.
            sys.exit(main())
        """
        box.command = [sys.executable, box.write("../start.py", start)]
    else:
        hide = 'mount -t proc -o subset=pid proc /proc && ! test -e /proc/net && exec "$@"'
        namespaces = ["unshare", "--user", "--map-root-user", "--mount", "--pid", "--fork"]
        box.wrap = lambda command: loopback_only([*namespaces, "sh", "-c", hide, "sh", *command])
    box.check(
        "net=ALLOW|*|127.0.0.1|0|IN\nnet=ALLOW|tcp|::1|0|IN",
        allowed=[
            "s = listen('127.0.0.1', 0); connect(*s.getsockname())",
            "s = listen('::1', 0); connect(*s.getsockname()[:2])",
            "s = udp(); s.bind(('127.0.0.1', 0)); udp().sendto(b'x', s.getsockname()); s.recv(1)",
        ],
    )


@pytest.mark.kernel
def test_sockets_that_a_template_imported_before_the_guards_are_guarded(granted, forbidden):
    good, bad = granted.tcp(), forbidden.tcp()
    policy = pinfold.Policy.parse(f"python-import=@stdlib\nnet=ALLOW|tcp|127.0.0.1|{good}|OUT")
    with pinfold.Template(preload=["ssl"]) as template, pinfold.Interpreter(policy, template=template) as python:
        python.run("import socket, ssl; context = ssl.create_default_context()")
        allowed = f"s = socket.create_connection(('127.0.0.1', {good})); isinstance(s, socket.SocketType)"
        assert python.run(allowed).value is True
        for sock in ("socket.socket()", "context.wrap_socket(socket.socket(), server_hostname='localhost')"):
            refused = python.run(f"{sock}.connect(('127.0.0.1', {bad}))")
            assert refused.denials[0].suggestion == f"net=ALLOW|tcp|127.0.0.1|{bad}|OUT"
        assert "to allow it" in python.run("socket.socket().listen()").text  # It raises no audit event.
    forbidden.assert_unreached()

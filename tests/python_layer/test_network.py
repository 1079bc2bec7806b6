"""Every address here is a loopback server of the test's own. Lookups of other names run in a network namespace."""

import socket
import sys
from pathlib import Path

import pytest

EVERY_IMPORT = "python-import=*\n"
REFUSED = "RuleSocketConnectionRefusedError"


def test_a_connection_needs_a_rule_however_the_address_is_spelled(run, server):
    code = f"""
        import _socket, asyncio, socket, urllib.request
        for host in ("127.0.0.1", "localhost", b"127.0.0.1", "127.1", "0x7f000001", "0.0.0.0", ""):
            print(attempt(socket.socket().connect, (host, {server.port})))
        print(attempt(_socket.socket().connect_ex, ("127.0.0.1", {server.port})))
        print(attempt(socket.socket.__mro__[-2]().connect, ("localhost", {server.port})))
        print(attempt(asyncio.run, asyncio.open_connection("127.0.0.1", {server.port})))
    """
    assert set(run(code, EVERY_IMPORT).output.split()) == {REFUSED}
    assert not server.requests
    assert set(run(code, EVERY_IMPORT + f"net=ALLOW|tcp|localhost|{server.port}|OUT").output.split()) == {"ok"}


def test_the_suggested_rule_is_enough(run, server, any_provider):
    code = f"import urllib.request\nprint(urllib.request.urlopen('http://127.0.0.1:{server.port}/hello.txt').read())"
    rule = f"net=ALLOW|tcp|127.0.0.1|{server.port}|OUT"
    assert f"to allow it, add: {rule}" in run(code, EVERY_IMPORT, provider=any_provider).stderr
    assert run(code, EVERY_IMPORT + rule, provider=any_provider).output == "b'hello'"


def test_deny_beats_allow(run, server):
    code = f"import socket\nsocket.create_connection(('127.0.0.1', {server.port}))"
    result = run(code, EVERY_IMPORT + "net=ALLOW|tcp|@loopback|*|OUT\nnet=DENY|tcp|localhost|*|OUT")
    assert "denied by 'net=DENY|tcp|localhost|*|OUT'" in result.stderr


def test_udp_is_judged_at_each_send(run):
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        receiver.settimeout(10)
        address = receiver.getsockname()
        code = f"""
            import socket, sys
            sender, data = socket.socket(type=socket.SOCK_DGRAM), sys.argv[1].encode()
            print(attempt(sender.sendto, data, {address}), attempt(sender.sendmsg, [data], [], 0, {address}))
        """
        rule = f"net=ALLOW|{{}}|127.0.0.1|{address[1]}|OUT"
        assert run(code, EVERY_IMPORT + rule.format("tcp"), args=["denied"]).output == f"{REFUSED} {REFUSED}"
        assert run(code, EVERY_IMPORT + rule.format("udp"), args=["allowed"]).output == "ok ok"
        assert receiver.recv(20) == b"allowed"


def test_listening_needs_a_rule_and_ones_own_listener_needs_none(run, any_provider):
    code = """
        import socket
        listener = socket.socket()
        listener.bind(("127.0.0.1", 0))
        print(attempt(listener.listen), attempt(socket.create_connection, listener.getsockname()))
        print(attempt(socket.socket().listen), attempt(socket.socket().bind, listener.getsockname()))
    """
    denied = "RulePermissionError"
    assert run(code, EVERY_IMPORT, provider=any_provider).output.split() == [denied, REFUSED, denied, denied]
    result = run(code, EVERY_IMPORT + "net=ALLOW|tcp|127.0.0.1|0|IN", provider=any_provider)
    assert result.output.split() == ["ok", "ok", denied, denied]


def test_a_name_without_a_rule_is_not_looked_up(project, loopback_only):
    code = """
        import socket
        name = "stand-in.invalid"
        for action in [
            lambda: socket.getaddrinfo(name, 80),
            lambda: socket.gethostbyname(name),
            lambda: socket.gethostbyname_ex(name),
            lambda: socket.gethostbyaddr(name),
            lambda: socket.socket().connect((name, 80)),
            lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", (name, 80)),
        ]:
            try:
                action()
            except socket.gaierror as error:
                print(type(error).__name__)
        print(socket.gethostbyname("localhost"))
    """
    for rule, error in (("", REFUSED), ("net=ALLOW|*|stand-in.invalid|80|OUT", "gaierror")):
        project.prepare(code, EVERY_IMPORT + rule, provider="subprocess")
        result = project.execute(loopback_only([*project.command, "run", "main.py"]))
        assert result.output.split() == [error] * 6 + ["127.0.0.1"]


def test_a_unix_socket_needs_a_rule_on_its_own_path(run, project, monkeypatch, any_provider):
    monkeypatch.chdir(project.folder)
    code = """
        import socket
        print(attempt(socket.socket(socket.AF_UNIX).connect, "service"))
        with socket.socket(socket.AF_UNIX) as own:
            own.bind("own"), own.listen()
            print(attempt(socket.socket(socket.AF_UNIX).connect, "own"))
        __import__("os").remove("own")
    """
    with socket.socket(socket.AF_UNIX) as service:
        service.bind("service")
        service.listen()
        policy = EVERY_IMPORT + "expose-rw=."
        assert run(code, policy, provider=any_provider).output.split() == [REFUSED, "ok"]
        assert run(code, policy + "\nexpose-rw=service", provider=any_provider).output.split() == ["ok", "ok"]


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's socket families")
def test_other_kinds_of_socket_are_refused(run):
    code = """
        import socket
        print(attempt(socket.socket, socket.AF_NETLINK, socket.SOCK_DGRAM))
        print(attempt(socket.socket, type=socket.SOCK_RAW))
        print(attempt(socket.socket(socket.AF_UNIX).bind, ""), attempt(socket.socketpair))
    """
    assert run(code, EVERY_IMPORT).output.split() == ["RulePermissionError"] * 3 + ["ok"]


@pytest.mark.kernel
def test_sendmsg_works_where_the_supervisor_cannot_vet_it(project):
    code = """
        import socket, threading
        stop = threading.Event()
        threading.Thread(target=stop.wait, daemon=True).start()
        sender, receiver = socket.socketpair()
        print(sender.sendmsg(iter([b"ab", b"c"])), receiver.recv(3))
    """
    policy = EVERY_IMPORT + "python-api=ALLOW:threads\nnet=ALLOW|udp|127.0.0.1|9|OUT"
    project.command = [sys.executable, Path(__file__).parents[1] / "kernel/programs/imitate.py", "docker"]
    assert "not supported" in project.run(code, policy, options=["--py-sandbox=false"]).stderr
    assert project.run(code, policy).output == "3 b'abc'"

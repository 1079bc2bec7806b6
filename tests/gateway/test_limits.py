"""The limits on time, memory and connections. Connections are driven by hand, and deadlines are reached at once."""

import marshal
import select
import socket
import time

import pytest

from pinfold import Policy
from pinfold._gateway import connection as connections
from pinfold._gateway import main
from pinfold._gateway.certificates import Authority, host_trust
from pinfold._gateway.requests import Gate, Route
from pinfold._gateway.secrets import Secrets
from pinfold._policy.decisions.http import HttpRules

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def ends():
    """The program's socket, the server's, the connection between them, and what it has reported."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program, near = socket.create_connection(listener.getsockname(), 10), listener.accept()[0]
        server, far = socket.create_connection(listener.getsockname(), 10), listener.accept()[0]
    events = []
    gate = Gate(HttpRules(Policy.parse("http=ALLOW|*|http://localhost")), Secrets([]), events.append)
    route = Route("127.0.0.1", 80, ["localhost"])
    connection = connections.Connection(near.detach(), far.detach(), route, gate, Authority(), host_trust())
    with program, server:
        yield program, server, connection, events
    connection.close()


def settle(connection):
    while not connection.is_closed:
        poll = select.poll()
        streams = {each.socket.fileno(): each for each in (connection.client, connection.server)}
        for number, events in zip(streams, connection.interests(), strict=True):
            poll.register(number, events)
        if not (ready := poll.poll(20)):
            return
        connection.on_ready(streams[ready[0][0]])


def test_a_head_that_trickles_in_gets_no_more_time(ends):
    program, _, connection, events = ends
    deadlines = set()
    for piece in (b"GET /", b"a", b"b"):
        program.sendall(piece)
        settle(connection)
        deadlines.add(connection.deadline)
    assert len(deadlines) == 1 and connection.deadline <= time.monotonic() + connections.SECONDS_FOR_A_HEAD
    connection.on_deadline()
    assert program.recv(1000).startswith(b"HTTP/1.1 408") and "30 s" in events[0].denial.reason


def test_a_server_that_cannot_be_reached_is_a_504(ends):
    program, _, connection, _ = ends
    program.sendall(REQUEST)
    select.select([connection.client.socket], [], [], 10)
    connection.on_ready(connection.client)
    connection.on_deadline()
    assert program.recv(1000).startswith(b"HTTP/1.1 504")


def test_a_silent_exchange_is_ended_and_reported(ends):
    program, server, connection, events = ends
    program.sendall(REQUEST)
    settle(connection)
    assert server.recv(1000) == REQUEST and connection.deadline > time.monotonic() + connections.SECONDS_OF_SILENCE - 60
    connection.on_deadline()
    assert connection.is_closed and "nothing was sent" in events[0].denial.reason


def test_a_client_that_closes_its_half_still_gets_the_response(ends):
    program, server, connection, _ = ends
    program.sendall(REQUEST)
    program.shutdown(socket.SHUT_WR)
    settle(connection)
    assert server.recv(1000) == REQUEST
    server.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    settle(connection)
    assert program.recv(1000).endswith(b"ok") and connection.is_closed


def test_nothing_piles_up_for_a_client_that_does_not_read(ends):
    program, server, connection, _ = ends
    program.sendall(REQUEST)
    settle(connection)
    server.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        for _ in range(200):
            server.send(bytes(1 << 20))
            settle(connection)
            assert len(connection.client.unsent) < 1 << 20


def test_nothing_piles_up_for_a_server_that_does_not_read(ends):
    program, server, connection, _ = ends
    program.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000000\r\n\r\n")
    program.setblocking(False)
    with pytest.raises(BlockingIOError):
        for _ in range(200):
            program.send(bytes(1 << 20))
            settle(connection)
            assert len(connection.server.unsent) < 1 << 20
    assert server.recv(4) == b"POST" and not connection.is_closed


def test_it_holds_only_so_many_connections_and_recovers(monkeypatch):
    monkeypatch.setattr(main, "MAX_CONNECTIONS", 2)
    events = []
    gate = Gate(HttpRules(Policy.parse("http=ALLOW|*|http://localhost")), Secrets([]), events.append)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    loop = main._Loop(theirs, gate, Authority(), host_trust())

    def connect(listener):
        program, near = socket.create_connection(listener.getsockname(), 10), listener.accept()[0]
        with near, socket.create_connection(listener.getsockname()) as far, listener.accept()[0]:
            socket.send_fds(ours, [marshal.dumps(("127.0.0.1", 80, []))], [near.fileno(), far.fileno()])
        loop._accept()
        return program

    with ours, theirs, socket.create_server(("127.0.0.1", 0)) as listener:
        with connect(listener), connect(listener), connect(listener) as third:
            assert third.recv(1) == b"" and "at most 2 connections" in events[0].denial.reason
        for connection in list(loop._connections):
            select.select([connection.client.socket], [], [], 10)
            loop._serve(connection, connection.client)
        with connect(listener):
            (kept,) = loop._connections
            kept.close()
    assert len(events) == 1

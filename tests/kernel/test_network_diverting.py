"""The supervisor's own sockets on loopback, which any process of the host can reach, serve only the program."""

import select
import socket
import struct
import types

from pinfold._os.supervisor.network.addresses import Address
from pinfold._os.supervisor.network.diverting import DivertedQueries, divert_stream

# It only gives the form of the detour's address. Nothing is sent there.
SERVER = Address(struct.pack("<H", socket.AF_INET) + struct.pack("!H4s8x", 53, bytes([127, 0, 0, 53])), True)


class Loop:
    def __init__(self):
        self.watchers = {}

    def watch(self, descriptor, callback):
        self.watchers[descriptor] = callback

    def forget(self, descriptor):
        self.watchers.pop(descriptor, None)

    def later(self, seconds, callback):
        pass

    def step(self):
        (descriptor,) = select.select(list(self.watchers), [], [], 30)[0]
        self.watchers[descriptor](select.POLLIN)


def place(raw):
    address = Address(raw, is_destination=True)
    return address.host, address.port


def test_a_stranger_who_connects_first_is_not_served():
    loop, served = Loop(), []
    with socket.socket() as program, socket.socket() as stranger:

        def connect(detour):
            stranger.connect(place(detour))
            program.connect(place(detour))

        divert_stream(loop, program, SERVER, connect, served.append)
        assert stranger.recv(1) == b""
        loop.step()
        assert [connection.getpeername() for connection in served] == [program.getsockname()]
        assert not loop.watchers
        served[0].close()


def test_a_strangers_query_is_not_answered():
    loop, asked = Loop(), []
    queries = DivertedQueries(loop, types.SimpleNamespace(answer_datagram=lambda _, query, send: asked.append(query)))
    with socket.socket(type=socket.SOCK_DGRAM) as program, socket.socket(type=socket.SOCK_DGRAM) as stranger:
        detour = place(queries.detour("a call", program, SERVER))
        for sender, query in ((stranger, b"stranger"), (program, b"program")):
            sender.sendto(query, detour)
            loop.step()
    assert asked == [b"program"]

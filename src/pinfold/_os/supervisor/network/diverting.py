"""Turns a real socket of the program to the supervisor, over loopback, in place of the address that it named.

The socket stays the one that the program made, with its options and its place in an epoll set. Any process of the host
can reach loopback, so we take only what comes from that socket's own port.
"""

import _socket

from pinfold._os.supervisor.network.addresses import Address
from pinfold._os.supervisor.network.sockets import name_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.linux.notify import TrappedCall
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.dns import NameServer

_SECONDS_TO_ARRIVE = 10
_MAX_ASKERS, _MAX_QUERY = 4096, 4096


def divert_stream(
    loop: "Loop",
    sock: _socket.socket,
    address: Address,
    connect: "Callable[[bytes], None]",
    serve: "Callable[[_socket.socket], None]",
) -> None:
    """`connect` is to connect the socket to the address that it is given. `serve` gets our end, and owns it."""
    listener, detour = _on_loopback(address, _socket.SOCK_STREAM)

    def give_up() -> None:
        if listener.fileno() >= 0:
            loop.forget(listener.fileno())
            listener.close()

    def accept(events: int = 0) -> None:
        try:
            descriptor, peer = listener._accept()  # type: ignore[attr-defined]
        except OSError:
            return
        connection = _socket.socket(fileno=descriptor)
        if peer[:2] != (expected.host, expected.port):
            connection.close()
            return
        give_up()
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        try:
            serve(connection)
        except OSError:
            connection.close()  # The call may have its answer already, so this is how the program learns of it.

    try:
        listener.listen()
        connect(detour)
        expected = Address.of(sock, "getsockname")
    except BaseException:
        listener.close()
        raise
    accept()  # On loopback it has nearly always arrived by now.
    if listener.fileno() >= 0:
        loop.watch(listener.fileno(), accept)
        loop.later(_SECONDS_TO_ARRIVE, give_up)


class DivertedQueries:
    """Lookups from real UDP sockets. One socket of ours answers in the place of each of the host's name servers."""

    def __init__(self, loop: "Loop", name_server: "NameServer") -> None:
        self._loop = loop
        self._name_server = name_server
        self._detours: dict[tuple[int, str], bytes] = {}  # By a server's family and address: that of our socket.
        self._servers: dict[bytes, bytes] = {}  # The other way round.
        self._askers: dict[int, TrappedCall] = {}  # By port.
        self.sockets: dict[str, None] = {}  # The names of those that have asked.

    def detour(self, call: "TrappedCall", sock: _socket.socket, server: Address) -> bytes:
        """Where the socket is to send in place of the server."""
        key = (server.raw[0], server.host)
        if key not in self._detours:
            ours, self._detours[key] = _on_loopback(server, _socket.SOCK_DGRAM)
            self._servers[self._detours[key]] = server.raw
            self._loop.watch(ours.fileno(), lambda events: self._serve(ours))
        if not Address.of(sock, "getsockname").port:
            sock.bind(("", 0))  # As the send is about to.
        port, name = Address.of(sock, "getsockname").port, name_of(sock)
        self._askers.pop(port, None)
        self.sockets.pop(name, None)
        self._askers[port], self.sockets[name] = call, None
        if len(self._askers) > _MAX_ASKERS:
            del self._askers[next(iter(self._askers))]
        if len(self.sockets) > _MAX_ASKERS:
            del self.sockets[next(iter(self.sockets))]
        return self._detours[key]

    def disguise(self, source: bytes) -> bytes:
        return self._servers.get(source, source)

    def _serve(self, ours: _socket.socket) -> None:
        def send(reply: bytes) -> None:
            try:
                ours.sendto(reply, asker)
            except OSError:
                pass  # It is lost, as a datagram may be.

        try:
            query, asker = ours.recvfrom(_MAX_QUERY)
        except OSError:
            return
        if call := self._askers.get(asker[1]):
            self._name_server.answer_datagram(call, query, send)


def _on_loopback(address: Address, kind: int) -> tuple[_socket.socket, bytes]:
    """A new socket of ours, and its address in the form in which the program wrote `address`."""
    family, host = (_socket.AF_INET6, "::1") if ":" in address.host else (_socket.AF_INET, "127.0.0.1")
    ours = _socket.socket(family, kind | _socket.SOCK_NONBLOCK)
    try:
        ours.bind((host, 0))
    except OSError:
        ours.close()
        raise
    return ours, address.on_loopback(ours.getsockname()[1])

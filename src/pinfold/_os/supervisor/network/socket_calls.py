"""`socket`, `bind`, `listen` and `connect`. The supervisor performs each on its own copy of the program's socket."""

import _socket
import errno
import os
import select

from pinfold._os.job import RIGHTLESS_NAME
from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import syscall
from pinfold._os.supervisor.network import receiving
from pinfold._os.supervisor.network.addresses import Address, family_of, read_address, unix_name
from pinfold._os.supervisor.network.destinations import Destinations, LookupNeeded
from pinfold._os.supervisor.network.diverting import DivertedQueries, divert_stream
from pinfold._os.supervisor.network.dns import NameServer
from pinfold._os.supervisor.network.sockets import Patience, Sockets, is_connected, name_of
from pinfold._os.supervisor.network.stand_ins import StandIns
from pinfold._os.supervisor.network.unix import Unix
from pinfold._os.supervisor.waiting import InterruptIfBlocked, is_ready, keep_trying
from pinfold._policy.decisions.network_operations import Bind, Listen, ToGateway, ToNameServer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.files.paths import PathResolver
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.limits.enforcement import Limits
    from pinfold._os.supervisor.loop import Loop

_TYPE_BITS = 0xF


class SocketCalls:
    def __init__(
        self,
        judge: "Judge",
        paths: "PathResolver",
        plan: "Plan",
        loop: "Loop",
        tree: "ConfinedTree",
        limits: "Limits | None",
    ) -> None:
        self._judge = judge
        self._plan = plan
        self._loop = loop
        self._tree = tree
        self._limits = limits
        self._sockets = Sockets(plan, loop, tree)
        self.destinations = Destinations(judge, loop, self._sockets, plan.host.name_servers)
        self._unix = Unix(judge, paths, self._sockets, limits)
        self._name_server = NameServer(judge, loop, self.destinations.names)
        self._queries = DivertedQueries(loop, self._name_server)
        self._stand_ins = StandIns(plan, loop, self._sockets, self.destinations, self._name_server)
        self._admitted_ports: dict[str, int] = {}  # By socket: the port that its bind was allowed.
        self._listening: set[str] = set()
        if plan.datagrams:
            from pinfold._os.supervisor.network.sending import Sending

            self._sending = Sending(plan, loop, self._sockets, self.destinations, self._unix, self._queries)

    def handle(self, call: TrappedCall) -> None:
        try:
            if call.name == "socket":
                self._create(call)
            elif self._limits and call.name == "setsockopt" and signed(call.arguments[1]) == _socket.SOL_SOCKET:
                self._limits.handle(call)
            elif self._stand_ins.handle(call):
                pass
            elif call.name in ("bind", "listen", "connect") or (call.name.startswith("send") and self._plan.datagrams):
                self._perform(call)
            elif call.name.startswith("recv") and self._has_asked_name_server(call):
                receiving.receive(self._loop, call, self._sockets.take(call), self._queries.disguise)
            else:
                call.proceed()  # It was trapped only to be imitated. On any other descriptor the filter allows it.
        except LookupNeeded as needed:
            self.destinations.retry_after(needed, call, self.handle)

    def _create(self, call: TrappedCall) -> None:
        family, kind = signed(call.arguments[0]), call.arguments[1] & _TYPE_BITS
        if family == _socket.AF_NETLINK or (kind == _socket.SOCK_DGRAM and not self._plan.datagrams):
            self._stand_ins.create(call)
        else:
            self._sockets.create(call)

    def _has_asked_name_server(self, call: TrappedCall) -> bool:
        asked = self._queries.sockets
        return bool(asked) and procfs.descriptor_name(call.thread, signed(call.arguments[0])) in asked

    def _perform(self, call: TrappedCall) -> None:
        with InterruptIfBlocked():
            sock = self._sockets.take(call)
            try:
                if call.name.startswith("send"):
                    self._sending.send(call, sock)
                elif sock is None:
                    self._without_twin(call)
                elif call.name == "listen":
                    self._listen(call, sock)
                else:
                    raw = read_address(call, call.arguments[1], call.arguments[2])
                    (self._connect if call.name == "connect" else self._bind)(call, sock, raw)
            finally:
                if sock:
                    sock.close()

    def _without_twin(self, call: TrappedCall) -> None:
        """It is connected or listening already."""
        if call.name == "listen" and procfs.descriptor_name(call.thread, signed(call.arguments[0])) in self._listening:
            call.answer()
        else:
            raise fail(errno.EISCONN if call.name == "connect" else errno.EINVAL)

    def _bind(self, call: TrappedCall, sock: _socket.socket, raw: bytes) -> None:
        self._sockets.sweep()
        if sock.family == _socket.AF_UNIX:
            self._unix.bind(call, sock, unix_name(raw))
            call.answer()
            return
        protocol, address = _protocol(sock), Address(raw, is_destination=False)
        self.destinations.admit_in(call, Bind(protocol, address.host, address.port))
        syscall("bind", sock.fileno(), address.raw, len(address.raw))
        if protocol == "udp":
            self._add_own(call, sock)
        elif address.port:
            held = self._sockets.still_held(list(self._admitted_ports))
            self._admitted_ports = {name: port for name, port in self._admitted_ports.items() if name in held}
            self._admitted_ports[self._sockets.follow(call, sock)] = address.port
        call.answer()

    def _listen(self, call: TrappedCall, sock: _socket.socket) -> None:
        is_new = sock.family != _socket.AF_UNIX and not sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ACCEPTCONN)
        if is_new:
            if _protocol(sock) != "tcp":
                raise fail(errno.EOPNOTSUPP)
            address = Address.of(sock, "getsockname")
            if self._admitted_ports.get(name_of(sock)) != address.port:
                self.destinations.admit_in(call, Listen(address.host, 0))
        elif sock.family == _socket.AF_UNIX and isinstance(sock.getsockname(), bytes):
            raise fail(errno.EACCES)  # The kernel has given it an abstract name by itself.
        elif sock.family != _socket.AF_UNIX:
            call.answer()  # It listens already. Done again just after a shutdown, it could take a new port.
            return
        syscall("listen", sock.fileno(), call.arguments[1])
        if is_new and Address.of(sock, "getsockname").host != address.host:
            sock.shutdown(_socket.SHUT_RDWR)  # A connect that failed meanwhile has put it back on the wildcard address.
            raise fail(errno.EINVAL)
        if not self._plan.can_borrow:
            self._sockets.release(sock)
            self._listening = self._sockets.still_held([*self._listening, self._sockets.follow(call, sock)])
        if is_new:
            self._add_own(call, sock)
        call.answer()

    def _add_own(self, call: TrappedCall, sock: _socket.socket) -> None:
        takes_ipv4 = sock.family == _socket.AF_INET or not sock.getsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY)
        self.destinations.add_own(
            self._sockets.follow(call, sock), _protocol(sock), Address.of(sock, "getsockname"), takes_ipv4
        )

    def _connect(self, call: TrappedCall, sock: _socket.socket, raw: bytes) -> None:
        if family_of(raw) == _socket.AF_UNSPEC:  # Dissolves the association, and names no destination.
            syscall("connect", sock.fileno(), bytes(16), 16)
            call.answer()
        elif sock.family == _socket.AF_UNIX:
            self._connect_unix(call, sock, unix_name(raw))
        else:
            self._connect_internet(call, sock, Address(raw, is_destination=True))

    def _connect_internet(self, call: TrappedCall, sock: _socket.socket, address: Address) -> None:
        def connect(raw: bytes) -> None:
            self._connect_to(call, sock, raw)

        protocol = _protocol(sock)
        allowed = self.destinations.admit_out(call, protocol, address, sends=protocol == "tcp")
        if isinstance(allowed, ToGateway):
            self._connect_to_gateway(call, sock, address, list(allowed.names))
        elif not isinstance(allowed, ToNameServer):
            connect(address.raw)
        elif protocol == "udp":
            connect(self._queries.detour(call, sock, address))
        else:
            divert_stream(self._loop, sock, address, connect, lambda ours: self._name_server.converse(call, ours))

    def _connect_to_gateway(self, call: TrappedCall, sock: _socket.socket, address: Address, names: list[str]) -> None:
        gateway = self._tree.gateway
        if gateway is None:
            raise fail(errno.ECONNREFUSED)
        if is_connected(sock):
            raise fail(errno.EISCONN)
        upstream = gateway.dial(address.host, address.port)  # First, so that a refusal is the program's own.

        def serve(connection: _socket.socket) -> None:
            gateway.take(connection, upstream, address.host, address.port, names)

        divert_stream(self._loop, sock, address, lambda raw: self._connect_to(call, sock, raw), serve)

    def _connect_to(self, call: TrappedCall, sock: _socket.socket, raw: bytes) -> None:
        """Returns once the connection is made or under way."""
        try:
            syscall("connect", sock.fileno(), raw, len(raw))
        except InterruptedError:  # A blocking connect, which goes on in the kernel.
            self._sockets.release_once_connected(sock)
            self._await_connection(call, _socket.socket(fileno=os.dup(sock.fileno())), raw)
        except BlockingIOError as error:
            self._sockets.release_once_connected(sock)
            if error.errno != errno.EINPROGRESS:
                raise
            call.refuse(errno.EINPROGRESS)
        else:
            if sock.type == _socket.SOCK_STREAM:
                self._sockets.release(sock)
            call.answer()

    def _await_connection(self, call: TrappedCall, sock: _socket.socket, raw: bytes) -> None:
        patience = Patience(sock, _socket.SO_SNDTIMEO)

        def try_once() -> bool:
            if not is_ready(sock.fileno(), select.POLLOUT):
                if patience.has_run_out:
                    raise fail(errno.EINPROGRESS)
                return False
            with InterruptIfBlocked():
                syscall("connect", sock.fileno(), raw, len(raw))  # Collects the result.
            self._sockets.release(sock)
            call.answer()
            return True

        keep_trying(self._loop, call, try_once, sock.close, (sock.fileno(), select.POLLOUT), patience.deadline)

    def _connect_unix(self, call: TrappedCall, sock: _socket.socket, name: bytes) -> None:
        if name == RIGHTLESS_NAME:
            from pinfold._os.supervisor.rightless import start_rightless

            ours = self._swap(call, sock)
            try:
                start_rightless(
                    ours.fileno(), self._judge.rules.policy, self._plan.host.run_directory, self._loop, self._tree
                )
            finally:
                ours.close()
            call.answer()
            return
        held, raw = self._unix.destination(call, name)
        copy = _socket.socket(fileno=os.dup(sock.fileno()))
        patience = Patience(copy, _socket.SO_SNDTIMEO)

        def try_once() -> bool:
            try:
                with InterruptIfBlocked():
                    syscall("connect", copy.fileno(), raw, len(raw))
            except InterruptedError:  # The server's backlog is full.
                if patience.has_run_out:
                    raise fail(errno.EAGAIN) from None
                return False
            if copy.type != _socket.SOCK_DGRAM:
                self._sockets.release(copy)
            call.answer()
            return True

        def clean_up() -> None:
            os.close(held)
            copy.close()

        keep_trying(self._loop, call, try_once, clean_up, deadline=patience.deadline)

    def _swap(self, call: TrappedCall, sock: _socket.socket) -> _socket.socket:
        """Puts one end of a new pair in the place of the program's socket, and returns the other."""
        ours, theirs = _socket.socketpair()
        try:
            os.set_blocking(theirs.fileno(), os.get_blocking(sock.fileno()))
            call.replace(signed(call.arguments[0]), theirs.fileno())
        finally:
            theirs.close()
        self._sockets.release(sock)
        return ours


def _protocol(sock: _socket.socket) -> str:
    if sock.family in (_socket.AF_INET, _socket.AF_INET6):
        if sock.proto == _socket.IPPROTO_TCP:
            return "tcp"
        if sock.proto == _socket.IPPROTO_UDP:
            return "udp"
    raise fail(errno.EACCES)  # The filter lets no other kind be made, but one could be passed in.

"""`socket`, `bind`, `listen` and `connect`. The supervisor performs each on its own copy of the program's socket."""

import _socket
import errno
import os
import select

from pinfold._os.job import RIGHTLESS_NAME
from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import syscall
from pinfold._os.supervisor.network.addresses import MAX_LENGTH, Address, family_of, unix_name
from pinfold._os.supervisor.network.destinations import Destinations, LookupNeeded
from pinfold._os.supervisor.network.sockets import Sockets, is_connected_stream, name_of
from pinfold._os.supervisor.network.unix import Unix
from pinfold._os.supervisor.waiting import InterruptIfBlocked, is_ready, keep_trying
from pinfold._policy.decisions.network_operations import Bind, Listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.confined_tree import ConfinedTree
    from pinfold._os.supervisor.files.paths import PathResolver
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.dns import Conversation

_MAX_CONVERSATIONS = 256


class SocketCalls:
    def __init__(self, judge: "Judge", paths: "PathResolver", plan: "Plan", loop: "Loop", tree: "ConfinedTree") -> None:
        self._judge = judge
        self._plan = plan
        self._loop = loop
        self._tree = tree
        self._sockets = Sockets(plan, loop, tree)
        self._destinations = Destinations(judge, loop, self._sockets)
        self._unix = Unix(judge, paths, self._sockets)
        self._conversations: list[Conversation] = []
        self._admitted_ports: dict[str, int] = {}  # By socket: the port that its bind was allowed.
        self._listening: set[str] = set()
        if plan.datagrams:
            from pinfold._os.supervisor.network.sending import Sending

            self._sending = Sending(plan, loop, self._sockets, self._destinations, self._unix)

    def handle(self, call: TrappedCall) -> None:
        if call.name == "socket":
            self._sockets.create(call)
            return
        with InterruptIfBlocked():
            sock = self._sockets.take(call)
            try:
                if call.name.startswith("send"):
                    self._sending.send(call, sock)
                elif sock is None:
                    self._without_twin(call)
                elif call.name == "listen":
                    self._listen(call, sock)
                elif not 0 <= signed(call.arguments[2]) <= MAX_LENGTH:
                    raise fail(errno.EINVAL)
                else:
                    raw = call.read(call.arguments[1], signed(call.arguments[2]))
                    (self._connect if call.name == "connect" else self._bind)(call, sock, raw)
            except LookupNeeded as needed:
                self._destinations.retry_after(needed, call, self.handle)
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
        self._destinations.admit_in(call, Bind(protocol, address.host, address.port))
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
                self._destinations.admit_in(call, Listen(address.host, 0))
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
        self._destinations.add_own(
            self._sockets.follow(call, sock), _protocol(sock), Address.of(sock, "getsockname"), takes_ipv4
        )

    def _connect(self, call: TrappedCall, sock: _socket.socket, raw: bytes) -> None:
        if family_of(raw) == _socket.AF_UNSPEC:  # Dissolves the association, and names no destination.
            syscall("connect", sock.fileno(), bytes(16), 16)
            call.answer()
        elif sock.family == _socket.AF_UNIX:
            self._connect_unix(call, sock, unix_name(raw))
        else:
            protocol, address = _protocol(sock), Address(raw, is_destination=True)
            if protocol == "tcp" and self._destinations.is_name_server(address):
                self._play_name_server(call, sock)
                return
            self._destinations.admit_out(call, protocol, address, sends=protocol == "tcp")
            self._connect_to(call, sock, address.raw)

    def _connect_to(self, call: TrappedCall, sock: _socket.socket, raw: bytes) -> None:
        try:
            syscall("connect", sock.fileno(), raw, len(raw))
        except InterruptedError:  # A blocking connect, which goes on in the kernel.
            copy = _socket.socket(fileno=os.dup(sock.fileno()))
            ready = (copy.fileno(), select.POLLOUT)
            keep_trying(self._loop, call, lambda: self._finish_connect(call, copy, raw), copy.close, ready)
            return
        except BlockingIOError:
            # While a twin lives, the program's `close` does not reach the peer. The sweep gets the slower ones.
            if not self._plan.can_borrow and is_connected_stream(sock):
                self._sockets.release(sock)
            raise
        if sock.type == _socket.SOCK_STREAM:
            self._sockets.release(sock)
        call.answer()

    def _finish_connect(self, call: TrappedCall, sock: _socket.socket, raw: bytes) -> bool:
        if not is_ready(sock.fileno(), select.POLLOUT):
            return False
        with InterruptIfBlocked():
            syscall("connect", sock.fileno(), raw, len(raw))  # Collects the result.
        self._sockets.release(sock)
        call.answer()
        return True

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

        def try_once() -> bool:
            try:
                with InterruptIfBlocked():
                    syscall("connect", copy.fileno(), raw, len(raw))
            except InterruptedError:  # The server's backlog is full.
                return False
            if copy.type != _socket.SOCK_DGRAM:
                self._sockets.release(copy)
            call.answer()
            return True

        def clean_up() -> None:
            os.close(held)
            copy.close()

        keep_trying(self._loop, call, try_once, clean_up)

    def _play_name_server(self, call: TrappedCall, sock: _socket.socket) -> None:
        from pinfold._os.supervisor.network.dns import Conversation

        self._conversations = [each for each in self._conversations if each.is_open]
        if len(self._conversations) >= _MAX_CONVERSATIONS:
            raise fail(errno.ECONNREFUSED)
        ours = self._swap(call, sock)
        self._conversations.append(Conversation(self._judge, self._loop, self._destinations.names, call, ours))
        call.answer()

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

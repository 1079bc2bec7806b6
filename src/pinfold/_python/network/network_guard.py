"""Deciding what a socket may do: connect, send, bind and listen, over IP and by path."""

import _socket
import os

from pinfold._errors import Denial, RulePermissionError, RuleSocketConnectionRefusedError
from pinfold._policy.decisions.files import is_within
from pinfold._python import denials
from pinfold._python.files import exists, locate, sees_all_files, text_of
from pinfold._python.network.lookups import Lookups, host_text, is_numeric, numeric_hosts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pinfold._session import Session

    Endpoint = tuple[str, str, int]  # Protocol, numeric address, port.

_IP = (_socket.AF_INET, _socket.AF_INET6)
_ANY = {_socket.AF_INET: "0.0.0.0", _socket.AF_INET6: "::"}
_PROTOCOLS = {_socket.SOCK_STREAM: "tcp", _socket.SOCK_DGRAM: "udp"}
_TYPE_WITHOUT_FLAGS = 0xF
_MAX_REMEMBERED = 4096
# Subclasses such as socket.socket turn these into enums, slowly, or may say what they like.
_family_of, _type_of = _socket.socket.family.__get__, _socket.socket.type.__get__


class NetworkGuard:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self.policy = session.policy
        self.lookups = Lookups(session.policy)
        self.reachable: set[Endpoint] = set()  # Only with a supervisor, which refuses what has ceased to be.
        self.chosen_ports: set[int] = set()  # Those that the program named in a bind.
        self.listeners: dict[Endpoint, tuple[int, int]] = {}  # With descriptor and inode, to notice a close.

    # Audit events

    def on_new(self, arguments: "tuple[Any, ...]") -> None:
        _, family, kind, _ = arguments
        protocol = _PROTOCOLS.get(kind & _TYPE_WITHOUT_FLAGS if kind >= 0 else _socket.SOCK_STREAM)
        if family == _socket.AF_UNIX or family < 0:
            return
        if family not in _IP or protocol is None:
            denial = Denial("connect", f"socket({family:d}, {kind:d})", "only TCP, UDP and Unix sockets can be allowed")
        elif protocol == "udp" and self.session.kernel and not self.policy.allows_udp:
            denial = Denial("connect", "udp", "no net rule allows any UDP", "net=ALLOW|udp|HOST|PORT|OUT")
        else:
            return
        raise RulePermissionError(denials.record(denial))

    def on_lookup(self, arguments: "tuple[Any, ...]") -> None:
        if type(host := arguments[0]) is not str or host not in numeric_hosts:
            self.lookups.refuse(self.lookups.deny(host_text(host)))

    def on_reverse_lookup(self, arguments: "tuple[Any, ...]") -> None:
        self.lookups.refuse(self.lookups.deny_reverse(host_text(arguments[0])))

    def on_connect(self, arguments: "tuple[Any, ...]") -> None:
        sock, address = arguments
        if type(address) is tuple and len(address) > 1 and type(address[0]) is str and type(address[1]) is int:
            if (_PROTOCOLS.get(_type_of(sock)), address[0], address[1]) in self.reachable:
                return
        if _family_of(sock) == _socket.AF_UNIX:
            # Only the supervisor knows the sockets that the sandbox's other processes have made.
            if not self.session.kernel or self.session.files.deny_write(self._socket_path("connect", address)):
                self.check_path(sock, address)
        elif (endpoint := self._endpoint(sock, address)) and endpoint not in self.reachable:
            denial = self._deny("OUT", endpoint)
            if not denial and self.session.kernel and len(self.reachable) < _MAX_REMEMBERED:
                self.reachable.add(endpoint)
            if denial and (denial.rule or not self._is_own(endpoint)):
                raise RuleSocketConnectionRefusedError(denials.record(denial, _target(endpoint)))

    def on_send(self, arguments: "tuple[Any, ...]") -> None:
        if arguments[1] is not None:
            self.on_connect(arguments)
            if self.policy.learning:
                self.learn_connection(*arguments)

    def on_bind(self, arguments: "tuple[Any, ...]") -> None:
        sock, address = arguments
        if _family_of(sock) == _socket.AF_UNIX:
            path = self._socket_path("listen", address)
            if denial := self.session.files.deny_write(path):
                raise RulePermissionError(denials.record(denial))
        elif (endpoint := self._endpoint(sock, address)) and not _is_free(endpoint):
            self._check_incoming(endpoint)

    # Around the methods of a socket

    def numeric(self, sock: "Any", address: "Any") -> "Any":
        """The address with its host as a number, so that the lookup is judged and the answer cannot change."""
        if type(address) is tuple and address and type(address[0]) is str and address[0] in numeric_hosts:
            return address
        family = _family_of(sock)
        if family not in _IP or not isinstance(address, tuple) or not address:
            return address
        host = host_text(address[0])
        if not host or host == "<broadcast>" or "\0" in host or is_numeric(host):
            return address
        return (_socket.getaddrinfo(host, None, family, _socket.SOCK_STREAM)[0][4][0], *address[1:])

    def bound(self, sock: "Any", address: object) -> None:
        if _family_of(sock) == _socket.AF_UNIX:
            path = self._socket_path("listen", address)
            self.listeners["unix", path, 0] = _identity(sock)
            if self.policy.learning and not self.session.files.is_always_granted(path, write=True):
                denials.learn("write", path, "create")
        elif endpoint := self._endpoint(sock, address):
            if endpoint[2]:
                self.chosen_ports.add(endpoint[2])
            if not _is_free(endpoint):
                self._learn("listen", endpoint)
                if endpoint[0] == "udp":
                    self.listening(sock)

    def check_listen(self, sock: "Any") -> None:
        """A port that the program named was judged at its bind. Any other is the kernel's choice: port 0."""
        if _family_of(sock) in _IP and (endpoint := self._endpoint(sock, sock.getsockname())):
            protocol, address, port = endpoint
            # It may also have been named in another process, which passed the socket on.
            if port not in self.chosen_ports and (self.policy.learning or not port or self._deny("IN", endpoint)):
                self._check_incoming((protocol, address, 0))
                self._learn("listen", (protocol, address, 0))

    def listening(self, sock: "Any") -> None:
        if _family_of(sock) in _IP and (endpoint := self._endpoint(sock, sock.getsockname())):
            self.listeners[endpoint] = _identity(sock)

    def resolved(self, host: object, answer: object) -> None:
        if type(host) is not str or host not in numeric_hosts:
            self.lookups.remember(host, answer)

    def learn_connection(self, sock: "Any", address: object) -> None:
        if _family_of(sock) == _socket.AF_UNIX:
            if not self._is_own(("unix", path := self._socket_path("connect", address), 0)):
                denials.learn("socket", path)
        elif (endpoint := self._endpoint(sock, address)) and not self._is_own(endpoint):
            self._learn("connect", endpoint)

    # Decisions

    def _endpoint(self, sock: "Any", address: "Any") -> "Endpoint | None":
        family = _family_of(sock)
        if family not in _IP:
            return None
        host = host_text(self.numeric(sock, address)[0]) or _ANY[family]
        protocol = _PROTOCOLS.get(_type_of(sock), "raw")
        return protocol, "255.255.255.255" if host == "<broadcast>" else host, address[1].__index__()

    def _deny(self, direction: str, endpoint: "Endpoint") -> Denial | None:
        protocol, address, port = endpoint
        decide = self.policy.deny_connect if direction == "OUT" else self.policy.deny_listen
        forbidden = self.policy.host_names(protocol, port, direction, "DENY")
        # The supervisor would refuse our lookup of a forbidden name. It keeps track of those addresses itself.
        self.lookups.refresh(name for name in forbidden if not (self.session.kernel and self.lookups.deny(name)))
        denial = decide(protocol, address, port, self.lookups.names_for(address))
        if denial and not denial.rule and (granted := self.policy.host_names(protocol, port, direction, "ALLOW")):
            self.lookups.refresh(granted)
            denial = decide(protocol, address, port, self.lookups.names_for(address))
        return denial

    def _check_incoming(self, endpoint: "Endpoint") -> None:
        if denial := self._deny("IN", endpoint):
            raise RulePermissionError(denials.record(denial, _target(endpoint)))

    def check_path(self, sock: "Any", address: object) -> None:
        if _family_of(sock) != _socket.AF_UNIX:
            return
        path = self._socket_path("connect", address)
        denial = self.session.files.deny_socket(path)
        if denial and not self._is_own(("unix", path, 0)) and (exists(path) or not sees_all_files(self.session)):
            raise RuleSocketConnectionRefusedError(denials.record(denial)) from None

    def _socket_path(self, action: str, address: "Any") -> str:
        name = text_of(address if isinstance(address, str) else bytes(address))
        if not name or name[0] == "\0":
            denial = denials.record(Denial(action, f"@{name[1:]}", "no rule can allow an abstract Unix socket"))
            raise (RulePermissionError if action == "listen" else RuleSocketConnectionRefusedError)(denial)
        return locate(name.partition("\0")[0])

    def _is_own(self, endpoint: "Endpoint") -> bool:
        """Whether a process of this sandbox listens there."""
        protocol, address, port = endpoint
        if protocol == "unix" and is_within(address, locate(self.session.temp)):
            return True
        places = {endpoint}
        if address.startswith("127.") or address in ("::1", "0.0.0.0", "::"):
            places |= {(protocol, host, port) for host in _ANY.values()}
            places.add((protocol, {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port))
        if any(_is_open(*self.listeners[place]) for place in places if place in self.listeners):
            return True
        return not places.isdisjoint(self.session.own_listeners())

    def _learn(self, action: str, endpoint: "Endpoint") -> None:
        if self.policy.learning:
            denials.learn(action, _target(endpoint), "".join(self.lookups.names_for(endpoint[1])[:1]))


def _target(endpoint: "Endpoint") -> str:
    return "|".join(map(str, endpoint))


def _is_free(endpoint: "Endpoint") -> bool:
    """Clients bind too. A TCP server is caught at its listen; a UDP client's bind is what sending would do anyway."""
    protocol, address, port = endpoint
    return port == 0 and (protocol == "tcp" or address in _ANY.values())


def _identity(sock: "Any") -> tuple[int, int]:
    return sock.fileno(), os.fstat(sock.fileno()).st_ino


def _is_open(descriptor: int, inode: int) -> bool:
    try:
        return os.fstat(descriptor).st_ino == inode
    except OSError:
        return False

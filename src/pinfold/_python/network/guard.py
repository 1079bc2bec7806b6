"""Describes each socket operation to the policy, and acts on the answer: connect, send, bind and listen.

A decision may need facts that only the supervisor knows for certain, such as which sockets the sandbox's other
processes hold. With a kernel behind it, this guard answers in the program's favour where it is in doubt, and explains
afterwards if the supervisor refuses. Alone, it goes by what this process has done and looked up.
"""

import _socket
import os

from pinfold._denial import with_suggestion
from pinfold._errors import Denial, RulePermissionError, RuleSocketConnectionRefusedError
from pinfold._facts import name_files
from pinfold._policy.decisions import Allow, Deny
from pinfold._policy.decisions import network_operations as operations
from pinfold._policy.decisions.file_operations import BindUnix, ConnectUnix, IsOwnSocket
from pinfold._policy.decisions.files import is_within
from pinfold._python import denials
from pinfold._python.files import locating
from pinfold._python.network.lookups import Lookups, host_text, is_numeric, numeric_hosts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pinfold._policy.decisions import Fact, Operation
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
        self.lookups = Lookups(session)
        self.reachable: set[Endpoint] = set()  # Only with a supervisor, which refuses what has ceased to be.
        self.chosen_ports: set[int] = set()  # Those that the program named in a bind.
        self.listeners: dict[Endpoint, tuple[int, int]] = {}  # With descriptor and inode, to notice a close.
        self.handlers: dict[str, Callable[[tuple[Any, ...]], None]] = {
            "__new__": self.on_new,
            "bind": self.on_bind,
            "connect": self.on_connect,
            "getaddrinfo": self.on_lookup,
            "gethostbyaddr": self.on_reverse_lookup,
            "gethostbyname": self.on_lookup,
            "sendmsg": self.on_send,
            "sendto": self.on_send,
        }

    # Audit events

    def on_new(self, arguments: "tuple[Any, ...]") -> None:
        _, family, kind, _ = arguments
        protocol = _PROTOCOLS.get(kind & _TYPE_WITHOUT_FLAGS if kind >= 0 else _socket.SOCK_STREAM)
        if family != _socket.AF_UNIX and family >= 0 and (family not in _IP or protocol is None):
            denial = Denial("connect", f"socket({family:d}, {kind:d})", "only TCP, UDP and Unix sockets can be allowed")
            raise RulePermissionError(denials.record(denial))

    def on_lookup(self, arguments: "tuple[Any, ...]") -> None:
        if type(host := arguments[0]) is not str or host not in numeric_hosts:
            denial = self.lookups.deny(host_text(host))
            self.lookups.refuse(denial and self._after_asking_for_name(denial, _with_service(denial, *arguments[1:4])))

    def on_reverse_lookup(self, arguments: "tuple[Any, ...]") -> None:
        self.lookups.refuse(self.lookups.deny_reverse(host_text(arguments[0])))

    def on_connect(self, arguments: "tuple[Any, ...]", sends: bool = False) -> None:
        sock, address = arguments
        if type(address) is tuple and len(address) > 1 and type(address[0]) is str and type(address[1]) is int:
            if (_PROTOCOLS.get(_type_of(sock)), address[0], address[1]) in self.reachable:
                return
        if _family_of(sock) == _socket.AF_UNIX:
            path = _socket_path(address)
            # Another process of the sandbox may have made any socket that this one could make.
            if not (self.session.kernel and isinstance(self._decide(BindUnix(path)), Allow)):
                self._require_unix_peer(path)
        elif (endpoint := self._endpoint(sock, address)) and endpoint not in self.reachable:
            answer = self._decide_or_ask(operations.Connect(*endpoint, sends=sends or endpoint[0] != "udp"))
            if isinstance(answer, Deny):
                denial = answer.denial if answer.fails_anyway else denials.record(answer.denial, _target(endpoint))
                raise RuleSocketConnectionRefusedError(denial)
            if self.session.kernel and len(self.reachable) < _MAX_REMEMBERED:
                self.reachable.add(endpoint)

    def on_send(self, arguments: "tuple[Any, ...]") -> None:
        if arguments[1] is not None:
            self.on_connect(arguments, sends=True)
            if self.policy.learning:
                self.learn_connection(*arguments)

    def on_bind(self, arguments: "tuple[Any, ...]") -> None:
        sock, address = arguments
        if _family_of(sock) == _socket.AF_UNIX:
            self._require_serving(BindUnix(_socket_path(address)))
        elif endpoint := self._endpoint(sock, address):
            self._require_serving(operations.Bind(*endpoint), _target(endpoint))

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
        port = address[1] if len(address) > 1 and type(address[1]) is int and 0 <= address[1] <= 65535 else None
        return (_socket.getaddrinfo(host, port, family, _type_of(sock))[0][4][0], *address[1:])

    def bound(self, sock: "Any", address: object) -> None:
        if _family_of(sock) == _socket.AF_UNIX:
            path = _socket_path(address)
            self.listeners["unix", path, 0] = _identity(sock)
            if self.policy.learning and not self.session.files.is_always_granted(path, write=True):
                denials.learn("write", path, "create")
        elif endpoint := self._endpoint(sock, address):
            if endpoint[2]:
                self.chosen_ports.add(endpoint[2])
            if operations.Bind(*endpoint).serves:
                self._learn("listen", endpoint)
                if endpoint[0] == "udp":
                    self.listening(sock)

    def check_listen(self, sock: "Any") -> None:
        """A port that the program named was judged at its bind. Any other is the kernel's choice: port 0."""
        if _family_of(sock) in _IP and (endpoint := self._endpoint(sock, sock.getsockname())):
            protocol, address, port = endpoint
            # It may also have been named in another process, which passed the socket on.
            may_be_named = port and not self.policy.learning
            if port not in self.chosen_ports and not (
                may_be_named and isinstance(self._decide(operations.Listen(address, port)), Allow)
            ):
                self._require_serving(operations.Listen(address, 0), _target((protocol, address, 0)))
                self._learn("listen", (protocol, address, 0))

    def listening(self, sock: "Any") -> None:
        if _family_of(sock) in _IP and (endpoint := self._endpoint(sock, sock.getsockname())):
            self.listeners[endpoint] = _identity(sock)

    def is_known_number(self, host: object) -> bool:
        return type(host) is str and host in numeric_hosts

    def explain_refused_connection(self, sock: "Any", address: object) -> None:
        if _family_of(sock) == _socket.AF_UNIX:
            self._require_unix_peer(_socket_path(address))

    def learn_connection(self, sock: "Any", address: object) -> None:
        if _family_of(sock) == _socket.AF_UNIX:
            if _needs_rule(self._decide(ConnectUnix(path := _socket_path(address)))):
                denials.learn("socket", path)
        elif (endpoint := self._endpoint(sock, address)) and _needs_rule(self._decide(operations.Connect(*endpoint))):
            self._learn("connect", endpoint)

    # Asking, and fetching facts

    def _endpoint(self, sock: "Any", address: "Any") -> "Endpoint | None":
        family = _family_of(sock)
        if family not in _IP:
            return None
        host = host_text(self.numeric(sock, address)[0]) or _ANY[family]
        protocol = _PROTOCOLS.get(_type_of(sock), "raw")
        return protocol, "255.255.255.255" if host == "<broadcast>" else host, address[1].__index__()

    def _require_serving(self, operation: "Operation", target: str = "") -> None:
        if isinstance(answer := self._decide_or_ask(operation), Deny):
            raise RulePermissionError(denials.record(answer.denial, target))

    def _require_unix_peer(self, path: str) -> None:
        answer = self._decide_or_ask(ConnectUnix(path))
        if isinstance(answer, Deny) and answer.fails_anyway:
            raise FileNotFoundError(answer.errno, os.strerror(answer.errno)) from None
        if isinstance(answer, Deny):
            raise RuleSocketConnectionRefusedError(denials.record(answer.denial)) from None

    def _decide(self, operation: "Operation") -> Allow | Deny:
        return self.session.rules.settle(operation, self._fetch)

    def _decide_or_ask(self, operation: "Operation") -> Allow | Deny:
        answer = self._decide(operation)
        if self.session.asks and isinstance(answer, Deny) and not answer.fails_anyway:
            from pinfold._python import asking

            names = self.lookups.names_for(operation.address) if isinstance(operation, operations.Connect) else []
            denial = asking.reconsider(self.session, operation, answer.denial, "".join(names[:1]))
            return Deny(denial, answer.errno) if denial else Allow()
        return answer

    def _after_asking_for_name(self, denial: Denial, with_service: Denial) -> Denial | None:
        if not self.session.asks:
            return with_service
        from pinfold._policy.decisions.questions import LookUpFor
        from pinfold._python import asking

        operation = LookUpFor(denial.target)
        if with_service is not denial:
            _, protocol, _, port, _ = with_service.suggestion.split("|")
            operation = LookUpFor(denial.target, protocol, int(port))
        return asking.reconsider(self.session, operation, with_service)

    def _fetch(self, fact: "Fact") -> object:
        if isinstance(fact, operations.NamesOf):
            unanswered = self.lookups.refresh(fact.look_up, fact.afresh)
            return self.lookups.names_for(fact.address), unanswered
        if isinstance(fact, operations.FormerNamesOf):
            return self.lookups.former_names_for(fact.address) + name_files.hosts_file_names(fact.address)
        if isinstance(fact, operations.NameServers):
            return name_files.name_servers()
        if isinstance(fact, operations.OwnListeners):
            hosts = self._own_listeners(fact.protocol, fact.port)
            return [(host, host == "::" or ":" not in host) for host in hosts]
        if isinstance(fact, IsOwnSocket):
            is_private = is_within(fact.path, locating.locate(self.session.temp))
            return is_private or fact.path in self._own_listeners("unix", 0)
        return locating.fetch(self.session.rules, fact)

    def _own_listeners(self, protocol: str, port: int) -> list[str]:
        """The addresses on which a process of this sandbox serves the port."""
        endpoints = self.session.own_listeners()
        endpoints.update(place for place, held in self.listeners.copy().items() if place[2] == port and _is_open(*held))
        return [endpoint[1] for endpoint in endpoints if (endpoint[0], endpoint[2]) == (protocol, port)]

    def _learn(self, action: str, endpoint: "Endpoint") -> None:
        if self.policy.learning:
            denials.learn(action, _target(endpoint), "".join(self.lookups.names_for(endpoint[1])[:1]))


def _target(endpoint: "Endpoint") -> str:
    return "|".join(map(str, endpoint))


def _with_service(denial: Denial, port: "Any" = None, _: object = None, kind: object = 0) -> Denial:
    """Suggest the protocol and the port that the name is looked up for, so that the connection is allowed too."""
    protocol, service = "udp" if kind == _socket.SOCK_DGRAM else "tcp", host_text(port) or str(port)
    try:
        number = int(service) if service.isdecimal() else _socket.getservbyname(service, protocol)
    except (OSError, ValueError):
        return denial
    if not (denial.suggestion and 0 < number <= 65535):
        return denial
    host = denial.suggestion.split("|")[2]
    return with_suggestion(denial, f"net=ALLOW|{protocol}|{host}|{number}|OUT")


def _needs_rule(answer: Allow | Deny) -> bool:
    return isinstance(answer, Allow) and not answer.is_own


def _socket_path(address: "Any") -> str:
    """An abstract name keeps its leading zero byte. An empty one asks the kernel for an abstract name."""
    name = locating.text_of(address if isinstance(address, str) else bytes(address)) or "\0"
    return name if name[0] == "\0" else locating.locate(name.partition("\0")[0])


def _identity(sock: "Any") -> tuple[int, int]:
    return sock.fileno(), os.fstat(sock.fileno()).st_ino


def _is_open(descriptor: int, inode: int) -> bool:
    try:
        return os.fstat(descriptor).st_ino == inode
    except OSError:
        return False

"""Fetches the facts that a decision about an internet address needs: host names, and the sandbox's own listeners."""

import errno

from pinfold._errors import Denial
from pinfold._facts.name_files import hosts_file_names, name_servers
from pinfold._os.linux.notify import TrappedCall, attempt
from pinfold._os.supervisor.network.names import Names
from pinfold._os.supervisor.network.netlink import sockets_serving
from pinfold._policy.decisions import ALLOW, Allow
from pinfold._policy.decisions import network_operations as operations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.addresses import Address
    from pinfold._os.supervisor.network.sockets import Sockets
    from pinfold._policy.decisions import Fact

_MAX_REMEMBERED = 1024


class LookupNeeded(Exception):
    """The decision must wait for these names. The call is then handled again from its start."""

    def __init__(self, names: "list[str]", afresh: bool) -> None:
        self.names = names
        self.afresh = afresh


class Destinations:
    def __init__(self, judge: "Judge", loop: "Loop", sockets: "Sockets", first_servers: "Iterable[str]") -> None:
        self._judge = judge
        self._sockets = sockets
        self.names = Names(loop)
        # (protocol, port) -> the name of each socket -> (its address, whether it takes IPv4 as well)
        self._own: dict[tuple[str, int], dict[str, tuple[str, bool]]] = {}
        self._refreshed: TrappedCall | None = None  # It has had its fresh lookups.
        # Allowed by address alone, in a policy where no name can take that back.
        self._always_allowed: set[tuple[str, str, int]] = set()
        policy = judge.rules.policy
        self._may_remember = not policy.learning and all(rule.allows for rule in policy.network.rules)
        self._origin_ports = {port for _, port in policy.gateway_origins}
        self._ports_taken_from_origins: set[int] = set()
        # Former ones too, since a resolver may keep to what it read at its start. One that cannot read a replaced
        # /etc/resolv.conf asks 127.0.0.1.
        self._name_servers = set(first_servers)
        if not any(rule.allows and rule.reaches_name_servers for rule in policy.network.rules):
            self._name_servers.add("127.0.0.1")

    def retry_after(self, needed: LookupNeeded, call: TrappedCall, handle: "Callable[[TrappedCall], None]") -> None:
        is_refreshed = needed.afresh or call is self._refreshed

        def again() -> None:
            self._refreshed = call if is_refreshed else None
            attempt(call, handle)

        self.names.look_up(needed.names, again)

    def was_looked_up(self, address: "Address") -> bool:
        if address.port == operations.DNS_PORT and address.host in self._known_name_servers():
            return False
        return bool(self.names.once_of(address.host) or hosts_file_names(address.host))

    def admit_out(self, call: TrappedCall, protocol: str, address: "Address", sends: bool = True) -> Allow:
        """The caller must heed the kind of answer: it may send the socket to the supervisor in place of the address."""
        endpoint = protocol, address.host, address.port
        if endpoint in self._always_allowed:
            return ALLOW
        allowed = self._judge.admit(call, operations.Connect(*endpoint, sends=sends), self.fetcher(call))
        if allowed.is_own:
            return allowed
        if isinstance(allowed, operations.ToGateway) and address.port in self._ports_taken_from_origins:
            if address.host == "::1" or address.host.startswith("127."):
                reason = "the sandbox has listened on this origin's port, and could be handed its own secret"
                denial = Denial("connect", f"{address.host}:{address.port}", reason)
                raise self._judge.refusal(call, denial, errno.ECONNREFUSED)
        is_special = address.port == operations.DNS_PORT or address.port in self._origin_ports
        is_lasting = self._may_remember and not allowed.names and not is_special
        if is_lasting and len(self._always_allowed) < _MAX_REMEMBERED:
            self._always_allowed.add(endpoint)
        if sends:
            self._judge.record_success(call, "connect", "|".join(map(str, endpoint)), "".join(allowed.names[:1]))
        return allowed

    def admit_in(self, call: TrappedCall, operation: operations.Bind | operations.Listen) -> None:
        allowed = self._judge.admit(call, operation, self.fetcher(call))
        if isinstance(operation, operations.Listen) or operation.serves:
            target = f"{operation.protocol}|{operation.address}|{operation.port}"
            self._judge.record_success(call, "listen", target, "".join(allowed.names[:1]))

    def add_own(self, name: str, protocol: str, address: "Address", takes_ipv4: bool) -> None:
        """The program may connect to its own listeners."""
        if protocol == "tcp" and address.port in self._origin_ports:
            self._ports_taken_from_origins.add(address.port)
        held = self._sockets.announce(name, (protocol, address.host, address.port))
        self._own = {key: listeners for key, listeners in self._own.items() if held & listeners.keys()}
        self._own.setdefault((protocol, address.port), {})[name] = (address.host, takes_ipv4)

    def fetcher(self, call: TrappedCall) -> "Callable[[Fact], object]":
        def fetch(fact: "Fact") -> object:
            match fact:
                case operations.NamesOf():
                    return self._names_of(fact, call)
                case operations.FormerNamesOf():
                    return [*self.names.once_of(fact.address), *hosts_file_names(fact.address)]
                case operations.OwnListeners():
                    return self._own_listeners(fact.protocol, fact.port)
                case operations.NameServers():
                    return self._known_name_servers()
            raise TypeError(f"{fact!r} is not about an address")

        return fetch

    def _known_name_servers(self) -> set[str]:
        self._name_servers |= name_servers()
        return self._name_servers

    def _names_of(self, fact: operations.NamesOf, call: TrappedCall) -> tuple[list[str], list[str]]:
        if fact.afresh and call is not self._refreshed:
            raise LookupNeeded(list(fact.look_up), afresh=True)
        if stale := self.names.stale(fact.look_up):
            raise LookupNeeded(stale, afresh=False)
        return self.names.of(fact.address), [name for name in fact.look_up if self.names.answer(name).is_unknown]

    def _own_listeners(self, protocol: str, port: int) -> list[tuple[str, bool]]:
        listeners = self._own.get((protocol, port), {})
        # The program may have given the port up, even with its socket still open, and a stranger may have it.
        holders = sockets_serving(protocol, port) if listeners else set()
        return [listeners[name] for name in holders] if holders <= listeners.keys() else []

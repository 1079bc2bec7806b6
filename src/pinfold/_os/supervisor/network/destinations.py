"""Decides on internet addresses: asks the policy, with the names that stand for an address now."""

import errno

from pinfold._errors import Denial
from pinfold._os.linux import procfs
from pinfold._os.supervisor.dispatch import attempt
from pinfold._os.supervisor.network.names import Names, hosts_file_names, name_servers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.linux.notify import Call
    from pinfold._os.supervisor.context import Context
    from pinfold._os.supervisor.network.addresses import Address
    from pinfold._os.supervisor.network.sockets import Sockets

DNS_PORT = 53
_MAX_REMEMBERED = 1024


class LookupNeeded(Exception):
    """The decision must wait for these names. The call is then handled again from its start."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


class Destinations:
    def __init__(self, context: "Context", sockets: "Sockets") -> None:
        self._context = context
        self._policy = context.policy
        self._sockets = sockets
        self.names = Names(context.loop)
        # (protocol, port) -> the name of each socket -> (its address, whether it takes IPv4 as well)
        self._own: dict[tuple[str, int], dict[str, tuple[str, bool]]] = {}
        self._looked_up: Call | None = None
        # Allowed by address alone, in a policy where no name can take that back.
        self._always_allowed: set[tuple[str, str, int, str]] = set()
        self._denies_anything = any(rule.value.upper().startswith("DENY") for rule in self._policy.rules_for("net"))

    def retry_after(self, needed: LookupNeeded, call: "Call", handle: "Callable[[Call], None]") -> None:
        def again() -> None:
            self._looked_up = call
            attempt(call, handle)

        self.names.look_up(needed.names, again)

    def is_name_server(self, address: "Address") -> bool:
        return address.port == DNS_PORT and address.host in name_servers()

    def admit_out(self, call: "Call", protocol: str, address: "Address", is_sending: bool = True) -> None:
        denial = self._decide(call, protocol, address, "OUT")
        if denial is None and protocol == "udp" and self.is_name_server(address):
            denial = self._deny_bypass(address)
        is_by_own_rule = denial is not None and bool(denial.rule)  # A DENY rule holds against own listeners too.
        if (denial or self._policy.learning) and not is_by_own_rule and self._is_own(protocol, address):
            return
        if denial:
            names = self.names.of(address.host)
            # glibc sorts the answers of a lookup by connecting a UDP socket to each.
            if not is_sending and (not address.port or not self._policy.deny_connect("tcp", *_pair(address), names)):
                raise OSError(errno.ECONNREFUSED, denial.reason)
            raise self._context.denied(call, denial, errno.ECONNREFUSED)
        if is_sending and self._context.records:
            self._record(call, "connect", protocol, address.host, address.port)

    def admit_in(self, call: "Call", protocol: str, address: "Address") -> None:
        if denial := self._decide(call, protocol, address, "IN"):
            raise self._context.denied(call, denial, errno.EACCES)
        self._record(call, "listen", protocol, address.host, address.port)

    def add_own(self, name: str, protocol: str, address: "Address", takes_ipv4: bool) -> None:
        """The program may connect to its own listeners."""
        held = self._sockets.announce(name, (protocol, address.host, address.port))
        self._own = {key: listeners for key, listeners in self._own.items() if held & listeners.keys()}
        self._own.setdefault((protocol, address.port), {})[name] = (address.host, takes_ipv4)

    def _is_own(self, protocol: str, address: "Address") -> bool:
        def reaches(host: str, takes_ipv4: bool) -> bool:
            if host not in ("0.0.0.0", "::"):
                return host == address.host
            return address.is_loopback and (host == "::" if ":" in address.host else takes_ipv4)

        listeners = self._own.get((protocol, address.port), {})
        if not any(reaches(*bound) for bound in listeners.values()):
            return False
        # The program may have given the port up, even with its socket still open, and a stranger may have it.
        holders = procfs.sockets_serving(protocol, address.port)
        return holders <= listeners.keys() and any(reaches(*listeners[name]) for name in holders)

    def _decide(self, call: "Call", protocol: str, address: "Address", direction: str) -> Denial | None:
        policy, names, (host, port) = self._policy, self.names, _pair(address)
        decide = policy.deny_connect if direction == "OUT" else policy.deny_listen
        question = (protocol, host, port, direction)
        if question in self._always_allowed:
            return None
        known_now = names.of(host)
        denial = decide(protocol, host, port, known_now)
        denied_names = policy.host_names(protocol, port, direction, "DENY")
        if not (denial or known_now or self._denies_anything) and len(self._always_allowed) < _MAX_REMEMBERED:
            self._always_allowed.add(question)
        needed = names.stale(denied_names)  # Also after a lookup: the address was read anew, and may be another.
        is_open_question = denial and not denial.rule and call is not self._looked_up
        if is_open_question and not (direction == "OUT" and self._is_own(protocol, address)):
            known = [*names.once_of(host), *hosts_file_names(host)]
            needed += policy.host_names(protocol, port, direction, "ALLOW")
            needed += [name for name in known if not decide(protocol, host, port, [name])]
        if needed:
            raise LookupNeeded(needed)
        for name in denied_names:
            if names.answer(name).is_unknown and not denial:
                denial = Denial(
                    "connect", f"{host}:{port}", f"the denied name '{name}' cannot be looked up, and may be it"
                )
        return denial

    def _deny_bypass(self, address: "Address") -> Denial | None:
        """A wide rule such as `@loopback|*` covers the host's resolver, which would carry any name outside."""
        opens_every_name = self._policy.deny_lookup("any.invalid") is None
        singles_out_port = self._policy.deny_connect("udp", address.host, DNS_PORT + 1) is not None
        if opens_every_name or singles_out_port:
            return None
        reason = "it is the name server, which only a rule for its own port opens"
        return Denial("connect", f"udp {address.host}:{DNS_PORT}", reason)

    def _record(self, call: "Call", action: str, protocol: str, host: str, port: int) -> None:
        self._context.allowed(call, action, f"{protocol}|{host}|{port}", "".join(self.names.of(host)[:1]))


def _pair(address: "Address") -> tuple[str, int]:
    return address.host, address.port

"""Operations on internet sockets, and their facts. A protocol is "tcp" or "udp"; an address is numeric.

A rule may name a host, but a socket names an address. So a decision asks which names stand for the address now. It
asks for lookups only as far as they could change the answer, because the program waits for them.
"""

import errno

from pinfold._errors import Denial
from pinfold._policy import addresses
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions import ALLOW, Allow, Deny, Fact, Facts, Rules
from pinfold._policy.decisions.network import NAME_SERVER_PORTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

DNS_PORT = 53
_WILDCARDS = ("0.0.0.0", "::")
# Resolvers sort the answers of a lookup by connecting a UDP socket to each, and do without. glibc and c-ares use the
# port that the program asked for, if any; Go and musl have ports of their own.
_SORTING_PORTS = (0, 9, 65535)


class ToNameServer(Allow):
    """The supervisor answers in the place of the host's name server, and only for names that may be looked up."""


class ToGateway(Allow):
    """The connection goes to the HTTP gateway. `names` include those that have stood for the address before."""


class NamesOf(Fact):
    """A pair: the names that stand for the address now, the latest first, and those of `look_up` that got no answer.

    The names in `look_up` are resolved first. An answer that is still valid will do, unless `afresh` is set.
    """

    def __init__(self, address: str, look_up: tuple[str, ...], afresh: bool) -> None:
        self.address = address
        self.look_up = look_up
        self.afresh = afresh


class FormerNamesOf(Fact):
    """The names that have stood for the address before, and those that the hosts file gives it."""

    def __init__(self, address: str) -> None:
        self.address = address


class OwnListeners(Fact):
    """The sandbox's own sockets that serve this port, each as (its address, whether it takes IPv4).

    It is empty if any other process serves the port too.
    """

    def __init__(self, protocol: str, port: int) -> None:
        self.protocol = protocol
        self.port = port


class NameServers(Fact):
    """The addresses of the host's name servers."""


class InHostsFile(Fact):
    """Whether the hosts file answers for the name, so that no query leaves the host."""

    def __init__(self, name: str) -> None:
        self.name = name


class _OnAddress:
    def __init__(self, protocol: str, address: str, port: int) -> None:
        self.protocol = protocol
        self.address = address
        self.port = port

    def _by_rules(self, rules: Rules, direction: str, names: "list[str]") -> Denial | None:
        return rules.policy.network.deny(direction, self.protocol, self.address, self.port, names)

    def _by_known_names(self, rules: Rules, facts: Facts, direction: str) -> "tuple[Denial | None, list[str]]":
        denied = rules.policy.host_names(self.protocol, self.port, direction, "DENY")
        names, unanswered = facts[NamesOf(self.address, denied, afresh=False)]
        return self._by_rules(rules, direction, names) or self._deny_unanswered(direction, denied, unanswered), names

    def _by_fresh_names(self, rules: Rules, facts: Facts, direction: str) -> "tuple[Denial | None, list[str]]":
        """For a program that has the address from somewhere else, or has kept it for long."""
        denied = rules.policy.host_names(self.protocol, self.port, direction, "DENY")
        former = [name for name in facts[FormerNamesOf(self.address)] if not self._by_rules(rules, direction, [name])]
        allowed = (*rules.policy.host_names(self.protocol, self.port, direction, "ALLOW"), *former)
        if allowed:
            facts[NamesOf(self.address, allowed, afresh=True)]
        # Asked again, as the lookups may have taken long enough for a denied name to move.
        names, unanswered = facts[NamesOf(self.address, (*denied, *allowed), afresh=False)]
        return self._by_rules(rules, direction, names) or self._deny_unanswered(direction, denied, unanswered), names

    def _deny_unanswered(self, direction: str, denied: tuple[str, ...], unanswered: "list[str]") -> Denial | None:
        for name in denied:
            if name in unanswered:
                reason = f"the denied name '{name}' cannot be looked up, and may be it"
                return Denial("connect" if direction == "OUT" else "listen", f"{self.address}:{self.port}", reason)
        return None

    def _allow(self, rules: Rules, direction: str, names: "list[str]") -> Allow:
        number = addresses.parse_address(self.address) or 0
        known = list(filter(None, map(addresses.normal_name, names)))
        deciding = rules.policy.network.deciding_rule(direction, self.protocol, number, self.port, known)
        return Allow(deciding.rule if deciding else None, names)

    def _serve(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial, names = self._by_known_names(rules, facts, "IN")
        if denial and denial.suggestion:
            denial, names = self._by_fresh_names(rules, facts, "IN")
        return Deny(denial, errno.EACCES) if denial else self._allow(rules, "IN", names)


class Connect(_OnAddress):
    """Connecting, or sending a datagram. `sends` is False for the connect of a UDP socket, which sends nothing."""

    def __init__(self, protocol: str, address: str, port: int, *, sends: bool = True) -> None:
        number = addresses.parse_address(address)
        real = address if number is None else addresses.format_address(addresses.destination(number))
        super().__init__(protocol, real, port)
        self.sends = sends

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        is_name_server = self.port == DNS_PORT and self.address in facts[NameServers()]
        if is_name_server and capabilities_of(rules.policy).has_kernel:
            if self.protocol == "tcp" or not self._opens_name_server(rules):
                return ToNameServer(is_own=True)
        denial, names = self._by_known_names(rules, facts, "OUT")
        # A DENY rule holds against the sandbox's own listeners too. A learner must not write a rule for them.
        if (not denial.rule if denial else rules.policy.learning) and self._is_own(facts):
            return Allow(is_own=True)
        if denial and denial.suggestion:
            denial, names = self._by_fresh_names(rules, facts, "OUT")
        if denial:
            is_closed = bool(denial.suggestion) and self.port in NAME_SERVER_PORTS
        else:
            is_closed = is_name_server and not (rules.policy.learning or self._opens_name_server(rules, names))
        if is_closed:  # Without a suggestion, since `learn` would not write that rule either.
            reason = "a name server passes any name on, so only a rule for its own port opens it"
            denial = Denial("connect", f"{self.protocol} {self.address}:{self.port}", reason)
        if denial is None:
            return self._past_gateway(rules, facts, self._allow(rules, "OUT", names))
        return Deny(denial, errno.ECONNREFUSED, fails_anyway=self._is_sorting(rules, names))

    def _is_sorting(self, rules: Rules, names: "list[str]") -> bool:
        if self.sends:
            return False
        if self.port in _SORTING_PORTS or (self.port == DNS_PORT and names):  # Newer versions of Go.
            return True
        return rules.policy.deny_connect("tcp", self.address, self.port, names) is None

    def _is_own(self, facts: Facts) -> bool:
        is_loopback = addresses.is_loopback(self.address)
        for address, takes_ipv4 in facts[OwnListeners(self.protocol, self.port)]:
            takes_family = address == "::" if ":" in self.address else takes_ipv4
            if address == self.address or (address in _WILDCARDS and is_loopback and takes_family):
                return True
        return False

    def _opens_name_server(self, rules: Rules, names: "Sequence[str]" = ()) -> bool:
        """A wide rule such as `@loopback|*` covers it by accident, and it would carry any name outside."""
        network = rules.policy.network
        denying, granting = (
            [rule for rule in found if rule.applies("OUT", self.protocol, DNS_PORT)]
            for found in network.candidates("OUT", addresses.parse_address(self.address) or 0, list(names))
        )
        return not denying and any(rule.reaches_name_servers or network.opens_every_name for rule in granting)

    def _past_gateway(self, rules: Rules, facts: Facts, allowed: Allow) -> Allow | Deny:
        """An origin with an `http` or a `secret` rule is reached only through the gateway, whichever rule allows it."""
        hosts = [host for host, port in rules.policy.gateway_origins if port == self.port]
        if not hosts:
            return allowed
        named = tuple(host for host in hosts if addresses.parse_address(host) is None)
        current, unanswered = facts[NamesOf(self.address, named, afresh=False)]
        names = list(dict.fromkeys([*current, *facts[FormerNamesOf(self.address)]]))
        # Other addresses of the same server: behind a translator, or anywhere on loopback.
        others = list(map(addresses.format_address, addresses.embedded(addresses.parse_address(self.address) or 0)))
        if addresses.is_loopback(self.address):
            others += ["127.0.0.1", "::1", *filter(addresses.is_loopback, hosts)]
        forms = [self.address, *names, *others]
        forms += [name for other in others for name in facts[NamesOf(other, named, afresh=False)][0]]
        if set(forms).isdisjoint(hosts):
            if not unanswered:
                return allowed
            reason = f"the origin '{unanswered[0]}' cannot be looked up, and may be it"
        elif self.protocol == "tcp":
            return ToGateway(allowed.rule, names)
        else:
            reason = "an origin with an http or a secret rule is reached only through the gateway, over TCP"
        denial = Denial("connect", f"{self.protocol} {self.address}:{self.port}", reason)
        return Deny(denial, errno.ECONNREFUSED, fails_anyway=not self.sends)


class Bind(_OnAddress):
    @property
    def serves(self) -> bool:
        """Clients bind too, without a port. A TCP server is then caught at its `listen`, and a UDP socket on the
        wildcard address is only what any send would make of it."""
        return bool(self.port) or (self.protocol == "udp" and self.address not in _WILDCARDS)

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return self._serve(rules, facts) if self.serves else ALLOW


class Listen(_OnAddress):
    """`port` is the one that the program named in its `bind`, or 0 if it left the choice to the kernel."""

    def __init__(self, address: str, port: int) -> None:
        super().__init__("tcp", address, port)

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return self._serve(rules, facts)


class LookUp:
    def __init__(self, name: str) -> None:
        self.name = name

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial = rules.policy.deny_lookup(self.name)
        if denial is None or facts[InHostsFile(self.name.lower().removesuffix("."))]:
            return ALLOW
        return Deny(denial, errno.ECONNREFUSED)
